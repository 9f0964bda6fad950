"""The checkpoint and the model that a vLLM config names."""

from dataclasses import replace
from typing import Any

from atom_core.backbone import Backbone
from atom_core.errors import UnsupportedError
from atom_core.hosting.source import Source, screened_config
from atom_core.layers.causal_lm import CausalLM
from atom_core.parallel.groups import Groups
from atom_vllm import ranks

MAPPED, RANDOM = "atom", "atom_dummy"
_TABLE_PADDING = 128
_LOAD_FORMATS = {"auto": MAPPED, "hf": MAPPED, "safetensors": MAPPED, "dummy": RANDOM, MAPPED: MAPPED, RANDOM: RANDOM}


def take_over(vllm_config: Any) -> None:
    """Select ATOM's loader, and check the checkpoint at once."""
    load_config = vllm_config.load_config
    if load_config.load_format not in _LOAD_FORMATS:
        raise UnsupportedError(f"ATOM does not support --load-format {load_config.load_format}. Use auto or dummy.")
    load_config.load_format = _LOAD_FORMATS[load_config.load_format]
    source_of(vllm_config.model_config, load_config).check(planned(vllm_config))


def planned(vllm_config: Any) -> CausalLM:
    backbone = backbone_of(vllm_config, ranks.planned(vllm_config))
    return build(backbone if backbone.device == "cpu" else replace(backbone, device=None), vllm_config)


def check_head(model_config: Any) -> None:
    Backbone("vllm", images=False, speculation="head").build(
        screened_config(model_config.hf_config, later_overrides=True), model_config.dtype
    )


def backbone_of(vllm_config: Any, groups: Groups) -> Backbone:
    media = vllm_config.model_config.multimodal_config
    images = media is not None and all(media.get_limit_per_prompt(kind) for kind in ("image", "vision_chunk"))
    return Backbone(
        "vllm",
        vllm_config.device_config.device_type,
        vllm_config.scheduler_config.max_num_batched_tokens,
        groups,
        images,
        vllm_config.speculative_config and ("head" if vllm_config.speculative_config.method == "mtp" else "host"),
        vllm_config.scheduler_config.max_num_seqs,
        # A page table is padded past the longest request.
        vllm_config.model_config.max_model_len + _TABLE_PADDING * (vllm_config.cache_config.block_size or 1),
    )


def build(backbone: Backbone, vllm_config: Any) -> CausalLM:
    model_config = vllm_config.model_config
    return backbone.build(screened_config(model_config.hf_config, later_overrides=True), model_config.dtype)


def source_of(model_config: Any, load_config: Any) -> Source:
    random_weights = load_config.load_format == RANDOM
    return Source(
        model_config.model, model_config.revision, load_config.download_dir, model_config.hf_token, random_weights
    )
