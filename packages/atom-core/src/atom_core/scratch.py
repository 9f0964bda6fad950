"""Folders for work in progress. A process removes its own, and those that killed processes have left beside it."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_SUFFIX = ".atom-partial"
_LOCK = "lock"


@contextlib.contextmanager
def folder_in(parent: Path, name: str) -> Iterator[Path]:
    """An empty, hidden folder with the usual permissions. It, or what it holds, may be renamed into place."""
    parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(parent)
    descriptor = None
    while descriptor is None:
        private = Path(tempfile.mkdtemp(prefix=f".{name}-", suffix=_SUFFIX, dir=parent))
        descriptor = _claim(private)
    try:
        (private / "work").mkdir()
        yield private / "work"
    finally:
        _remove(private, descriptor)


def clear_abandoned(parent: Path) -> None:
    """The system releases a lock however its process ends, so a folder whose lock is free has no owner."""
    for private in parent.glob(f".*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            descriptor = _open_lock(private)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                os.close(descriptor)
            else:
                _remove(private, descriptor)


def _claim(private: Path) -> int | None:
    """The descriptor of its lock, or None if another process took the new folder for an abandoned one."""
    try:
        descriptor = _open_lock(private)
    except FileNotFoundError:
        return None
    with contextlib.suppress(OSError):  # where a file system has no locks, nothing is cleared either
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    if (private / _LOCK).exists():
        return descriptor
    os.close(descriptor)
    return None


def _open_lock(private: Path) -> int:
    if private.is_symlink():
        raise NotADirectoryError(private)
    return os.open(private / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)


def _remove(private: Path, descriptor: int) -> None:
    shutil.rmtree(private, ignore_errors=True)
    os.close(descriptor)
    with contextlib.suppress(OSError):  # NFS keeps a file for as long as it is open
        private.rmdir()
