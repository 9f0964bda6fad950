"""A host's options are allowed by list, so that one which a later release adds is never silently ignored."""

from collections.abc import Collection, Iterable

from atom_core.errors import UnsupportedError


def flags(names: Iterable[str]) -> str:
    """Options as a user types them."""
    return ", ".join(f"--{name.replace('_', '-')}" for name in names)


def refuse_unclassified(given: Iterable[str], classified: Collection[str]) -> None:
    """`given` are the options that the user has set, and `classified` all that the plugin knows what to do with."""
    if unknown := sorted(name for name in given if name not in classified):
        raise UnsupportedError(
            f"ATOM does not know {flags(unknown)}, and cannot tell whether it would honour that. Start without it."
        )
