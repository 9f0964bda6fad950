"""Makes a refusal the last thing that a host prints, whichever of its processes met it."""

import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import TracebackType

from atom_core import errors
from atom_core.errors import RefusalError

# The collecting process and its unnamed file, which the host's other processes reach through /proc.
_INBOX = "_ATOM_REFUSALS"


def print_refusals_plainly() -> None:
    """From now on, a refusal that nobody catches ends the process with its message and no traceback."""
    previous = sys.excepthook
    if getattr(previous, "__module__", None) == __name__:
        return

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        if isinstance(error, RefusalError):
            sys.stdout.flush()
            print(error, file=sys.stderr)
        else:
            previous(kind, error, traceback)

    sys.excepthook = report


@contextlib.contextmanager
def collecting() -> Iterator[None]:
    """Around the start of a host's processes. If one of them refuses, that is raised in place of the host's error."""
    if _inbox():
        yield
        return
    with tempfile.TemporaryFile() as inbox:
        os.environ[_INBOX] = f"{os.getpid()} {inbox.fileno()}"
        try:
            yield
        except Exception:
            if refusal := relayed():
                raise refusal from None
            raise
        finally:
            del os.environ[_INBOX]


@contextlib.contextmanager
def relaying() -> Iterator[None]:
    """Around the start of one such process. On a refusal, its own or a child's, it ends without a word."""
    try:
        yield
    except Exception as error:
        inbox = _inbox()
        if inbox is None or inbox.is_relative_to(f"/proc/{os.getpid()}"):
            raise
        if isinstance(error, RefusalError):
            with inbox.open("a") as file:
                print(json.dumps([type(error).__name__, *map(str, error.args)]), file=file)
        elif not relayed():
            raise
        raise SystemExit(1) from None


def relayed() -> RefusalError | None:
    """The first refusal that another process of this start has met."""
    inbox = _inbox()
    if inbox is None or not (lines := inbox.read_text().splitlines()):
        return None
    kind, *arguments = json.loads(lines[0])
    refusal: RefusalError = getattr(errors, kind, RefusalError)(*arguments)
    return refusal


def _inbox() -> Path | None:
    """None unless a process is collecting."""
    process, _, descriptor = os.environ.get(_INBOX, "").partition(" ")
    inbox = Path("/proc", process, "fd", descriptor)
    return inbox if descriptor and os.access(inbox, os.W_OK) else None
