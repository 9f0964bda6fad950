"""What Linux reports of the changes to open files, through inotify."""

import contextlib
import ctypes
import os
import struct
import weakref
from collections import defaultdict

WRITTEN = 0x2
"""A write, a cut, or a new modification time alone."""
ATTRIBUTES_SET = 0x4
"""Permissions, the owner, the count of links, or both times at once, as `touch` sets them."""
CLOSED_BY_WRITER = 0x8
MOVED = 0x800
_OVERFLOW = 0x4000
_EVENT = struct.Struct("iIII")

_libc = ctypes.CDLL(None)


class Notifications:
    """It reports nothing of what another machine does to a shared file, nor once the user's quota of them is spent."""

    def __init__(self) -> None:
        self._descriptor: int = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._events: dict[int, int] = defaultdict(int)
        if self._descriptor >= 0:
            weakref.finalize(self, os.close, self._descriptor)

    def subscribe(self, descriptor: int) -> int:
        """The number to `take` an open file's events by."""
        path = f"/proc/self/fd/{descriptor}".encode()
        events = WRITTEN | ATTRIBUTES_SET | CLOSED_BY_WRITER | MOVED
        number: int = _libc.inotify_add_watch(self._descriptor, path, events)
        self._events[number] = 0
        return number

    def collect(self) -> None:
        """Fetches what has happened to any of the files, without waiting."""
        with contextlib.suppress(OSError):  # nothing more to read
            while queued := os.read(self._descriptor, 256 * _EVENT.size):
                for number, events, _, _ in _EVENT.iter_unpack(queued):
                    for affected in list(self._events) if events & _OVERFLOW else [number]:
                        self._events[affected] |= WRITTEN if events & _OVERFLOW else events

    def take(self, number: int) -> int:
        """The events that were collected for a file since the last call, as bits."""
        events = self._events[number]
        self._events[number] = 0
        return events
