"""Keeps recordings of steps that recur, so that decoding spends no time in Python."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from torch import Tensor

from atom_core.kernels.recorder import Recorder

_MAX_SHAPES = 64


@dataclass(frozen=True)
class _Recording:
    replay: Callable[[], None]
    output: Tensor


class Replays:
    """A recording for each of the latest shapes of step, or None for one that has come only once."""

    def __init__(self, recorder: Recorder | None) -> None:
        """With no `recorder`, every call runs its ops."""
        self._recorder = recorder
        self._recordings: OrderedDict[Hashable, _Recording | None] = OrderedDict()

    def run(self, shape: Hashable, ops: Callable[[], Tensor], recurs: bool = False) -> Tensor:
        """The result of `ops`. Calls with an equal `shape` must run the same ops on the same buffers.

        A shape that surely `recurs` is recorded at once.
        """
        if self._recorder is None:
            return ops()
        if shape not in self._recordings:
            # Most prompt lengths never come again, so recording waits for the second time.
            self._recordings[shape] = None
            if len(self._recordings) > _MAX_SHAPES:
                self._recordings.popitem(last=False)
            if not recurs:
                return ops()

        self._recordings.move_to_end(shape)
        if recording := self._recordings[shape]:
            recording.replay()
            return recording.output

        outputs: list[Tensor] = []
        replay = self._recorder.record(lambda: outputs.append(ops()))
        if replay is None:
            self._recorder = None
        else:
            self._recordings[shape] = _Recording(replay, outputs[0])
        return outputs[0]

    def clear(self) -> None:
        """Forget every recording, as is needed when a buffer that they use has moved."""
        self._recordings.clear()
