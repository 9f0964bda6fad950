"""The self-check. On an op's first call with some shapes, each back end in turn is tried against the reference."""

import abc
import functools
import inspect
import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from atom_core.kernels.checked.plan import SharedPlan
from atom_core.kernels.checked.probes import STEPS, Probe, ProbeStep
from atom_core.kernels.checked.verdicts import Verdicts
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.kernels.records import Cached, LatentShape
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.runtime.cache import FP8
from atom_core.runtime.step import CachePlan

logger = logging.getLogger(__name__)

# The most that a result may differ by, as a share of its length, for the coarsest type in the op.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_FP8_TOLERANCE = 8e-2
_IN_TORCH = ("embed", "quantize", "rope_angles")
_REFERENCE = ReferenceKernels()


class _Key(NamedTuple):
    """Calls with an equal key run on the same back end."""

    op: str
    shapes: tuple[Hashable, ...]


@dataclass(frozen=True)
class _Experts(ExpertTable):
    """A table, and the back end that made it."""

    backend: Kernels
    table: ExpertTable


def _chosen_by_shape(cls: type["CheckedKernels"]) -> type["CheckedKernels"]:
    """Gives the class every op that it does not define."""

    def forwarding(op: str) -> Callable[..., None]:
        signature = inspect.signature(getattr(_REFERENCE, op))

        def method(self: "CheckedKernels", *args: Any, **kwargs: Any) -> None:
            call = signature.bind(*args, **kwargs)
            call.apply_defaults()
            self.run(op, call.arguments)

        return method

    for op in cls.__abstractmethods__:
        setattr(cls, op, forwarding(op))
    return abc.update_abstractmethods(cls)


@_chosen_by_shape
class CheckedKernels(Kernels):
    """Hands each op to the first back end that takes it and passes the check, or else to the reference."""

    name = "checked"

    def __init__(self, backends: Sequence[Kernels], device: torch.device, dtype: torch.dtype) -> None:
        """`backends` come best first."""
        self._backends = backends
        self._device = device
        self._dtype = dtype
        self._verdicts = Verdicts(device, backends)
        self.chosen: dict[_Key, Kernels] = {}

    def describe(self) -> str:
        return f"{', then '.join(backend.describe() for backend in self._backends)}, each checked on first use"

    def uses(self, backend: str) -> bool:
        return any(one.uses(backend) for one in self._backends)

    def prepare(self, matrix: Matrix) -> None:
        self._backends[0].prepare(matrix)

    def attention_plan(self, num_heads: int, num_kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return SharedPlan(self._backends[0], "attention_plan", (num_heads, num_kv_heads, page_size, window), page_size)

    def latent_plan(self, shape: LatentShape, page_size: int, index_topk: int = 0) -> CachePlan:
        return SharedPlan(self._backends[0], "latent_plan", (shape, page_size, index_topk), page_size)

    def run(self, op: str, arguments: Mapping[str, Any]) -> None:
        """Run an op, whose arguments come by name and in the interface's order."""
        values = list(arguments.values())
        if op in _IN_TORCH:
            getattr(self._backends[-1], op)(*values)
            return
        num_tokens = len(arguments["rows"] if op == "write_cache" else values[0])
        if not num_tokens:
            return
        key = _Key(op, tuple(map(_shape_of, values)))
        if key not in self.chosen:
            candidates = [backend for backend in self._backends if backend.takes(op, *_arguments_for(backend, values))]
            matrices = arguments.get("matrices", ())
            self.chosen[key] = self._choose(key, candidates, matrices, functools.partial(_run_probe, op, arguments))
        backend = self.chosen[key]
        getattr(backend, op)(*_arguments_for(backend, values))

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        """Chosen now, since a back end may replace the weights."""
        table_of = functools.cache(lambda backend: backend.expert_table(experts, expert_map, activation))

        def attempt(backend: Kernels, step: ProbeStep) -> list[Tensor]:
            x = torch.empty(0, len(experts[0].down.weight), dtype=self._dtype, device=self._device)
            topk_ids = x.new_empty(0, min(len(expert_map), 4), dtype=torch.int32)
            templates = {"out": x, "x": x, "topk_ids": topk_ids, "topk_weights": topk_ids.float()}
            probe = Probe(templates, step, num_experts=len(expert_map))
            out, x, topk_ids, topk_weights = probe.arguments
            backend.moe(out, x, topk_ids, topk_weights, table_of(backend), activation or Activation())
            return probe.results()

        key = _Key("moe", (_shape_of(experts[0]), len(experts), len(expert_map), activation, self._dtype))
        if key not in self.chosen:
            candidates = [one for one in self._backends if one.takes("expert_table", experts, expert_map, activation)]
            self.chosen[key] = self._choose(key, candidates, experts[0], attempt)
        return _Experts(self.chosen[key], table_of(self.chosen[key]))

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
        if len(x):
            experts.backend.moe(out, x, topk_ids, topk_weights, experts.table, activation, shared)

    def _choose(
        self,
        key: _Key,
        backends: Sequence[Kernels],
        matrices: Sequence[Matrix],
        attempt: Callable[[Kernels, ProbeStep], list[Tensor]],
    ) -> Kernels:
        """The first of `backends` whose `attempt` at each step agrees with the reference's."""
        for backend in backends:
            label = f"{backend.name} {key}"
            try:
                error = self._verdicts.get(label)
                if error is None:
                    min_tolerance = _FP8_TOLERANCE if backend.rounds_inputs(matrices) else 0
                    error = max(
                        _error_in_tolerances(attempt(backend, step), attempt(_REFERENCE, step), min_tolerance)
                        for step in STEPS
                    )
                    self._verdicts.put(label, error)
            except Exception as failure:
                message = "ATOM is not using %s's %s, which failed: %r. Shapes: %s"
                logger.warning(message, backend.name, key.op, failure, key.shapes)
                continue
            if error <= 1:
                logger.debug("ATOM runs %s on %s for %s", key.op, backend.name, key.shapes)
                return backend
            message = (
                "ATOM is not using %s's %s, which differs from its reference by %.3g times the tolerance. Shapes: %s"
            )
            logger.warning(message, backend.name, key.op, error, key.shapes)
        logger.warning("ATOM is falling back to its slow reference for %s. Run the host without graph capture.", key.op)
        return _REFERENCE


def _run_probe(op: str, arguments: Mapping[str, Any], backend: Kernels, step: ProbeStep) -> list[Tensor]:
    probe = Probe(arguments, step)
    getattr(backend, op)(*_arguments_for(backend, probe.arguments))
    return probe.results()


def _error_in_tolerances(actual: list[Tensor], expected: list[Tensor], min_tolerance: float) -> float:
    """The greatest relative error of any result, as a multiple of the tolerance. A NaN counts as infinite."""
    tolerance = max(min_tolerance, *(_TOLERANCES[tensor.dtype] for tensor in expected if tensor.dtype != FP8))
    errors = []
    for result, reference in zip(actual, expected, strict=True):
        length = reference.float().square().sum().sqrt().clamp(min=1e-30)
        errors.append(torch.dist(result.float(), reference.float()) / length)
    return float(torch.stack(errors).nan_to_num(math.inf, math.inf).max()) / tolerance


def _arguments_for(backend: Kernels, arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with the back end's own plan for each shared one."""

    def with_own_plan(value: Any) -> Any:
        if isinstance(value, Cached):
            return Cached(value.rows, with_own_plan(value.plan))
        return value.of(backend) if isinstance(value, SharedPlan) else value

    return list(map(with_own_plan, arguments))


def _shape_of(value: Any) -> Hashable:
    """All that may decide which kernel runs, but for the count of tokens or pages."""
    if isinstance(value, Tensor):
        return *value.shape[1:], value.dtype, value.ndim == 4 and value.is_contiguous()
    if isinstance(value, Matrix):
        return len(value.weight), *map(_shape_of, value)
    if isinstance(value, list | tuple):
        return tuple(map(_shape_of, value))
    shape: Hashable = repr(value) if isinstance(value, SharedPlan) else value
    return shape
