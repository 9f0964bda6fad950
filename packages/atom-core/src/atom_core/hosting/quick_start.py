"""Shortens the start of a host's command, most of which is imports. This module itself imports no torch."""

import atexit
import contextlib
import functools
import gc
import os
import threading
from collections.abc import Sequence

from atom_core.errors import UnavailableError

_DEFERRED_OBJECTS = 5_000_000  # several times what a host's imports make
_DEFERRED_SECONDS = 30
_CHUNK_BYTES = 64 << 20


@functools.cache
def defer_collections() -> None:
    """Imports make little garbage, so the collector waits: until a fork, a collection, or half a minute."""
    usual, *_ = gc.get_threshold()
    gc.set_threshold(_DEFERRED_OBJECTS)

    def resume(*_: object) -> None:
        if gc.get_threshold()[0] == _DEFERRED_OBJECTS:
            gc.set_threshold(usual)

    gc.callbacks.append(resume)
    os.register_at_fork(before=resume)
    timer = threading.Timer(_DEFERRED_SECONDS, resume)
    timer.daemon = True
    timer.start()


def prepare_to_fork() -> None:
    """For a command's front process, before it forks those that run the model."""
    from atom_core.kernels.cpu import native

    # A loaded build stops OpenMP's threads before each fork. A child would otherwise wait for them without end.
    with contextlib.suppress(UnavailableError):
        native.runnable_isas()
    # The collector writes to each object that it visits, and the processes would no longer share those pages.
    gc.freeze()
    atexit.register(gc.unfreeze)  # or Triton's bindings report their objects as leaked


def read_ahead(files: Sequence[str]) -> None:
    """Brings the files into the page cache in the background, while the host is imported."""
    threading.Thread(target=_read, args=(files,), name="atom-read-ahead", daemon=True).start()


def _read(files: Sequence[str]) -> None:
    """It takes no lock, which a fork could leave held. The loader reports a file that cannot be read."""
    for path in files:
        with contextlib.suppress(OSError), open(path, "rb", 0) as file, open(os.devnull, "wb", 0) as nowhere:
            while os.sendfile(nowhere.fileno(), file.fileno(), None, _CHUNK_BYTES):
                pass
