"""Observes the names that `import mmserve` offers, and the results of real `LLM` calls."""

import inspect

from PIL import Image

import mmserve
from release.shapes import shape_of

_PLAIN_TYPES = (type(None), bool, int, float, str, tuple)


def observe_names():
    observed = {}
    for name in mmserve.__all__:
        value = getattr(mmserve, name)
        if issubclass(value, Exception):
            observed[name] = {"bases": {base.__name__: True for base in value.__mro__[1:]}}
        else:
            observed[name] = _signature(value)
    for name, method in inspect.getmembers(mmserve.LLM, inspect.isfunction):
        if not name.startswith("_"):
            observed[f"LLM.{name}"] = _signature(method)
    return observed


def observe_call(llm, call):
    """`call` has a method's name, its first argument, SamplingParams' fields and other keywords."""
    prompt = call["prompt"]
    if call.get("with_pil_image"):
        picture = {"type": "image", "image": Image.new("RGB", (60, 60), "red")}
        prompt = [*prompt, {"role": "user", "content": [picture]}]
    try:
        params = mmserve.SamplingParams(**_with_integer_keys(call["params"]))
        return shape_of(list(getattr(llm, call["method"])(prompt, params, **call["keywords"])))
    except mmserve.RequestError as error:
        return {"RequestError": error.param}


def _with_integer_keys(params):
    """JSON has turned the token ids of logit_bias into strings."""
    if "logit_bias" not in params:
        return params
    return params | {"logit_bias": {int(k): v for k, v in params["logit_bias"].items()}}


def _signature(function):
    parameters, required = {}, []
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            continue  # The recorded calls cover these keywords.
        described = parameters[parameter.name] = {}
        if parameter.kind is not parameter.KEYWORD_ONLY:
            described["position"] = position
        if parameter.default is parameter.empty:
            required.append(parameter.name)
        elif isinstance(parameter.default, _PLAIN_TYPES):
            described["default"] = repr(parameter.default)
    return {"required": required, "parameters": parameters}
