"""Changes a host where it has no extension point. A patch is data, and is essential or optional."""

import functools
import importlib
import inspect
import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from atom_core.errors import IncompatibleHostError

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD}


class MovedError(Exception):
    """A patch's target is gone, or has another signature."""


def locate(target: str) -> tuple[Any, str]:
    """The module or class that holds "module:attribute", and the name there."""
    module_name, _, path = target.partition(":")
    *parents, name = path.split(".")
    return functools.reduce(getattr, parents, importlib.import_module(module_name)), name


def find(target: str) -> Any:
    """What "module:attribute" names, as it is stored."""
    try:
        return inspect.getattr_static(*locate(target))
    except (ImportError, AttributeError) as error:
        raise MovedError(f"{target} is gone ({error})") from error


def exists(target: str) -> bool:
    """Whether the host has "module:attribute". Ask this, and never the host's version."""
    try:
        find(target)
    except MovedError:
        return False
    return True


def wrap(target: str, wrapper: Callable[..., Any]) -> None:
    """Send calls of a function or method to `wrapper(original, ...)`. Doing it again changes nothing.

    The wrapper's parameters state what it relies on. After `original`, and `self` or `cls` under any name, they must
    be the target's first ones, by name and in order. It takes all the others through `*args` and `**kwargs`.
    """
    stored = find(target)
    owner, name = locate(target)
    original = getattr(stored, "__func__", stored)
    wrappers = getattr(original, "atom_wrappers", ())
    if wrapper in wrappers:
        return
    is_method = inspect.isclass(owner) and not isinstance(stored, staticmethod)
    if not _fits(wrapper, original, is_method):
        raise MovedError(f"{target} takes {_names(original)}, but its patch expects {_names(wrapper)[1:]}")

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    wrapped.atom_wrappers = (*wrappers, wrapper)  # type: ignore[attr-defined]
    setattr(owner, name, type(stored)(wrapped) if isinstance(stored, classmethod | staticmethod) else wrapped)


def assign(target: str, value: Any) -> None:
    """Give a constant or a flag of the host's another value."""
    find(target)
    setattr(*locate(target), value)


@dataclass(frozen=True)
class Patch:
    """One change to a host."""

    target: str
    """As "module:attribute"."""
    change: Any
    """What `install` takes after the target. For `wrap`, that is the wrapper."""
    reason: str
    """What it does for the user, worded to follow "it", as in "checks each request"."""
    essential: bool = True
    """Without an essential patch, an answer could be wrong or one request could harm another."""
    install: Callable[[str, Any], None] = wrap


def apply(patches: Iterable[Patch], logger: logging.Logger) -> None:
    """Installs them in order. An optional one that does not fit is a warning, and any other stops the start."""
    missing = []
    for patch in patches:
        try:
            patch.install(patch.target, patch.change)
        except MovedError as error:
            if patch.essential:
                missing.append(f"{error}, and ATOM needs that patch: it {patch.reason}.")
            else:
                logger.warning("ATOM goes on without the patch that %s, because %s.", patch.reason, error)
    if missing:
        raise IncompatibleHostError(" ".join(missing))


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
