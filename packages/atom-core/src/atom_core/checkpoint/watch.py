"""Notices when a mapped file is overwritten or cut, which changes the weights under a running model.

A file's times say only that something may have happened. Whether its bytes changed is told by checksums, which a thread
makes in the background so that loading waits for nothing. Until it has them all, the system's notifications tell.
"""

import contextlib
import mmap
import os
import threading
import time
import weakref
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from atom_core.checkpoint.json_files import unreadable
from atom_core.checkpoint.notifications import ATTRIBUTES_SET, WRITTEN, Notifications
from atom_core.errors import CheckpointError, UnavailableError
from atom_core.kernels.cpu import native

_NUM_SAMPLES = 16
_SAMPLE_BYTES = 256
_BLOCK_BYTES = 1 << 20
_LOWEST_PRIORITY = 19
_SETTLING_SECONDS = 0.05
"""A notification follows its change by a moment."""


class _Status(NamedTuple):
    size: int
    modified_ns: int
    changed_ns: int


class _WatchedFile:
    """Held open, so that it is still the mapped file that is watched after another is renamed into its place."""

    def __init__(self, path: Path, notifications: Notifications) -> None:
        try:
            self._descriptor = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise unreadable(path, error) from error
        weakref.finalize(self, os.close, self._descriptor)
        # So that reading a large file for its checksums does not push out the weights that are in use.
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_NOREUSE)
        self._notifications = notifications
        self._subscription = notifications.subscribe(self._descriptor)
        self._early_events = 0
        self._accepted = self._status()
        self.size = self._accepted.size
        self._samples = self._read_samples()
        self._checksums: list[int] = []

    @property
    def has_all_checksums(self) -> bool:
        return len(self._checksums) * _BLOCK_BYTES >= self.size

    def add_checksum(self) -> bool:
        """Of the next block, unless something has happened that `has_changed` has yet to clear."""
        checksum = self._checksum(len(self._checksums))
        if is_unchanged := self._status() == self._accepted:
            self._checksums.append(checksum)
        return is_unchanged

    def has_changed(self) -> bool:
        try:
            events = self._early_events | self._notifications.take(self._subscription)
            self._early_events = 0
            status = self._status()
            if status == self._accepted and not events:
                return False
            if status.size != self.size or not (
                self.has_all_checksums or self._only_attributes_changed(status, events)
            ):
                return True
            if any(self._checksum(block) != checksum for block, checksum in enumerate(self._checksums[:])):
                return True
            self._accepted = status
        except OSError:  # such as a stale handle on a network file system
            return True
        return False

    def _only_attributes_changed(self, status: _Status, events: int) -> bool:
        """A write through a mapping, or from another machine, brings no notification. It shows in the time."""
        time.sleep(_SETTLING_SECONDS)
        self._notifications.collect()
        events |= self._notifications.take(self._subscription)
        if self._status() != status:  # some of them belong to a later change
            self._early_events = events
        is_time_explained = status.modified_ns == self._accepted.modified_ns or bool(events & ATTRIBUTES_SET)
        return is_time_explained and not events & WRITTEN and self._read_samples() == self._samples

    def _status(self) -> _Status:
        status = os.fstat(self._descriptor)
        return _Status(status.st_size, status.st_mtime_ns, status.st_ctime_ns)

    def _checksum(self, block: int) -> int:
        return zlib.crc32(os.pread(self._descriptor, _BLOCK_BYTES, block * _BLOCK_BYTES))

    def _read_samples(self) -> list[bytes]:
        offsets = (self.size * i // _NUM_SAMPLES for i in range(_NUM_SAMPLES))
        return [os.pread(self._descriptor, _SAMPLE_BYTES, offset) for offset in offsets]


def _make_checksums(files: Sequence[weakref.ref[_WatchedFile]]) -> None:
    """It takes no lock, which a fork could leave held, and it ends once the files are no longer watched."""
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), _LOWEST_PRIORITY)
    for reference in files:
        with contextlib.suppress(OSError):
            while (file := reference()) and not file.has_all_checksums:
                was_added = file.add_checksum()
                del file
                if not was_added:
                    time.sleep(_SETTLING_SECONDS)


class FileWatch:
    """Make it before the files are mapped, and ask it after each computation, before the result is used."""

    def __init__(self, paths: Iterable[Path]) -> None:
        paths = list(paths)
        self._files: dict[Path, _WatchedFile] = {}
        self._guards: dict[native.MappingGuard, Path] = {}
        self._damaged: Path | None = None
        if not paths:
            return
        self._notifications = Notifications()
        self._files = {path: _WatchedFile(path, self._notifications) for path in paths}

    def make_checksums(self) -> None:
        """In the background. Call this for files that stay mapped while the model serves."""
        references = [weakref.ref(file) for file in self._files.values()]
        threading.Thread(target=_make_checksums, args=(references,), name="atom-checksums", daemon=True).start()

    @property
    def has_all_checksums(self) -> bool:
        """Whether any change is now judged by the bytes alone."""
        return all(file.has_all_checksums for file in self._files.values())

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
        if self._files:
            self._notifications.collect()
        changed = (path for path, file in self._files.items() if file.has_changed())
        faulted = (path for guard, path in self._guards.items() if guard.has_faulted)
        return next(changed, None) or next(faulted, None)
