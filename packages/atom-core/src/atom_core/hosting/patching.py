"""Changes a host where it has no extension point. A target that has moved is an error."""

import functools
import importlib
import inspect
from collections.abc import Callable
from typing import Any


def locate(target: str) -> tuple[Any, str]:
    """The module or class that holds "module:attribute", and the name there."""
    module_name, _, path = target.partition(":")
    *parents, name = path.split(".")
    return functools.reduce(getattr, parents, importlib.import_module(module_name)), name


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of a function or method to `wrapper(original, ...)`. Doing it again changes nothing."""
    owner, name = locate(target)
    stored = inspect.getattr_static(owner, name)
    original = getattr(stored, "__func__", stored)
    if getattr(original, "atom_wrapper", None) is wrapper:
        return

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped.atom_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, type(stored)(wrapped) if isinstance(stored, classmethod | staticmethod) else wrapped)
