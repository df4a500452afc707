"""The bounds of the grammar cache, and the engine's loader in front of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from mmserve.bounded_cache import BoundedCache
from mmserve.grammar import loader as loader_module
from mmserve.grammar.loader import MatcherLoader
from mmserve.grammar.matcher import Vocabulary
from mmserve.request import Grammar
from support.grammars import TOKENS, compiled_grammar


def literal(text):
    return compiled_grammar(tuple(TOKENS), f'{{"type": "const_string", "value": "{text}"}}')


@contextmanager
def finishing_loads(loader):
    """Every load that starts inside has ended, and has been cached, on exit."""
    with ThreadPoolExecutor(1) as loader._threads:
        yield


def test_the_least_recently_used_entries_make_room_by_size():
    cache = BoundedCache(10, 100, len)
    cache.put(b"a", "aaaa")
    cache.put(b"b", "bbbb")
    assert cache.get(b"a") == "aaaa"
    cache.put(b"c", "cccc")
    cache.put(b"too large", "x" * 11)
    kept = [cache.get(key) for key in (b"a", b"b", b"c", b"too large")]
    assert kept == ["aaaa", None, "cccc", None]


def test_a_load_is_shared_while_in_flight_and_until_it_is_evicted(monkeypatch):
    release, load = threading.Event(), Vocabulary.load
    monkeypatch.setattr(Vocabulary, "load", lambda *args: release.wait() and load(*args))
    monkeypatch.setattr(loader_module, "_CACHE_ENTRIES", 1)
    loader = MatcherLoader(TOKENS)
    with finishing_loads(loader):
        first, second = loader.load(literal("a")), loader.load(literal("a"))
        release.set()
    assert first is second
    with finishing_loads(loader):
        assert loader.load(literal("a")) is first
        loader.load(literal("b"))
    with finishing_loads(loader):
        assert loader.load(literal("a")) is not first


def test_a_failed_load_is_tried_again():
    loader, grammar = MatcherLoader(TOKENS), literal("a")
    assert loader.load(Grammar(grammar.key, b"damaged")).exception()
    assert loader.load(grammar).result().new_matcher().advance(ord("a")) == "finished"
