"""Whole models through each host, in 4, 8 and 16 bits, beside the peers."""

import argparse
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.kernels.cpu.limits import Limits
from atom_core.layers.moe.layer import MoE
from atom_core.machine import usable_cores
from atom_core.settings import Settings
from benchmarks import chart, mamba_model, mla_model
from benchmarks.llama_cpp import IkLlamaCpp, LlamaCpp
from benchmarks.processes import answering
from benchmarks.workload import COLUMNS, Rates, Rounds

MODELS = {
    "SmolLM2-360M": "HuggingFaceTB/SmolLM2-360M-Instruct",
    "SmolLM2-1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "Granite 1B": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
_RANDOM_MODELS = {"MLA": mla_model.save, "Mamba": mamba_model.save}
FILES = Path("build/benchmarks")
_BITS = {"int4": 4.5, "int8": 8.5, "bfloat16": 16}
"""Of a weight, with its share of a scale."""
_GGUF_BITS = {"Q4_K_M": 4.85, "Q4_0": 4.5, "Q8_0": 8.5, "IQ4_XS": 4.25, "Q3_K_M": 3.9, "Q2_K": 3.0}
"""About the same, of the files that ATOM and its peers all read."""
_Q6_K_BITS = 6.56
_PEER_FORMATS = {"int4": "Q4_0", "int8": "Q8_0"} | {kind: kind for kind in _GGUF_BITS}
_HALVES = ("F16", "BF16")
_OURS = "ATOM in vLLM"
_SGLANG = "ATOM in SGLang"
_BEST_PEER = "The better of llama.cpp and ik_llama.cpp"
_VLLM_CPU = "vLLM's CPU back end"


class Host(NamedTuple):
    """A host, and the environment that it runs in."""

    name: str
    python: Path
    variables: dict[str, str]


def checkpoint(name: str) -> Path:
    """The folder of one of the benchmark's models, downloaded or made on first use."""
    if name not in _RANDOM_MODELS:
        return locate(MODELS[name], tokenizer=True)
    if not (FILES / name / "model.safetensors").exists():
        _RANDOM_MODELS[name](FILES / name)
    return FILES / name


def bytes_per_token(folder: Path, precision: str) -> float:
    """The weights that single decode must read."""
    model = Backbone().build(Config.read(folder), torch.bfloat16)
    layers = model.model.layers
    idle = sum(
        sum(weight.numel() for weight in moe.experts.parameters()) * (1 - moe.top_k / moe.experts.num_experts)
        for moe in layers.modules()
        if isinstance(moe, MoE)
    )
    active = sum(weight.numel() for weight in layers.parameters()) - idle
    bits = (_BITS | _GGUF_BITS)[precision]
    head_bits = max(bits, _Q6_K_BITS if precision in _GGUF_BITS else _BITS["int8"])
    return float(active * bits + model.lm_head.weight.numel() * head_bits) / 8


@contextmanager
def host_process(host: str, python: Path, model: Path, **variables: str) -> Iterator[Callable[[bool], Rates]]:
    """Starts a host in a process of its own, and gives a function that measures one round on it."""
    dtype = "auto" if model.is_file() else "bfloat16"
    with answering(python, "benchmarks.engine", host, model, dtype, **variables) as ask:
        yield lambda decode_only: Rates(*ask("decode" if decode_only else "all"))


def alternate(programs: Mapping[str, Callable[[], Rates]], rounds: int) -> dict[str, Rounds]:
    """The programs take turns, so that a noisy minute slows them all."""
    results = [[measure() for measure in programs.values()] for _ in range(rounds)]
    return {label: Rounds(own) for label, *own in zip(programs, *results, strict=True)}


def hosts_for(precision: str, threads: int, arguments: argparse.Namespace) -> dict[str, Host]:
    """Those that were asked for, by their labels."""
    quantize = {"ATOM_QUANTIZE": precision if precision in ("int4", "int8") else ""}
    hosts = {_OURS: Host("vllm", Path(sys.executable), quantize)}
    if arguments.sglang:
        hosts[_SGLANG] = Host("sglang", arguments.sglang, quantize)
    if arguments.vllm_cpu and precision == "bfloat16":
        unbound = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": str(threads)}
        hosts[_VLLM_CPU] = Host("vllm", arguments.vllm_cpu, unbound)
    return {f"{label}, {precision}": host for label, host in hosts.items()}


def by_peer_format(precisions: Sequence[str]) -> list[list[str]]:
    """Precisions that face the same files of the peers, and so share their rounds."""
    groups: dict[str, list[str]] = {}
    for precision in precisions:
        groups.setdefault(_PEER_FORMATS.get(precision, precision), []).append(precision)
    return list(groups.values())


def measure_group(name: str, precisions: list[str], threads: int, arguments: argparse.Namespace) -> dict[str, Rounds]:
    """Every program that was asked for, on one model in precisions of one size."""
    folder = checkpoint(name)
    first = precisions[0]
    size = bytes_per_token(folder, first)
    programs: dict[str, Callable[[], Rates]] = {
        f"The memory's limit, {first}": lambda: Rates(math.nan, Limits.trial(threads).bytes_per_second / size, math.nan)
    }
    with ExitStack() as stack:
        for precision in precisions:
            served = folder
            if precision in _GGUF_BITS:
                served = LlamaCpp(arguments.llama_cpp, threads).convert(folder, precision, FILES / name)
            for label, host in hosts_for(precision, threads, arguments).items():
                measure = stack.enter_context(host_process(host.name, host.python, served, **host.variables))
                measure(True)  # to warm up
                programs[label] = partial(measure, False)
        if arguments.llama_cpp:
            peers = [LlamaCpp(arguments.llama_cpp, threads)]
            if arguments.ik_llama_cpp:
                peers.append(IkLlamaCpp(arguments.ik_llama_cpp, threads))
            for kind in [_PEER_FORMATS[first]] if first in _PEER_FORMATS else arguments.peer_halves:
                gguf = peers[0].convert(folder, kind, FILES / name)
                programs |= {f"{peer.name}, {kind}": partial(peer.measure, gguf) for peer in peers}
        return alternate(programs, arguments.rounds)


def better_peer(results: Mapping[str, Rounds]) -> Rates | None:
    """The best median of each column, among llama.cpp and its fork."""
    peers = [rounds.median for label, rounds in results.items() if LlamaCpp.name in label]
    return Rates(*map(max, zip(*peers, strict=True))) if peers else None


def print_row(label: str, values: Iterator[float] | Rates, digits: int = 1) -> None:
    """One row of a Markdown table. NaN is left blank."""
    print(
        f"| {label} | {' | '.join('' if math.isnan(value) else f'{value:.{digits}f}' for value in values)} |",
        flush=True,
    )


def print_ratio(title: str, results: Mapping[str, Rounds]) -> None:
    """A table of two programs, and of the second over the first."""
    print(f"| {title} | {' | '.join(COLUMNS)} |\n|---|--:|--:|--:|")
    for label, rounds in results.items():
        print(f"| {label} | {' | '.join(rounds.cells())} |")
    first, second = (rounds.median for rounds in results.values())
    print_row("**Ratio**", (after / before for before, after in zip(first, second, strict=True)), 2)


def parse_arguments() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models", nargs="+", choices=[*MODELS, *_RANDOM_MODELS], default=["SmolLM2-1.7B", "Granite 1B", "MLA"]
    )
    parser.add_argument("--precisions", nargs="+", choices=_BITS | _GGUF_BITS, default=list(_BITS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, help="its source folder, built in build/")
    parser.add_argument("--ik-llama-cpp", type=Path, help="the same. It reads the files that llama.cpp converts")
    parser.add_argument("--peer-halves", nargs="+", choices=_HALVES, default=_HALVES, help="the peers' 16-bit formats")
    parser.add_argument("--sglang", type=Path, help="the Python of an environment with atom-sglang")
    parser.add_argument("--vllm-cpu", type=Path, help="the Python of an environment with vLLM's own CPU build")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw")
    arguments = parser.parse_args()
    if not arguments.llama_cpp and (arguments.ik_llama_cpp or _GGUF_BITS.keys() & arguments.precisions):
        parser.error("--ik-llama-cpp and the GGUF precisions need --llama-cpp")
    return arguments


def main() -> None:
    """Prints a table for each model."""
    arguments = parse_arguments()
    threads = Settings.from_environment().threads or usable_cores()
    print(f"{threads} threads. Limits: {Limits.best(Limits.trial(threads) for _ in range(7))}.")
    charted = {}
    for name in arguments.models:
        print(f"\n| {name} | {' | '.join(COLUMNS)} |\n|---|--:|--:|--:|")
        for precisions in by_peer_format(arguments.precisions):
            results = measure_group(name, precisions, threads, arguments)
            for label, rounds in results.items():
                print(f"| {label} | {' | '.join(rounds.cells())} |", flush=True)
            for precision in precisions:
                bars = charted[f"{name}, {precision}"] = {_OURS: results[f"{_OURS}, {precision}"].median}
                if peer := better_peer(results):
                    bars[_BEST_PEER] = peer
                    ratios = (ours / theirs for ours, theirs in zip(bars[_OURS], peer, strict=True))
                    print_row(f"**{_OURS}, {precision}, over the better peer**", ratios, 2)
    if arguments.chart:
        chart.draw(charted, arguments.chart)


if __name__ == "__main__":
    main()
