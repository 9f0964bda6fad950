"""Small steps of random tokens, with a real call's weights and shapes.

An argument's role is told from its name in the interface, so a new op with a table or a state needs a rule here.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.arguments import Cached, DeltaGates
from atom_core.kernels.checked.plan import SharedPlan
from atom_core.kernels.triton.moe import FEW_PAIRS_PER_EXPERT
from atom_core.kernels.triton.plan import FEW_TOKENS
from atom_core.runtime.state import NO_SLOT, SegmentColumn
from atom_core.runtime.step import PagedBatch


class ProbeRequest(NamedTuple):
    """A request's tokens in the step, and before it."""

    num_new: int
    num_cached: int
    is_poisoned: bool = False
    """Whether its last token has NaN in the cache. In a step with such a request, so has every unused slot."""


ProbeStep = tuple[ProbeRequest, ...]

# Decode, then prefill. Some requests end a block of 128 tokens, and some have enough keys to be split.
# MLA expands the first prompt and the last.
STEPS: tuple[ProbeStep, ...] = (
    (ProbeRequest(1, 0), ProbeRequest(1, 255), ProbeRequest(1, 300)),
    (ProbeRequest(21, 0), ProbeRequest(1, 70), ProbeRequest(33, 231)),
)
TIMED_STEPS: tuple[ProbeStep, ProbeStep] = ((ProbeRequest(1, 1023),) * FEW_TOKENS, (ProbeRequest(2048, 0),))
"""Decode and prefill, at sizes that a server meets."""
POISONED_STEPS: tuple[ProbeStep, ...] = (
    (ProbeRequest(1, 0), ProbeRequest(1, 20, is_poisoned=True), ProbeRequest(1, 140)),
    (
        ProbeRequest(21, 0, is_poisoned=True),
        ProbeRequest(1, 70),
        ProbeRequest(5, 40, is_poisoned=True),
        ProbeRequest(9, 0),
    ),
)
"""A NaN must reach neither another request nor, since the prefix cache shares them, the earlier tokens of its own."""
_WEIGHTS = ("weight", "bias", "sinks", "filters")
_STATES = ("conv_state", "recurrent_state")


def expert_steps(num_experts: int, top_k: int) -> tuple[ProbeStep, ...]:
    """`STEPS`, with a prompt that is long enough for the experts' tiles of many tokens."""
    decode, prefill = STEPS
    return decode, (*prefill, ProbeRequest(FEW_PAIRS_PER_EXPERT * num_experts // top_k, 0))


class Probe:
    """A call's `arguments`, made anew for a step. Two probes of the same call and step hold the same values."""

    def __init__(self, arguments: Mapping[str, Any], step: ProbeStep, num_experts: int = 0) -> None:
        self._given = arguments
        self._num_experts = num_experts
        self._device = next(value.device for value in arguments.values() if isinstance(value, Tensor))
        self._random = torch.Generator().manual_seed(0)
        self._random_on_device = torch.Generator(self._device).manual_seed(1)
        self._tensors: dict[str, Tensor] = {}

        cached = arguments.get("compressed") or arguments.get("keys")
        self._tokens_per_row = _plan_of(cached).page_size // cached.rows.shape[1] if isinstance(cached, Cached) else 1
        # A request with a context gets more rows than the indexer keeps, so that there is a choice.
        topk_indices = arguments.get("topk_indices")
        surplus = 0 if topk_indices is None else topk_indices.shape[1] * self._tokens_per_row
        self._step = [one._replace(num_cached=one.num_cached + surplus) if one.num_cached else one for one in step]
        self._positions = [request.num_cached + index for request in self._step for index in range(request.num_new)]
        self._query_starts = [0, *accumulate(request.num_new for request in self._step)]
        self.arguments = [self._like(name, value) for name, value in arguments.items()]

    def results(self) -> list[Tensor]:
        """All that the op may have written. Choices are scattered into dense rows, since their order is free."""
        tensors = dict(self._tensors)
        is_route = "topk_ids" in tensors and "logits" in tensors
        if is_route:
            dense = torch.zeros_like(tensors["logits"], dtype=torch.float32)
            columns = tensors["topk_ids"].long().clamp(0, dense.shape[1] - 1)
            tensors["topk_weights"] = dense.scatter_add(1, columns, tensors["topk_weights"])
        is_indexer = "topk_indices" in tensors and "out" not in tensors
        if is_indexer:
            topk_indices = tensors.pop("topk_indices")
            # In a coarse type, for its tolerance: rounding may tip a close choice. Column 0 takes the -1s.
            dense = torch.zeros(len(topk_indices), max(self._positions) + 2, dtype=torch.bfloat16, device=self._device)
            columns = (topk_indices.long() + 1).clamp(0, dense.shape[1] - 1)
            tensors["topk_indices"] = dense.scatter(1, columns, 1)
        return [tensor for tensor in tensors.values() if tensor.is_floating_point()]

    def _like(self, name: str, value: Any) -> Any:
        """What stands for one argument of the real call."""
        if isinstance(value, SharedPlan):
            return self._planned(value)
        if isinstance(value, Cached):
            plan = _plan_of(value)
            return Cached(self._cache(name, plan, value.rows), self._planned(plan))
        if isinstance(value, DeltaGates):
            betas = self._like("betas", value.betas)
            time_steps = self._like("time_steps", value.time_steps)
            return value._replace(betas=betas, time_steps=time_steps)
        if not isinstance(value, Tensor) or name in _WEIGHTS:
            return value

        tables: dict[str, Callable[[Tensor], Tensor]] = {
            "topk_ids": self._topk_ids,
            "topk_indices": self._topk_indices,
            "segments": self._segments,
        }
        if name in tables:
            self._tensors[name] = tables[name](value).to(self._device, value.dtype)
            return self._tensors[name]
        if name in _STATES:
            return self._state(name, value)
        cache_plan = self._given.get("plan") or getattr(self._given.get("values"), "plan", None)
        if cache_plan and value.ndim == 4:
            return self._cache(name, cache_plan, value)
        return self._noise(name, len(self._positions), value)

    def _noise(self, name: str, length: int, like: Tensor) -> Tensor:
        noise = torch.randn(length, *like.shape[1:], generator=self._random_on_device, device=self._device)
        self._tensors[name] = noise.to(like.dtype)
        return self._tensors[name]

    def _cache(self, name: str, plan: SharedPlan, like: Tensor) -> Tensor:
        rows = self._noise(name, self._num_pages(plan), like)
        if any(request.is_poisoned for request in self._step):
            rows = rows.float().where(self._sound_slots(plan)[..., None, None], torch.nan).to(like.dtype)
        self._tensors[name] = _laid_out_as(like, rows)
        return self._tensors[name]

    def _sound_slots(self, plan: SharedPlan) -> Tensor:
        """[pages, page_size]. Those that are in use, but for the last of each poisoned request."""
        is_sound = torch.zeros(self._num_pages(plan), plan.page_size, dtype=torch.bool)
        for request, pages in zip(self._step, self._page_table(plan), strict=True):
            positions = torch.arange(request.num_cached + request.num_new - request.is_poisoned)
            is_sound[pages[positions // plan.page_size], positions % plan.page_size] = True
        return is_sound.to(self._device)

    def _state(self, name: str, like: Tensor) -> Tensor:
        num_slots = len(self._step) + 1
        if like.stride(-1) == 1:
            return self._noise(name, num_slots, like)
        return self._noise(name, num_slots, like.mT).mT

    def _num_pages(self, plan: SharedPlan) -> int:
        pages_per_request = max(self._positions) // plan.page_size + 1
        return len(self._step) * pages_per_request

    def _page_table(self, plan: SharedPlan) -> Tensor:
        """No request's pages are consecutive."""
        return torch.arange(self._num_pages(plan)).flip(0).view(-1, len(self._step)).T.contiguous()

    def _planned(self, plan: SharedPlan) -> SharedPlan:
        """A new plan like this one, updated for this step."""
        page_size = plan.page_size
        page_table = self._page_table(plan)
        query_starts = torch.tensor(self._query_starts)
        context_lens = torch.tensor([request.num_cached + request.num_new for request in self._step])
        request_ids = torch.repeat_interleave(query_starts.diff())
        positions = torch.tensor(self._positions)
        slots = page_table[request_ids, positions // page_size] * page_size + positions % page_size
        batch = PagedBatch(
            query_starts=query_starts.to(self._device),
            context_lens=context_lens.to(self._device),
            page_table=page_table.to(self._device),
            slots=slots.to(self._device),
        )
        probe_plan = plan.new_alike()
        probe_plan.update(batch)
        return probe_plan

    def _topk_ids(self, like: Tensor) -> Tensor:
        num_experts = self._num_experts or self._given["logits"].shape[1]
        return torch.rand(len(self._positions), num_experts, generator=self._random).topk(like.shape[1]).indices

    def _topk_indices(self, like: Tensor) -> Tensor:
        topk_indices = torch.full((len(self._positions), like.shape[1]), -1)
        for row, position in zip(topk_indices, self._positions, strict=True):
            chosen = torch.randperm((position + 1) // self._tokens_per_row, generator=self._random)[: len(row)]
            row[: len(chosen)] = chosen.sort().values
        return topk_indices

    def _segments(self, like: Tensor) -> Tensor:
        query_starts = torch.tensor(self._query_starts)
        segments = torch.empty(len(self._step), len(SegmentColumn), dtype=torch.int64)
        segments[:, SegmentColumn.FIRST_TOKEN] = query_starts[:-1]
        segments[:, SegmentColumn.NUM_TOKENS] = query_starts.diff()
        # The first request is new, the last one moves, and the others go on in place.
        segments[:, SegmentColumn.READ_SLOT] = segments[:, SegmentColumn.WRITE_SLOT] = torch.arange(len(self._step))
        segments[0, SegmentColumn.READ_SLOT] = NO_SLOT
        segments[-1, SegmentColumn.WRITE_SLOT] += 1
        # A library's time depends on the empty rows that follow.
        num_empty = max(0, min(len(like), len(self._positions)) - len(segments))
        return torch.cat([segments, segments.new_zeros(num_empty, len(SegmentColumn))])


def _laid_out_as(cache: Tensor, values: Tensor) -> Tensor:
    """In a cache's type, with its order of axes and its gap after each row, since hosts hand over strided views."""
    *axes, width = values.shape
    order = sorted(range(len(axes)), key=cache.stride, reverse=True)
    row_stride = min((cache.stride(axis) for axis in order[1:] if axes[axis] > 1), default=width)
    whole = cache.new_zeros(*(axes[axis] for axis in order), max(width, row_stride))
    return whole.movedim(tuple(range(len(axes))), order)[..., :width].copy_(values)


def _plan_of(cached: Cached) -> SharedPlan:
    assert isinstance(cached.plan, SharedPlan)
    return cached.plan
