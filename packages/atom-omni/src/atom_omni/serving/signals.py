"""Two shared bytes for each request. The engine cancels it with the first, and a worker reports in the second."""

import contextlib
import weakref
from collections.abc import Iterable
from multiprocessing.shared_memory import SharedMemory

from vllm_omni.diffusion.cancellation import RequestCancellationRegistry

_PERCENT = 1


class Signals(RequestCancellationRegistry):
    """Omni's registry of an engine's cancellation signals, with room for progress."""

    _signals: dict[str, SharedMemory]

    def __init__(self) -> None:
        super().__init__()
        _of_engines.add(self)

    def create(self, request_id: str) -> str:
        with self._lock:
            if request_id in self._signals:
                raise ValueError(f"There is already a request with the id {request_id}.")
            self._signals[request_id] = SharedMemory(create=True, size=2)
            return self._signals[request_id].name

    def percents(self, job_id: str) -> list[int]:
        """Of the requests of this job. Omni adds a suffix to make their ids."""
        with self._lock:
            signals = [signal for name, signal in self._signals.items() if name.rpartition("-")[0] == job_id]
            return [signal.buf[_PERCENT] for signal in signals if signal.buf]


_of_engines: weakref.WeakSet[Signals] = weakref.WeakSet()


def progress(job_id: str) -> int:
    """In percent. It is 0 unless an engine in this process is running the job."""
    return max((percent for signals in _of_engines for percent in signals.percents(job_id)), default=0)


def report(names: Iterable[str], percent: int) -> None:
    """From a worker, to the signals with these names."""
    for name in names:
        with contextlib.closing(SharedMemory(name)) as signal:
            assert signal.buf is not None
            signal.buf[_PERCENT] = percent
