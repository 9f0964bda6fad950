"""Notices when a mapped file is overwritten or cut, which changes the weights under a running model."""

import contextlib
import mmap
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

import torch

from atom_core.checkpoint.json_files import unreadable
from atom_core.errors import CheckpointError, UnavailableError
from atom_core.kernels.cpu import native

_NUM_SAMPLES = 16
_SAMPLE_BYTES = 256


class _WatchedFile:
    """Held open, so that it is still the mapped file that is watched after another is renamed into its place."""

    def __init__(self, path: Path) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unreadable(path, error) from error
        weakref.finalize(self, os.close, self._descriptor)
        self._status = os.fstat(self._descriptor)
        self._samples = self._read_samples()

    def has_changed(self) -> bool:
        try:
            status = os.fstat(self._descriptor)
            if status.st_size != self._status.st_size or status.st_mtime_ns != self._status.st_mtime_ns:
                return True
            if status.st_ctime_ns == self._status.st_ctime_ns:
                return False
            # Either a harmless chmod, link or rename, or a copy that kept the modification time.
            self._status = status
            return self._read_samples() != self._samples
        except OSError:  # such as a stale handle on a network file system
            return True

    def _read_samples(self) -> list[bytes]:
        offsets = (self._status.st_size * i // _NUM_SAMPLES for i in range(_NUM_SAMPLES))
        return [os.pread(self._descriptor, _SAMPLE_BYTES, offset) for offset in offsets]


class FileWatch:
    """Make it before the files are mapped, and ask it after each computation, before the result is used."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._files = {path: _WatchedFile(path) for path in paths}
        self._guards: dict[native.MappingGuard, Path] = {}
        self._damaged: Path | None = None

    def guard(self, path: Path, memory: mmap.mmap | torch.Tensor) -> None:
        """Makes a read past the end of a cut file give zeros and count as damage, in place of ending the process."""
        view = torch.frombuffer(memory, dtype=torch.uint8) if isinstance(memory, mmap.mmap) else memory
        storage = view.untyped_storage()
        # An install whose kernels do not load has already warned of that.
        with contextlib.suppress(UnavailableError):
            guard = native.MappingGuard(storage.data_ptr(), storage.nbytes())
            weakref.finalize(memory, guard.end)
            self._guards[guard] = path

    def damage(self) -> str | None:
        """What has happened and what to do, once any file has changed. That is final."""
        self._damaged = self._damaged or self._find_damaged()
        if self._damaged is None:
            return None
        return (
            f"ATOM has stopped answering, because {self._damaged} was overwritten, cut or unreadable while in use. "
            "Load the model again. To replace a file safely, write the new one beside it and rename it into place."
        )

    def check(self) -> None:
        """Raises CheckpointError if there is damage."""
        if damage := self.damage():
            raise CheckpointError(damage)

    def _find_damaged(self) -> Path | None:
        changed = (path for path, file in self._files.items() if file.has_changed())
        faulted = (path for guard, path in self._guards.items() if guard.has_faulted)
        return next(changed, None) or next(faulted, None)
