"""The checkpoint and the model that a vLLM config names."""

from pathlib import Path
from typing import Any

from atom_core.backbone import Backbone
from atom_core.checkpoint import formats
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import CONFIG, locate
from atom_core.checkpoint.plan import plan_load
from atom_core.layers.causal_lm import CausalLM
from atom_vllm.refusals import UnsupportedError

_HIDDEN = "atom_weight_format"
MAPPED, RANDOM = "atom", "atom_dummy"
_LOAD_FORMATS = {"auto": MAPPED, "hf": MAPPED, "safetensors": MAPPED, "dummy": RANDOM, MAPPED: MAPPED, RANDOM: RANDOM}


def take_over(vllm_config: Any) -> None:
    """Select ATOM's loader, and try its plan at once: in the front process, an error still reaches the caller."""
    load_config = vllm_config.load_config
    if load_config.load_format not in _LOAD_FORMATS:
        raise UnsupportedError(f"ATOM does not support --load-format {load_config.load_format}. Use auto or dummy.")
    load_config.load_format = _LOAD_FORMATS[load_config.load_format]
    model = build(backbone_of(vllm_config), vllm_config)
    if load_config.load_format == MAPPED:
        plan_load(model, folder_of(vllm_config.model_config, load_config))


def backbone_of(vllm_config: Any) -> Backbone:
    return Backbone("vllm", vllm_config.device_config.device_type, vllm_config.scheduler_config.max_num_batched_tokens)


def hide_weight_format(hf_config: Any) -> None:
    """The core reads quantized weights itself. vLLM would look for GPU kernels, and refuse float32 activations."""
    hidden: dict[str, Any] = {}
    for config in (hf_config.get_text_config(), hf_config):
        hidden |= {key: vars(config).pop(key) for key in formats.KEYS if vars(config).get(key)}
    setattr(hf_config, _HIDDEN, hidden)


def build(backbone: Backbone, vllm_config: Any) -> CausalLM:
    """From the config as vLLM holds it, so that --hf-overrides and its like apply."""
    model_config = vllm_config.model_config
    values = model_config.hf_config.to_dict()
    values |= values.pop(_HIDDEN, {})
    folder = folder_of(model_config, vllm_config.load_config, weights=False)
    if (folder / CONFIG).exists():
        # An override of the RoPE section replaces all of it, which would drop the checkpoint's base.
        stored = Config.read(folder)
        if theta := stored.section("rope_parameters").values.get("rope_theta", stored.values.get("rope_theta")):
            values.setdefault("rope_theta", theta)
    return backbone.build(Config(values), model_config.dtype)


def folder_of(model_config: Any, load_config: Any, weights: bool = True) -> Path:
    return locate(
        model_config.model,
        revision=model_config.revision,
        cache_dir=load_config.download_dir,
        token=model_config.hf_token,
        weights=weights,
    )
