"""Replays neighbouring ops as one program, in one parallel region."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from atom_core.kernels.cpu import native
from atom_core.kernels.recorder import Action, Recorder

logger = logging.getLogger(__name__)

Execute = Callable[[native.Program], None]


@dataclass(slots=True)
class _NativeOp:
    execute: Execute
    handle: native.Handle

    def __call__(self) -> None:
        self.execute(native.Program([self.handle]))


class CpuRecorder(Recorder):
    """It records nothing of a model that computes in torch outside `call`."""

    def __init__(self, execute: Execute) -> None:
        super().__init__()
        self._execute = execute
        self._watch = _TorchWatch()  # type: ignore[no-untyped-call]

    def record(self, ops: Action) -> Callable[[], None] | None:
        self._watch.computed = None
        with self._watch:
            replay = super().record(ops)
        if (computed := self._watch.computed) is None:
            return replay
        logger.warning("Steps of this model cannot be replayed, and run slower, because it calls %s.", computed)
        return None

    def call(self, action: Action) -> None:
        computed = self._watch.computed
        super().call(action)
        self._watch.computed = computed

    def call_native(self, op: native.Handle) -> None:
        super().call(_NativeOp(self._execute, op))

    def merged(self, actions: list[Action]) -> list[Action]:
        merged: list[Action] = []
        for is_native, neighbours in groupby(actions, lambda action: isinstance(action, _NativeOp)):
            run: list[Any] = list(neighbours)
            merged += [partial(self._execute, native.Program([op.handle for op in run]))] if is_native else run
        return merged


class _TorchWatch(TorchDispatchMode):
    """Notices any torch call that does more than take a view or allocate. A replay would silently leave it out."""

    computed: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first call imports torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.empty.memory_format:  # a buffer's first use
            return result
        outputs = result if isinstance(result, list | tuple) else [result]
        # The flag alone is not enough: reshape, contiguous and to have it, yet may copy.
        if not (func.is_view and all(_same_memory(output, args[0]) for output in outputs)):
            self.computed = self.computed or str(func)
        return result


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
