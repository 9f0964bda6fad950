"""Whole images, by part: ATOM in omni beside diffusers and stable-diffusion.cpp, for a transformer and for a UNet."""

import argparse
import collections
import contextlib
import gc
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

from benchmarks import stable_diffusion_cpp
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
_PRECISIONS = ("bfloat16", "int8", "int4")
_MEMORY = ("Weights", "Peak of loading", "Peak")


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


def _weights_held() -> float:
    """Of every network in this process, in GB. A weight that was replaced has strides of 0."""
    modules = [one for one in gc.get_objects() if issubclass(type(one), nn.Module)]
    tensors = [weight for module in modules for weight in module.parameters(recurse=False) if all(weight.stride())]
    for module in modules:
        matrices = [*vars(module).get("atom_matrices", ()), vars(module).get("atom_phases")]
        tensors += [tensor for matrix in matrices if matrix for tensor in matrix.tensors]
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors if not tensor.is_meta}.values()) / 1e9


def _measure(program: str, model: str, folder: Path, size: int, steps: int) -> dict[str, float]:
    before = _gigabytes("VmRSS")
    with _started(program, model, folder) as draw:
        draw("load", height=64, width=64, num_inference_steps=1, guidance_scale=1.0)
        memory = {"Weights": _weights_held(), "Peak of loading": _gigabytes("VmHWM") - before}
        draw("warm up", height=size, width=size, num_inference_steps=1, guidance_scale=1.0)
        seconds = _time_parts()
        start = time.perf_counter()
        draw("a lighthouse", height=size, width=size, num_inference_steps=steps, guidance_scale=1.0)
        return {**seconds, "Image": time.perf_counter() - start, **memory, "Peak": _gigabytes("VmHWM") - before}


def _in_a_child(function: Callable[..., Any], *args: Any) -> Any:
    """Forked, so that it need not import omni again."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *args).result()


def _compare(model: str, folder: Path, arguments: argparse.Namespace) -> Iterator[tuple[str, dict[str, float]]]:
    request = (folder, arguments.size, arguments.steps)
    yield f"diffusers, {_best_dtype()}".replace("torch.", ""), _in_a_child(_measure, "diffusers", model, *request)
    for precision in arguments.precisions:
        yield f"ATOM, {precision}", _in_a_child(_measure, precision, model, *request)
    for kind in arguments.sd_cpp_types if arguments.sd_cpp else ():
        measured = _in_a_child(stable_diffusion_cpp.measure, arguments.sd_cpp, kind, *request)
        yield f"stable-diffusion.cpp, {kind}", measured


def _table(results: dict[str, dict[str, float]]) -> Iterator[str]:
    columns = [*_TIMES, *(f"{name}, GB" for name in _MEMORY)]
    yield f"| Program | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"
    baseline = next(iter(results.values()))
    for name, result in results.items():
        times = [f"{result[part]:.2f} ({baseline[part] / result[part]:.2f})" for part in _TIMES]
        memory = [f"{result[kind]:.2f}" if kind in result else "" for kind in _MEMORY]
        yield f"| {name} | {' | '.join(times + memory)} |"


def main() -> None:
    """Prints a table for each model."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="*", choices=_PRECISIONS, default=_PRECISIONS[:2], help="ATOM's")
    parser.add_argument("--sd-cpp", type=Path, help="stable-diffusion.cpp's source, with build/bin/sd-cli")
    parser.add_argument("--sd-cpp-types", nargs="+", default=["bf16", "q8_0"])
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    lines = []
    for model in arguments.models:
        results = {}
        with tempfile.TemporaryDirectory() as folder:
            _in_a_child(save, model, Path(folder))
            for name, result in _compare(model, Path(folder), arguments):
                print(f"Measured {model} in {name}: {result}", file=sys.stderr)
                results[name] = result
        lines += [
            f"\n{MODELS[model].description}: {arguments.size} x {arguments.size} in {arguments.steps} steps.",
            "Seconds, with the first row's divided by them.\n",
            *_table(results),
        ]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
