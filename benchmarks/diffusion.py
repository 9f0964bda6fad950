"""One denoising step of Flux's transformer, at its real width with fewer layers: ATOM in omni beside diffusers."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

_CONFIG = {"num_layers": 1, "num_single_layers": 1, "guidance_embeds": True}
_SIDE = 16  # an image of 256 x 256
_TEXT_TOKENS = 128
_PROGRAMS = ("atom bfloat16", "diffusers bfloat16", "diffusers float32")


def _inputs(dtype: torch.dtype) -> dict[str, Any]:
    torch.manual_seed(0)
    places = torch.cartesian_prod(torch.zeros(1), *[torch.arange(float(_SIDE))] * 2)
    tensors = {
        "hidden_states": torch.randn(1, _SIDE**2, 64),
        "encoder_hidden_states": torch.randn(1, _TEXT_TOKENS, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "guidance": torch.tensor([4.0]),
        "img_ids": places,
        "txt_ids": torch.zeros(_TEXT_TOKENS, 3),
    }
    return {name: tensor.to(dtype) for name, tensor in tensors.items()} | {"return_dict": False}


def _peak_bytes() -> int:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) << 10


def _report(load: Callable[[], Any], dtype: torch.dtype, rounds: int) -> None:
    before = _peak_bytes()
    start = time.perf_counter()
    model = load()
    loading = time.perf_counter() - start
    steps = []
    with torch.inference_mode():
        for _ in range(1 + rounds):
            start = time.perf_counter()
            (output,) = model(**_inputs(dtype))
            steps.append(time.perf_counter() - start)
    print(json.dumps([statistics.median(steps[1:]), loading, _peak_bytes() - before, output.flatten().tolist()]))


def _measure(program: str, folder: Path, rounds: int) -> None:
    name, dtype_name = program.split()
    dtype = getattr(torch, dtype_name)
    if name == "diffusers":
        from diffusers import FluxTransformer2DModel as Theirs

        return _report(lambda: Theirs.from_pretrained(folder, torch_dtype=dtype), dtype, rounds)

    from vllm.model_executor.model_loader.weight_utils import safetensors_weights_iterator
    from vllm.utils.torch_utils import set_default_torch_dtype
    from vllm_omni.diffusion.models.flux.flux_transformer import FluxTransformer2DModel

    from atom_omni import linear
    from benchmarks.omni_worker import worker

    def load(od_config: Any) -> Any:
        with set_default_torch_dtype(dtype):
            model = FluxTransformer2DModel(od_config=od_config, **_CONFIG)
        model.load_weights(safetensors_weights_iterator([*map(str, folder.glob("*.safetensors"))], False))
        linear.adopt(model)
        return model.eval()

    with worker(transformer=_CONFIG, dtype=dtype) as started:
        return _report(lambda: load(started.od_config), dtype, rounds)


def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        return _measure(arguments.one[0], Path(arguments.one[1]), arguments.rounds)

    from diffusers import FluxTransformer2DModel

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        FluxTransformer2DModel(**_CONFIG).bfloat16().save_pretrained(folder)
        for program in _PROGRAMS:
            command = [
                sys.executable,
                "-m",
                "benchmarks.diffusion",
                f"--rounds={arguments.rounds}",
                "--one",
                program,
                folder,
            ]
            lines = subprocess.check_output(command, text=True).splitlines()
            results[program] = json.loads(next(line[line.index("[") :] for line in lines if line.endswith("]]")))
    print("| Program | Step, s | Over ATOM's | Load, s | Peak memory, GB | Error |\n|---|--:|--:|--:|--:|--:|")
    exact = torch.tensor(results[_PROGRAMS[-1]][-1])
    for program, (step, loading, peak, output) in results.items():
        error = (torch.tensor(output) - exact).norm() / exact.norm()
        ratio = step / results[_PROGRAMS[0]][0]
        print(f"| {program} | {step:.2f} | {ratio:.2f} | {loading:.1f} | {peak / 1e9:.1f} | {error:.2%} |")
    return None


if __name__ == "__main__":
    main()
