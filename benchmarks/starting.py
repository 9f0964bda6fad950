"""How soon `atom serve` answers, beside one import of its host's server, and how much memory it then holds."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.client import load_tokenizer
from benchmarks.servers import HOSTS, Command, peer_commands, running
from benchmarks.workload import cell

_SERVER_MODULES = {"vllm": "vllm.entrypoints.openai.api_server", "sglang": "sglang.srt.entrypoints.http_server"}
_IDLE_SECONDS = 2


def import_seconds(python: Path, host: str) -> float:
    """Without the interpreter's shutdown."""
    start = time.perf_counter()
    script = f"import os, {_SERVER_MODULES[host]}; os._exit(0)"
    subprocess.run([python, "-c", script], check=True, capture_output=True)
    return time.perf_counter() - start


def start(command: Command, model: str) -> tuple[float, float]:
    """The seconds to the first answer, and the idle server's GB."""
    with running({model: command}, load_tokenizer(model)) as servers:
        server = servers[model]
        with server.turn():
            time.sleep(_IDLE_SECONDS)
        return server.start_seconds, server.held_bytes() / 1e9


def main() -> None:
    """Prints a table. Nothing else should run meanwhile, since it would share libraries with the server."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--vllm", type=Path, default=sys.executable, help="the Python of an environment with atom-vllm")
    parser.add_argument("--sglang", type=Path, help="the same for atom-sglang")
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, if the model is a GGUF file")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    model = os.path.abspath(arguments.model) if os.path.exists(arguments.model) else arguments.model
    print("| Server | One import, s | First answer, s | Ratio | Idle memory, GB |\n|---|--:|--:|--:|--:|")
    for host, label in HOSTS.items():
        if (python := getattr(arguments, host)) is None:
            continue
        python = python.absolute()
        command = [python.with_name("atom"), "serve", model]
        start(command, model)  # warms the caches
        rounds = [(import_seconds(python, host), *start(command, model)) for _ in range(arguments.rounds)]
        imports, starts, sizes = zip(*rounds, strict=True)
        ratio = median(starts) / median(imports)
        print(f"| {label} | {cell(imports)} | {cell(starts)} | {ratio:.2f} | {median(sizes):.2f} |", flush=True)
    for label, peer in peer_commands(Path(model), 1, arguments.llama_cpp, None, drafts=False).items():
        starts, sizes = zip(*(start(peer, model) for _ in range(arguments.rounds)), strict=True)
        print(f"| {label} | | {cell(starts)} | | {median(sizes):.2f} |")


if __name__ == "__main__":
    main()
