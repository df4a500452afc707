"""The fields that the protocols' request bodies share. SamplingParams checks the ranges."""

from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator

from mmserve.engine.unsupported_fields import UNSUPPORTED_FIELDS
from mmserve.request_errors import RequestError
from mmserve.sampling_params import SamplingParams

UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "tools": ([],),  # These five are refused only on routes that do not have the field.
    "tool_choice": ("none", "auto"),
    "continue_final_message": (False,),
    "reasoning_effort": ("none",),
    "media_io_kwargs": ({},),
    **UNSUPPORTED_FIELDS,
}

# Other servers' fields that have no bearing on the answer here.
IGNORED = frozenset(
    {
        "cache_control",
        "guided_decoding_backend",
        "metadata",
        "parallel_tool_calls",
        "prediction",
        "prompt_cache_key",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)

# vLLM's older fields and SGLang's, each with the key of structured_outputs that it stands for.
_GUIDED = {"guided_json": "json", "guided_regex": "regex", "guided_choice": "choice"}
_GUIDED |= {"guided_grammar": "grammar", "json_schema": "json", "regex": "regex", "ebnf": "grammar"}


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


def _check_text_or_objects(value: Any) -> str | list[dict[str, Any]]:
    is_list = isinstance(value, list) and all(isinstance(item, dict) for item in value)
    if not (is_list or isinstance(value, str)):
        raise ValueError("must be a string or a list of objects")
    checked: str | list[dict[str, Any]] = value
    return checked


Integer = Annotated[int, BeforeValidator(_whole_float_to_int)]
TokenId = Annotated[int, BeforeValidator(_to_token_id)]
JsonObject = Annotated[dict[str, Any], PlainValidator(_check_object, dict[str, Any])]
_TextOrObjects = str | list[dict[str, Any]]
TextOrObjects = Annotated[_TextOrObjects, PlainValidator(_check_text_or_objects, _TextOrObjects)]
# Without this pydantic builds an error for each item, and a million of them take a gigabyte.
FAIL_FAST = Field(fail_fast=True)
Messages = Annotated[list[JsonObject], FAIL_FAST, Field(min_length=1)]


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
    response_format: JsonObject | None = None
    structured_outputs: JsonObject | None = None


class PromptFields(BaseModel):
    """Passed to Frontend under the same names. It validates them, as it does for `LLM`."""

    model_config = ConfigDict(strict=True)

    tools: Annotated[list[JsonObject], FAIL_FAST] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    continue_token_ids: Annotated[list[Integer], FAIL_FAST] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject | None = None
    mm_processor_kwargs: JsonObject | None = None
    media_io_kwargs: JsonObject | None = None  # vLLM's options for a video
    video_config: Any = None  # SGLang's

    def prompt_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in PromptFields.model_fields}


class Body(BaseModel):
    model_config = ConfigDict(strict=True)
    unsupported: ClassVar[dict[str, tuple[Any, ...]]] = UNSUPPORTED

    model: str | None = None


class GenerationBody(Body, SamplingFields):
    stream: bool = False
    cache_salt: str = ""
    max_new_tokens: Annotated[Integer, Field(ge=1)] | None = None  # SGLang's name
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: Annotated[list[str], FAIL_FAST] | None = None
    guided_grammar: str | None = None
    json_schema: Any = None
    regex: str | None = None
    ebnf: str | None = None

    @cached_property
    def own_names(self) -> dict[str, str]:
        """The client's name for each field that later stages know by another, for errors."""
        return {"structured_outputs": guided[0]} if (guided := self._guided()) else {}

    def _guided(self) -> list[str]:
        return [name for name in _GUIDED if getattr(self, name) is not None]

    def _sampling_params(self, **extra: Any) -> SamplingParams:
        values = {name: getattr(self, name) for name in SamplingFields.model_fields}
        limits = [n for n in (self.max_tokens, self.max_new_tokens) if n is not None]
        values["max_tokens"] = min(limits, default=None)
        given = ["structured_outputs"] * (self.structured_outputs is not None)
        for name in self._guided():
            if given:
                raise RequestError(f"{name} cannot be used together with {given[0]}", name)
            given.append(name)
            values["structured_outputs"] = {_GUIDED[name]: getattr(self, name)}
        values |= {name: value for name, value in extra.items() if value is not None}
        return SamplingParams(**{name: v for name, v in values.items() if v is not None})


class TokenizeBody(Body, PromptFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    tokens: Annotated[list[Integer], FAIL_FAST]
