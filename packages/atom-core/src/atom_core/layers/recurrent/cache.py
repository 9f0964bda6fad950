"""A recurrent layer's state, which the host allocates and owns."""

import math

import torch
from torch import Tensor

from atom_core.errors import UnsupportedError
from atom_core.layers.attention.cache import PagedCache
from atom_core.layers.context import Context
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan, Step


class StateCache(PagedCache):
    """A recurrent layer's state: for each of `shapes`, a float32 tensor of [slots, its size]."""

    def __init__(self, context: Context, *shapes: tuple[int, ...]) -> None:
        spec = CacheSpec("state", num_kv_heads=1, widths=tuple(map(math.prod, shapes)), dtype=torch.float32)
        super().__init__(context, query_heads=0, spec=spec)
        if context.groups.pcp.size > 1:
            raise UnsupportedError(
                "ATOM's PCP cannot divide a prompt that a recurrent layer must read in order. Use TP instead."
            )

    def new_plan(self, page_size: int) -> CachePlan:
        return self.context.kernels.state_plan(self.context.max_tokens, page_size, self.context.device)

    def bind(self, *tensors: Tensor) -> None:
        given = [(tuple(tensor.shape[1:]), tensor.dtype) for tensor in tensors]
        if given != [((width,), self.spec.dtype) for width in self.spec.widths]:
            raise ValueError(f"{self.name} needs {self.spec}, but got slots of {given}.")
        self.tensors = tensors

    def plan(self, step: Step) -> StatePlan:
        plan = step.plans[self.name]
        assert isinstance(plan, StatePlan)
        return plan
