"""A model of a step on many cores. Each work item is timed on one thread, and then dealt out as the runtime would.

It knows nothing of memory bandwidth, which many cores share. It tells whether the work divides, and what phases cost.
"""

import argparse
import heapq
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import bind_random
from atom_core.decoding.batches import Chunk
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.cpu.native import Phase
from atom_core.machine import usable_cores
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.step import Step
from atom_core.standalone.pages import PagePool
from benchmarks import mla_model
from benchmarks.workload import BATCH, COLUMNS, PREFILL_TOKENS

PHASE_SECONDS = 2e-6
"""To announce a phase and to learn that it is done: a few trips of a cache line across a socket."""
PROLOGUE_SECONDS = 1e-6
"""To learn that a prologue is done."""
_CONTEXT = 512
_PAGE_SIZE = 64
_LAYERS = 2


class Shape(NamedTuple):
    """A model whose layers are all alike, and how many it has."""

    config: dict[str, Any]
    num_layers: int


_COMMON = {"num_attention_heads": 32, "rms_norm_eps": 1e-5, "rope_theta": 5e5, "max_position_embeddings": 8192}
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
_QWEN = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "hidden_size": 2048,
    "head_dim": 128,
    "intermediate_size": 6144,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
    "norm_topk_prob": True,
    "vocab_size": 151936,
}
SHAPES = {
    "Llama-3.1-8B": Shape(_COMMON | _LLAMA, 32),
    "Qwen3-30B-A3B": Shape(_COMMON | _QWEN, 48),
    "DeepSeek-V2-Lite": Shape(mla_model.CONFIG | {"first_k_dense_replace": 0, "vocab_size": 102400}, 27),
}


def makespan(items: Sequence[float], threads: int) -> float:
    """Each thread takes its own share of consecutive items, and then steals from the next thread that has some."""
    bounds = [-(-len(items) * owner // threads) for owner in range(threads + 1)]
    cursors = bounds[:-1]
    free_at = [(0.0, thread) for thread in range(threads)]
    for _ in items:
        now, thread = heapq.heappop(free_at)
        owners = (other % threads for other in range(thread, thread + threads))
        owner = next(owner for owner in owners if cursors[owner] < bounds[owner + 1])
        heapq.heappush(free_at, (now + items[cursors[owner]], thread))
        cursors[owner] += 1
    return max(free_at)[0]


class Costs(NamedTuple):
    """Where the modelled seconds of some phases go."""

    items: float
    """If they were shared evenly."""
    uneven_items: float
    charges: float
    """For phases and prologues."""
    leader: float
    prologues: float


def costs_of(phase: Phase, threads: int) -> Costs:
    """Only threads that hold an item take part in the prologue. The leader does a phase of one piece by itself."""
    even = sum(phase.items) / threads
    if threads == 1 or max(len(phase.items), len(phase.prologue)) == 1:
        return Costs(even, sum(phase.items) - even, charges=0, leader=phase.leader, prologues=sum(phase.prologue))
    return Costs(
        items=even,
        uneven_items=makespan(phase.items, threads) - even,
        charges=PHASE_SECONDS + (PROLOGUE_SECONDS if phase.prologue else 0),
        leader=phase.leader,
        prologues=makespan(phase.prologue, min(threads, len(phase.items))),
    )


def least_of(traces: Sequence[list[Phase]]) -> list[Phase]:
    """Each piece's shortest time. One interrupt would otherwise count as a phase's longest item."""

    def least(pieces: Sequence[list[float]]) -> list[float]:
        return [min(times) for times in zip(*pieces, strict=True)]

    return [
        Phase(
            leader=min(phase.leader for phase in repeats),
            prologue=least([phase.prologue for phase in repeats]),
            items=least([phase.items for phase in repeats]),
        )
        for repeats in zip(*traces, strict=True)
    ]


class Workload:
    """One step of a model of two layers, which stands for the same step at its full depth."""

    def __init__(self, model: LanguageModel, num_layers: int, requests: int, tokens: int) -> None:
        assert isinstance(model.kernels, CpuKernels)
        self._model = model
        self._kernels = model.kernels
        self._depth = num_layers / _LAYERS
        pages = _CONTEXT // _PAGE_SIZE
        self._num_pages = requests * pages
        ids = torch.randint(model.vocab_size, (requests, tokens)).tolist()
        self._chunks = [Chunk(row, _CONTEXT - tokens, range(i * pages, (i + 1) * pages)) for i, row in enumerate(ids)]

    def modelled(self, threads: int, repeats: int) -> tuple[Costs, float]:
        """The costs of the step on these threads, and the seconds of the same pieces one after another."""
        step = self._recorded_step(threads)
        bodies = []
        heads = []
        for _ in range(repeats):
            with self._kernels.tracing() as body:
                hidden = self._run_layers(step)
            with self._kernels.tracing() as head:
                self._model.logits(hidden)
            bodies.append(body)
            heads.append(head)

        def total(traces: Sequence[list[Phase]], threads: int) -> Tensor:
            return torch.tensor([costs_of(phase, threads) for phase in least_of(traces)]).sum(dim=0)

        def costs(threads: int) -> Costs:
            return Costs(*(self._depth * total(bodies, threads) + total(heads, threads)).tolist())

        return costs(threads), sum(costs(1))

    def measured(self, threads: int, repeats: int) -> float:
        """The seconds of the step on real threads."""
        step = self._recorded_step(threads)
        results = []
        for _ in range(repeats):
            start = time.perf_counter()
            hidden = self._run_layers(step)
            middle = time.perf_counter()
            self._model.logits(hidden)
            results.append(self._depth * (middle - start) + time.perf_counter() - middle)
        return min(results)

    def _recorded_step(self, threads: int) -> Step:
        self._kernels.threads = threads
        pool = PagePool(self._model, self._num_pages, _PAGE_SIZE)
        for cache in pool.tensors:
            cache.fill_(0.01)
        step, batch = pool.describe(self._chunks)
        pool.plan(batch)
        for _ in range(2):
            self._run_layers(step)
        return step

    def _run_layers(self, step: Step) -> Tensor:
        hidden: Tensor = self._model(step)
        return hidden[-len(self._chunks) :]


def random_model(shape: Shape, quantize: str, num_layers: int = _LAYERS) -> LanguageModel:
    """A few layers of this shape, in bfloat16."""
    with mock.patch.dict(os.environ, ATOM_QUANTIZE=quantize):
        model = Backbone().build(Config(shape.config | {"num_hidden_layers": num_layers}), torch.bfloat16)
        bind_random(model, torch.device("cpu"), torch.bfloat16)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.fill_(1)  # norms, so that routers tell tokens apart
    model.model.embed_tokens.weight.mul_(50)
    return model


def _print_heading(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |\n|---|---|{'--:|' * (len(cells) - 2)}")


@torch.inference_mode()
def main() -> None:
    """Prints the table of efficiencies, and where the time goes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--steps", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--threads", nargs="+", type=int, default=[8, 16, 32, 64, 128])
    parser.add_argument("--quantize", choices=["int8", "int4"], default="")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    cores = usable_cores()
    counts = (f"{count} threads" for count in arguments.threads)
    _print_heading("Modelled efficiency", "Step", *counts, f"Measured over modelled time, on {cores} cores")
    sizes = dict(zip(COLUMNS, ((1, PREFILL_TOKENS), (1, 1), (BATCH, 1)), strict=True))
    accounts = []
    for name in arguments.models:
        torch.manual_seed(0)
        model = random_model(SHAPES[name], arguments.quantize)
        for step in arguments.steps:
            workload = Workload(model, SHAPES[name].num_layers, *sizes[step])
            _, alone = workload.modelled(1, arguments.repeats)
            cells = []
            for threads in arguments.threads:
                costs, in_turn = workload.modelled(threads, arguments.repeats)
                together = sum(costs)
                accounts.append([name, step, str(threads), *(f"{seconds * 1e6:.0f}" for seconds in costs)])
                cells.append(f"{in_turn / threads / together:.0%} ({alone / threads / together:.0%})")
            check = workload.measured(cores, arguments.repeats) / sum(workload.modelled(cores, arguments.repeats)[0])
            print(f"| {name} | {step} | {' | '.join(cells)} | {check:.2f} |", flush=True)
    print("\nIn brackets, against the step as one thread divides it, so that the cost of smaller items counts too.\n")
    causes = (field.replace("_", " ").capitalize() for field in Costs._fields)
    _print_heading("Modelled µs", "Step", "Threads", *causes)
    for account in accounts:
        print(f"| {' | '.join(account)} |")


if __name__ == "__main__":
    main()
