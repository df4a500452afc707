"""What transformers gives in float32: the answer that mmserve must match."""

import io

import pytest
import torch
import transformers
from transformers.video_utils import read_video_pyav

TOLERANCE = 0.002
TOLERANCES = {"float32": TOLERANCE, "auto": 0.05}


class Reference:
    """Messages hold strings, or parts {"type": kind, kind: value} of text, images and videos.

    A video is a file's bytes. Its frames are sampled by transformers, as `do_sample_frames` asks.
    """

    def __init__(self, path_or_name):
        name = str(path_or_name)
        self.has_vision = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
        if self.has_vision:
            self.processor = transformers.AutoProcessor.from_pretrained(name)
            self.tokenizer = self.processor.tokenizer
            auto = transformers.AutoModelForImageTextToText
        else:
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            auto = transformers.AutoModelForCausalLM
        self.model = auto.from_pretrained(name, dtype=torch.float32).eval()
        self._latest = None, None

    def inputs(self, messages, **processor_kwargs):
        """The model's keyword arguments, for a batch of one."""
        messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        if not self.has_vision:
            for message in messages:
                message["content"] = "\n".join(part["text"] for part in message["content"])
            return self.tokenizer.apply_chat_template(
                messages, add_generation_prompt=True, return_dict=True, return_tensors="pt"
            )
        parts = [part for message in messages for part in message["content"]]
        images = [part["image"] for part in parts if part["type"] == "image"]
        text = self.processor.apply_chat_template(messages, add_generation_prompt=True)
        if processor_kwargs.keys() & {"min_pixels", "max_pixels"}:
            # Some releases ignore one of the two without the other; all of them read `size`.
            size = self.processor.image_processor.size
            processor_kwargs["size"] = {
                "shortest_edge": processor_kwargs.pop("min_pixels", size["shortest_edge"]),
                "longest_edge": processor_kwargs.pop("max_pixels", size["longest_edge"]),
            }
        if videos := [decoded(part["video"]) for part in parts if part["type"] == "video"]:
            frames, metadata = map(list, zip(*videos, strict=True))
            defaults = {"do_sample_frames": True, "videos": frames, "video_metadata": metadata}
            if self.model.config.model_type == "smolvlm":
                defaults |= {"fps": 1, "num_frames": 64}
                frames[:] = [frames[:]]  # one list for each prompt
            else:
                defaults["fps"] = 2
            processor_kwargs = defaults | processor_kwargs
        return self.processor(
            text=[text], images=images or None, return_tensors="pt", **processor_kwargs
        )

    @torch.no_grad()
    def logprobs(self, messages, continuation_ids, **processor_kwargs):
        """[len(continuation_ids), vocab]: row i is the distribution that token i was drawn from."""
        ids, inputs = list(continuation_ids), self.inputs(messages, **processor_kwargs)
        # Tests often hold several engines to the same answer.
        question = ids, {name: x.numpy().tobytes() for name, x in inputs.items()}
        if question != self._latest[0]:
            # In one pass, an image token in the answer would need an image.
            marks = ("image_token_id", "video_token_id", "vision_start_token_id")
            has_media = any(getattr(self.model.config, mark, None) in ids for mark in marks)
            logits = (self._token_by_token if has_media else self._in_one_pass)(inputs, ids)
            self._latest = question, logits.log_softmax(-1)
        return self._latest[1]

    def _in_one_pass(self, inputs, ids):
        fed = torch.tensor([ids[:-1]], dtype=torch.int64)
        tails = {"input_ids": fed, "attention_mask": torch.ones_like(fed)}
        tails["mm_token_type_ids"] = torch.zeros_like(fed)
        inputs = {
            name: torch.cat([x, tails[name]], dim=1) if name in tails else x
            for name, x in inputs.items()
        }
        return self.model(**inputs, logits_to_keep=len(ids), use_cache=False).logits[0]

    def _token_by_token(self, inputs, ids):
        logits = []

        def force(_, scores):
            logits.append(scores[0].clone())
            forced = torch.full_like(scores, -torch.inf)
            forced[0, ids[len(logits) - 1]] = 0
            return forced

        self._generate(inputs, len(ids), eos_token_id=None, logits_processor=[force])
        return torch.stack(logits)

    def greedy(self, messages, max_tokens, **processor_kwargs):
        """The answer's ids, with its end-of-sequence token if it reached one."""
        return self._generate(self.inputs(messages, **processor_kwargs), max_tokens)

    def _generate(self, inputs, max_tokens, **options):
        output = self.model.generate(
            **inputs,
            max_new_tokens=max_tokens,
            do_sample=False,
            repetition_penalty=1.0,
            pad_token_id=self.tokenizer.pad_token_id,
            **options,
        )
        return output[0, inputs["input_ids"].shape[1] :].tolist()


def decoded(video):
    """Every frame of a file, and its header, as transformers' own reader gives them."""
    return read_video_pyav(io.BytesIO(video), lambda metadata: range(metadata.total_num_frames))


def _as_parts(content):
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def assert_matches(harness, reference, messages, max_tokens, tolerance=TOLERANCE, **processor):
    request = harness.request(messages, processor or None, max_tokens=max_tokens, top_logprobs=5)
    answer = harness.answer(request)
    inputs = reference.inputs(messages, **processor)
    assert list(request.prompt.token_ids) == inputs["input_ids"][0].tolist()
    expected = reference.logprobs(messages, answer.ids, **processor)
    if tolerance in TOLERANCES.values():
        assert answer.ids == expected.argmax(dim=1).tolist()
    for token, row in zip(answer.tokens, expected, strict=True):
        for token_id, logprob in [(token.id, token.logprob), *token.top_logprobs]:
            assert logprob == pytest.approx(row[token_id].item(), abs=tolerance)
    return answer
