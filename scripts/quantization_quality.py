"""Compares the lower precisions with float32 on real pictures: top-1 agreement and KL.

The float32 model answers each question about each picture, greedily. Every model then reads those
answers, and their next-token distributions are compared at every token of them.
"""

import argparse
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from mmserve import LLM, SamplingParams
from mmserve.config import PAGE_SIZE, EngineOptions
from mmserve.inputs import PromptBuilder
from mmserve.kernels.interface import STATE_COLUMNS, AttentionBatch, AttentionMetadata, CacheGroups
from mmserve.layers.rope import RopeTable
from mmserve.models.model_config import load_model_config
from mmserve.request import Prompt
from mmserve.runner.loading import Model, load_model

PHOTOS = Path(__file__).parents[1] / "datasets" / "photos"
ONE_TILE = {"do_image_splitting": False}
CANDIDATES = {
    "int4": {"quantization": "int4"},
    "int8": {"quantization": "int8"},
    "float16": {"dtype": "float16"},
    "default": {},
}
QUESTIONS = [
    "Describe this image in detail.",
    "Describe the colours, the light and the background of this picture at length.",
    "Write a short story about this picture.",
    "Where and why might this photo have been taken? Explain your reasoning step by step.",
]


def collect_answers(name: str, folder: Path, max_tokens: int) -> list[tuple[Prompt, list[int]]]:
    pictures = [Image.open(file).convert("RGB") for file in sorted(folder.iterdir())]
    conversations = [
        [
            {
                "role": "user",
                "content": [{"type": "image", "image": picture}, {"type": "text", "text": text}],
            }
        ]
        for picture in pictures
        for text in QUESTIONS
    ]
    params = SamplingParams(temperature=0, max_tokens=max_tokens)
    with LLM(name, dtype="float32", draft="none", max_total_tokens=8192) as llm:
        results = llm.chat(conversations, params, mm_processor_kwargs=ONE_TILE)
    builder = PromptBuilder(load_model_config(name))
    return [
        (builder.chat(messages, mm_processor_kwargs=ONE_TILE), result.outputs[0].token_ids)
        for messages, result in zip(conversations, results, strict=True)
    ]


def answer_logprobs(
    model: Model, prompt: Prompt, answer: list[int], encoded: dict[bytes, Tensor]
) -> Tensor:
    """[answer tokens, vocabulary], from one pass over the prompt and the answer."""
    config, device = model.config.decoder, model.kernels.device

    def int32(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    token_ids = int32(*prompt.token_ids, *answer[:-1])
    length, pages = len(token_ids), -(-len(token_ids) // PAGE_SIZE)
    embeddings = model.decoder.embed(token_ids)
    assert model.tower
    for span in prompt.images:
        if span.digest not in encoded:
            encoded[span.digest] = model.tower.encode(span)
        embeddings[span.offset : span.end] = encoded[span.digest]

    positions = int32(*range(length))
    batch = AttentionBatch(
        query_starts=int32(0, length),
        req_indexes=int32(0),
        page_table=int32(*range(pages))[None],
        lengths=positions + 1,
        tree_starts=int32(length),
        paths=int32().view(length, 0),
        max_query_len=length,
    )
    cos_sin = RopeTable(config.rope, length, device).cos_sin(positions[None])
    kernels, states = model.kernels, None
    kv = kernels.new_cache(config.num_attention_layers, pages, config.num_kv_heads, config.head_dim)
    if config.delta_net:
        states = kernels.new_states(config.delta_net, len(config.recurrent_layers), 1, 0)
    from_zeros = int32(-1).repeat(length, STATE_COLUMNS)
    metadata = AttentionMetadata(cos_sin, positions, batch, from_zeros)
    final, _ = model.decoder.forward(embeddings, CacheGroups(kv, states), metadata)
    return model.decoder.lm_head.logits(final[-len(answer) :]).log_softmax(dim=1)


def compare(p: Tensor, q: Tensor) -> Tensor:
    """[3, tokens]: whether the best tokens agree, KL(p || q), and the worst error of p's best 5."""
    gaps = (p - q).gather(1, p.topk(5).indices).abs().amax(dim=1)
    return torch.stack([p.argmax(dim=1) == q.argmax(dim=1), (p.exp() * (p - q)).sum(dim=1), gaps])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct", help="a SmolVLM")
    parser.add_argument("--pictures", type=Path, default=PHOTOS, help="a folder of pictures")
    parser.add_argument("--max-tokens", type=int, default=128, help="in each answer")
    args = parser.parse_args()
    config = load_model_config(args.model)
    if not (config.vision and config.vision.tiled):
        parser.error(f"{args.model} is no SmolVLM: this script knows no M-RoPE or deepstack")

    answers = collect_answers(args.model, args.pictures, args.max_tokens)
    settings = {"float32": {"dtype": "float32"}} | CANDIDATES
    models = {
        name: (load_model(config, EngineOptions(args.model, draft="none", **options)), {})
        for name, options in settings.items()
    }
    results = {name: [] for name in CANDIDATES}
    for prompt, answer in tqdm(answers, desc="Comparing"):
        logprobs = {
            name: answer_logprobs(model, prompt, answer, encoded)
            for name, (model, encoded) in models.items()
        }
        for name, parts in results.items():
            parts.append(compare(logprobs["float32"], logprobs[name]))

    print(f"{len(answers)} answers, {sum(len(answer) for _, answer in answers)} tokens")
    for name, parts in results.items():
        agrees, kl, gaps = torch.cat(parts, dim=1)
        print(
            f"{name}: top-1 agreement {agrees.mean():.2%}; KL in nats: mean {kl.mean():.2g}, "
            f"99th percentile {kl.quantile(0.99):.2g}; largest logprob error {gaps.max():.2g}"
        )


if __name__ == "__main__":
    main()
