"""Whole images, by part: ATOM in omni beside diffusers in its best dtype, for a transformer and for a UNet."""

import argparse
import collections
import contextlib
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn
from vllm_omni import Omni
from vllm_omni.inputs.data import OmniDiffusionSamplingParams

from benchmarks.diffusion_models import MODELS, save

Draw = Callable[..., object]
_PARTS = {
    "Qwen3ForCausalLM": "Text",
    "CLIPTextModel": "Text",
    "Flux2Transformer2DModel": "Denoiser",
    "UNet2DConditionModel": "Denoiser",
    "Decoder": "VAE",
}
_TIMES = ("Text", "Denoiser", "VAE", "Image")
_PROGRAMS = ("diffusers", "bfloat16", "int8", "int4")


def _best_dtype() -> torch.dtype:
    return torch.bfloat16 if torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


def _gigabytes(field: str) -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e9


@contextlib.contextmanager
def _started(program: str, model: str, folder: Path) -> Iterator[Draw]:
    if program == "diffusers":
        pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=_best_dtype())
        yield lambda prompt, **settings: pipeline(prompt=prompt, **settings, **MODELS[model].call)
        return
    os.environ["ATOM_QUANTIZE"] = "" if program == "bfloat16" else program
    with contextlib.closing(Omni(model=str(folder), dtype="bfloat16")) as omni:
        yield lambda prompt, **settings: omni.generate(prompt, OmniDiffusionSamplingParams(**settings), use_tqdm=False)


def _time_parts() -> dict[str, float]:
    """From now on, wherever in this process they run."""
    seconds: dict[str, float] = collections.defaultdict(float)

    def count(module: nn.Module, sign: int) -> None:
        if part := _PARTS.get(type(module).__name__):
            seconds[part] += sign * time.perf_counter()

    nn.modules.module.register_module_forward_pre_hook(lambda module, *_: count(module, -1))
    nn.modules.module.register_module_forward_hook(lambda module, *_: count(module, 1))
    return seconds


def _measure(program: str, model: str, folder: Path, size: int, steps: int) -> dict[str, float]:
    before = _gigabytes("VmRSS")
    with _started(program, model, folder) as draw:
        draw("warm up", height=64, width=64, num_inference_steps=1, guidance_scale=1.0)
        loaded = _gigabytes("VmRSS") - before
        seconds = _time_parts()
        start = time.perf_counter()
        draw("a lighthouse", height=size, width=size, num_inference_steps=steps, guidance_scale=1.0)
        return {**seconds, "Image": time.perf_counter() - start, "Loaded": loaded, "Peak": _gigabytes("VmHWM") - before}


def _in_a_child(function: Callable[..., Any], *args: Any) -> Any:
    """Forked, so that it need not import omni again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def main() -> None:
    """Prints a table for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--programs", nargs="+", choices=_PROGRAMS, default=_PROGRAMS[:3], help="the baseline first")
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    lines = []
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            _in_a_child(save, model, Path(folder))
            settings = (model, Path(folder), arguments.size, arguments.steps)
            results = {}
            for program in arguments.programs:
                results[program] = _in_a_child(_measure, program, *settings)
                print(f"Measured {model} in {program}: {results[program]}", file=sys.stderr)
        lines += [
            f"\n{MODELS[model].description}: {arguments.size} x {arguments.size} in {arguments.steps} steps.",
            "Seconds, with the first row's divided by them.\n",
            f"| Program | {' | '.join(_TIMES)} | Loaded, GB | Peak, GB |\n|---|{'--:|' * (len(_TIMES) + 2)}",
        ]
        baseline = results[arguments.programs[0]]
        for program, result in results.items():
            name = f"diffusers, {_best_dtype()}".replace("torch.", "") if program == "diffusers" else f"ATOM, {program}"
            times = " | ".join(f"{result[part]:.2f} ({baseline[part] / result[part]:.2f})" for part in _TIMES)
            lines.append(f"| {name} | {times} | {result['Loaded']:.2f} | {result['Peak']:.2f} |")
    print("\n".join(lines))


if __name__ == "__main__":
    main()
