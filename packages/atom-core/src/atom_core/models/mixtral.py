"""Mixtral (Jiang et al., 2024)."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Routing
from atom_core.layers.context import Context
from atom_core.layers.moe.layer import MoE
from atom_core.models.mistral import Mistral


class Mixtral(Mistral):
    """Mistral with experts, weighted by a softmax over the chosen ones."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Mistral.defaults,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "sliding_window": None,
        "num_experts_per_tok": 2,
    }
    renames: ClassVar[Mapping[str, str]] = {
        ".block_sparse_moe.": ".mlp.",
        ".w1.": ".gate_proj.",
        ".w3.": ".up_proj.",
        ".w2.": ".down_proj.",
    }

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return MoE(config, context, Routing(), config.integer("intermediate_size"))
