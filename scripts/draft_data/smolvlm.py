"""Writes the requests and pictures that SmolVLM's head was trained on. Needs Debian 12."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

import debian
import drawn
import pictures
from prompts import ABOUT_PICTURES, ABOUT_TEXT, DESCRIBE, TEXT_TASKS, TOPICS


def request(content: Any, temperature: float, rng: random.Random) -> dict[str, Any]:
    messages = [{"role": "user", "content": content}]
    seed = rng.getrandbits(31)
    return {"messages": messages, "max_tokens": 160, "temperature": temperature, "seed": seed}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    out, rng = parser.parse_args().out, random.Random(0)
    (out / "pictures").mkdir(parents=True, exist_ok=True)
    with debian.unpacked(pictures.PACKAGES) as folder:
        photos = pictures.photographs_and_drawings(folder, rng)
        texts = pictures.screenshots(folder, rng)
    texts += [drawn.chart(rng) for _ in range(40)] + [drawn.document(rng) for _ in range(20)]
    items = [(image, ABOUT_PICTURES) for image in photos] + [(image, ABOUT_TEXT) for image in texts]
    rng.shuffle(items)

    requests = []
    for number, (image, questions) in enumerate(items):
        name = f"pictures/{number:04}.jpg"
        image.save(out / name, quality=92)
        # Greedy answers about one picture repeat each other, so most are sampled.
        temperatures = (0, 0, 0.5, 0.6, 0.7, 0.8, 0, 0.6, 0.6, 0.8)
        asked = rng.sample(DESCRIBE, 6) + rng.sample(questions, 4)
        for question, temperature in zip(asked, temperatures, strict=True):
            parts = [{"type": "image", "image": name}, {"type": "text", "text": question}]
            requests.append(
                request(parts[::-1] if rng.random() < 0.15 else parts, temperature, rng)
            )
        task = rng.choice(TEXT_TASKS).format(rng.choice(TOPICS))
        requests.append(request(task, rng.choice([0, 0.6, 0.8]), rng))
    (out / "requests.jsonl").write_text("".join(json.dumps(r) + "\n" for r in requests))
    print(f"{len(requests)} requests about {len(items)} pictures in {out / 'requests.jsonl'}")


if __name__ == "__main__":
    main()
