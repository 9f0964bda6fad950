"""An adapter's factors for routed experts, in each of the ways that PEFT has saved them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.checkpoint.experts import ExpertLayout
from atom_core.checkpoint.peft import MERGE, StoredLayer, StoredLora
from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.errors import UnsupportedError, cannot_load
from atom_core.layers.moe.experts import Experts
from atom_core.layers.moe.layer import MoE
from atom_core.runtime.lora import Factors

View = Callable[[StoredTensor], Tensor]


class PlannedExperts(NamedTuple):
    """Two factors, for one projection of one expert or of all."""

    lora_a: StoredTensor
    lora_b: StoredTensor
    scale: float
    part: str
    """gate, up, gate_up or down."""
    expert: int | None = None
    is_transposed: bool = False
    """Whether PEFT took the projection's outputs for its inputs."""


def plan_experts(
    lora: StoredLora, moe: MoE, parts: Sequence[tuple[StoredLayer, str | None, int]]
) -> list[PlannedExperts]:
    """Each of `parts` has the projection and the expert that its name gives. A stack's name gives none."""
    if moe.exchange:
        raise UnsupportedError(
            f"ATOM does not adapt {parts[0][0].name:.200} while DP ranks send tokens to one another's experts. "
            "Use TP instead."
        )
    layout = moe.experts.layout
    planned = []
    for stored, part, expert in parts:
        if not (stored.lora_a and stored.lora_b and stored.has_only_factors):
            raise cannot_load(f"its adapter has DoRA or whole weights for the experts {stored.name:.200}", MERGE)
        if not layout.has_gate and part not in ("up", "down"):  # the shape of a stack would not tell which it is
            raise cannot_load(f"its adapter changes {stored.name:.200}, which is not one expert's projection", MERGE)
        shape = (stored.lora_b.shape[0], stored.lora_a.shape[1])
        rank = stored.lora_a.shape[0]
        if part and shape == _shapes(layout)[part] and expert < layout.num_experts:
            planned.append(PlannedExperts(stored.lora_a, stored.lora_b, lora.scale_of(stored.name, rank), part, expert))
        elif not part and (stack := _stack_of_shape(layout, shape)):
            parameter = f"{stored.name.replace('.base_layer', '')}.{stack}_proj"
            scale = lora.scale_of(parameter, rank / layout.num_experts)
            is_transposed = shape != _shapes(layout)[stack]
            planned.append(PlannedExperts(stored.lora_a, stored.lora_b, scale, stack, is_transposed=is_transposed))
        else:
            raise cannot_load(
                f"its adapter makes {stored.name:.200} a matrix of {list(shape)}, which this model's experts lack",
                "Serve it on the model that it was trained on.",
            )
    are_stacks = {one.expert is None for one in planned}
    if len(are_stacks) > 1 or len({(one.part, one.expert) for one in planned}) < len(planned):
        raise cannot_load(f"its adapter changes {parts[0][0].name:.200} twice", "Save the adapter again.")
    return _with_squares_oriented(layout, planned)


def load_experts(experts: Experts, planned: Sequence[PlannedExperts], view: View) -> list[Factors]:
    """Stacks of this rank's experts and channels."""
    layout = experts.layout
    dtype = experts.context.dtype
    channels = torch.tensor(experts.columns)
    gate_up = [2 * channels, 2 * channels + 1] if layout.gpt_oss else [channels, channels + layout.intermediate_size]
    first_outputs = {"gate_up": 0, "gate": 0, "up": len(channels), "down": 2 * len(channels)}
    loaded = []
    for part, first_output in first_outputs.items():
        if not (own := [one for one in planned if one.part == part]):
            continue
        down, up, scale = _unflattened(experts, own[0], view) if own[0].expert is None else _stacked(experts, own, view)
        if part == "down":
            down = down[..., channels]
        else:
            up = up[..., torch.cat(gate_up) if part == "gate_up" else channels]
        down, up = (torch.empty(factor.shape, dtype=dtype).copy_(factor) for factor in (down, up))
        loaded.append(Factors(down, up, scale, first_output))
    return loaded


def _shapes(layout: ExpertLayout) -> dict[str, Sequence[int]]:
    half = (layout.intermediate_size, layout.hidden_size)
    return {"gate": half, "up": half, "gate_up": layout.gate_up_shape, "down": layout.down_shape}


def _stack_of_shape(layout: ExpertLayout, shape: Sequence[int]) -> str | None:
    """PEFT's names tell only how deeply it has wrapped the module, and not for which parameter."""
    return next((part for part in ("gate_up", "down") if sorted(_shapes(layout)[part]) == sorted(shape)), None)


def _with_squares_oriented(layout: ExpertLayout, planned: list[PlannedExperts]) -> list[PlannedExperts]:
    """A square stack lies as the other does. Alone, it lies as PEFT has it today, which is transposed for Llama 4."""
    if planned[0].expert is not None:
        return planned
    oblong = (one.is_transposed for one in planned if one.lora_a.shape[1] != one.lora_b.shape[0])
    is_transposed = next(oblong, layout.stacks == "inputs first" and not layout.gpt_oss)
    return [
        one._replace(is_transposed=is_transposed) if one.lora_a.shape[1] == one.lora_b.shape[0] else one
        for one in planned
    ]


def _unflattened(experts: Experts, planned: PlannedExperts, view: View) -> tuple[Tensor, Tensor, float]:
    """Each factor as [local experts, rank, features], and their scale."""
    local = slice(experts.local_experts.start, experts.local_experts.stop)
    lora_a = view(planned.lora_a).unflatten(0, (experts.num_experts, -1))[local]
    lora_b = view(planned.lora_b).unflatten(1, (-1, experts.num_experts)).permute(2, 1, 0)[local]
    return (lora_b, lora_a, planned.scale) if planned.is_transposed else (lora_a, lora_b, planned.scale)


def _stacked(experts: Experts, planned: Sequence[PlannedExperts], view: View) -> tuple[Tensor, Tensor, float]:
    """As `_unflattened`. Zeros fill in for the experts that have a lower rank, or no factors."""
    local = experts.local_experts
    rank = max(one.lora_a.shape[0] for one in planned)
    out_features, in_features = _shapes(experts.layout)[planned[0].part]
    down = torch.zeros(len(local), rank, in_features, dtype=torch.float32)
    up = torch.zeros(len(local), rank, out_features, dtype=torch.float32)
    for one in planned:
        if one.expert is not None and one.expert in local:
            own = (one.expert - local.start, slice(one.lora_a.shape[0]))
            down[own] = view(one.lora_a)
            up[own] = view(one.lora_b).T.float() * one.scale
    return down, up, 1.0
