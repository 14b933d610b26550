"""Optimizations of Triton's interpreter for the test suite. They change no result."""

import functools
import types

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction


@functools.cache
def optimize_interpreter():
    _patch_language_once_per_launch()
    _cache_types()
    # Without a debug build these checks are computed and then dropped.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


def _patch_language_once_per_launch():
    """Patch `triton.language` once for each launch. Doing so at every function call is most of the run time."""
    original = interpreter._patch_lang
    whole_language = types.SimpleNamespace(__globals__={"tl": tl, "core": tl.core})
    interpreter._patch_lang = lambda function: original(whole_language)
    InterpretedFunction.__call__ = lambda self, *arguments, **keywords: self.rewrite()(*arguments, **keywords)


def _cache_types():
    """Cache the few types that the interpreter builds again for every operation. They are not hashable."""
    _memoize(interpreter, "_get_np_dtype", lambda dtype: dtype.scalar.name)
    _memoize(tl.block_type, "with_element_ty", lambda block, element: (block.name, element.name))
    _memoize(tl.block_type, "to_ir", lambda block, builder: block.name)


def _memoize(owner, name, get_key):
    original, results = getattr(owner, name), {}

    def call_memoized(*arguments):
        if (key := get_key(*arguments)) not in results:
            results[key] = original(*arguments)
        return results[key]

    setattr(owner, name, call_memoized)
