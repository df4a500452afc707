"""A fixed set of requests, and their answers in a form that JSON keeps to the bit."""

from support.checkpoints import make_checkpoint
from support.harness import CHAIN, TREE, Harness
from support.heads import write_random_head
from support.images import photo, user_turn
from support.media import lossless_video, pan, pdf_bytes, pdf_part, video_part

PRECISIONS = {
    "auto": {},
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"quantization": "int8"},
}
DRAFTERS = {"none": {}, "ngram": CHAIN, "eagle1": CHAIN, "eagle3": TREE}


def write_model(family, folder):
    make_checkpoint(family, folder)
    for layout in ("eagle1", "eagle3"):
        write_random_head(folder, folder / layout, layout, head_dim=16)
    return folder


def answer_bits(folder, precision, drafter):
    """Each answer's tokens and logprobs, and its steps, which show whether the drafts changed."""
    draft = folder / drafter if drafter.startswith("eagle") else drafter
    harness = Harness(folder, draft, **DRAFTERS[drafter], **PRECISIONS[precision])
    pictures = []
    if harness.model.config.vision:
        pictures = [photo("cat"), photo("rocket", (70, 150))]
    long_turn = user_turn(*pictures, "tell me a story about a red cat and a blue dog " * 4)
    sampling = {"temperature": 0.8, "seed": 1, "top_p": 0.9, "repetition_penalty": 1.1}
    requests = [
        harness.request(long_turn, ignore_eos=True),
        harness.request(user_turn(*pictures[1:], "hello"), ignore_eos=True, **sampling),
    ]
    return [
        {
            "tokens": [[t.id, t.logprob, *map(list, t.top_logprobs)] for t in answer.tokens],
            "steps": answer.usage.steps,
        }
        for answer in harness.run(*requests)
    ]


def media_bits(folder):
    """The digests of a video's and a PDF's spans. The video's frames are unevenly spaced."""
    video = video_part(lossless_video(pan(131, (32, 32)), fps=3))
    prompt = Harness(folder).prompts.chat([user_turn(video, pdf_part(pdf_bytes()))])
    return [span.digest.hex() for span in prompt.images]
