"""Small steps of random tokens, with a real call's weights and shapes."""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from atom_core.kernels.checked.plan import SharedPlan
from atom_core.kernels.interface import Cached, DeltaGates
from atom_core.runtime.step import PagedBatch

# New and earlier tokens of each request. Some end a run of 128, and some have enough keys to be split.
STEPS = ([(1, 0), (1, 255), (1, 300)], [(21, 0), (1, 70), (19, 245)])
_WEIGHTS = ("weight", "bias", "sinks", "taps")


class Probe:
    """Two probes of the same call and step hold the same values."""

    def __init__(self, arguments: Mapping[str, Any], step: list[tuple[int, int]], experts: int = 0) -> None:
        self._given = arguments
        self._experts = experts
        self._device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
        self._random = torch.Generator().manual_seed(0)
        self._made: dict[str, Tensor] = {}
        compressed = arguments.get("older") or arguments.get("keys")
        selected = arguments.get("selected")
        self._ratio = _plan(compressed).page_size // compressed.rows.shape[1] if isinstance(compressed, Cached) else 1
        surplus = 0 if selected is None else selected.shape[1] * self._ratio
        self._step = [(new, old and old + surplus) for new, old in step]
        self._positions = [position for new, old in self._step for position in range(old, old + new)]
        self.arguments = [self._like(name, value) for name, value in arguments.items()]

    def results(self) -> list[Tensor]:
        """All that the op may have written. Choices are spread out, since their order is free."""
        made = dict(self._made)
        if "ids" in made and "logits" in made:
            ids = made.pop("ids").long()
            spread = torch.zeros_like(made["logits"], dtype=torch.float32)
            made["weights"] = spread.scatter_add(1, ids.clamp(0, spread.shape[1] - 1), made["weights"])
        if (selected := made.pop("selected", None)) is not None and "out" not in made:
            # In a coarse type, for its tolerance: rounding may tip a close choice.
            spread = torch.zeros(len(selected), max(self._positions) + 2, dtype=torch.bfloat16, device=self._device)
            made["selected"] = spread.scatter(1, (selected.long() + 1).clamp(0, spread.shape[1] - 1), 1)
        return [tensor for tensor in made.values() if tensor.is_floating_point()]

    def _like(self, name: str, value: Any) -> Any:
        if isinstance(value, SharedPlan):
            return self._planned(value)
        if isinstance(value, Cached):
            return Cached(self._noise(name, self._pages(_plan(value)), value.rows), self._planned(_plan(value)))
        if isinstance(value, DeltaGates):
            return value._replace(
                betas=self._like("betas", value.betas), time_steps=self._like("steps", value.time_steps)
            )
        if not isinstance(value, Tensor) or name in _WEIGHTS:
            return value
        special: Callable[[Tensor], Tensor] | None = {
            "ids": self._ids,
            "selected": self._selected,
            "runs": self._runs,
        }.get(name)
        if special:
            self._made[name] = special(value).to(self._device, value.dtype)
            return self._made[name]
        plan = self._given.get("plan") or getattr(self._given.get("values"), "plan", None)
        return self._noise(name, self._pages(plan) if plan and value.ndim == 4 else len(self._positions), value)

    def _noise(self, name: str, count: int, like: Tensor) -> Tensor:
        count = 4 if name in ("history", "memory") else count
        self._made[name] = torch.randn(count, *like.shape[1:], generator=self._random).to(self._device, like.dtype)
        return self._made[name]

    def _pages(self, plan: SharedPlan) -> int:
        return len(self._step) * (max(self._positions) // plan.page_size + 1)

    def _planned(self, plan: SharedPlan) -> SharedPlan:
        size = plan.page_size
        twin = plan.twin()
        table = torch.arange(self._pages(plan)).flip(0).view(-1, len(self._step)).T.contiguous()
        counts = torch.tensor([new for new, _ in self._step])
        positions = torch.tensor(self._positions)
        slots = table[torch.repeat_interleave(counts), positions // size] * size + positions % size
        starts = torch.tensor([0, *accumulate(counts.tolist())])
        lengths = torch.tensor(list(map(sum, self._step)))
        twin.update(PagedBatch(*(part.to(self._device) for part in (starts, lengths, table, slots))))
        return twin

    def _ids(self, like: Tensor) -> Tensor:
        experts = self._experts or self._given["logits"].shape[1]
        return torch.rand(len(self._positions), experts, generator=self._random).topk(like.shape[1]).indices

    def _selected(self, like: Tensor) -> Tensor:
        selected = torch.full((len(self._positions), like.shape[1]), -1)
        for row, position in zip(selected, self._positions, strict=True):
            chosen = torch.randperm((position + 1) // self._ratio, generator=self._random)[: len(row)]
            row[: len(chosen)] = chosen.sort().values
        return selected

    def _runs(self, like: Tensor) -> Tensor:
        """One request is new, one goes on in place, and one moves."""
        counts = [new for new, _ in self._step]
        slots = [(-1, 0), (1, 1), (2, 3)]
        return torch.tensor([[sum(counts[:i]), counts[i], *slots[i]] for i in range(3)])


def _plan(cached: Cached) -> SharedPlan:
    assert isinstance(cached.plan, SharedPlan)
    return cached.plan
