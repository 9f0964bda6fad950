"""What each feature costs, in a small and a large model, beside the same model without it.

The models are random, with released widths, a few layers and next to no vocabulary. ATOM_CPU_ISA chooses another
build, but the limit of arithmetic stays that of the CPU's best.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.kernels.cpu.limits import Limits
from atom_core.kernels.cpu.native import LedgerEntry
from atom_core.layers.linear import Linear
from atom_core.layers.vision.encoder import NativeResolutionEncoder
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.lora import Factors, Lora, LoraRun
from atom_core.standalone.pages import PagePool
from benchmarks import random_weights
from benchmarks.random_weights import FP8_FORMAT, MXFP4_FORMAT
from benchmarks.workload import BATCH, CONTEXT_TOKENS

_PREFILL_TOKENS = 256
_PAGE_SIZE = 64
_DECODE_STEPS = 8
_LONG = 16000


def _shape(
    architecture: str, layers: int, hidden: int, intermediate: int, heads: tuple[int, int, int]
) -> dict[str, Any]:
    num_heads, num_kv_heads, head_dim = heads
    return {
        "architectures": [architecture],
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "vocab_size": 1024,
        "max_position_embeddings": 32768,
        "rms_norm_eps": 1e-6,
    }


def _hybrid(layers: int, hidden: int, intermediate: int, heads: tuple[int, int, int], v_heads: int) -> dict[str, Any]:
    return _shape("Qwen3_5ForCausalLM", layers, hidden, intermediate, heads) | {
        "linear_num_key_heads": 16,
        "linear_num_value_heads": v_heads,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
    }


def _with_vision(hidden: int, intermediate: int) -> dict[str, Any]:
    vision = {"depth": 3, "hidden_size": hidden, "intermediate_size": intermediate, "num_heads": 16}
    vision |= {"patch_size": 16, "temporal_patch_size": 2, "spatial_merge_size": 2, "num_position_embeddings": 2304}
    text = _shape("Qwen3VLForConditionalGeneration", 1, 2048, 128, (1, 1, 128))
    return text | {"vision_config": vision | {"deepstack_visual_indexes": []}}


# Each has enough layers that no CPU cache holds its weights.
_SMALL = _shape("Qwen3ForCausalLM", 12, 1024, 3072, (16, 8, 128))
_LARGE = _shape("Qwen3ForCausalLM", 1, 4096, 12288, (32, 8, 128))
_MOE = _shape("Qwen3MoeForCausalLM", 2, 2048, 6144, (32, 4, 128)) | {
    "moe_intermediate_size": 768,
    "num_experts": 32,
    "num_experts_per_tok": 8,
}
_GPT_OSS = _shape("GptOssForCausalLM", 1, 2880, 2880, (64, 8, 64)) | {"num_local_experts": 12}
_NARROW_GPT_OSS = _shape("GptOssForCausalLM", 6, 960, 960, (16, 2, 64)) | {"num_local_experts": 16}
_SMALL_HYBRID = _hybrid(8, 1024, 3584, (8, 2, 256), v_heads=16)
_LARGE_HYBRID = _hybrid(1, 4096, 12288, (16, 4, 256), v_heads=32)
_SMALL_GEMMA = _shape("Gemma3ForCausalLM", 5, 1152, 6912, (4, 1, 256))
_LARGE_GEMMA = _shape("Gemma3ForCausalLM", 1, 3840, 15360, (16, 8, 256))


@dataclass(frozen=True)
class Setup:
    """A model, and how it is run."""

    config: dict[str, Any]
    quantize: str = ""
    context: int = CONTEXT_TOKENS
    fp8_cache: bool = False
    lora_rank: int = 0


class Case(NamedTuple):
    """A feature at one size."""

    feature: str
    size: str
    setup: Setup
    without: Setup


def _format(feature: str, size: str, config: dict[str, Any], weight_format: dict[str, Any]) -> Case:
    return Case(feature, size, Setup(config | {"quantization_config": weight_format}), Setup(config))


def _option(feature: str, size: str, without: Setup, **changes: Any) -> Case:
    return Case(feature, size, replace(without, **changes), without)


def _layers(feature: str, size: str, config: dict[str, Any], kind: str, context: int = CONTEXT_TOKENS) -> Case:
    def setup(layer_type: str) -> Setup:
        return Setup(config | {"layer_types": [layer_type] * config["num_hidden_layers"]}, "int4", context)

    return Case(feature, size, setup(kind), setup("full_attention"))


_SHALLOW = _SMALL | {"num_hidden_layers": 4}
CASES = [
    _format("fp8", "Qwen3-0.6B", _SMALL, FP8_FORMAT),
    _format("fp8", "Qwen3-8B", _LARGE, FP8_FORMAT),
    _format("fp8", "Qwen3-30B-A3B", _MOE, FP8_FORMAT),
    _format("mxfp4", "gpt-oss at a third of its width", _NARROW_GPT_OSS, MXFP4_FORMAT),
    _format("mxfp4", "gpt-oss-20b", _GPT_OSS, MXFP4_FORMAT),
    _option("lora", "Qwen3-0.6B, rank 16", Setup(_SMALL, "int4"), lora_rank=16),
    _option("lora", "Qwen3-8B, rank 64", Setup(_LARGE, "int4"), lora_rank=64),
    _layers("hybrid", "Qwen3.5-0.8B", _SMALL_HYBRID, "linear_attention"),
    _layers("hybrid", "Qwen3.5-9B", _LARGE_HYBRID, "linear_attention"),
    _layers("window", "Gemma 3 1B, 512 of 2,000", _SMALL_GEMMA | {"sliding_window": 512}, "sliding_attention", 2000),
    _layers(
        "window", "Gemma 3 12B, 1,024 of 16,000", _LARGE_GEMMA | {"sliding_window": 1024}, "sliding_attention", _LONG
    ),
    _option("cache8", "Qwen3-0.6B, after 2,000", Setup(_SMALL, "int4", 2000), fp8_cache=True),
    _option("cache8", "Qwen3-8B, after 16,000", Setup(_LARGE, "int4", _LONG), fp8_cache=True),
    _option("context", "Qwen3-0.6B, after 16,000", Setup(_SHALLOW, "int4"), context=_LONG),
    _option("context", "Qwen3-8B, after 16,000", Setup(_LARGE, "int4"), context=_LONG),
]
IMAGES = {
    "Qwen3-VL-2B, 256 x 256": (_with_vision(1024, 4096), 256),
    "Qwen3.5-27B, 896 x 896": (_with_vision(1152, 4304), 896),
}
"""A config, and the side of an image in pixels."""


@contextmanager
def loaded(setup: Setup) -> Iterator[LanguageModel]:
    """From a checkpoint that lasts as long."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, ATOM_QUANTIZE=setup.quantize):
        random_weights.save(setup.config, Path(folder))
        model = Backbone(fp8_cache=setup.fp8_cache).build(Config(setup.config), torch.bfloat16)
        plan_load(model, Path(folder)).bind(torch.device("cpu"))
        yield model


def _random_lora(model: LanguageModel, rank: int) -> Lora:
    def factor(width: int) -> torch.Tensor:
        return (torch.randn(rank, width) * 0.01).bfloat16()

    linears = (module for module in model.model.layers.modules() if isinstance(module, Linear))
    return Lora({one: [Factors(factor(one.in_features), factor(one.out_features), 1.0)] for one in linears})


class Steps:
    """Runs a model's layers after its setup's context, which is random numbers in the caches."""

    def __init__(self, model: LanguageModel, setup: Setup) -> None:
        self.model = model
        self._context = setup.context
        self._lora = _random_lora(model, setup.lora_rank) if setup.lora_rank else None
        self._pages = -(-(setup.context + _PREFILL_TOKENS) // _PAGE_SIZE)
        self.sizes = {f"Prefill {_PREFILL_TOKENS}": (1, _PREFILL_TOKENS), "Single decode": (1, 1)}
        """Requests, and the tokens of each."""
        if setup.context == CONTEXT_TOKENS:
            self.sizes[f"Batch {BATCH}"] = (BATCH, 1)
        requests = max(requests for requests, _ in self.sizes.values())
        self._pool = PagePool(model, requests * self._pages, _PAGE_SIZE)
        for cache in self._pool.tensors:
            cache.copy_(torch.randn(cache.shape[1:]).to(cache.dtype))

    def prepare(self, column: str) -> Callable[[], object]:
        """Plans a step of new tokens, and returns what runs it."""
        requests, tokens = self.sizes[column]
        ids = torch.randint(self.model.vocab_size, (requests, tokens)).tolist()
        pages = self._pages
        chunks = [Chunk(row, self._context, range(i * pages, (i + 1) * pages)) for i, row in enumerate(ids)]
        step, batch = self._pool.describe(chunks)
        step = replace(step, loras=[LoraRun(self._lora, requests * tokens)])
        self._pool.plan(batch)
        return lambda: self.model(step)

    def seconds(self, column: str) -> float:
        _, tokens = self.sizes[column]
        return median(_seconds(self.prepare(column)) for _ in range(_DECODE_STEPS if tokens == 1 else 1))


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _kernels(model: LanguageModel) -> CpuKernels:
    assert isinstance(model.kernels, CpuKernels)
    return model.kernels


def _phases(model: LanguageModel, run: Callable[[], object]) -> list[LedgerEntry]:
    with _kernels(model).profiling() as entries:
        run()
    return entries


def _print_phases(title: str, entries: Sequence[LedgerEntry]) -> None:
    print(f"    {title}")
    for name in dict.fromkeys(entry.name for entry in entries):
        alike = [entry for entry in entries if entry.name == name]
        seconds = sum(entry.seconds for entry in alike)
        rate = sum(entry.bytes for entry in alike) / seconds
        print(f"      {name:<32} {len(alike):>3} x {seconds / len(alike) * 1e6:>8.0f} µs {rate / 1e9:>6.1f} GB/s")


def compare(case: Case, rounds: int, profile: bool) -> None:
    """Prints its row. The two models and the probe of the memory take turns."""
    with loaded(case.setup) as model, loaded(case.without) as plain:
        steps = Steps(model, case.setup)
        plain_steps = Steps(plain, case.without)
        cells = []
        for column, (requests, tokens) in steps.sizes.items():
            for one in (steps, plain_steps) * 2:  # the second step of a size is recorded
                one.prepare(column)()
            size = sum(entry.bytes for entry in _phases(model, steps.prepare(column)))
            turns = []
            for _ in range(rounds):
                limit = Limits.trial(_kernels(model).threads).bytes_per_second
                seconds = steps.seconds(column)
                turns.append((seconds, plain_steps.seconds(column) / seconds, size / seconds / limit, limit))
            seconds, ratio, share, limit = map(median, zip(*turns, strict=True))
            cells.append(f"{requests * tokens / seconds:.0f} ({ratio:.2f})")
            if requests * tokens == 1:
                cells.append(f"{share:.0%} of {limit / 1e9:.0f} GB/s")
        print(f"| {case.feature} | {case.size} | {' | '.join(cells)} |", flush=True)
        if profile:
            for column in steps.sizes:
                _print_phases(column, _phases(model, steps.prepare(column)))
                _print_phases(f"{column}, without", _phases(plain, plain_steps.prepare(column)))


def encode(name: str, rounds: int, profile: bool) -> None:
    """Prints the row of an image, with the vision encoder's arithmetic beside float32's limit."""
    config, side = IMAGES[name]
    with loaded(Setup(config)) as model:
        encoder = model.vision_encoder
        assert isinstance(encoder, NativeResolutionEncoder)
        shape = encoder.shape
        across = side // shape.patch[-1]
        patches = across**2
        pixels = torch.randn(patches, encoder.geometry.patch_values)

        def run() -> object:
            return encoder(pixels, torch.tensor([[1, across, across]]))

        planned = Backbone(device=None).build(Config(config), torch.bfloat16).vision_encoder  # binding drops parameters
        assert isinstance(planned, NativeResolutionEncoder)
        by_patch = sum(weight.numel() for weight in (*planned.blocks.parameters(), *planned.patches.parameters()))
        by_patch += sum(weight.numel() for weight in planned.merger.parameters()) // 4
        flops = 2 * patches * (by_patch + shape.num_layers * 2 * patches * shape.hidden_size)
        run()
        turns = [(_seconds(run), Limits.trial(_kernels(model).threads).flops_per_second) for _ in range(rounds)]
        seconds, limit = map(median, zip(*turns, strict=True))
        print(f"| {name} | {seconds * 1e3:.0f} | {flops / seconds / limit:.0%} of {limit / 1e9:.0f} GFLOPS |")
        if profile:
            _print_phases("One image", _phases(model, run))


@torch.inference_mode()
def main() -> None:
    """Prints the tables."""
    features = [*dict.fromkeys(case.feature for case in CASES), "images"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", choices=features, default=features)
    parser.add_argument("--size", default="", help="only the sizes whose names have this text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="also print the phases of each step")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    if cases := [case for case in CASES if case.feature in arguments.features and arguments.size in case.size]:
        print("Tokens per second, and in brackets the speed over that without the feature.\n")
        print(
            f"| Feature | Size | Prefill {_PREFILL_TOKENS} | Single decode | Its share of the limit | Batch {BATCH} |"
        )
        print("|---|---|--:|--:|--:|--:|")
    for case in cases:
        compare(case, arguments.rounds, arguments.profile)
    if "images" in arguments.features:
        print("\n| Vision encoder, of three layers | ms for an image | Share of the limit |\n|---|--:|--:|")
        for name in IMAGES:
            if arguments.size in name:
                encode(name, arguments.rounds, arguments.profile)


if __name__ == "__main__":
    main()
