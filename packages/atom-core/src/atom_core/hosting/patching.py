"""Changes a host where it has no extension point. A target that has moved, or whose signature has, is an error."""

import functools
import importlib
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}
_REMEDY = "Install a version of the host that `atom doctor` accepts."


def locate(target: str) -> tuple[Any, str]:
    """The module or class that holds "module:attribute", and the name there."""
    module_name, _, path = target.partition(":")
    *parents, name = path.split(".")
    return functools.reduce(getattr, parents, importlib.import_module(module_name)), name


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of a function or method to `wrapper(original, ...)`. Doing it again changes nothing.

    The wrapper's parameters state what it relies on. After `original`, and `self` or `cls` under any name, they must
    be the target's first ones, by name and in order. It takes all the others through `*args` and `**kwargs`.
    """
    try:
        owner, name = locate(target)
        stored = inspect.getattr_static(owner, name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"ATOM cannot run in this host, which lacks {target} ({error}). {_REMEDY}") from error
    original = getattr(stored, "__func__", stored)
    if getattr(original, "atom_wrapper", None) is wrapper:
        return
    is_method = inspect.isclass(owner) and not isinstance(stored, staticmethod)
    if not _fits(wrapper, original, is_method):
        raise RuntimeError(
            f"ATOM cannot run in this host: {target} takes {_names(original)}, "
            f"but its patch expects {_names(wrapper)[1:]}. {_REMEDY}"
        )

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped.atom_wrapper = wrapper  # type: ignore[attr-defined]
    setattr(owner, name, type(stored)(wrapped) if isinstance(stored, classmethod | staticmethod) else wrapped)


def _names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _fits(wrapper: Callable[..., Any], original: Callable[..., Any], is_method: bool) -> bool:
    _, *ours = inspect.signature(wrapper).parameters.values()
    theirs = list(inspect.signature(original).parameters.values())
    our_positional = [parameter.name for parameter in ours if parameter.kind in _POSITIONAL]
    their_positional = [parameter.name for parameter in theirs if parameter.kind in _POSITIONAL]
    first = 1 if is_method else 0
    if our_positional[first:] != their_positional[first : len(our_positional)]:
        return False

    covered = set(their_positional[: len(our_positional)])
    our_keywords = {parameter.name for parameter in ours if parameter.kind is Parameter.KEYWORD_ONLY}
    their_others = {parameter.name for parameter in theirs} - covered
    if _VARIADIC.issubset(parameter.kind for parameter in ours):
        return our_keywords <= their_others
    return our_keywords == their_others
