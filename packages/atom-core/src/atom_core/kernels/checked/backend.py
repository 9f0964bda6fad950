"""Hands each op to the back end that the tuner chose for its shapes, and replays steps with those choices bound."""

import abc
import contextlib
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from atom_core.kernels.arguments import Cached, DeltaGates, HeadNorms, HyperConnectionWeights, LatentShape
from atom_core.kernels.checked.plan import SharedPlan
from atom_core.kernels.checked.probes import POISONED_STEPS, STEPS, TIMED_STEPS, Probe, ProbeStep, expert_steps
from atom_core.kernels.checked.tuner import REFERENCE, TUNING_SECONDS, Choice, Contest, Timer, Trial, Tuner
from atom_core.kernels.checked.verdicts import Verdicts
from atom_core.kernels.features import ON_GPU
from atom_core.kernels.interface import Kernels
from atom_core.kernels.layout import GpuLayout, MemoryLayout
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.kernels.recorder import Action, Recorder
from atom_core.kernels.tuning import Candidate, TunedKernels
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan

_IN_TORCH = ("embed", "embed_shard", "multiply", "quantize", "rope_angles", "scale")
_MOST_IN_DECODE = {"linear": 32, "attention": 256, "latent_attention": 256, "moe": 256, "delta_rule": 256}
"""The ops that are timed, and the most tokens for which each takes its choice for decode."""
_PAGED_ATTENTION = ("attention", "latent_attention")
_PROBED_TOP_K = 4
_WITH_PLANS = {SharedPlan, Cached}


@dataclass(frozen=True)
class _Experts(ExpertTable):
    """A table, and the back ends that take it."""

    choice: Choice
    table: ExpertTable


class _Unsummed(NamedTuple):
    """The arguments of `sum_before_next_op`."""

    x: Tensor
    all_reduce: Callable[[Tensor], None]
    fused: Callable[..., bool]

    def with_norm(self, norm: Callable[[], object], out: Tensor, x: Tensor, *others: Any) -> None:
        if not self.fused(out, x, *others):
            self.all_reduce(x)
            norm()


class _SharedLayout(GpuLayout):
    """Every back end's kernels read the same memory, so each one's wishes hold for all."""

    def __init__(self, layouts: Sequence[MemoryLayout]) -> None:
        super().__init__(any(isinstance(one, GpuLayout) and one.transposes_state for one in layouts))
        self._layouts = layouts

    def prepare(self, matrix: Matrix) -> None:
        for layout in self._layouts:
            layout.prepare(matrix)


def _chosen_by_shape(cls: type["CheckedKernels"]) -> type["CheckedKernels"]:
    """Gives the class every op that it does not define."""

    def in_torch(op: str) -> Callable[..., None]:
        def method(self: "CheckedKernels", *args: Any, **kwargs: Any) -> None:
            self.call(functools.partial(getattr(self.backends[-1], op), *args, **kwargs))

        return method

    def chosen(op: str) -> Callable[..., None]:
        parameters = inspect.signature(getattr(REFERENCE, op)).parameters.values()

        @functools.cache
        def left_out(num_given: int) -> list[inspect.Parameter]:
            return list(parameters)[num_given:]

        def method(self: "CheckedKernels", *args: Any, **kwargs: Any) -> None:
            if len(args) < len(parameters):
                args += tuple([kwargs.get(one.name, one.default) for one in left_out(len(args))])
            self.run(op, args)

        return method

    for op in {*cls.__abstractmethods__, "rope_and_cache", "rope_and_cache_latents", *_IN_TORCH}:
        setattr(cls, op, in_torch(op) if op in _IN_TORCH else chosen(op))
    return abc.update_abstractmethods(cls)


@_chosen_by_shape
class CheckedKernels(TunedKernels):
    """No kernel runs on a real step before it has agreed with the reference, which takes what none of them does."""

    name = "checked"
    features = ON_GPU
    recorder: Recorder

    def __init__(
        self,
        backends: Sequence[Candidate],
        device: torch.device,
        dtype: torch.dtype,
        timer: Timer | None = None,
        tuning_seconds: float = TUNING_SECONDS,
    ) -> None:
        """`backends` come best first. With a `timer` they and their variants compete."""
        self.backends = backends
        self._device = device
        self._dtype = dtype
        self._tuner = Tuner(Verdicts(device, backends), timer, tuning_seconds)
        self._variants = {
            f"{backend.name} with tiles {number}": variant
            for backend in backends
            for number, variant in enumerate(backend.variants() if timer else (), start=2)
        }
        self.layout = _SharedLayout([backend.layout for backend in backends])
        self.recorder = Recorder()
        self._unsummed: _Unsummed | None = None
        self._is_rehearsing = False
        self.chosen: dict[tuple[Hashable, ...], Choice] = {}
        """By the op's name and the shapes of its arguments."""

    def describe(self) -> str:
        return f"{', then '.join(backend.describe() for backend in self.backends)}, each checked on first use"

    def attention_plan(self, num_heads: int, num_kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return SharedPlan(self.backends[0], "attention_plan", (num_heads, num_kv_heads, page_size, window), page_size)

    def latent_plan(self, shape: LatentShape, page_size: int, index_topk: int = 0) -> CachePlan:
        return SharedPlan(self.backends[0], "latent_plan", (shape, page_size, index_topk), page_size)

    def state_plan(self, max_tokens: int, page_size: int, device: torch.device) -> StatePlan:
        return self.backends[-1].state_plan(max_tokens, page_size, device)

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Attention is chosen by the pages that it reads, so it is timed only on the host's own."""
        self._is_rehearsing = True
        try:
            yield
        finally:
            self._is_rehearsing = False
            self.chosen = {key: choice for key, choice in self.chosen.items() if key[0] not in _PAGED_ATTENTION}

    def sum_before_next_op(self, x: Tensor, all_reduce: Callable[[Tensor], None], fused: Callable[..., bool]) -> None:
        self._finish_sum()
        self._unsummed = _Unsummed(x, all_reduce, fused)

    def _finish_sum(self) -> None:
        if unsummed := self._unsummed:
            self._unsummed = None
            self.call(functools.partial(unsummed.all_reduce, unsummed.x))

    def _with_sum(self, norm: Callable[[], object], arguments: Sequence[Any]) -> Callable[[], object]:
        out, x, weight, epsilon, residual, x_scale = arguments
        unsummed = self._unsummed
        if unsummed is None or unsummed.x is not x or residual is None or x_scale != 1:
            return norm
        self._unsummed = None
        return functools.partial(unsummed.with_norm, norm, out, x, weight, epsilon, residual)

    def call(self, action: Action) -> None:
        self._call(REFERENCE, action)

    def _call(self, backend: Candidate, action: Action) -> None:
        """A replay skips the layers' Python and the choice."""
        if self._unsummed:
            self._finish_sum()
        if self.recorder.is_recording:
            backend.record_op(action, self.recorder)
        else:
            action()

    def run(self, op: str, arguments: Sequence[Any]) -> None:
        """Run an op, with all of its arguments in the interface's order."""
        num_tokens = arguments[1 if op == "write_cache" else 0].shape[0]
        if not num_tokens:
            return
        key = (op, _shapes_of(arguments))
        choice = self.chosen.get(key)
        if choice is None:
            choice = self.chosen[key] = self._choose(op, key[1], arguments)
        is_decode = num_tokens <= _MOST_IN_DECODE.get(op, 0) and all(
            value.is_decode for value in arguments if type(value) is SharedPlan
        )
        backend = choice.decode if is_decode else choice.prefill
        action = functools.partial(getattr(backend, op), *_arguments_for(backend, arguments))
        if self._unsummed and op == "rms_norm":
            self.call(self._with_sum(action, arguments))
        else:
            self._call(REFERENCE if op == "full_attention" else backend, action)  # which makes its table in torch

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        """Chosen now, since a back end may replace the weights."""
        tables: dict[str, ExpertTable] = {}
        top_k = min(len(expert_map), _PROBED_TOP_K)

        def table_of(backend: Kernels) -> ExpertTable:
            if backend.name not in tables:
                tables[backend.name] = backend.expert_table(experts, expert_map, activation)
            return tables[backend.name]

        def trial(backend: Kernels, step: ProbeStep) -> Trial:
            x = torch.empty(0, len(experts[0].down.weight), dtype=self._dtype, device=self._device)
            topk_ids = x.new_empty(0, top_k, dtype=torch.int32)
            templates = {"out": x, "x": x, "topk_ids": topk_ids, "topk_weights": topk_ids.float()}
            probe = Probe(templates, step, num_experts=len(expert_map))
            arguments: list[Any] = [*probe.arguments, table_of(backend), activation or Activation()]
            return Trial(lambda: backend.moe(*arguments), probe.results)

        shapes = (_shapes_of(experts[0]), len(experts), len(expert_map), activation, self._dtype)
        key = ("moe", *shapes)
        if key not in self.chosen:
            candidates = self._candidates(True, lambda one: one.takes("expert_table", experts, expert_map, activation))
            steps = self._with_timed_steps(expert_steps(len(expert_map), top_k))
            contest = Contest("moe", shapes, candidates, trial, steps, experts[0], is_timed=True, one_library=True)
            self.chosen[key] = self._tuner.choose(contest)
        return _Experts(self.chosen[key], table_of(self.chosen[key].decode))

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
        assert isinstance(experts, _Experts)
        if num_tokens := x.shape[0]:
            backend = experts.choice.decode if num_tokens <= _MOST_IN_DECODE["moe"] else experts.choice.prefill
            action = functools.partial(backend.moe, out, x, topk_ids, topk_weights, experts.table, activation, shared)
            self._call(backend, action)

    def _choose(self, op: str, shapes: Hashable, arguments: Sequence[Any]) -> Choice:
        by_name = dict(zip(inspect.signature(getattr(REFERENCE, op)).parameters, arguments, strict=True))
        # Ranks time on their own, and a router's scores must have the same bits on all of them.
        may_be_scores = op == "linear" and by_name["out"].dtype == torch.float32
        is_paged = op in _PAGED_ATTENTION
        is_timed = op in _MOST_IN_DECODE and not may_be_scores and not (is_paged and self._is_rehearsing)
        candidates = self._candidates(is_timed, lambda one: one.takes(op, *_arguments_for(one, arguments)))
        steps = self._with_timed_steps(STEPS) if is_timed and op == "linear" else STEPS
        trial = functools.partial(_trial, op, by_name)
        contest = Contest(op, shapes, candidates, trial, steps, by_name.get("matrices", ()), is_timed)
        return self._tuner.choose(contest._replace(poisoned_steps=POISONED_STEPS) if is_paged else contest)

    def _candidates(self, is_timed: bool, takes: Callable[[Candidate], bool]) -> dict[str, Candidate]:
        every = {backend.name: backend for backend in self.backends} | (self._variants if is_timed else {})
        return {name: backend for name, backend in every.items() if takes(backend)}

    def _with_timed_steps(self, steps: Sequence[ProbeStep]) -> Sequence[ProbeStep]:
        """For matmuls, since a library picks their kernels by the count of tokens."""
        return (*steps, *TIMED_STEPS) if self._device.type == "cuda" else steps


def _trial(op: str, arguments: Mapping[str, Any], backend: Kernels, step: ProbeStep) -> Trial:
    probe = Probe(arguments, step)
    return Trial(functools.partial(getattr(backend, op), *_arguments_for(backend, probe.arguments)), probe.results)


def _arguments_for(backend: Kernels, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with the back end's own plan for each shared one."""
    return [_with_own_plan(backend, value) if type(value) in _WITH_PLANS else value for value in arguments]


def _with_own_plan(backend: Kernels, value: Any) -> Any:
    return value.of(backend) if type(value) is SharedPlan else Cached(value.rows, value.plan.of(backend))


def _shapes_of(values: Iterable[Any]) -> tuple[Hashable, ...]:
    """All that may decide which kernel runs, but for the count of tokens or pages. It runs for every op of a step."""
    return tuple([_SHAPE_OF[type(value)](value) if type(value) in _SHAPE_OF else value for value in values])


def _tensor_shape(tensor: Tensor) -> Hashable:
    shape = tuple(tensor.shape)
    return shape[1:], tensor.dtype, len(shape) == 4 and tensor.is_contiguous()


def _matrix_shape(matrix: Matrix) -> Hashable:
    if matrix.scales is None and matrix.bias is None:
        return matrix.weight.shape, matrix.weight.dtype
    return matrix.weight.shape[0], _shapes_of(matrix)


_SHAPE_OF: dict[type, Callable[[Any], Hashable]] = {
    Tensor: _tensor_shape,
    nn.Parameter: _tensor_shape,
    Matrix: _matrix_shape,
    SharedPlan: attrgetter("description"),
    **dict.fromkeys((list, tuple, Cached, DeltaGates, Expert, HeadNorms, HyperConnectionWeights), _shapes_of),
}
