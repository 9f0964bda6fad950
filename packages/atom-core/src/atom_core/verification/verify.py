"""Seeded random tokens through ATOM and the checkpoint's reference, in float32. Then as a host serves."""

import math
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from atom_core.checkpoint.files import locate
from atom_core.comparison import MODEL_TOLERANCE
from atom_core.errors import UnsupportedError
from atom_core.layers.context import Task
from atom_core.layers.encoder import Encoder
from atom_core.models.base.language_model import LanguageModel
from atom_core.progress import SILENT, Progress
from atom_core.settings import Settings
from atom_core.standalone.pooled import PooledRunner, is_for_pooling
from atom_core.standalone.runner import Runner
from atom_core.verification.reference import load_reference
from atom_core.verification.reference_rounding import ModuleRounding, Rounding, TensorRounding
from atom_core.verification.serving import compare_serving, default_dtype
from atom_core.verification.steps import in_steps, random_tokens, token_errors

SERVING_STAGE = "serving"
"""The last stage."""

Stages = dict[str, Tensor]
"""[tokens, ...] for the embeddings, for the residual stream after each layer, and for the output."""


@torch.inference_mode()
def compare(name: str, tokens: int, dtype: str | None = None, progress: Progress = SILENT) -> dict[str, Any]:
    """The report of `atom verify --json`. `dtype` is that of the kernels that serve, by default a host's."""
    progress.stage("Running ATOM")
    folder = locate(name, weights=False)
    runner = (PooledRunner if is_for_pooling(folder) else Runner)(name, torch.float32)
    if runner.model.audio_encoder:
        raise UnsupportedError(f"{name} takes audio, and this compares only models of text.")
    folder = locate(name)
    ids = random_tokens(runner.model, tokens)
    ours, cause = _through_atom(runner, ids)

    progress.stage("Running transformers")
    theirs = _through_transformers(folder, ids, runner)
    quantization = None
    if kind := Settings.from_environment().quantize:
        progress.stage(f"Running transformers on weights rounded to {kind}")
        *_, exact_output = theirs.values()
        bits = int(kind.removeprefix("int"))
        context = runner.model.context
        rounding = (
            ModuleRounding(context, bits) if runner.model.on_transformers else TensorRounding(folder, context, bits)
        )
        theirs = _through_transformers(folder, ids, runner, rounding)
        *_, rounded_output = theirs.values()
        quantization = {"kind": kind, **_cost_of_rounding(rounded_output, exact_output)}

    errors = {stage: float(token_errors(ours[stage], theirs[stage]).max()) for stage in ours}
    if runner.model.context.task == "generate" and cause is None:
        with_decodes = token_errors(in_steps(runner.model, ids), theirs["logits"])
        errors["logits"] = max(errors["logits"], float(with_decodes.max()))
    first = next((stage for stage, error in errors.items() if error > MODEL_TOLERANCE), None)

    serving = None
    serving_dtype = getattr(torch, dtype) if dtype else default_dtype(folder, isinstance(runner, PooledRunner))
    if first is None and serving_dtype != torch.float32:
        progress.stage("Running the kernels that serve")
        serving = compare_serving(folder, runner.model, serving_dtype, tokens)
        first = SERVING_STAGE if serving["fault"] else None
    non_finite = {"atom": _first_non_finite(ours), "transformers": _first_non_finite(theirs)}
    return {
        "matches": first is None,
        "first_difference": first,
        "kernels": runner.model.kernels.describe(),
        "tolerance": MODEL_TOLERANCE,
        "errors": errors,
        "quantization": quantization,
        "non_finite": {**non_finite, "cause": cause} if any(non_finite.values()) else None,
        "serving": serving,
    }


def _cost_of_rounding(rounded_logits: Tensor, exact_logits: Tensor) -> dict[str, float]:
    errors = token_errors(rounded_logits, exact_logits)
    return {
        "median_error": float(errors.median()),
        "largest_error": float(errors.max()),
        "same_top_token": float((rounded_logits.argmax(1) == exact_logits.argmax(1)).float().mean()),
    }


def _first_non_finite(stages: Stages) -> str | None:
    return next((stage for stage, values in stages.items() if not values.isfinite().all()), None)


def _named(streams: list[Tensor], output: Tensor, task: Task) -> Stages:
    stages = {f"layer {i - 1}" if i else "embeddings": stream for i, stream in enumerate(streams)}
    return stages | {"pooled embedding" if task == "embed" else "logits": output}


def _through_atom(runner: Runner | PooledRunner, ids: Tensor) -> tuple[Stages, str | None]:
    """Also ATOM's own account of why its logits are not finite, if they are not."""
    decoder = runner.model.model
    streams = []

    def after(layer: object, inputs: tuple[Tensor, ...], update: Tensor | None) -> None:
        stream = inputs[0].clone() if update is None else inputs[0] + update * decoder.update_scale
        streams.append(stream.cpu())

    layers = [] if runner.model.on_transformers else list(decoder.layers.values())
    hooks = [layer.register_forward_pre_hook(lambda layer, inputs: after(layer, inputs, None)) for layer in layers[:1]]
    hooks += [layer.register_forward_hook(after) for layer in layers]
    task = runner.model.context.task
    try:
        output = runner([ids.tolist()]) if isinstance(runner, PooledRunner) else runner.logits(ids.tolist())
    except FloatingPointError as error:
        return _named(streams, torch.full((len(ids), 1), math.nan), task), str(error)
    finally:
        for hook in hooks:
            hook.remove()
    return _named(streams, output, task), None


def _through_transformers(
    folder: Path, ids: Tensor, runner: Runner | PooledRunner, rounding: Rounding | None = None
) -> Stages:
    task = runner.model.context.task
    streams = []
    try:
        model = load_reference(folder, rounding, task)
        layers = _layers_of(model, runner.model)
        for layer in layers[:1]:
            layer.register_forward_pre_hook(lambda layer, inputs: streams.append(inputs[0][0]))
        for layer in layers:
            layer.register_forward_hook(
                lambda layer, inputs, out: streams.append((out[0] if isinstance(out, tuple) else out)[0])
            )
        outputs = model(ids[None], use_cache=False)
    except Exception as error:
        raise UnsupportedError(
            f"ATOM runs this model, but transformers {transformers.__version__} cannot here: {error}"
        ) from error
    if isinstance(runner, PooledRunner) and task == "embed":
        return _named(streams, runner.embeddings(outputs.last_hidden_state[0], [len(ids)]), task)
    return _named(streams, outputs.logits if task == "classify" else outputs.logits[0], task)


def _layers_of(reference: Any, model: LanguageModel) -> Any:
    """On the Transformers back end they are transformers' own, so only the output is compared."""
    if model.on_transformers:
        return []
    if isinstance(model.model, Encoder):
        return next(module for module in reference.base_model.modules() if isinstance(module, torch.nn.ModuleList))
    # Llama 4 gives the whole model as its decoder.
    return next(module.layers for module in reference.get_decoder().modules() if hasattr(module, "layers"))
