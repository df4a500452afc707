"""Chat messages and images to token ids, image spans and positions."""

from mmserve.inputs.builder import PromptBuilder

__all__ = ["PromptBuilder"]
