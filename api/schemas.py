"""The fields of request bodies and their types. SamplingParams checks the ranges."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from mmserve.engine.unsupported_fields import UNSUPPORTED_FIELDS
from mmserve.request import SamplingParams

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's, for /v1/completions only

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),  # These five are refused only on routes that do not have the field.
    "tool_choice": ("none", "auto"),
    "continue_final_message": (False,),
    "reasoning_effort": ("none",),
    "media_io_kwargs": ({},),
    **UNSUPPORTED_FIELDS,
}

# OpenAI's fields that have no bearing on the answer here.
IGNORED = frozenset(
    {
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)


def _whole_float_to_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _to_token_id(value: Any) -> Any:
    if isinstance(value, str):
        return int(value) if value.isdecimal() else value
    return _whole_float_to_int(value)


def _check_object(value: Any) -> dict[str, Any]:
    """pydantic's own check would copy the object, and hold the GIL all the while."""
    if not isinstance(value, dict):
        raise ValueError("must be an object")
    return value


def _string_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _is_prompt(value: Any) -> bool:
    if isinstance(value, list):
        return bool(value) and all(type(token_id) is int for token_id in value)
    return isinstance(value, str)


def _to_prompt_list(value: Any) -> list[str | list[int]]:
    prompts = [value] if _is_prompt(value) else value
    if not (isinstance(prompts, list) and prompts and all(map(_is_prompt, prompts))):
        raise ValueError("must be a string, a list of token ids, or a list of either")
    return prompts


Integer = Annotated[int, BeforeValidator(_whole_float_to_int)]
TokenId = Annotated[int, BeforeValidator(_to_token_id)]
JsonObject = Annotated[dict[str, Any], PlainValidator(_check_object)]
# Without this pydantic builds an error for each item, and a million of them take a gigabyte.
FAIL_FAST = Field(fail_fast=True)
Messages = Annotated[list[JsonObject], FAIL_FAST, Field(min_length=1)]


class StreamOptions(BaseModel):
    model_config = ConfigDict(strict=True)

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    include_tokens: bool | None = None


class SamplingFields(BaseModel):
    """Passed to SamplingParams under the same names, where set."""

    model_config = ConfigDict(strict=True)

    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    min_tokens: Integer | None = None
    stop: Annotated[list[str], FAIL_FAST, BeforeValidator(_string_to_list)] | None = None
    stop_token_ids: Annotated[list[TokenId], FAIL_FAST] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    ignore_eos: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: Integer | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[TokenId, float], FAIL_FAST] | None = None
    seed: Integer | None = None
    n: Integer | None = None
    response_format: JsonObject | None = None
    structured_outputs: JsonObject | None = None

    def _sampling_params(self, **extra: Any) -> SamplingParams:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields} | extra
        return SamplingParams(**{name: v for name, v in values.items() if v is not None})


class PromptFields(BaseModel):
    """Passed to Frontend under the same names. It validates them, as it does for `LLM`."""

    model_config = ConfigDict(strict=True)

    tools: Annotated[list[JsonObject], FAIL_FAST] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject | None = None
    mm_processor_kwargs: JsonObject | None = None
    media_io_kwargs: JsonObject | None = None  # vLLM's options for a video
    video_config: Any = None  # SGLang's

    def prompt_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PromptFields.model_fields}


class Body(BaseModel):
    model_config = ConfigDict(strict=True)

    model: str | None = None


class GenerationBody(Body, SamplingFields):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: str = ""
    max_new_tokens: Annotated[Integer, Field(ge=1)] | None = None  # SGLang's name

    def _token_limit(self) -> int | None:
        limits = (self.max_tokens, self.max_new_tokens)
        return min((limit for limit in limits if limit is not None), default=None)


class ChatBody(GenerationBody, PromptFields):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Integer = 0

    def sampling_params(self) -> SamplingParams:
        return self._sampling_params(
            max_tokens=self._token_limit(), logprobs=self.logprobs, top_logprobs=self.top_logprobs
        )


class CompletionBody(GenerationBody):
    prompt: Annotated[list[str | list[int]], PlainValidator(_to_prompt_list)]
    logprobs: Annotated[int, Field(ge=0)] | None = None
    add_special_tokens: bool = True

    def sampling_params(self) -> SamplingParams:
        has_limit = self._token_limit() is not None or self.max_completion_tokens is not None
        return self._sampling_params(
            max_tokens=self._token_limit() if has_limit else DEFAULT_COMPLETION_TOKENS,
            logprobs=self.logprobs is not None,
            top_logprobs=self.logprobs,
        )


class TokenizeBody(Body, PromptFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Annotated[list[Integer], FAIL_FAST]
