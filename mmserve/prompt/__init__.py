"""Chat messages and images to token ids, image spans and positions."""

from mmserve.prompt.builder import PromptBuilder

__all__ = ["PromptBuilder"]
