"""stable-diffusion.cpp as a peer, through its own program."""

import re
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.diffusion_models import flux2_as_released

_WEIGHTS = "diffusion_pytorch_model.safetensors"
_TEXT_WEIGHTS = "text_encoder/model.safetensors"
_LOGGED = {"Text": "get_learned_condition", "Denoiser": "sampling", "VAE": "decode_first_stage"}
_QWEN3_VOCABULARY = 151936


def measure(source: Path, kind: str, folder: Path, size: int, steps: int) -> dict[str, float]:
    """The seconds of each part that it logs, with the pipeline in `folder` as this `kind` of weights."""
    files = _klein_files(folder) if (folder / "transformer").exists() else _unet_files(folder)
    request = ["--prompt", "a lighthouse", "--width", size, "--height", size, "--steps", steps, "--cfg-scale", 1]
    options = ["--type", kind, "--threads", torch.get_num_threads(), "--output", folder / "image.png"]
    command = [str(word) for word in (source / "build/bin/sd-cli", *files, *request, *options)]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    found = {part: re.search(rf"{name} completed, taking (\S+)s", done.stdout) for part, name in _LOGGED.items()}
    seconds = {part: float(match[1]) for part, match in found.items() if match}
    if done.returncode or len(seconds) < len(_LOGGED):
        raise RuntimeError(f"sd-cli failed:\n{done.stdout[-2000:]}")
    return seconds | {"Image": sum(seconds.values())}


def _unet_files(folder: Path) -> list[object]:
    """It needs the prefix that transformers used to give CLIP's tensors."""
    renamed = folder / "renamed"
    if not renamed.exists():
        (renamed / "text_encoder").mkdir(parents=True)
        for part in ("unet", "vae"):
            (renamed / part).symlink_to(folder / part)
        tensors = load_file(folder / _TEXT_WEIGHTS)
        save_file({f"text_model.{name}": tensor for name, tensor in tensors.items()}, renamed / _TEXT_WEIGHTS)
    return ["--model", renamed]


def _klein_files(folder: Path) -> list[object]:
    """It reads only the authors' names, and brings Qwen3's whole tokenizer.

    Of so shallow an encoder it takes one hidden state and not three, which saves it a little work.
    """
    transformer = folder / "released.safetensors"
    encoder = folder / "encoder.safetensors"
    if not encoder.exists():
        tensors = load_file(folder / _TEXT_WEIGHTS)
        words = tensors["model.embed_tokens.weight"]
        tensors["model.embed_tokens.weight"] = words[torch.arange(_QWEN3_VOCABULARY) % len(words)]
        save_file(tensors, encoder)
        save_file(flux2_as_released(3072, words.shape[1], 128, 128, torch.bfloat16), transformer)
    return ["--diffusion-model", transformer, "--llm", encoder, "--vae", folder / "vae" / _WEIGHTS]
