"""Attaches functions to Transformers and its models so that they survive a re-import of this package."""

import pkgutil
from collections.abc import Callable
from functools import wraps
from typing import Any

from cann_bench.runtime.internals import remove_forward_hooks


def wrap_method(owner: object, name: str, wrapper: Callable) -> None:
    """Make `owner`'s function `name` call `wrapper(original, ...)`, in place of any earlier import's wrapper."""
    original = getattr(owner, name)
    if getattr(original, "__globals__", {}).get("__name__") == __name__:  # `wraps` overwrites `__module__`
        original = original.__wrapped__

    @wraps(original)
    def call_wrapper(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, call_wrapper)


class PicklableHook:
    """Wraps a function that is stored on a model. Pickle rejects a bare function after its module is re-imported.

    Pickles contain the function's module and name, so renaming either needs an entry in `migrations`.
    """

    def __init__(self, function: Callable) -> None:
        self.function = function
        self.name = f"{function.__module__}:{function.__name__}"

    def __call__(self, *args: Any) -> Any:
        return self.function(*args)

    def is_same_hook(self, other: object) -> bool:
        """Return whether `other` is this hook, from this or any other import."""
        return getattr(other, "name", None) == self.name

    def remove_from(self, model: Any) -> None:
        remove_forward_hooks(model, self.is_same_hook)

    def __reduce__(self) -> tuple[Callable, tuple[str]]:
        return pkgutil.resolve_name, (self.name,)
