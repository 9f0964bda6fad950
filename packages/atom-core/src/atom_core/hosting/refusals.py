"""The rows and the wording of each plugin's table of refusals.

A host's options are allowed by list, so that one which a later release adds is never silently ignored.
"""

import contextlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import torch

from atom_core.errors import CheckpointError, NoRoomError, UnsupportedError
from atom_core.runtime.cache import FP8_CACHE_NAMES

SEND_TOKENS = "Send text or token ids."
NO_LORA_ON_GPU = "On a GPU, ATOM does not support LoRA."


@dataclass(frozen=True)
class HostFeature:
    """Something that ATOM lacks, what to do instead, and the host's names for the ways to ask for it."""

    description: str
    remedy: str
    names: tuple[str, ...]

    def refusal(self, asked_by: str) -> str:
        """The message for one who asked through the option, field or call `asked_by`."""
        return unsupported(f"{self.description} ({asked_by})", self.remedy)


def unsupported(what: str, remedy: str) -> str:
    """The message of a refusal."""
    return f"ATOM does not support {what}. {remedy}"


def flags(names: Iterable[str]) -> str:
    """Options as a user types them."""
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def classified(features: Iterable[HostFeature], *others: Iterable[str]) -> frozenset[str]:
    """Every option that a plugin knows what to do with: those of its refused `features`, and of its other tables."""
    return frozenset(name for feature in features for name in feature.names).union(*others)


def refuse_unclassified(given: Iterable[str], known: Collection[str]) -> None:
    """`given` are the options that the user has set, and `known` is what `classified` returns."""
    if unknown := sorted(name for name in given if name not in known):
        raise UnsupportedError(
            f"ATOM does not know {flags(unknown)}, and cannot tell whether it would honour that. Start without it."
        )


def refuse_all(messages: Collection[str], separator: str) -> None:
    """Raises with every refusal at once, if there are any, so that one more start is enough."""
    if messages:
        raise UnsupportedError(separator.join(messages))


def cache_dtype_refusal(asked: str, model_dtype: torch.dtype, remedy: str) -> str | None:
    """A cache has the model's dtype or FP8. `asked` is a name of torch's or of the host's."""
    own = str(model_dtype).removeprefix("torch.")
    if asked in ("auto", own, *FP8_CACHE_NAMES) or (asked, own) == ("bf16", "bfloat16"):
        return None
    return unsupported(f"the cache dtype {asked} for a {own} model", remedy)


def unknown_speculation(asked: str, methods: Iterable[str]) -> UnsupportedError:
    """The refusal of a method of speculation. `methods` are the host's names for those that ATOM has."""
    return UnsupportedError(unsupported(f"speculative decoding with {asked}", f"Use {', '.join(methods)}."))


@contextlib.contextmanager
def naming_default_head(is_used: bool) -> Iterator[None]:
    """A head that nobody asked for may be why weights do not load, or why a cache does not fit."""
    try:
        yield
    except (CheckpointError, NoRoomError) as error:
        if not is_used:
            raise
        raise type(error)(f"{error} ATOM_DRAFTS=0 would leave out the checkpoint's MTP head.") from None
