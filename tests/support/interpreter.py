"""Spares Triton's interpreter two chores that take most of its time and change no result."""

import functools
from dataclasses import replace


@functools.cache
def speed_up_interpreter():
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
