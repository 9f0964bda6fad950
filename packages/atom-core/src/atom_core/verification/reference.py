"""A checkpoint's reference: the same model in transformers, with plain float32 weights and activations."""

from pathlib import Path
from typing import Any

import torch
import transformers

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import gguf_of
from atom_core.layers.context import Task
from atom_core.machine import format_bytes, usable_memory
from atom_core.models.base.family import AUTO_CLASSES
from atom_core.quantization.compressed_tensors import ONLY_STACKS
from atom_core.verification import reference_gguf, reference_weights
from atom_core.verification.reference_rounding import Rounding

_FORMAT_KEYS = ("quantization_config", "compression_config", "quantization")


def load_reference(folder: Path, rounding: Rounding | None = None, task: Task = "generate") -> Any:
    """transformers reads a plain checkpoint by itself. It gets any other as dequantized tensors."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    declared = _take_weight_format(config) or dict(Config.read(folder).format_section.values)
    auto = _auto_class(config, task)
    with torch.device("meta"):
        outline = auto.from_config(config, trust_remote_code=False)
    from_tensors = bool(declared or rounding)
    _require_memory(outline, from_tensors)

    options = {"config": config, "dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    if from_tensors:
        if gguf := gguf_of(folder):
            if rounding:
                raise ValueError("a GGUF file is compared only without ATOM_QUANTIZE")
            tensors = reference_gguf.read_tensors(gguf, outline)
        else:
            tensors = reference_weights.dequantize_all(reference_weights.read_tensors(folder), declared)
        if rounding:
            rounding.round_stored(tensors)
        family = config.get_text_config().model_type
        if family in ONLY_STACKS:
            reference_weights.fuse_gates_and_ups(tensors)
        reference_weights.stack_fused_experts(tensors, inputs_first=family in ("gpt_oss", "llama4_text"))
        model, loading = type(outline).from_pretrained(None, state_dict=tensors, **options)
    else:
        model, loading = type(outline).from_pretrained(folder, use_safetensors=True, **options)
    _require_weights(model, loading["missing_keys"])
    if factors := getattr(config, "gguf_rope_factors", None):
        model.model.rotary_emb.inv_freq /= torch.tensor(factors)
    if rounding:
        rounding.round_loaded(model)
    return model.eval()


def _auto_class(config: Any, task: Task) -> Any:
    if task != "generate":
        return getattr(transformers, AUTO_CLASSES[task])
    sees = getattr(config, "vision_config", None) is not None
    return transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM


def _take_weight_format(config: Any) -> dict[str, Any]:
    """Removes it, or transformers would bring in its own quantized layers."""
    found = [vars(section).pop(key, None) for section in (config, config.get_text_config()) for key in _FORMAT_KEYS]
    return next(filter(None, found), {})


def _require_memory(outline: Any, from_tensors: bool) -> None:
    needed = 4 * outline.num_parameters()
    if from_tensors:  # transformers stacks the experts while the tensors that it was given are still held
        needed += 4 * sum(weight.numel() for weight in outline.parameters() if weight.ndim == 3)
    if needed > (available := usable_memory().available):
        raise MemoryError(f"it needs {format_bytes(needed)} in float32, and {format_bytes(available)} is available")


def _require_weights(model: Any, missing: set[str]) -> None:
    """transformers draws at random what it does not find, and that would pass for a fault of ATOM's."""
    used = (model.get_decoder(), model.get_output_embeddings())
    prefixes = tuple(f"{path}." for path, module in model.named_modules() if module in used)
    if lacking := sorted(name for name in missing if name.startswith(prefixes)):
        raise ValueError(f"it does not find {len(lacking)} of its weights, such as {lacking[0]}")
