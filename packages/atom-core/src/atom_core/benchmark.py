"""What this machine gives for a model, beside its limits."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any, NamedTuple

import torch

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.decoding.batches import Chunk
from atom_core.decoding.loop import DecodeLoop
from atom_core.decoding.request import Request, Work
from atom_core.errors import UnavailableError, UnsupportedError
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.cpu.limits import Limits
from atom_core.kernels.cpu.native import LedgerEntry
from atom_core.layers.moe.layer import MoE
from atom_core.models.base.language_model import LanguageModel
from atom_core.progress import SILENT, Progress
from atom_core.runtime.sampling import Sampling
from atom_core.standalone.pages import PagePool, page_size_for
from atom_core.standalone.runner import Runner

_BATCH = 16
_CONTEXT_TOKENS = 16
_DECODE_STEPS = 12
_LIMIT_TRIALS = 3


class _TokenCost(NamedTuple):
    """The weights that one token goes through, without attention's cache."""

    bytes: float
    """In decode, with the head."""
    flops: float
    """In prefill, which has no use for the head."""


def measure(
    name: str, threads: Sequence[int], prompt_tokens: int, dtype: str | None, progress: Progress = SILENT
) -> dict[str, Any]:
    """The report, with a row for each count of threads. By default those halve from the usable cores down."""
    model, kernels = _load(name, dtype, progress)
    cost = _token_cost(model, Config.read(locate(name, weights=False)))
    counts = sorted(set(threads) or {max(1, kernels.threads >> halvings) for halvings in range(4)})
    _decode_rate(model, 1)  # reads the weights in from their files

    rows = []
    with progress.bar("Measuring", 4 * len(counts)) as advance:
        for count in counts:
            kernels.threads = count
            limits = Limits.best(Limits.trial(count) for _ in range(_LIMIT_TRIALS))
            advance(1)
            batch = _decode_rate(model, _BATCH)
            advance(1)
            decode = _decode_rate(model, 1)
            advance(1)
            prefill = _prefill_rate(model, prompt_tokens)
            advance(1)
            rows.append(
                {
                    "threads": count,
                    "prefill": prefill,
                    "decode": decode,
                    "batch": batch,
                    "prefill_limit": limits.flops_per_second / cost.flops,
                    "decode_limit": limits.bytes_per_second / cost.bytes,
                    "bytes_per_second": limits.bytes_per_second,
                    "flops_per_second": limits.flops_per_second,
                }
            )
    return {
        "isa": kernels.isa,
        "dtype": str(model.context.dtype).removeprefix("torch."),
        "prompt_tokens": prompt_tokens,
        "batch_size": _BATCH,
        "rows": rows,
    }


def profile(
    name: str, threads: int | None, context: int, dtype: str | None, progress: Progress = SILENT
) -> dict[str, Any]:
    """An account of one token of single decode, after `context` tokens. Phases of one kind share a row."""
    model, kernels = _load(name, dtype, progress)
    kernels.threads = threads or kernels.threads
    progress.stage("Measuring")
    decode = _decoder(model, context)
    steps: list[list[LedgerEntry]] = []
    trials = []
    for _ in range(_LIMIT_TRIALS):
        trials.append(Limits.trial(kernels.threads))
        for _ in range(_DECODE_STEPS):
            with kernels.profiling() as entries:
                decode()
            steps.append(entries)
    return {
        "isa": kernels.isa,
        "dtype": str(model.context.dtype).removeprefix("torch."),
        "threads": kernels.threads,
        "context": context,
        "bytes_per_second": Limits.best(trials).bytes_per_second,
        "phases": [_phase_row(kind, steps) for kind in dict.fromkeys(entry.name for entry in steps[-1])],
    }


def _phase_row(kind: str, steps: Sequence[Sequence[LedgerEntry]]) -> dict[str, Any]:
    """Medians over the steps."""
    by_step = [[entry for entry in entries if entry.name == kind] for entries in steps]
    sums = {
        field: median(sum(getattr(entry, field) for entry in entries) for entries in by_step)
        for field in ("bytes", "seconds", "leader_seconds")
    }
    return {"name": kind, "count": len(by_step[-1]), **sums}


def _decoder(model: LanguageModel, context: int) -> Callable[[], object]:
    """Reads a prompt, and returns what runs a step of decode. Its sampled tokens spread over an MoE's experts."""
    length = context + 1 + _LIMIT_TRIALS * _DECODE_STEPS
    pool, (chunk,) = _new_requests(model, 1, length)
    pages = [chunk.pages] * len(pool.groups)
    request = Request(chunk.token_ids[:context], context, length, pages, sampling=Sampling(temperature=1))
    loop = DecodeLoop(model, pool.groups)
    while request.num_computed < context:
        loop.step([Work(request, min(context - request.num_computed, model.context.max_tokens))])
    return lambda: loop.step([Work(request, 1)])


def _load(name: str, dtype: str | None, progress: Progress) -> tuple[LanguageModel, CpuKernels]:
    progress.stage(f"Loading {name}")
    model = Runner(name, getattr(torch, dtype) if dtype else None).model
    if model.audio_encoder:
        raise UnsupportedError(f"{name} takes audio, and this times only text. Use benchmarks/transcription.py.")
    kernels = model.kernels
    if not isinstance(kernels, CpuKernels):
        raise UnavailableError(f"`atom bench` times the CPU kernels, but this model runs on {kernels.describe()}.")
    if model.on_transformers:
        raise UnavailableError(f"`atom bench` cannot count the work of {name}, which uses the Transformers back end.")
    return model, kernels


def _token_cost(model: LanguageModel, config: Config) -> _TokenCost:
    declared = Backbone(device=None, images=False).build(config, model.context.dtype)
    num_weights: float = sum(weight.numel() for weight in declared.model.layers.parameters())
    size: float = model.weight_bytes
    for path, moe in model.named_modules():
        if isinstance(moe, MoE):
            idle = 1 - moe.top_k / moe.experts.num_experts
            size -= idle * moe.experts.weight_bytes
            num_weights -= idle * sum(stack.numel() for stack in declared.get_submodule(f"{path}.experts").parameters())
    embedding = model.model.embed_tokens
    head = model.lm_head.matrix
    is_shared = embedding.quantized is head if embedding.quantized else embedding.weight.is_set_to(head.weight)
    if not is_shared:
        size -= embedding.weight_bytes
    return _TokenCost(bytes=size, flops=2 * num_weights)


def _new_requests(model: LanguageModel, count: int, length: int) -> tuple[PagePool, list[Chunk]]:
    """Requests of random tokens, which spread over an MoE's experts as text does."""
    if model.max_length and length > model.max_length:
        raise UnavailableError(f"This model has positions for {model.max_length} tokens, not {length}. Lower --tokens.")
    page_size = page_size_for(model)
    pages = -(-length // page_size)
    tokens = torch.randint(model.vocab_size, (count, length), generator=torch.Generator().manual_seed(0)).tolist()
    requests = [Chunk(row, 0, range(index * pages, (index + 1) * pages)) for index, row in enumerate(tokens)]
    return PagePool(model, count * pages, page_size), requests


@torch.inference_mode()
def _step_seconds(model: LanguageModel, pool: PagePool, requests: list[Chunk], tokens: slice) -> float:
    chunks = [Chunk(request.token_ids[tokens], tokens.start, request.pages) for request in requests]
    start = time.perf_counter()
    model.logits(torch.stack([hidden[-1] for hidden in pool.run(chunks)]))
    return time.perf_counter() - start


def _prefill_rate(model: LanguageModel, length: int) -> float:
    pool, requests = _new_requests(model, 1, length)
    step = model.context.max_tokens
    chunks = (slice(start, start + step) for start in range(0, length, step))
    return length / sum(_step_seconds(model, pool, requests, chunk) for chunk in chunks)


def _decode_rate(model: LanguageModel, count: int) -> float:
    length = _CONTEXT_TOKENS + _DECODE_STEPS
    pool, requests = _new_requests(model, count, length)
    _step_seconds(model, pool, requests, slice(0, _CONTEXT_TOKENS))
    positions = range(_CONTEXT_TOKENS, length)
    return count / median(_step_seconds(model, pool, requests, slice(at, at + 1)) for at in positions)
