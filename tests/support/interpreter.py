"""Speeds up Triton's interpreter by skipping or caching work that changes no result."""

import functools
from dataclasses import replace

import numpy as np


@functools.cache
def speed_up_interpreter():
    from triton import language
    from triton.runtime import interpreter

    # It checks each integer operation for overflow, and outside debug mode drops the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)

    # It patches the whole language again at each call of one jit function from another.
    patch_and_call, patched = interpreter.InterpretedFunction.__call__, set()

    def call(function, *arguments, **options):
        if function in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(function)
        return patch_and_call(function, *arguments, **options)

    interpreter.InterpretedFunction.__call__ = call

    # It builds a table of NumPy's types, and each value's shape, anew for every operation.
    interpreter._get_np_dtype = _by_name(interpreter._get_np_dtype)
    _remember_fields(language.block_type, lambda element, shape: (element.name, *map(int, shape)))
    make_tensor = _remember_fields(language.tensor, lambda handle, kind: kind.name)

    def with_own_handle(tensor, handle, kind):
        make_tensor(tensor, None, kind)
        tensor.handle = handle

    language.tensor.__init__ = with_own_handle
    _remember_broadcasts(language, interpreter)


def _remember_broadcasts(language, interpreter):
    """Triton checks each pair of operand types once, and its verdict is reused."""
    semantic = type(interpreter.interpreter_semantic)
    broadcast, results = semantic.broadcast_impl_value, {}

    def spread(x, kind, shape):
        if x.type.name == kind.name:
            return x
        data, dtype = x.handle.data, x.handle.dtype.scalar
        if x.type.is_block():
            data = np.broadcast_to(data, shape)
        else:
            data = np.full(shape, data, interpreter._get_np_dtype(dtype))
        return language.tensor(interpreter.TensorHandle(data, dtype), kind)

    def remembered(self, left, right):
        if known := results.get(key := (left.type.name, right.type.name)):
            return spread(left, *known[0]), spread(right, *known[1])
        pair = broadcast(self, left, right)
        results[key] = [(x.type, tuple(map(int, x.shape))) for x in pair]
        return pair

    semantic.broadcast_impl_value = remembered


def _by_name(function):
    results = {}

    def remembered(kind):
        if kind.name not in results:
            results[kind.name] = function(kind)
        return results[kind.name]

    return remembered


def _remember_fields(cls, key_of):
    initialise, fields = cls.__init__, {}

    def remembered(instance, *arguments):
        if (key := key_of(*arguments)) not in fields:
            initialise(instance, *arguments)
            fields[key] = vars(instance).copy()
        vars(instance).update(fields[key])

    cls.__init__ = remembered
    return remembered
