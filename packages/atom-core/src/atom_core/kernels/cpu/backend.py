import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import torch
from torch import Tensor

from atom_core.errors import UnavailableError
from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.torch_watch import TorchWatch
from atom_core.kernels.interface import Cached, DeltaGates, HyperConnectionWeights, Kernels, LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing, Scoring
from atom_core.machine import usable_cores
from atom_core.runtime.step import CachePlan, PagedBatch

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class CpuPlan(CachePlan):
    handle: native.Handle

    def update(self, batch: PagedBatch) -> None:
        self.handle.library.call(
            "update_plan", self.handle, batch.query_starts, batch.context_lens, batch.page_table, batch.slots
        )


class CpuLatentPlan(CpuPlan):
    pass


@dataclass(eq=False)
class CpuExperts(ExpertTable):
    handle: native.Handle


class CpuKernels(Kernels):
    """Takes every shape and float dtype. The thread count is its own, since hosts lower torch's while serving."""

    name = "cpu"

    def __init__(self, device: torch.device, isa: str | None = None, threads: int | None = None) -> None:
        if device.type != "cpu":
            raise UnavailableError(f"the CPU kernels do not run on {device}")
        runnable = native.runnable_isas()
        self.isa = isa or runnable[0]
        if self.isa not in runnable:
            raise UnavailableError(f"this CPU does not run {isa}, only {' and '.join(runnable)}")
        self.threads = threads or usable_cores()
        self._library = native.library(self.isa)
        self._recorded: list[native.Handle | Callable[[], object]] | None = None
        self._watch = TorchWatch()  # type: ignore[no-untyped-call]

    def describe(self) -> str:
        return f"{self.name} ({self.isa}, {self.threads} threads)"

    def record(self, ops: Callable[[], object]) -> Callable[[], None] | None:
        recorded = self._recorded = []
        try:
            self._watch.computed = None
            with self._watch as watch:
                ops()
        finally:
            self._recorded = None
        if watch.computed is not None:
            logger.warning(
                "Steps of this model cannot be replayed, and run slower, because it calls %s.", watch.computed
            )
            return None
        actions: list[Callable[[], object]] = []
        for is_native, run in itertools.groupby(recorded, lambda item: isinstance(item, native.Handle)):
            items: list[Any] = list(run)
            actions += (
                [functools.partial(self._library.run, native.Program(items), self.threads)] if is_native else items
            )

        def replay() -> None:
            for action in actions:
                action()

        return replay

    def call(self, action: Callable[[], object]) -> None:
        recorded = self._recorded
        computed = self._watch.computed
        self._recorded = None
        try:
            action()
        finally:
            self._recorded = recorded
            self._watch.computed = computed
        if recorded is not None:
            recorded.append(action)

    def embed(self, out: Tensor, table: Tensor, ids: Tensor) -> None:
        self._run("embed", out, table, ids)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        self._run("linear", out, x, list(matrices))

    def quantize(self, values: Tensor, scales: Tensor, weight: Tensor, bits: int) -> None:
        self._run("quantize", values, scales, weight, bits)

    def rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
        x_scale: float = 1.0,
    ) -> None:
        self._run(
            "rms_norm", _with_heads(out), _with_heads(x), weight, float(epsilon), _with_heads(residual), float(x_scale)
        )

    def rope_angles(self, out: Tensor, positions: Tensor, frequencies: Tensor, scale: float) -> None:
        self._run("rope_angles", out, positions, frequencies, float(scale))

    def rope(self, x: Tensor, angles: Tensor, interleaved: bool = False) -> None:
        self._run("rope", x, angles, interleaved)

    def gated_silu(self, out: Tensor, gate: Tensor, up: Tensor, limit: float = math.inf) -> None:
        self._run("gated_silu", *map(_with_heads, (out, gate, up)), float(limit))

    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        handle = self._library.create("attention_plan", query_heads, kv_heads, page_size, window or 0, self.threads)
        return CpuPlan(handle)

    def write_cache(self, cache: Tensor, rows: Tensor, plan: CachePlan) -> None:
        self._run("write_cache", cache, rows, self._handle(plan, CpuPlan, CpuLatentPlan))

    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: CachePlan,
        scale: float,
        sinks: Tensor | None = None,
    ) -> None:
        self._run("attention", out, queries, keys, values, self._handle(plan, CpuPlan), float(scale), sinks)

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        self._run("full_attention", out, queries, keys[None], values[None], float(scale))

    def latent_plan(self, shape: LatentShape, page_size: int, selects: int = 0) -> CachePlan:
        return CpuLatentPlan(self._library.create("latent_plan", *shape, page_size, selects, self.threads))

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        up: Matrix,
        plan: CachePlan,
        scale: float,
        selected: Tensor | None = None,
    ) -> None:
        self._run(
            "latent_attention", out, queries, cache, [up], self._handle(plan, CpuLatentPlan), float(scale), selected
        )

    def route(self, ids: Tensor, weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing) -> None:
        options = (
            routing.num_groups,
            routing.topk_groups,
            routing.best_per_group,
            routing.renormalize,
            routing.preset,
            float(routing.scale),
        )
        self._run("route", ids, weights, logits, bias, get_args(Scoring).index(routing.scoring), *options)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        return CpuExperts(
            self._library.create("expert_table", [part for expert in experts for part in expert], expert_map)
        )

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> None:
        options = (float(activation.alpha), float(activation.limit), float(activation.up_offset))
        self._run("moe", out, x, ids, weights, self._handle(experts, CpuExperts), *options, shared)

    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        self._run("layer_norm", _with_heads(out), _with_heads(x), weight, bias, float(epsilon))

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._run("sigmoid_gate", _with_heads(x), _with_heads(gate))

    def indexer_topk(self, selected: Tensor, queries: Tensor, weights: Tensor, keys: Cached) -> None:
        self._run("indexer_topk", selected, queries, weights, *self._cached(keys))

    def shared_key_attention(
        self,
        out: Tensor,
        queries: Tensor,
        recent: Cached,
        window: int,
        older: Cached | None,
        selected: Tensor | None,
        scale: float,
        sinks: Tensor | None,
    ) -> None:
        others = self._cached(older) if older else (None, 0)
        self._run(
            "shared_key_attention", out, queries, *self._cached(recent), window, *others, selected, float(scale), sinks
        )

    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        rows, plan = self._cached(values)
        self._run("compress_tokens", out, rows, gates, plan, bias)

    def causal_conv(self, x: Tensor, taps: Tensor, history: Tensor, runs: Tensor) -> None:
        self._run("causal_conv", x, taps, history, runs)

    def delta_rule(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: DeltaGates,
        memory: Tensor,
        runs: Tensor,
    ) -> None:
        self._run("delta_rule", out, queries, keys, values, *gates, memory, runs)

    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, streams: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        self._run("hc_pre", out, mixing, streams, logits, *weights)

    def hc_post(self, streams: Tensor, update: Tensor, mixing: Tensor) -> None:
        self._run("hc_post", streams, update, mixing)

    def _cached(self, cached: Cached) -> tuple[Tensor, native.Handle]:
        return cached.rows, self._handle(cached.plan, CpuPlan, CpuLatentPlan)

    def _handle(self, holder: object, *kinds: type) -> native.Handle:
        """C++ cannot check what a pointer points to, so this does."""
        if (
            isinstance(holder, CpuPlan | CpuExperts)
            and type(holder) in kinds
            and holder.handle.library is self._library
        ):
            return holder.handle
        raise ValueError(f"This {type(holder).__name__} was made for another op, or by another back end.")

    def _run(self, name: str, *arguments: native.Argument) -> None:
        op = self._library.create(name, *arguments)
        self._library.run(native.Program([op]), self.threads)
        if self._recorded is not None:
            self._recorded.append(op)


def _with_heads(x: Tensor | None) -> Tensor | None:
    return x.unsqueeze(1) if x is not None and x.ndim == 2 else x
