"""An OpenAI-compatible server for vision-language models: same request, same answer."""

from typing import TYPE_CHECKING, Any

from mmserve.config import ConfigError
from mmserve.request_errors import EngineError, RequestError
from mmserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from mmserve.engine.llm import LLM

__all__ = ["LLM", "ConfigError", "EngineError", "RequestError", "SamplingParams"]


def __getattr__(name: str) -> Any:
    # Lazy, so that importing the package costs no torch.
    if name == "LLM":
        from mmserve.engine.llm import LLM

        return LLM
    raise AttributeError(f"module 'mmserve' has no attribute {name!r}")
