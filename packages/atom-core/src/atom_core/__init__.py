"""LLM definitions and kernels that run unchanged inside several serving engines."""

from typing import TYPE_CHECKING

from atom_core.errors import CheckpointError

if TYPE_CHECKING:
    from atom_core.standalone.runner import Runner

__all__ = ["CheckpointError", "Runner"]


def __getattr__(name: str) -> object:
    # Hosts import this package merely to look at it, so torch waits until it is needed.
    if name == "Runner":
        from atom_core.standalone.runner import Runner

        return Runner
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
