"""One prompt of seeded random tokens, in float32, through ATOM and through transformers."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from atom_core import machine
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.cli import text
from atom_core.errors import UnsupportedError
from atom_core.standalone.runner import Runner

TOLERANCE = 1e-3
"""For any token, as a share of the length of transformers' vector."""


@torch.inference_mode()
def compare(name: str, tokens: int) -> dict[str, Any]:
    text.progress("Running ATOM")
    runner = Runner(name, torch.float32)
    # Half of the vocabulary, since its end may hold an image's marks.
    ids = torch.randint(max(1, runner.model.vocab_size // 2), (tokens,), generator=torch.Generator().manual_seed(0))
    ours = _through_atom(runner, ids)
    text.progress("Running transformers")
    theirs = _through_transformers(locate(name), ids)
    stages = ["embeddings", *(f"layer {i}" for i in range(len(ours) - 2)), "logits"]
    errors = {stage: _error(*pair) for stage, *pair in zip(stages, ours, theirs, strict=True)}
    first = next((stage for stage, error in errors.items() if error > TOLERANCE), None)
    kernels = runner.model.kernels.describe()
    return {
        "matches": first is None,
        "first_difference": first,
        "kernels": kernels,
        "tolerance": TOLERANCE,
        "errors": errors,
    }


def _error(ours: Tensor, theirs: Tensor) -> float:
    ours, theirs = ours.flatten(1), theirs.flatten(1)
    shares = (ours - theirs).square().sum(1).sqrt() / theirs.square().sum(1).sqrt().clamp(min=1e-20)
    return float(shares.nan_to_num(math.inf).clamp(max=1e9).max())


def _through_atom(runner: Runner, ids: Tensor) -> list[Tensor]:
    """The residual stream before the first layer and after each, and the logits."""
    decoder, streams = runner.model.model, []

    def after(layer: object, inputs: tuple[Tensor, ...], update: Tensor | None) -> None:
        streams.append(inputs[0].clone() if update is None else inputs[0] + update * decoder.update_scale)

    layers = list(decoder.layers.values())
    layers[0].register_forward_pre_hook(lambda layer, inputs: after(layer, inputs, None))
    for layer in layers:
        layer.register_forward_hook(after)
    logits = runner.logits(ids.tolist())
    return [*(stream.cpu() for stream in streams), logits]


def _through_transformers(folder: Path, ids: Tensor) -> list[Tensor]:
    auto = (
        transformers.AutoModelForImageTextToText
        if Config.read(folder).has("vision_config")
        else transformers.AutoModelForCausalLM
    )
    streams = []
    try:
        with torch.device("meta"):
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            needed = 4 * auto.from_config(config, trust_remote_code=False).num_parameters()
        if needed > (available := machine.usable_memory().available):
            raise MemoryError(f"it needs {text.size(needed)} in float32, and {text.size(available)} is available")
        options = {
            "dtype": torch.float32,
            "attn_implementation": "eager",
            "trust_remote_code": False,
            "use_safetensors": True,
        }
        model = auto.from_pretrained(folder, **options).eval()
        layers = model.get_decoder().layers
        layers[0].register_forward_pre_hook(lambda layer, inputs: streams.append(inputs[0][0]))
        for layer in layers:
            layer.register_forward_hook(
                lambda layer, inputs, out: streams.append((out[0] if isinstance(out, tuple) else out)[0])
            )
        logits = model(ids[None], use_cache=False).logits[0]
    except Exception as error:
        raise UnsupportedError(
            f"ATOM runs this model, but transformers {transformers.__version__} cannot here: {error}"
        ) from error
    return [*streams, logits]


def describe(report: dict[str, Any]) -> str:
    errors, first, kernels = report["errors"], report["first_difference"], report["kernels"]
    if first is None:
        return f"ATOM matches transformers on {kernels}. The largest difference is {max(errors.values()):.1e}."
    return f"ATOM differs from transformers on {kernels}, first at {first}: by {errors[first]:.1e} of its length."
