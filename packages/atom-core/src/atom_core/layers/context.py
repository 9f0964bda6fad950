"""What the layers of one model share."""

from collections.abc import Hashable
from typing import Literal

import torch
from torch import Tensor, nn

from atom_core.kernels.interface import Kernels
from atom_core.parallel.groups import Groups, TokenBounds

Speculation = Literal["head", "host"] | None


class Context:
    def __init__(
        self,
        kernels: Kernels,
        device: torch.device,
        dtype: torch.dtype,
        max_tokens: int,
        groups: Groups,
        images: bool,
        speculation: Speculation,
    ) -> None:
        self.groups = groups
        self.images = images
        self.speculation = speculation
        self.bounds: TokenBounds | None = None
        """Set for the length of one forward pass, in a model that exchanges tokens."""
        self.kernels = kernels
        self.device = device
        self.dtype = dtype
        self.max_tokens = max_tokens
        self._buffers: dict[Hashable, Tensor] = {}
        self._views: dict[Hashable, tuple[int, Tensor]] = {}

    def buffer(self, role: str, tokens: int, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """[tokens, *shape], at an address that never changes. Every layer gets the same memory for the same role."""
        if tokens > self.max_tokens:
            raise ValueError(f"A step has {tokens} tokens, but the model was built for at most {self.max_tokens}.")
        key = (role, shape, dtype or self.dtype)
        if (last := self._views.get(key)) and last[0] == tokens:
            return last[1]
        if key not in self._buffers:
            with torch.inference_mode(False):
                self._buffers[key] = torch.empty(self.max_tokens, *shape, dtype=key[2], device=self.device)
        self._views[key] = tokens, self._buffers[key][:tokens]
        return self._views[key][1]

    def sum_over_tp(self, partial: Tensor) -> Tensor:
        """In place."""
        if self.groups.tp.size > 1:
            self.kernels.call(lambda: self.groups.tp.all_reduce(partial))
        return partial


def declare_weight(*shape: int) -> nn.Parameter:
    """A parameter with no memory. The load plan replaces it with the stored tensor, in its stored type."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
