"""What the hosts' caches on disk lack: privacy, a check for damage and a size limit. The files stay the hosts' own."""

import contextlib
import errno
import itertools
import logging
import os
import re
import stat
import tempfile
import threading
import time
import uuid
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from atom_core import machine
from atom_core.errors import UnsupportedError
from atom_core.runtime.budget import GIB

logger = logging.getLogger(__name__)

DEFAULT_MAX_BYTES = 10 * GIB

_FOLDER = re.compile(r"atom-[0-9a-f]{32}")
_PRIVATE = 0o700
_CHECKSUM = "user.atom.crc32"
_NS_BETWEEN_PAGES = 1000
_FAULTS_OF_A_FILE = (errno.EIO, errno.EACCES, errno.ENODATA)
"""Other errors, such as too many open files, say nothing about the file."""
_SLACK = 16
"""A trim frees this fraction of the limit, so that the files are not listed for each one that is added."""


def default_root() -> Path:
    """Both hosts use it, so one size limit covers the prompts of both."""
    return machine.cache_folder() / "prompts"


def private_folder(root: str | Path, digest: str) -> Path:
    """The folder in `root` for the pages of one identity, which only this user can enter.

    Call it again before writing, since the user may have deleted it and a host would make it readable by all.
    """
    root = Path(root).expanduser().absolute()
    folder = root / f"atom-{digest}"
    try:
        root.mkdir(_PRIVATE, parents=True, exist_ok=True)
        if root.stat().st_uid not in (os.geteuid(), 0):
            raise _unusable(root, "it belongs to another user")
        folder.mkdir(_PRIVATE, exist_ok=True)
        status = folder.lstat()
        if not stat.S_ISDIR(status.st_mode):
            raise _unusable(folder, "it is a link")
        if status.st_uid != os.geteuid():
            raise _unusable(folder, "it belongs to another user")
        if stat.S_IMODE(status.st_mode) != _PRIVATE:
            folder.chmod(_PRIVATE)
    except OSError as error:
        raise _unusable(root, str(error.strerror).lower()) from error
    return folder


def _unusable(folder: Path, cause: str) -> UnsupportedError:
    return UnsupportedError(f"ATOM cannot keep a prompt cache in {folder}: {cause}. Give a folder of your own.")


def check_folder(folder: Path) -> None:
    """At start: raises if no file can be written there, and warns if files cannot carry a checksum."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            has_checksums = seal(file.fileno(), "", [])
    except OSError as error:
        raise _unusable(folder, str(error.strerror).lower()) from error
    if not has_checksums:
        logger.warning(
            "The file system of %s has no extended attributes, in which ATOM keeps checksums. "
            "A cut file is still computed again, but changed bytes go unnoticed.",
            folder,
        )


def seal(file: int | str | Path, name: str, contents: Iterable[memoryview]) -> bool:
    """Notes the checksum of a page's file in an extended attribute. False if its file system has none.

    `file` is a path or a descriptor. `name` is the one that it will be read under, without its folder.
    """
    try:
        os.setxattr(file, _CHECKSUM, _checksum(name, contents))
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return False
    return True


def write_page(path: Path, contents: Sequence[memoryview], used_ns: int) -> None:
    """The file appears whole, sealed and dated. Its folder must exist."""
    partial = path.with_name(f"{uuid.uuid4().hex}.tmp")
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(contents)
            seal(file.fileno(), path.name, contents)
        os.utime(partial, ns=(used_ns, used_ns))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_page(path: Path, contents: Sequence[memoryview]) -> bool:
    """Fills `contents`, and says whether they are sound. A damaged file is deleted, so that it is written again."""
    try:
        with open(path, "rb", buffering=0) as file:
            is_whole = os.readv(file.fileno(), contents) == sum(part.nbytes for part in contents)
            if is_whole and _is_intact(file.fileno(), path.name, contents):
                return True
    except OSError as error:
        if error.errno not in _FAULTS_OF_A_FILE:
            return False
    with contextlib.suppress(OSError):
        path.unlink()
    return False


def chain_dates() -> Iterator[int]:
    """For a prompt's pages in turn. They run backwards from now, so that the size limit takes its end first."""
    return itertools.count(time.time_ns(), -_NS_BETWEEN_PAGES)


def touch(path: Path, used_ns: int) -> bool:
    """Marks a file as used, unless a later request has. False if there is none."""
    try:
        if path.stat().st_mtime_ns < used_ns:
            os.utime(path, ns=(used_ns, used_ns))
    except OSError:
        return False
    return True


def _is_intact(file: int, name: str, contents: Sequence[memoryview]) -> bool:
    """Whether the `contents` that were read from a file are all of it, and are what this user sealed as `name`."""
    status = os.fstat(file)
    if status.st_uid != os.geteuid() or status.st_size != sum(part.nbytes for part in contents):
        return False
    try:
        return os.getxattr(file, _CHECKSUM) == _checksum(name, contents)
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return True


def _checksum(name: str, contents: Iterable[memoryview]) -> bytes:
    checksum = zlib.crc32(name.encode())
    for part in contents:
        checksum = zlib.crc32(part, checksum)
    return b"%08x" % checksum


def _is_own(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


class _File(NamedTuple):
    used_ns: int
    size: int
    path: str


class SizeLimit:
    """Keeps the files of all identities in `root` within `max_bytes`, by deleting those with the oldest times.

    So a reader should touch a file. Only this user's folders of `private_folder` are counted or trimmed. Each further
    process that writes there can exceed the limit by a sixteenth, until one of them next lists the files.
    """

    def __init__(self, root: Path, max_bytes: int) -> None:
        self._root = root
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._allowance = 0

    def make_room(self, size: int) -> bool:
        """Before a file of this size is written. False if it can never fit. A size of 0 only applies the limit."""
        if size > self._max_bytes:
            return False
        with self._lock:
            if size >= self._allowance:
                self._allowance = max(size, self._max_bytes // _SLACK)
                self._trim(self._max_bytes - self._allowance)
            self._allowance -= size
        return True

    def _trim(self, max_bytes: int) -> None:
        files = sorted(self._files())
        excess = sum(file.size for file in files) - max_bytes
        for file in files:
            if excess <= 0:
                break
            with contextlib.suppress(OSError):
                Path(file.path).unlink(missing_ok=True)
                excess -= file.size
                self._remove_empty_folders(Path(file.path))

    def _remove_empty_folders(self, file: Path) -> None:
        """Raises at the first that is not empty. An identity's own folder stays, since it keeps the rest private."""
        for folder in file.parents:
            if folder.parent == self._root:
                return
            folder.rmdir()

    def _files(self) -> list[_File]:
        files = []
        for folder in self._root.glob("atom-*"):
            if not _FOLDER.fullmatch(folder.name) or not _is_own(folder):
                continue
            for parent, _, names in os.walk(folder):
                for name in names:
                    path = os.path.join(parent, name)
                    with contextlib.suppress(OSError):
                        status = os.lstat(path)
                        files.append(_File(status.st_mtime_ns, status.st_size, path))
        return files
