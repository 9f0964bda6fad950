"""A host's prompt cache on disk: the wait for a long prompt's first token, cold and after a restart."""

import argparse
import json
import os
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from benchmarks.client import load_tokenizer
from benchmarks.jobs import Passages
from benchmarks.servers import HOSTS, Command, host_commands, running

_NEW_TOKENS = 16


class Result(NamedTuple):
    """Of one start."""

    seconds: float
    logprobs: Any


def caching(model: str, root: str, length: int, sglang_python: Path | None) -> Command:
    """The command of a server that keeps its prompts in `root`."""
    commands = host_commands(model, sglang_python)
    if sglang_python:
        on_disk = ["--enable-hierarchical-cache", "--hicache-storage-backend", "file", "--file-storage-path", root]
        sizes = ["--context-length", length + _NEW_TOKENS, "--max-total-tokens", 2 * length]
        return [*commands[HOSTS["sglang"]], *sizes, *on_disk]
    extra = {"spec_name": "FSOffloadingSpec", "root_dir": root}
    transfer = {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}
    return [*commands[HOSTS["vllm"]], "--max-model-len", length, "--kv-transfer-config", json.dumps(transfer)]


def after_a_start(command: Command, tokenizer: Tokenizer, prompt: list[int]) -> Result:
    """The logprobs come from a second request, which reads the pages that the first has left in memory."""
    request = {"prompt": prompt, "temperature": 0}
    with running({"server": command}, tokenizer) as servers, servers["server"].turn() as client:
        sent = time.perf_counter()
        client.complete(request | {"max_tokens": 1})
        seconds = time.perf_counter() - sent
        answer = client.complete(request | {"max_tokens": _NEW_TOKENS, "ignore_eos": True, "logprobs": 5})
    return Result(seconds, answer["choices"][0]["logprobs"])


def drop_from_memory(files: list[Path]) -> None:
    """So that they are read from the disk, as after a reboot."""
    os.sync()
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=6000, help="of the prompt")
    parser.add_argument("--sglang", type=Path, help="the Python of SGLang's environment, to time that host instead")
    arguments = parser.parse_args()
    tokenizer = load_tokenizer(arguments.model)
    prompt = Passages(tokenizer).prose_ids(0, arguments.tokens)
    with tempfile.TemporaryDirectory() as root:
        command = caching(arguments.model, root, arguments.tokens + _NEW_TOKENS, arguments.sglang)
        cold = after_a_start(command, tokenizer, prompt)
        files = list(Path(root).rglob("*.bin"))
        megabytes = sum(file.stat().st_size for file in files) / 1e6
        drop_from_memory(files)
        warm = after_a_start(command, tokenizer, prompt)
    if warm.logprobs != cold.logprobs:
        raise RuntimeError("The answer after the restart has other bits.")
    print(
        f"| {len(prompt)} tokens | Cold, s | After a restart, s | Times sooner | On disk, MB |\n|---|--:|--:|--:|--:|"
    )
    cells = f"{cold.seconds:.2f} | {warm.seconds:.2f} | {cold.seconds / warm.seconds:.1f} | {megabytes:.0f}"
    print(f"| {Path(arguments.model).name} | {cells} |")


if __name__ == "__main__":
    main()
