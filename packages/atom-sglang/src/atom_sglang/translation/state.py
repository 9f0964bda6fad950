"""Recurrent state, in the terms that SGLang's pools take. SGLang would infer it from its own config classes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateDType, Mamba2StateShape

from atom_core.runtime.cache import CacheSpec


@dataclass(frozen=True)
class StateLayout:
    """What SGLang reads from a hybrid's config. Its layers are the model's caches, of which a real one may have two."""

    full_attention_layer_ids: list[int]
    mamba2_cache_params: Mamba2CacheParams


def describe(model_config: Any, specs: Sequence[CacheSpec]) -> None:
    """Notes the layout on SGLang's config, if any of the caches is a state."""
    layers = [layer for layer, spec in enumerate(specs) if spec.kind == "state"]
    model_config.atom_has_state = bool(layers)
    if not layers:
        return
    conv_size, *others = specs[layers[0]].widths
    size = sum(others)
    # The core views each slot in its own way, so only the sizes matter.
    shape = Mamba2StateShape(
        conv=[(conv_size, 1)],
        temporal=(1, 1, size),
        intermediate_size=1,
        conv_dim=conv_size,
        ssm_state_size=size,
        num_heads=1,
        head_dim=1,
        state_size=size,
        conv_kernel=2,
    )
    model_config.atom_state = StateLayout(
        [layer for layer in range(len(specs)) if layer not in layers],
        Mamba2CacheParams(
            shape=shape, layers=layers, dtype=Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
        ),
    )


def layout_of(original: Any, model_config: Any) -> Any:
    """SGLang asks this before it looks at any other kind of hybrid."""
    return getattr(model_config, "atom_state", None)
