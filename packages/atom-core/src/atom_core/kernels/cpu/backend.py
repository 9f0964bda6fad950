"""The CPU back end: each op is a call into the C++ of csrc/."""

import contextlib
import functools
import inspect
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from atom_core.errors import UnavailableError
from atom_core.kernels.arguments import (
    Cached,
    DeltaGates,
    Growth,
    HyperConnectionWeights,
    LatentShape,
    LowRank,
)
from atom_core.kernels.cpu import native
from atom_core.kernels.cpu.layout import CpuLayout, StripLayout
from atom_core.kernels.cpu.recorder import CpuRecorder, Execute
from atom_core.kernels.cpu.sampling import CpuSampling
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.features import ON_CPU
from atom_core.kernels.interface import Arguments, Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable, Mlp, MlpWorkspace, Routing
from atom_core.machine import usable_cores
from atom_core.runtime.channel import Channel
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan, PagedBatch

logger = logging.getLogger(__name__)

_NO_GROWTH = Growth(rate=0.0, period=1)
_NO_LORAS = (None, None, 0, None, 0)
# Their products of bytes can saturate or are emulated, which makes a table's levels far slower than even ones.
_WITHOUT_BYTE_DOTS = ("portable", "avx2", "avx512")


@dataclass(eq=False)
class CpuPlan(CachePlan):
    """How a step's attention is divided among threads."""

    handle: native.Handle

    def update(self, batch: PagedBatch) -> None:
        self.handle.library.call(
            "update_plan",
            self.handle,
            batch.query_starts,
            batch.context_lens,
            batch.page_table,
            batch.slots,
            None if self.stays_causal else batch.image_spans,
            batch.prompt_lens,
        )


class CpuLatentPlan(CpuPlan):
    """Also says which form of MLA each token takes."""


@dataclass(eq=False)
class CpuExperts(ExpertTable):
    """Views of the experts' matrices, checked once."""

    handle: native.Handle


class CpuKernels(Kernels):
    """Takes every shape and float dtype. The thread count is its own, since hosts lower torch's while serving.

    If it `rounds_activations`, it repacks integer and FP4 matrices, and multiplies those in 8 bits. It may then also
    round to bfloat16 between the two halves of an expert, as a dense layer does, and inside attention, as GPUs do.
    """

    name = "cpu"
    features = ON_CPU
    recorder: CpuRecorder

    def __init__(
        self,
        device: torch.device,
        isa: str | None = None,
        threads: int | None = None,
        rounds_activations: bool = False,
        library: native.Library | None = None,
    ) -> None:
        """A `library` takes the place of the installed build, such as one that was compiled with a sanitizer."""
        if device.type != "cpu":
            raise UnavailableError(f"the CPU kernels do not run on {device}")
        runnable = native.runnable_isas()
        self.isa = isa or runnable[0]
        if self.isa not in runnable:
            raise UnavailableError(f"this CPU does not run {isa}, only {' and '.join(runnable)}")
        self.threads = threads or usable_cores()
        # More threads than CPUs would only take turns.
        self.max_running = len(os.sched_getaffinity(0))
        self.rounds_activations = rounds_activations
        self._library = library or native.library(self.isa)
        self.recorder = CpuRecorder(self._execute)
        self.layout = (StripLayout if rounds_activations else CpuLayout)(self._library, self._run)
        if self.isa not in _WITHOUT_BYTE_DOTS:
            self.layout.int4_encoding = Encoding.NONLINEAR4
        self.sampling = CpuSampling(self._library, self._run)
        self._instrumented: Execute | None = None

    def describe(self) -> str:
        return f"{self.name} ({self.isa}, {self.threads} threads)"

    @contextlib.contextmanager
    def holding_threads(self) -> Iterator[None]:
        self._library.call("hold_threads", self._num_running)
        try:
            yield
        finally:
            self._library.functions.atom_release_threads()

    @contextlib.contextmanager
    def tracing(self) -> Iterator[list[native.Phase]]:
        """Inside this, ops run on one thread, still divided as for all. Gives the list of their phases."""
        phases: list[native.Phase] = []
        with self._executing(lambda program: phases.extend(self._library.trace(program, self.threads))):
            yield phases

    @contextlib.contextmanager
    def profiling(self) -> Iterator[list[native.LedgerEntry]]:
        """Gives the list of the phases that run inside this, on their real threads."""
        entries: list[native.LedgerEntry] = []

        def execute(program: native.Program) -> None:
            entries.extend(self._library.profile(program, self.threads, self._num_running))

        with self._executing(execute):
            yield entries

    def channel_bytes(self, num_ranks: int) -> int:
        return int(self._library.call("channel_bytes", num_ranks))

    def all_reduce(self, x: Tensor, channel: Channel) -> None:
        self._run("all_reduce", x, channel)

    def all_gather(self, out: Tensor, x: Tensor, channel: Channel) -> None:
        self._run("all_gather", out, x, channel)

    def custom(self, op: Callable[Arguments, None], *args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        name = f"custom_{op.__name__}"
        if not self._library.has(name):
            _warn_of_reference(op.__name__)
            self.call(functools.partial(op, *args, **kwargs))
            return
        bound = inspect.signature(op).bind(*args, **kwargs)
        bound.apply_defaults()
        given = bound.arguments.values()
        self._run(name, *(self._handle(one, CpuPlan) if isinstance(one, CachePlan) else one for one in given))

    def embed(self, out: Tensor, table: Tensor, token_ids: Tensor) -> None:
        self.embed_shard(out, table, token_ids, 0, len(table))

    def embed_shard(self, out: Tensor, table: Tensor, token_ids: Tensor, first_id: int, vocab_size: int) -> None:
        self._run("embed", out, table, token_ids, first_id, vocab_size)

    def embed_quantized(self, out: Tensor, table: Matrix, token_ids: Tensor, first_id: int, vocab_size: int) -> None:
        self._run("embed_quantized", out, table, token_ids, first_id, vocab_size)

    def scale(self, out: Tensor, x: Tensor, factor: float = 1.0, addend: Tensor | None = None) -> None:
        self._run("scale", _with_heads(out), _with_heads(x), factor, _with_heads(addend))

    def gated_mlp(self, out: Tensor, x: Tensor, mlp: Mlp, gate_up: Tensor) -> None:
        self._run("gated_mlp", out, x, mlp, None, None, 0)

    def linear(self, out: Tensor, x: Tensor, matrices: Sequence[Matrix]) -> None:
        self._run("linear", out, x, list(matrices), len(matrices))

    def add_low_rank(self, out: Tensor, x: Tensor, token_loras: Tensor, updates: Sequence[LowRank]) -> None:
        self._run("add_low_rank", out, x, token_loras, list(updates), len(updates))

    def replace_rows(
        self,
        out: Tensor,
        source: Tensor,
        token_loras: Tensor,
        lora: int,
        rows: Tensor | None = None,
        columns: Tensor | None = None,
    ) -> None:
        self._run("replace_rows", out, source, token_loras, lora, rows, columns)

    def gated_mlp_with_loras(
        self, out: Tensor, x: Tensor, mlp: Mlp, token_loras: Tensor, updates: Sequence[LowRank]
    ) -> None:
        self._run("gated_mlp", out, x, mlp, token_loras, list(updates), len(updates))

    def moe_with_loras(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | Mlp | None,
        token_loras: Tensor,
        updates: Sequence[LowRank],
        shared_updates: Sequence[LowRank] = (),
    ) -> None:
        loras = (token_loras, list(updates), len(updates), list(shared_updates), len(shared_updates))
        self._moe(out, x, topk_ids, topk_weights, experts, activation, shared, loras)

    def quantize(
        self, values: Tensor, scales: Tensor, weight: Tensor, encoding: Encoding, importance: Tensor | None = None
    ) -> None:
        self._run("quantize", values, scales, weight, encoding, importance)

    def rms_norm(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        epsilon: float,
        residual: Tensor | None = None,
        x_scale: float = 1.0,
    ) -> None:
        self._run("rms_norm", _with_heads(out), _with_heads(x), weight, epsilon, _with_heads(residual), x_scale)

    def rope_angles(
        self,
        out: Tensor,
        positions: Tensor,
        frequencies: Tensor,
        scale: float,
        axes: Tensor | None = None,
        offset: int = 0,
        growth: Growth | None = None,
    ) -> None:
        self._run("rope_angles", out, positions, frequencies, scale, axes, offset, growth or _NO_GROWTH)

    def rope(self, x: Tensor, cos_sin: Tensor, interleaved: bool = False) -> None:
        self._run("rope", x, cos_sin, interleaved)

    def gated_activation(self, out: Tensor, gate: Tensor, up: Tensor, activation: Activation) -> None:
        self._run("gated_activation", _with_heads(out), _with_heads(gate), _with_heads(up), activation)

    def gelu(self, x: Tensor, by_tanh: bool = False) -> None:
        self._run("gelu", x, by_tanh)

    def attention_plan(self, num_heads: int, num_kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return self._paged_plan(num_heads, num_kv_heads, page_size, window or 0, chunked=False)

    def chunked_plan(self, num_heads: int, num_kv_heads: int, page_size: int, chunk_size: int) -> CachePlan:
        return self._paged_plan(num_heads, num_kv_heads, page_size, chunk_size, chunked=True)

    def plan_decode(
        self, plan: CachePlan, lengths: Tensor, query_starts: Tensor, page_table: Tensor, page_size: int
    ) -> None:
        if isinstance(plan, StatePlan):
            self._run("plan_state", plan.segments, lengths, page_table, page_size)
        else:
            handle = self._handle(plan, CpuPlan, CpuLatentPlan)
            self._run("plan_decode", handle, lengths, query_starts, page_table, page_size)

    def narrow_plan(self, out: CachePlan, plan: CachePlan, wanted: Tensor) -> None:
        self._run("narrow_plan", self._handle(out, type(plan)), self._handle(plan, CpuPlan, CpuLatentPlan), wanted)

    def scale_logits(self, logits: Tensor, cap: float, factor: float) -> None:
        self._run("scale_logits", logits, cap, factor)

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
        soft_cap: float = 0.0,
    ) -> None:
        self._run("attention", out, queries, keys, values, self._handle(plan, CpuPlan), scale, sinks, soft_cap)

    def full_attention(self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> None:
        self._run("full_attention", out, queries, keys[None], values[None], scale, self.rounds_activations)

    def packed_attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        sequence_ends: Tensor,
        scale: float,
        window: int | None = None,
        distance_bias: Tensor | None = None,
    ) -> None:
        options = (scale, window or 0, distance_bias, self.rounds_activations)
        self._run("packed_attention", out, queries, keys[None], values[None], sequence_ends, *options)

    def latent_plan(self, shape: LatentShape, page_size: int, index_topk: int = 0) -> CachePlan:
        sizes = (shape, page_size, index_topk)
        return CpuLatentPlan(self._library.create("latent_plan", *sizes, self.threads, self.rounds_activations))

    def latent_attention(
        self,
        out: Tensor,
        queries: Tensor,
        cache: Tensor,
        kv_b_proj: Matrix,
        plan: CachePlan,
        scale: float,
        topk_indices: Tensor | None = None,
    ) -> None:
        handle = self._handle(plan, CpuLatentPlan)
        self._run("latent_attention", out, queries, cache, kv_b_proj, handle, scale, topk_indices)

    def route(
        self, topk_ids: Tensor, topk_weights: Tensor, logits: Tensor, bias: Tensor | None, routing: Routing
    ) -> None:
        self._run("route", topk_ids, topk_weights, logits, bias, routing)

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        return CpuExperts(self._library.create("expert_table", list(experts), len(experts), expert_map))

    def moe(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | None = None,
    ) -> None:
        self._moe(out, x, topk_ids, topk_weights, experts, activation, shared)

    def moe_with_shared(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Mlp,
        workspace: MlpWorkspace,
    ) -> None:
        self._moe(out, x, topk_ids, topk_weights, experts, activation, shared)

    def layer_norm(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> None:
        self._run("layer_norm", _with_heads(out), _with_heads(x), weight, bias, epsilon)

    def sigmoid_gate(self, x: Tensor, gate: Tensor) -> None:
        self._run("sigmoid_gate", _with_heads(x), _with_heads(gate))

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        self._run("multiply", _with_heads(x), _with_heads(factors))

    def indexer_topk(self, topk_indices: Tensor, queries: Tensor, head_weights: Tensor, keys: Cached) -> None:
        self._run("indexer_topk", topk_indices, queries, head_weights, keys.rows, self._plan_of(keys))

    def shared_key_attention(
        self,
        out: Tensor,
        queries: Tensor,
        recent: Cached,
        window: int,
        compressed: Cached | None,
        topk_indices: Tensor | None,
        scale: float,
        sinks: Tensor | None,
    ) -> None:
        self._run(
            "shared_key_attention",
            out,
            queries,
            recent.rows,
            self._plan_of(recent),
            window,
            compressed.rows if compressed else None,
            self._plan_of(compressed) if compressed else None,
            topk_indices,
            scale,
            sinks,
        )

    def compress_tokens(self, out: Tensor, values: Cached, gates: Tensor, bias: Tensor) -> None:
        self._run("compress_tokens", out, values.rows, self._plan_of(values), gates, bias)

    def causal_conv(self, x: Tensor, filters: Tensor, conv_state: Tensor, segments: Tensor) -> None:
        self._run("causal_conv", x, filters, conv_state, segments)

    def delta_rule(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        gates: DeltaGates,
        recurrent_state: Tensor,
        segments: Tensor,
    ) -> None:
        self._run("delta_rule", out, queries, keys, values, gates, recurrent_state, segments)

    def hc_pre(
        self, out: Tensor, mixing: Tensor | None, residual: Tensor, logits: Tensor, weights: HyperConnectionWeights
    ) -> None:
        self._run("hc_pre", out, mixing, residual, logits, weights)

    def hc_post(self, residual: Tensor, update: Tensor, mixing: Tensor) -> None:
        self._run("hc_post", residual, update, mixing)

    def _moe(
        self,
        out: Tensor,
        x: Tensor,
        topk_ids: Tensor,
        topk_weights: Tensor,
        experts: ExpertTable,
        activation: Activation,
        shared: Tensor | Mlp | None,
        loras: Sequence[object] = _NO_LORAS,
    ) -> None:
        table = self._handle(experts, CpuExperts)
        either = (None, [shared]) if isinstance(shared, Mlp) else (shared, None)
        self._run("moe", out, x, topk_ids, topk_weights, table, activation, *either, self.rounds_activations, *loras)

    def _paged_plan(self, *sizes: int, chunked: bool) -> CachePlan:
        return CpuPlan(self._library.create("attention_plan", *sizes, chunked, self.threads, self.rounds_activations))

    def _plan_of(self, cached: Cached) -> native.Handle:
        return self._handle(cached.plan, CpuPlan, CpuLatentPlan)

    def _handle(self, holder: object, *kinds: type) -> native.Handle:
        """C++ cannot tell an object of another build from its own, so this does."""
        if (
            isinstance(holder, CpuPlan | CpuExperts)
            and type(holder) in kinds
            and holder.handle.library is self._library
        ):
            return holder.handle
        raise ValueError(f"This {type(holder).__name__} was made for another op, or by another back end.")

    def _run(self, name: str, *arguments: object) -> None:
        self.recorder.call_native(self._library.create(name, *arguments))

    def _execute(self, program: native.Program) -> None:
        if self._instrumented:
            self._instrumented(program)
        else:
            self._library.run(program, self.threads, self._num_running)

    @contextlib.contextmanager
    def _executing(self, execute: Execute) -> Iterator[None]:
        self._instrumented = execute
        try:
            yield
        finally:
            self._instrumented = None

    @property
    def _num_running(self) -> int:
        return min(self.threads, self.max_running)


@functools.cache
def _warn_of_reference(op: str) -> None:
    logger.warning("ATOM is falling back to its slow reference for %s: its build has no atom_custom_%s.", op, op)


def _with_heads(x: Tensor | None) -> Tensor | None:
    return x.unsqueeze(1) if x is not None and x.ndim == 2 else x
