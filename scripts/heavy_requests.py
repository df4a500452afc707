"""Requests that can each cost a server gigabytes of memory or seconds of blocking work.

Each function returns one kind of request, as (path, body) pairs to send concurrently.
"""

import functools
import itertools

from PIL import Image

from support.images import encoded, photo, user_turn
from support.server import CHAT, url_part

COMPLETIONS = "/v1/completions"
LONG = {"max_tokens": 400, "ignore_eos": True, "seed": 1}
_cache_busters = itertools.count()  # Fresh numbers keep requests from hitting the caches.


def _prompts(count, **fields):
    prompts = [f"{number} a story" for number in range(count)]
    return COMPLETIONS, {"prompt": prompts, "n": 128, **LONG, **fields}


def _chat(*items, **fields):
    return CHAT, {"messages": [user_turn(*items)], **LONG, **fields}


def long_stop_strings():
    return [_prompts(256, stop=[chr(0x1F600 + number) * 1024 for number in range(64)])]


def many_stop_ids():
    return [_prompts(32, stop_token_ids=list(range(1000, 31000)), min_tokens=400)]


def huge_salt():
    return [_chat("hi", n=128, cache_salt="s" * 20_000_000, max_tokens=8, logprobs=True)]


def lists_of_integers():
    return [(CHAT, {"messages": [1] * 4_000_000}), _chat("hi", stop=[1] * 1_000_000)]


def text_that_cannot_fit():
    return [_chat("describe the cat " * 600_000), (COMPLETIONS, {"prompt": "1😀" * 5_400_000})]


def a_thousand_choices():
    return [_prompts(8)]


def eight_long_prompts():
    salt = str(next(_cache_busters))
    bodies = ({"prompt": [5 + number] * 4000, "cache_salt": salt, **LONG} for number in range(8))
    return [(COMPLETIONS, body) for body in bodies]


def large_answer():
    return [_chat("a story", n=128, logprobs=True, top_logprobs=20)]


def held_back_text():
    stop = ["a" * 1023 + "b", *(f"a{number}" * 300 for number in range(63))]
    return [_chat("hi", stop=stop, max_tokens=1200, structured_outputs={"regex": "a+"})]


@functools.cache
def _png_of_80_megapixels(mode):
    return encoded(Image.new(mode, (10_000, 8_000)))


def images_of_80_megapixels():
    files = map(_png_of_80_megapixels, ("RGBA", "1", "L", "RGB", "RGBA"))
    return [_chat(url_part(file), cache_salt=str(next(_cache_busters))) for file in files]


def two_long_queues():
    return [_prompts(96), _prompts(96)]


def image_of_3_megapixels():
    picture = url_part(encoded(photo("cat", (2000, 1500)), "JPEG"))
    return [_chat(picture, max_tokens=4, logprobs=True, cache_salt=str(next(_cache_busters)))]


KINDS = [
    long_stop_strings,
    many_stop_ids,
    huge_salt,
    lists_of_integers,
    text_that_cannot_fit,
    a_thousand_choices,
    eight_long_prompts,
    large_answer,
    held_back_text,
    images_of_80_megapixels,
    two_long_queues,
    image_of_3_megapixels,
]
# These kinds run to completion, so that their answers can be compared. The others' clients
# disconnect.
FINISHING = {huge_salt, large_answer, held_back_text, image_of_3_megapixels}
