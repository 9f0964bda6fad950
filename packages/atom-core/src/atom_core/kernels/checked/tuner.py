"""Chooses among the kernels for an op: the fastest of those that agree with the reference on this device."""

import functools
import logging
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from atom_core.comparison import FP8_OP_TOLERANCE, OP_TOLERANCES, error_where_finite
from atom_core.kernels.checked.probes import TIMED_STEPS, ProbeStep
from atom_core.kernels.checked.verdicts import Verdicts
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.triton.backend import LibraryKernels
from atom_core.kernels.tuning import Candidate
from atom_core.runtime.cache import FP8

logger = logging.getLogger(__name__)


class _LastResort(ReferenceKernels, Candidate):
    """Runs an op that no candidate gets right."""


REFERENCE = _LastResort()
TUNING_SECONDS = 60.0
"""Once a model has spent this long on it, each further op takes its first right kernel until the next start."""

Timer = Callable[[Callable[[], object]], float]
"""Gives the seconds that a function keeps the device busy."""


class Choice(NamedTuple):
    """The back ends for a step of few tokens, and for one of many."""

    decode: Candidate
    prefill: Candidate


class Trial(NamedTuple):
    """One call of an op on random tokens."""

    run: Callable[[], object]
    results: Callable[[], list[Tensor]]


class Contest(NamedTuple):
    """An op at some shapes."""

    op: str
    shapes: Hashable
    candidates: Mapping[str, Candidate]
    """By a name of their own, the likeliest first."""
    trial: Callable[[Kernels, ProbeStep], Trial]
    steps: Sequence[ProbeStep]
    """To check a candidate on. Between them they reach each of its kernels."""
    matrices: Sequence[Matrix] = ()
    is_timed: bool = False
    one_library: bool = False
    """Whether both choices must be variants of one back end, since each keeps the weights in a form of its own."""
    poisoned_steps: Sequence[ProbeStep] = ()
    """For libraries, which promise nothing about a NaN. On these it must reach just the tokens that see it."""


class Tuner:
    """Without a `timer` it takes the first candidate that is right."""

    def __init__(self, verdicts: Verdicts, timer: Timer | None, seconds: float = TUNING_SECONDS) -> None:
        self._verdicts = verdicts
        self.timer = timer
        self._seconds_left = seconds

    def choose(self, contest: Contest) -> Choice:
        expected = functools.cache(lambda step: _outcome(contest.trial(REFERENCE, step)))
        is_right = functools.cache(lambda name: self._is_right(contest, name, expected))
        first = next(filter(is_right, contest.candidates), None)
        if first is None:
            message = "ATOM is falling back to its slow reference for %s. Run the host without graph capture."
            logger.warning(message, contest.op)
            return Choice(REFERENCE, REFERENCE)

        names = [first, first]
        if self.timer and contest.is_timed and len(contest.candidates) > 1:
            label = f"fastest {contest.op} {contest.shapes}"
            names = self._verdicts.winners(label)
            if not (names and all(name in contest.candidates and is_right(name) for name in names)):
                names = self._fastest(contest, label, is_right) if self._seconds_left > 0 else [first, first]
        logger.debug("ATOM runs %s on %s for %s", contest.op, names, contest.shapes)
        return Choice(*(contest.candidates[name] for name in names))

    def _fastest(self, contest: Contest, label: str, is_right: Callable[[str], bool]) -> list[str]:
        """The winners are stored only if every right candidate was timed. Otherwise the next start tries again."""
        start = time.monotonic()
        names = list(filter(is_right, contest.candidates))
        winners = []
        is_complete = True
        for step in TIMED_STEPS:
            seconds = {name: self._seconds(contest, step, name) for name in names}
            is_complete &= math.inf not in seconds.values()
            winners.append(min(seconds, key=seconds.__getitem__))
            if contest.one_library:
                library = contest.candidates[winners[0]].name
                names = [name for name in names if contest.candidates[name].name == library]
        self._seconds_left -= time.monotonic() - start
        if is_complete:
            self._verdicts.put(label, winners)
        return winners

    def _seconds(self, contest: Contest, step: ProbeStep, name: str) -> float:
        assert self.timer
        try:
            return self.timer(contest.trial(contest.candidates[name], step).run)
        except Exception as failure:
            logger.warning("ATOM could not time %s's %s: %r. Shapes: %s", name, contest.op, failure, contest.shapes)
            return math.inf

    def _is_right(self, contest: Contest, name: str, expected: Callable[[ProbeStep], list[Tensor]]) -> bool:
        backend = contest.candidates[name]
        steps = (*contest.steps, *(contest.poisoned_steps if isinstance(backend, LibraryKernels) else ()))
        label = f"{name} {contest.op} {contest.shapes} on {len(steps)} steps"
        try:
            error = self._verdicts.error(label)
            if error is None:
                min_tolerance = FP8_OP_TOLERANCE if backend.rounds_inputs(contest.matrices) else 0
                error = max(
                    _error_in_tolerances(_outcome(contest.trial(backend, step)), expected(step), min_tolerance)
                    for step in steps
                )
                self._verdicts.put(label, error)
        except Exception as failure:
            message = "ATOM is not using %s's %s, which failed: %r. Shapes: %s"
            logger.warning(message, name, contest.op, failure, contest.shapes)
            return False
        if error == math.inf:
            message = "ATOM is not using %s's %s, which spreads, hides or makes a NaN. Shapes: %s"
            logger.warning(message, name, contest.op, contest.shapes)
        elif error > 1:
            message = (
                "ATOM is not using %s's %s, which differs from its reference by %.3g times the tolerance. Shapes: %s"
            )
            logger.warning(message, name, contest.op, error, contest.shapes)
        return error <= 1


def time_on_gpu(run: Callable[[], object]) -> float:
    """A `Timer`. Each run starts with the device's cache cleared, as a layer's weights are never in it."""
    from triton.testing import do_bench

    return float(do_bench(run, warmup=1, rep=10, return_mode="median")) / 1e3


def _outcome(trial: Trial) -> list[Tensor]:
    trial.run()
    return trial.results()


def _error_in_tolerances(actual: list[Tensor], expected: list[Tensor], min_tolerance: float) -> float:
    """The greatest relative error of any result, as a multiple of the tolerance. A misplaced NaN counts as infinite."""
    tolerance = max(min_tolerance, *(OP_TOLERANCES[tensor.dtype] for tensor in expected if tensor.dtype != FP8))
    errors = [error_where_finite(result, reference) for result, reference in zip(actual, expected, strict=True)]
    return float(torch.stack(errors).max()) / tolerance
