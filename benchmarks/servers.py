"""ATOM's hosts and the peers as HTTP servers on loopback. Some poll when idle, so each runs only in its turn.

The hosts have their default flags, but for a fixed context and a small cache, so that several servers fit in memory.

The peers get their best flags: ATOM's number of threads, flash attention, and in ik_llama.cpp `-rtr` to repack the
weights and `--jinja` for the file's own chat template. They get as many slots as the job has users, because
ik_llama.cpp's attention slows down with what its idle slots hold. With one slot they get `--cache-ram 0`, which saves
them from copying each finished prompt aside.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from tokenizers import Tokenizer

from atom_core.machine import usable_cores
from atom_core.settings import Settings
from benchmarks.client import Client
from benchmarks.llama_cpp import IkLlamaCpp, LlamaCpp
from benchmarks.processes import free_port

HOSTS = {"vllm": "ATOM in vLLM", "sglang": "ATOM in SGLang"}
"""Their labels in a table."""
CONTEXT_LENGTH = 4096
_SLOT_LENGTH = 1024
"""The context of each user of a peer, when there are several."""
# Their defaults wait for a match of 12 tokens, which a short answer seldom has.
_LLAMA_CPP_DRAFTS = [
    "--spec-type",
    "ngram-simple",
    "--spec-ngram-simple-size-n",
    "3",
    "--spec-ngram-simple-size-m",
    "8",
]
_IK_DRAFTS = ["--spec-type", "ngram-simple:ngram_size_n=3,ngram_size_m=8"]
_START_SECONDS = 900
_POLL_SECONDS = 0.1
_SETTLE_SECONDS = 0.2
"""For a server to run its overdue timers before a turn, and to finish its last step after one."""

Command = Sequence[object]


def host_commands(model: str | Path, sglang_python: Path | None) -> dict[str, Command]:
    """vLLM from this environment, and SGLang from that one."""
    if Path(model).exists():
        model = Path(model).absolute()
    vllm = Path(sys.executable).with_name("vllm")
    commands: dict[str, Command] = {
        HOSTS["vllm"]: [vllm, "serve", model, "--max-model-len", CONTEXT_LENGTH, "--kv-cache-memory-bytes", 2 << 30]
    }
    if sglang_python:
        sglang = sglang_python.absolute().with_name("sglang")
        sizes = ["--context-length", CONTEXT_LENGTH, "--max-total-tokens", 2 * CONTEXT_LENGTH]
        commands[HOSTS["sglang"]] = [sglang, "serve", "--model-path", model, *sizes]
    return commands


def peer_commands(
    gguf: Path, users: int, llama_cpp: Path | None, ik_llama_cpp: Path | None, drafts: bool
) -> dict[str, Command]:
    """The servers of the peers whose source folders are given. With `drafts`, they speculate by n-grams."""
    threads = Settings.from_environment().threads or usable_cores()
    sizes = ["-c", CONTEXT_LENGTH, "--cache-ram", 0] if users == 1 else ["-c", users * _SLOT_LENGTH]
    flags = ["-m", gguf.absolute(), "-t", threads, "-fa", "on", "-np", users, *sizes]
    peers = [
        (LlamaCpp.name, llama_cpp, _LLAMA_CPP_DRAFTS if drafts else []),
        (IkLlamaCpp.name, ik_llama_cpp, ["-rtr", "--jinja", *(_IK_DRAFTS if drafts else [])]),
    ]
    return {
        name: [source.absolute() / "build/bin/llama-server", *flags, *own_flags]
        for name, source, own_flags in peers
        if source
    }


class Server:
    """A server in a process group of its own."""

    def __init__(self, process: subprocess.Popen[bytes], client: Client, log: Path) -> None:
        """Waits for its first answer."""
        self._process = process
        self._client = client
        self._log = log
        launched = time.perf_counter()
        with self._showing_log():
            while not client.answers():
                if process.poll() is not None or time.perf_counter() - launched > _START_SECONDS:
                    raise RuntimeError("The server did not start.")
                time.sleep(_POLL_SECONDS)
        self.start_seconds = time.perf_counter() - launched
        self._suspend()

    @contextmanager
    def turn(self) -> Iterator[Client]:
        """Resumes the server for the block."""
        with self._showing_log():
            os.killpg(self._process.pid, signal.SIGCONT)
            time.sleep(_SETTLE_SECONDS)
            yield self._client
            self._suspend()

    def held_bytes(self) -> int:
        """The proportional set size of its processes, which counts a page once however many of them share it."""
        first = psutil.Process(self._process.pid)
        return sum(process.memory_full_info().pss for process in [first, *first.children(recursive=True)])

    def _suspend(self) -> None:
        time.sleep(_SETTLE_SECONDS)
        os.killpg(self._process.pid, signal.SIGSTOP)

    @contextmanager
    def _showing_log(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            error.add_note(f"The log of {self._process.args!r} ends:\n{self._log.read_text(errors='replace')[-4000:]}")
            raise


@contextmanager
def _launched(command: Command, tokenizer: Tokenizer, embeds: bool) -> Iterator[Server]:
    port = free_port()
    words = [str(word) for word in (*command, "--host", "127.0.0.1", "--port", port)]
    # ik_llama.cpp leaves a log wherever it runs.
    with tempfile.TemporaryDirectory() as folder, Client(port, tokenizer, embeds) as client:
        log = Path(folder, "output")
        with log.open("w") as output:
            process = subprocess.Popen(
                words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, cwd=folder, process_group=0
            )
        try:
            yield Server(process, client, log)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def running(commands: Mapping[str, Command], tokenizer: Tokenizer, embeds: bool = False) -> Iterator[dict[str, Server]]:
    """Starts the servers one after another. They end with the block, even if this process is told to terminate."""
    with ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        yield {name: stack.enter_context(_launched(command, tokenizer, embeds)) for name, command in commands.items()}
