"""Keeps recordings of steps that recur, so that decoding spends no time in Python."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor

from atom_core.kernels.interface import Kernels

_MOST_SHAPES = 64


@dataclass(frozen=True)
class _Recording:
    replay: Callable[[], None]
    output: Tensor


class Replays:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._seen: OrderedDict[Hashable, _Recording | None] = OrderedDict()
        self._possible = True

    def run(self, shape: Hashable, ops: Callable[[], Tensor]) -> Tensor:
        """The result of `ops`. Calls with an equal `shape` must run the same ops on the same buffers."""
        if not self._possible:
            return ops()
        if shape not in self._seen:
            # Most prompt lengths never come again, so recording waits for the second time.
            self._seen[shape] = None
            if len(self._seen) > _MOST_SHAPES:
                self._seen.popitem(last=False)
            return ops()

        self._seen.move_to_end(shape)
        if recording := self._seen[shape]:
            recording.replay()
            return recording.output

        outputs: list[Tensor] = []
        replay = self._kernels.record(lambda: outputs.append(ops()))
        if replay is None:
            self._possible = False
        else:
            self._seen[shape] = _Recording(replay, outputs[0])
        return outputs[0]

    def clear(self) -> None:
        self._seen.clear()
