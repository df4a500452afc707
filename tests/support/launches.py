"""Watches Triton's launches with no GPU: each is specialised as for a real one, and never run."""

import functools

import pytest

triton = pytest.importorskip("triton")


@functools.cache
def _binder(kernel):
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    backend = triton.compiler.make_backend(target)
    return triton.runtime.jit.create_function_from_signature(
        kernel.signature, kernel.params, backend
    )


def watch_specialisations(monkeypatch):
    """The set of binaries that the launches from now on would need."""
    needed = set()

    def note(kernel, *arguments, grid, warmup, **options):
        _, specialisation, settings = _binder(kernel)(*arguments, **options)
        needed.add((kernel.__name__, str(specialisation), str(settings)))

    monkeypatch.setattr(triton.runtime.JITFunction, "run", note)
    return needed
