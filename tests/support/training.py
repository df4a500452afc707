"""Training data for the small checkpoints."""

import json
import random

from mmserve.config import TrainingOptions
from support.images import photo

TRAINING = TrainingOptions(epochs=3, draft_vocab_size=256, batch_tokens=512, learning_rate=0.02)
WORDS = ["the", "cat", "is", "a", "red", "dog", "in", "this", "picture", "tell", "me", "about"]


def write_requests(folder, count, max_tokens=48):
    """A JSONL file with text and picture requests, and its pictures beside it."""
    rng, lines = random.Random(0), []
    for index in range(count):
        content = [{"type": "text", "text": " ".join(rng.choices(WORDS, k=rng.randint(2, 12)))}]
        if index % 2:
            name = f"{index % 16}.png"
            photo("astronaut", (40 + 6 * (index % 16), 70)).save(folder / name)
            content.insert(0, {"type": "image_url", "image_url": {"url": name}})
        request = {"messages": [{"role": "user", "content": content}], "max_tokens": max_tokens}
        lines.append(json.dumps(request | {"temperature": 0.6, "ignore_eos": True}))
    file = folder / "requests.jsonl"
    file.write_text("\n".join(lines) + "\n")
    return file
