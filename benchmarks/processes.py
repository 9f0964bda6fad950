"""A program under test in a process, and an environment, of its own."""

import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# A host binds its ports long after they are chosen, so they lie below those that the kernel and SGLang hand out.
PORTS = range(10000, 21000)
DERIVED_PORTS = 256


def free_port() -> int:
    """Free along with the ports that SGLang derives from it."""
    for first in random.SystemRandom().sample(PORTS, 100):
        with suppress(OSError):
            for port in range(first, first + DERIVED_PORTS):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    raise OSError(f"Found no {DERIVED_PORTS} free ports in a row in {PORTS}.")


@contextmanager
def answering(python: Path | str, module: str, *arguments: object, **variables: str) -> Iterator[Callable[[str], Any]]:
    """Starts a module that `answerer` serves, and gives a function that sends it a line and returns its answer.

    It has no drafts by default, which would time the text in place of the kernels.
    """
    environment = os.environ | {"ATOM_DRAFTS": "0"} | variables
    command = [str(python), "-m", module, *map(str, arguments)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env=environment,
        ) as process,
    ):

        def ask(question: str) -> Any:
            assert process.stdout
            print(question, file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-4000:]}")
            return json.loads(line)

        try:
            yield ask
        finally:
            process.communicate()


def answerer() -> Callable[[object], None]:
    """In that process, a function that sends an answer. Hosts log to standard output, so that goes to the log."""
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return lambda answer: print(json.dumps(answer), file=answers, flush=True)
