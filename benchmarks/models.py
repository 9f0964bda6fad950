"""Whole models through each host, beside the machine's limits and the peers. They take turns, against noise."""

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.layers.moe import MoE
from atom_core.machine import usable_cores
from atom_core.settings import Settings
from benchmarks import chart, loading, mla_model
from benchmarks.limits import Limits
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.workload import BATCH, COLUMNS, Rates

MODELS = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "Granite 1B": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
Host = tuple[str, Path | None, dict[str, str]]
FILES = Path("build/benchmarks")
_OURS = "ATOM in vLLM"
_SGLANG = "ATOM in SGLang"
_HUGE = "ATOM, huge pages"
_BEST_PEER = "llama.cpp, better format"
_VLLM_CPU = "vLLM's CPU back end"


def checkpoint(name: str) -> Path:
    """The folder of one of the benchmark's models, downloaded or made on first use."""
    if name != "MLA":
        return Path(snapshot_download(MODELS[name], allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    if not (FILES / name / "model.safetensors").exists():
        mla_model.save(FILES / name)
    return FILES / name


def limit(folder: Path, limits: Limits) -> Rates:
    """From the weights alone, in 16 bits, with experts chosen evenly."""
    model = Backbone().build(Config.read(folder), torch.bfloat16)
    head = model.lm_head.weight.numel()
    layers = model.model.layers
    mixtures = [
        (sum(p.numel() for p in m.experts.parameters()), m.top_k / m.experts.num_experts)
        for m in layers.modules()
        if isinstance(m, MoE)
    ]

    def touched(tokens: int) -> float:
        return sum(p.numel() for p in layers.parameters()) - sum(
            size * (1 - share) ** tokens for size, share in mixtures
        )

    def decode(tokens: int) -> float:
        return tokens / limits.fastest(2 * (touched(tokens) + head), 2 * tokens * (touched(1) + head))[0]

    return Rates(limits.flops_per_second / 2 / touched(1), decode(1), decode(BATCH))


@contextmanager
def host_process(host: str, python: Path, model: Path, **variables: str) -> Iterator[Callable[[bool], Rates]]:
    """Starts a host in a process of its own, and gives a function that measures one round on it."""
    command = [str(python), "-m", "benchmarks.engine", host, str(model), "bfloat16"]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | variables
        ) as process,
    ):

        def measure(decode_only: bool) -> Rates:
            assert process.stdout
            print("decode" if decode_only else "all", file=process.stdin, flush=True)
            if not (line := process.stdout.readline()):
                log.seek(0)
                raise RuntimeError(f"{host} failed:\n{log.read()[-4000:]}")
            return Rates(*json.loads(line))

        try:
            yield measure
        finally:
            process.communicate()


def measure_all(name: str, folder: Path, threads: int, arguments: argparse.Namespace) -> dict[str, Rates]:
    """In groups, since all the programs at once would crowd the weights out of memory."""
    here = Path(sys.executable)
    peer = arguments.llama_cpp and LlamaCpp(arguments.llama_cpp, threads)

    def in_turns(hosts: dict[str, Host], formats: tuple[str, ...], rounds: int, decode_only: bool) -> dict[str, Rates]:
        with ExitStack() as stack:
            programs = {
                label: stack.enter_context(host_process(host, python, folder, **variables))
                for label, (host, python, variables) in hosts.items()
                if python
            }
            for warm_up in programs.values():
                warm_up(True)
            for kind in formats if peer else ():
                programs[f"llama.cpp, {kind}"] = partial(peer.measure, peer.convert(folder, kind, FILES / name))
            results = [[measure(decode_only) for measure in programs.values()] for _ in range(rounds)]
        # A neighbour can only slow a round down, so the best is the least noisy.
        return {label: Rates(*map(max, zip(*own, strict=True))) for label, *own in zip(programs, *results, strict=True)}

    ours: dict[str, Host] = {
        _OURS: ("vllm", here, {}),
        _HUGE: ("vllm", here, {"ATOM_HUGE_PAGES": "1"}),
        _SGLANG: ("sglang", arguments.sglang, {}),
    }
    rates = in_turns(ours, ("F16", "BF16"), arguments.rounds, False)
    unbound = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
    rates |= in_turns({_VLLM_CPU: ("vllm", arguments.vllm_cpu, unbound)}, (), 1, False)
    if arguments.quantized:
        small: dict[str, Host] = {f"ATOM, {kind}": ("vllm", here, {"ATOM_QUANTIZE": kind}) for kind in ("int8", "int4")}
        rates |= in_turns(small, ("Q8_0", "Q4_0"), arguments.rounds, True)
    return rates


def print_row(label: str, values: Iterator[float] | Rates, digits: int = 1) -> None:
    """One row of a Markdown table. NaN is left blank."""
    print(
        f"| {label} | {' | '.join('' if math.isnan(value) else f'{value:.{digits}f}' for value in values)} |",
        flush=True,
    )


def main() -> None:
    """Prints a table for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, "MLA"], default=[*MODELS, "MLA"])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--quantized", action="store_true", help="also decode in 8 and 4 bits")
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, built in build/")
    parser.add_argument("--sglang", type=Path, help="the Python of an environment with atom-sglang")
    parser.add_argument("--vllm-cpu", type=Path, help="the Python of an environment with vLLM's own CPU build")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()

    threads = Settings.from_environment().threads or usable_cores()
    charted = {}
    limits = Limits.best(Limits.trial(threads) for _ in range(7))
    print(f"{threads} threads. Limits: {limits}.")
    for name in arguments.models:
        folder = checkpoint(name)
        print(f"\n{loading.measure(str(folder))}\n\n| {name} | {' | '.join(COLUMNS)} |\n|---|--:|--:|--:|")
        rates = {"Limit": limit(folder, limits), **measure_all(name, folder, threads, arguments)}
        for label, row in rates.items():
            print_row(label, row)
        if arguments.llama_cpp:
            rates[_BEST_PEER] = Rates(*map(max, rates["llama.cpp, F16"], rates["llama.cpp, BF16"]))
        for ours, other in ((_OURS, _BEST_PEER), (_HUGE, _BEST_PEER), (_OURS, "Limit"), (_SGLANG, _OURS)):
            if ours in rates and other in rates:
                print_row(f"{ours} / {other}", (a / b for a, b in zip(rates[ours], rates[other], strict=True)), 2)
        charted[name] = {label: rates[label] for label in (_OURS, _SGLANG, _BEST_PEER, _VLLM_CPU) if label in rates}
    if arguments.chart:
        chart.draw(charted, arguments.chart)


if __name__ == "__main__":
    main()
