"""Finds one layer's routed experts, however a checkpoint lays them out."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from atom_core.checkpoint.claims import Claims, Fetch, Shape
from atom_core.checkpoint.formats.stored_matrix import StoredMatrix
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.checkpoint.matrices import claim_matrix, stored_name
from atom_core.checkpoint.safetensors import StoredTensor


class LazyExpert(NamedTuple):
    """An expert's projections, before they are sharded."""

    gate: LazyMatrix
    up: LazyMatrix
    down: LazyMatrix


BindExperts = Callable[[Fetch], list[LazyExpert]]
Stacks = Literal["outputs first", "inputs first", "either"]
"""How the matrices lie in a 3-D tensor of floats."""


@dataclass(frozen=True)
class ExpertLayout:
    """The sizes of a layer's experts, and the order of the rows of a fused gate and up projection."""

    num_experts: int
    hidden_size: int
    intermediate_size: int
    gpt_oss: bool
    """Biases, and gate and up in alternate rows. Otherwise the gate comes first."""
    stacks: Stacks = "outputs first"
    has_gate: bool = True
    """Without one, the up projection takes the place of the fused one."""

    @property
    def gate_up_name(self) -> str:
        return "gate_up_proj" if self.has_gate else "up_proj"

    @property
    def gate_up_shape(self) -> Shape:
        return (2 if self.has_gate else 1) * self.intermediate_size, self.hidden_size

    @property
    def down_shape(self) -> Shape:
        return self.hidden_size, self.intermediate_size

    def split(self, gate_ups: Sequence[LazyMatrix], downs: Sequence[LazyMatrix]) -> list[LazyExpert]:
        """Experts, as views of their fused projections."""
        return [self._split_one(gate_up, down) for gate_up, down in zip(gate_ups, downs, strict=True)]

    def _split_one(self, gate_up: LazyMatrix, down: LazyMatrix) -> LazyExpert:
        if not self.has_gate:
            return LazyExpert(gate=gate_up, up=gate_up, down=down)
        half = self.intermediate_size
        if self.gpt_oss:
            return LazyExpert(gate=gate_up.rows(0, 2 * half, step=2), up=gate_up.rows(1, 2 * half, step=2), down=down)
        return LazyExpert(gate=gate_up.rows(0, half), up=gate_up.rows(half, 2 * half), down=down)


def claim_experts(claims: Claims, path: str, layout: ExpertLayout) -> BindExperts:
    """Takes the tensors of the experts at `path`, and returns what makes them into matrices."""
    if stored_name(claims, f"{path}.0.{layout.gate_up_name}.weight"):
        return _claim_each_fused(claims, path, layout)
    usually_stacked = layout.gpt_oss and not stored_name(claims, f"{path}.0.gate_proj.weight")
    if usually_stacked or stored_name(claims, f"{path}.gate_up_proj") or stored_name(claims, f"{path}.down_proj"):
        return _claim_stacks(claims, path, layout)
    return (_claim_each if layout.has_gate else _claim_each_fused)(claims, path, layout)


def _claim_stacks(claims: Claims, path: str, layout: ExpertLayout) -> BindExperts:
    """Two 3-D tensors hold all experts."""
    transposed = are_transposed(claims.stored, path, layout)

    def claim_stack(stem: str, shape: Shape) -> StoredMatrix:
        bias = f"{stem}_bias" if layout.gpt_oss else None
        return claim_matrix(claims, stem, (layout.num_experts, *shape), bias, transposed)

    gate_up = claim_stack(f"{path}.{layout.gate_up_name}", layout.gate_up_shape)
    down = claim_stack(f"{path}.down_proj", layout.down_shape)
    claims.shard_checks[path] = down.check_shard
    return lambda fetch: layout.split(gate_up.bind(fetch), down.bind(fetch))


def are_transposed(tensors: Mapping[str, StoredTensor], path: str, layout: ExpertLayout) -> bool:
    """Whether the stacks of the experts at `path` are stored with their inputs first."""
    if layout.stacks != "either":
        return layout.stacks == "inputs first"
    # The two stacks cannot both be square.
    down_is_square = layout.hidden_size == layout.intermediate_size
    stored = tensors.get(f"{path}.gate_up_proj" if down_is_square else f"{path}.down_proj")
    shape = layout.gate_up_shape if down_is_square else layout.down_shape
    return stored is not None and stored.shape[1:] == shape[::-1]


def _claim_each_fused(claims: Claims, path: str, layout: ExpertLayout) -> BindExperts:
    """Two linear layers for each expert, as when Quark cuts GPT-OSS's stacks. They are never transposed."""
    claim_linear = functools.partial(_claim_linear, claims, layout)
    experts = range(layout.num_experts)
    gate_ups = [claim_linear(f"{path}.{expert}.{layout.gate_up_name}", layout.gate_up_shape) for expert in experts]
    downs = [claim_linear(f"{path}.{expert}.down_proj", layout.down_shape) for expert in experts]
    claims.shard_checks[path] = downs[0].check_shard
    return lambda fetch: layout.split(_bind_each(gate_ups, fetch), _bind_each(downs, fetch))


def _claim_each(claims: Claims, path: str, layout: ExpertLayout) -> BindExperts:
    """Three linear layers for each expert."""
    up_shape = (layout.intermediate_size, layout.hidden_size)
    shapes = {"gate": up_shape, "up": up_shape, "down": layout.down_shape}
    stored = [
        [_claim_linear(claims, layout, f"{path}.{expert}.{part}_proj", shape) for part, shape in shapes.items()]
        for expert in range(layout.num_experts)
    ]
    *_, first_down = stored[0]
    claims.shard_checks[path] = first_down.check_shard
    return lambda fetch: [LazyExpert(*_bind_each(projections, fetch)) for projections in stored]


def _claim_linear(claims: Claims, layout: ExpertLayout, module: str, shape: Shape) -> StoredMatrix:
    return claim_matrix(claims, f"{module}.weight", shape, f"{module}.bias" if layout.gpt_oss else None)


def _bind_each(stored: Sequence[StoredMatrix], fetch: Fetch) -> list[LazyMatrix]:
    return [matrix for one in stored for matrix in one.bind(fetch)]
