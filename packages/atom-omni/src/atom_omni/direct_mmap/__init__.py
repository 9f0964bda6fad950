"""Lets omni use a transformer's weights straight from the file, where an adapter vouches for its custom loaders."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor, nn

ENTRY_POINT_GROUP = "atom.direct_mmap"


@dataclass(frozen=True)
class Policy:
    """How one tensor gets from the file to the model."""

    bypass_loader: bool = False
    """Whether the tensor's own weight loader may be left out."""
    transform: Callable[[Tensor], Tensor] | None = None
    """From the stored tensor to the runtime one. It must also work on the meta device."""


@dataclass(frozen=True)
class Adapter:
    """Vouches for the tensors of one class of transformer."""

    module: str
    """The class, as "module:Class", that a pipeline must contain. It is not imported."""
    policy: Callable[[nn.Module, str, Tensor], Policy | None]
    """Takes the pipeline, a runtime tensor's name and the tensor."""
