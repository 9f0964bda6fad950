"""Whisper over vLLM's HTTP route, beside faster-whisper and whisper.cpp, for one recording and for eight at once.

All decode greedily in English, without timestamps, on the same number of threads. Each recording is about 25 s long,
and none is sent twice, since ATOM would remember its encoding.
"""

import argparse
import difflib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import httpx

from atom_core.machine import usable_cores
from benchmarks.processes import answering, free_port
from benchmarks.speech import SENTENCES, as_wav, spoken

Transcribe = Callable[[Sequence[Path]], list[str]]

_OURS = "ATOM in vLLM"
_BATCHES = (1, 8)
_SENTENCES_EACH = 7
_TIMEOUT_SECONDS = 600


@contextmanager
def _server(command: Sequence[object], route: str, fields: Mapping[str, str], **variables: str) -> Iterator[Transcribe]:
    port = free_port()
    words = list(map(str, (*command, "--host", "127.0.0.1", "--port", port)))
    with (
        tempfile.TemporaryFile("w+") as log,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=_TIMEOUT_SECONDS) as client,
        ThreadPoolExecutor(max(_BATCHES)) as senders,
        subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | variables, process_group=0) as process,
    ):

        def send(file: Path) -> str:
            reply = client.post(route, data=fields, files={"file": file.read_bytes()}).raise_for_status()
            return str(reply.json()["text"])

        try:
            while not _is_healthy(client):
                if process.poll() is not None:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(words)} failed:\n{log.read()[-4000:]}")
                time.sleep(0.5)
            yield lambda files: list(senders.map(send, files))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _is_healthy(client: httpx.Client) -> bool:
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def _start(stack: ExitStack, arguments: argparse.Namespace) -> dict[str, Transcribe]:
    threads = usable_cores()
    fields = {"language": "en", "temperature": "0"}
    vllm = [Path(sys.executable).with_name("vllm"), "serve", arguments.model, "--kv-cache-memory-bytes", 2 << 30]
    variables = {"ATOM_QUANTIZE": "int8"} if arguments.precision == "int8" else {}
    vllm += [] if variables else ["--dtype", "float32"]
    programs = {_OURS: stack.enter_context(_server(vllm, "/v1/audio/transcriptions", fields, **variables))}
    if arguments.faster_whisper:
        python, folder = arguments.faster_whisper
        worker = answering(python, "benchmarks.faster_whisper_worker", folder, arguments.precision, threads)
        ask = stack.enter_context(worker)
        programs["faster-whisper"] = lambda files: ask(json.dumps(list(map(str, files))))
    if arguments.whisper_cpp:
        server, file = arguments.whisper_cpp
        command = [server, "-m", file, "-t", threads, "--no-timestamps", "--best-of", 1]
        programs["whisper.cpp"] = stack.enter_context(_server(command, "/inference", fields | {"temperature_inc": "0"}))
    return programs


def _recordings(folder: Path) -> Iterator[tuple[Path, str]]:
    """Each file, and what is said in it."""
    generator = random.Random(0)
    while True:
        text = " ".join(generator.sample(SENTENCES, _SENTENCES_EACH))
        file = folder / f"{generator.getrandbits(64)}.wav"
        file.write_bytes(as_wav(spoken(text)))
        yield file, text


def _words(texts: Sequence[str]) -> list[str]:
    return re.findall(r"\w+", " ".join(texts).lower())


def _words_found(said: Sequence[str], heard: Sequence[str]) -> float:
    """The share of the spoken words that the transcripts have, in their order."""
    pairs = [(_words([one]), _words([other])) for one, other in zip(said, heard, strict=True)]
    found = sum(block.size for pair in pairs for block in difflib.SequenceMatcher(None, *pair).get_matching_blocks())
    return found / len(_words(said))


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai/whisper-small")
    parser.add_argument("--precision", choices=("int8", "float32"), default="int8")
    parser.add_argument("--faster-whisper", nargs=2, metavar=("PYTHON", "FOLDER"), help="with the converted model")
    parser.add_argument("--whisper-cpp", nargs=2, metavar=("SERVER", "FILE"), help="with a file of that precision")
    parser.add_argument("--rounds", type=int, nargs=2, default=(5, 3), help="for one recording, and for eight")
    arguments = parser.parse_args()
    seconds: dict[tuple[str, int], list[float]] = defaultdict(list)
    heard: dict[str, list[str]] = defaultdict(list)
    said: list[str] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers end too
    with ExitStack() as stack:
        recordings = _recordings(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        programs = _start(stack, arguments)
        for_warming, _ = next(recordings)
        for transcribe in programs.values():
            transcribe([for_warming])
        for batch, rounds in zip(_BATCHES, arguments.rounds, strict=True):
            for _ in range(rounds):
                files, texts = zip(*(next(recordings) for _ in range(batch)), strict=True)
                said += texts
                for name, transcribe in programs.items():
                    start = time.perf_counter()
                    heard[name] += transcribe(files)
                    seconds[name, batch].append(time.perf_counter() - start)
                    print(f"{name}, {batch} at once: {seconds[name, batch][-1]:.2f} s", file=sys.stderr)

    print("| Program | One, s | ATOM's speed over it | Eight, s | ATOM's speed over it | Words found |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in programs:
        times = [(median(seconds[name, batch]), median(seconds[_OURS, batch])) for batch in _BATCHES]
        cells = " | ".join(f"{own:.2f} | {own / ours:.2f}" for own, ours in times)
        print(f"| {name} | {cells} | {_words_found(said, heard[name]):.1%} |")


if __name__ == "__main__":
    main()
