"""MiniMax-M2, and the language model of MiniMax-M3."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.kernels.moe import Activation, Routing
from atom_core.layers.attention.gqa import Attention, WholeNormAttention, head_dim_of
from atom_core.layers.attention.rope import Rope
from atom_core.layers.context import Context
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.moe.layer import MoE
from atom_core.layers.norm import OffsetRMSNorm
from atom_core.models.base.family import LLAVA_RENAMES
from atom_core.models.llama import Llama
from atom_core.models.minimax.ops import KeyBlocks
from atom_core.models.minimax.sparse_attention import BlockSparseAttention, IndexShape
from atom_core.models.mixtral import Mixtral


class MiniMaxM2(Llama):
    """Sigmoid routing, partial RoPE, and one norm over all heads of queries or of keys."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "max_position_embeddings": 196608,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_experts_per_tok": 8,
    }
    renames: ClassVar[Mapping[str, str]] = Mixtral.renames

    def rope(self, config: Config, context: Context) -> Rope:
        return Rope(config, context, head_dim_of(config), partial=True)

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        if config.text("qk_norm_type", "per_layer") != "per_layer":
            raise config.invalid("qk_norm_type", "ATOM supports only per_layer")
        return WholeNormAttention(config, context)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if config.text("scoring_func", "sigmoid") != "sigmoid":
            raise config.invalid("scoring_func", "ATOM supports only sigmoid")
        bias = config.flag("use_routing_bias", True)
        return MoE(config, context, Routing("sigmoid"), config.integer("intermediate_size"), correction_bias=bias)

    def draft_layers(self, config: Config) -> int:
        return config.integer("num_mtp_modules", 0, minimum=0)


class MiniMaxM3(MiniMaxM2):
    """Dense layers first. The rest have experts, and attend to the blocks of the context that an indexer chooses."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 524288,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "rope_theta": 5e6,
        "num_experts_per_tok": 4,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        # transformers saves silu, and computes swigluoai all the same.
        "hidden_act": ["swigluoai", "silu"],
        "attention_output_gate": [False],
        "qk_norm_type": ["per_head"],
        "scoring_func": ["sigmoid"],
        "use_gemma_norm": [True],
        "use_qk_norm": [True],
        "use_routing_bias": [True],
        "n_shared_experts": [1],
        "swiglu_beta": [1.0],
    }
    renames: ClassVar[Mapping[str, str]] = {
        **LLAVA_RENAMES,
        "^patch_merge_mlp.": "vision_encoder.",
        **Mixtral.renames,
        ".gate.e_score_correction_bias": ".e_score_correction_bias",
        ".self_attn.index_": ".self_attn.indexer.",
    }
    norm = OffsetRMSNorm
    lacks_vision_encoder = True

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        sparse_layers = [index for index in range(self.num_layers) if _is_sparse(config, index)]
        if not sparse_layers:
            return Attention(config, context, qk_norm=self.norm)
        return BlockSparseAttention(config, context, _index_shape(config), sparse=layer in sparse_layers)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        activation = Activation(config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0), up_offset=1.0)
        default = "sparse" if config.layer_flag("moe_layer_freq", layer, True) else "dense"
        if config.per_layer("mlp_layer_types", layer, ("dense", "sparse"), default) == "dense":
            return GatedMLP(config, context, config.integer("dense_intermediate_size"), activation=activation)
        return MoE(
            config,
            context,
            Routing("sigmoid", scale=config.number("routed_scaling_factor", 2.0)),
            config.integer("intermediate_size"),
            correction_bias=True,
            shared_intermediate_size=config.integer("shared_intermediate_size"),
            activation=activation,
        )


def _is_sparse(config: Config, layer: int) -> bool:
    as_released = config.section("sparse_attention_config").layer_flag("sparse_attention_freq", layer, False)
    kinds = ("full_attention", "indexed_attention", "minimax_m3_sparse")  # transformers has renamed the sparse one
    return config.per_layer("layer_types", layer, kinds, kinds[as_released]) != "full_attention"


def _index_shape(config: Config) -> IndexShape:
    """As released, or as transformers spells it."""
    released = config.section("sparse_attention_config")
    released.require({"sparse_score_type": ["max"], "sparse_init_block": [0], "use_sparse_attention": [True]})
    num_heads = released.integer("sparse_num_index_heads", config.integer("index_n_heads", 4))
    if num_heads != config.integer("num_key_value_heads"):
        raise config.invalid("num_key_value_heads", f"ATOM needs one for each of the indexer's {num_heads} heads")
    block_size = released.integer("sparse_block_size", config.integer("index_block_size", 128))
    num_local = released.integer("sparse_local_block", config.integer("index_local_blocks", 1, minimum=0), minimum=0)
    top_k = released.integer(
        "sparse_topk_blocks", config.integer("index_topk_blocks", 16, minimum=num_local), minimum=max(num_local, 1)
    )
    head_dim = released.integer("sparse_index_dim", config.integer("index_head_dim", 128))
    return IndexShape(head_dim, KeyBlocks(block_size, num_local), top_k)
