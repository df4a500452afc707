"""Turns chat messages and images into token ids, media spans and positions."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmserve.inputs.builder import PromptBuilder

__all__ = ["PromptBuilder"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `mmserve bench` can parse conversations without importing torch.
    if name == "PromptBuilder":
        from mmserve.inputs.builder import PromptBuilder

        return PromptBuilder
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
