"""Generated charts and documents."""

import random
import textwrap

from PIL import Image, ImageDraw, ImageFont
from prompts import TOPICS

_COLOURS = ("steelblue", "tomato", "seagreen", "orange", "purple", "gray")
_MEASURES = ("Sales", "Revenue", "Population", "Visitors", "Rainfall", "Test scores", "Energy use")
_CATEGORIES = {
    "year": "2019 2020 2021 2022 2023 2024",
    "month": "Jan Feb Mar Apr May Jun",
    "country": "France Japan Brazil India Kenya Canada",
    "product": "Phones Books Shoes Toys Coffee Bikes",
    "team": "North South East West Central Online",
}
_SENTENCES = (
    "This report looks at {0} and its effect on {1}.",
    "Please join us on Friday at {2} pm for a talk about {0}.",
    "Interest in {0} grew by {2} percent last year.",
    "Question {2}: explain how {0} relates to {1}.",
    "Our team thanks everyone who helped with {1}.",
    "The next chapter gives {2} examples of {0}.",
)


class _Page:
    def __init__(self, width: int, height: int) -> None:
        self.image = Image.new("RGB", (width, height), "white")
        self.draw = ImageDraw.Draw(self.image)

    def write(self, x: float, y: float, text: str, size: int = 20) -> None:
        self.draw.text((x, y), text, "black", ImageFont.load_default(size))


def chart(rng: random.Random) -> Image.Image:
    page, axis = _Page(640, 480), rng.choice(list(_CATEGORIES))
    labels = _CATEGORIES[axis].split()[: rng.randint(3, 6)]
    values = [rng.randint(5, 95) for _ in labels]
    page.write(150, 15, f"{rng.choice(_MEASURES)} by {axis}", 28)
    kind = rng.choice(["bar", "bar", "line", "pie", "table"])
    points = [(110 + i * 520 // len(labels), 420 - 3.4 * value) for i, value in enumerate(values)]
    if kind in ("bar", "line"):
        page.draw.line([(60, 70), (60, 420), (620, 420)], "black", 2)
    if kind == "line":
        page.draw.line(points, rng.choice(_COLOURS), 4)
    for i, (label, value, (x, y)) in enumerate(zip(labels, values, points, strict=True)):
        if kind == "pie":
            start, end = (360 * sum(values[:j]) / sum(values) for j in (i, i + 1))
            page.draw.pieslice((40, 90, 380, 430), start, end, _COLOURS[i])
            page.draw.rectangle((410, 122 + 40 * i, 430, 142 + 40 * i), _COLOURS[i])
            page.write(440, 120 + 40 * i, f"{label} {100 * value // sum(values)}%")
        elif kind == "table":
            page.draw.rectangle((100, 90 + 55 * i, 540, 145 + 55 * i), outline="black")
            page.write(120, 105 + 55 * i, label, 24)
            page.write(400, 105 + 55 * i, str(value), 24)
        else:
            if kind == "bar":
                page.draw.rectangle((x - 28, y, x + 28, 420), _COLOURS[i])
            page.write(x - 12, y - 26, str(value))
            page.write(x - 30, 428, label)
    return page.image


def document(rng: random.Random) -> Image.Image:
    page, topic = _Page(560, 640), rng.choice(TOPICS)
    page.write(30, 25, topic.title(), 32)
    sentences = [
        sentence.format(topic, rng.choice(TOPICS), rng.randint(2, 9))
        for sentence in rng.sample(_SENTENCES, rng.randint(3, 6))
    ]
    for i, line in enumerate(textwrap.wrap(" ".join(sentences), 44)):
        page.write(30, 100 + 36 * i, line, 23)
    return page.image
