import abc
import functools
import inspect
import logging
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from atom_core.kernels.checked.plan import SharedPlan
from atom_core.kernels.checked.probes import STEPS, Probe
from atom_core.kernels.checked.verdicts import Verdicts
from atom_core.kernels.interface import Cached, Kernels, LatentShape
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.runtime.step import CachePlan

logger = logging.getLogger(__name__)

# The most that a result may differ by, as a share of its length, for the coarsest type in the op.
_TOLERANCES = {torch.float32: 1e-4, torch.float16: 3e-3, torch.bfloat16: 2e-2}
_FP8_TOLERANCE = 8e-2
_IN_TORCH = ("embed", "quantize", "rope_angles")
_REFERENCE = ReferenceKernels()


@dataclass(frozen=True)
class _Experts(ExpertTable):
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
    name = "checked"

    def __init__(self, backends: Sequence[Kernels], device: torch.device, dtype: torch.dtype) -> None:
        """`backends` come best first."""
        self._backends = backends
        self._device = device
        self._dtype = dtype
        self._verdicts = Verdicts(device, backends)
        self.chosen: dict[Hashable, Kernels] = {}

    def describe(self) -> str:
        return f"{', then '.join(backend.describe() for backend in self._backends)}, each checked on first use"

    def uses(self, backend: str) -> bool:
        return any(one.uses(backend) for one in self._backends)

    def prepare(self, matrix: Matrix) -> None:
        self._backends[0].prepare(matrix)

    def attention_plan(self, query_heads: int, kv_heads: int, page_size: int, window: int | None) -> CachePlan:
        return SharedPlan(self._backends[0], "attention_plan", (query_heads, kv_heads, page_size, window), page_size)

    def latent_plan(self, shape: LatentShape, page_size: int, selects: int = 0) -> CachePlan:
        return SharedPlan(self._backends[0], "latent_plan", (shape, page_size, selects), page_size)

    def run(self, op: str, arguments: Mapping[str, Any]) -> None:
        values = list(arguments.values())
        if op in _IN_TORCH:
            getattr(self._backends[-1], op)(*values)
        elif len(values[1] if op == "write_cache" else values[0]):
            key = (op, *map(_shape_of, values))
            if key not in self.chosen:
                taking = (one for one in self._backends if one.takes(op, *_for(one, values)))
                matrices = arguments.get("matrices", ())
                self.chosen[key] = self._choose(key, [*taking], matrices, functools.partial(_try, op, arguments))
            getattr(self.chosen[key], op)(*_for(self.chosen[key], values))

    def expert_table(
        self, experts: Sequence[Expert], expert_map: Tensor, activation: Activation | None = None
    ) -> ExpertTable:
        """Chosen now, since a back end may replace the weights."""
        table_of = functools.cache(lambda backend: backend.expert_table(experts, expert_map, activation))

        def attempt(backend: Kernels, step: list[tuple[int, int]]) -> list[Tensor]:
            x = torch.empty(0, len(experts[0].down.weight), dtype=self._dtype, device=self._device)
            ids = x.new_empty(0, min(len(expert_map), 4), dtype=torch.int32)
            shapes = {"out": x, "x": x, "ids": ids, "weights": ids.float()}
            probe = Probe(shapes, step, len(expert_map))
            out, x, ids, weights = probe.arguments
            backend.moe(out, x, ids, weights, table_of(backend), activation or Activation())
            return probe.results()

        key = ("moe", _shape_of(experts[0]), len(experts), len(expert_map), activation, self._dtype)
        if key not in self.chosen:
            taking = [one for one in self._backends if one.takes("expert_table", experts, expert_map, activation)]
            self.chosen[key] = self._choose(key, taking, experts[0], attempt)
        return _Experts(self.chosen[key], table_of(self.chosen[key]))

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
        assert isinstance(experts, _Experts)
        if len(x):
            experts.backend.moe(out, x, ids, weights, experts.table, activation, shared)

    def _choose(
        self,
        key: tuple[Any, ...],
        backends: Sequence[Kernels],
        matrices: Sequence[Matrix],
        attempt: Callable[..., list[Tensor]],
    ) -> Kernels:
        for backend in backends:
            label = f"{backend.name} {key}"
            try:
                if (excess := self._verdicts.get(label)) is None:
                    least = _FP8_TOLERANCE if backend.rounds_inputs(matrices) else 0
                    excess = max(_excess(attempt(backend, step), attempt(_REFERENCE, step), least) for step in STEPS)
                    self._verdicts.put(label, excess)
            except Exception as error:
                logger.warning(
                    "ATOM is not using %s's %s, which failed: %r. Shapes: %s", backend.name, key[0], error, key[1:]
                )
                continue
            if excess <= 1:
                logger.debug("ATOM runs %s on %s for %s", key[0], backend.name, key[1:])
                return backend
            message = (
                "ATOM is not using %s's %s, which differs from its reference by %.3g times the tolerance. Shapes: %s"
            )
            logger.warning(message, backend.name, key[0], excess, key[1:])
        logger.warning("ATOM is falling back to its slow reference for %s. Run the host without graph capture.", key[0])
        return _REFERENCE


def _try(op: str, arguments: Mapping[str, Any], backend: Kernels, step: list[tuple[int, int]]) -> list[Tensor]:
    probe = Probe(arguments, step)
    getattr(backend, op)(*_for(backend, probe.arguments))
    return probe.results()


def _excess(actual: list[Tensor], expected: list[Tensor], least_tolerance: float) -> float:
    tolerance = max(least_tolerance, *(_TOLERANCES[tensor.dtype] for tensor in expected))
    pairs = ((ours.float(), right.float()) for ours, right in zip(actual, expected, strict=True))
    errors = torch.stack(
        [torch.dist(ours, right) / right.square().sum().sqrt().clamp(min=1e-30) for ours, right in pairs]
    )
    return float(errors.nan_to_num(math.inf, math.inf).max()) / tolerance


def _for(backend: Kernels, arguments: Sequence[Any]) -> list[Any]:
    def own(value: Any) -> Any:
        if isinstance(value, Cached):
            return Cached(value.rows, own(value.plan))
        return value.of(backend) if isinstance(value, SharedPlan) else value

    return list(map(own, arguments))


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
