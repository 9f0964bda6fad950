"""The two sides of tuning: a back end that chooses among others, and those others."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.recorder import Action, Recorder


class Candidate(Kernels):
    """A back end that competes with others on one device, op by op."""

    def takes(self, op: str, *arguments: Any) -> bool:
        """Whether the op runs with arguments of these shapes and types."""
        return True

    def variants(self) -> Sequence["Candidate"]:
        """The same kernels with other tiles. They take this one's plans and expert tables."""
        return ()

    def rounds_inputs(self, matrices: Sequence[Matrix]) -> bool:
        """Whether a matmul with these rounds its activations to FP8."""
        return False

    def record_op(self, op: Action, recorder: Recorder) -> None:
        """Runs a call of one of its ops. The recording repeats it, while its plans keep their `launch_shape`."""
        recorder.call(op)


class TunedKernels(Kernels):
    """Runs each op on the best of its `backends`."""

    backends: Sequence[Candidate]

    def rehearsal(self) -> AbstractContextManager[None]:
        """Steps inside it run on caches that are not the ones to be served."""
        raise NotImplementedError
