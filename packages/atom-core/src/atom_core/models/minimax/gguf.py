"""MiniMax-M2 and the language model of MiniMax-M3, from llama.cpp's files."""

from gguf import ExpertGatingFuncType

from atom_core.checkpoint.gguf import restoring, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values


def _minimax(keys: Keys) -> Values:
    keys.require("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    values = settings.partly_rotated(keys, settings.decoder(keys)) | settings.experts(keys, "num_local_experts")
    return values | {
        "intermediate_size": keys.integer("expert_feed_forward_length"),
        "rotary_dim": keys.integer("rope.dimension_count"),
    }


def _m2(keys: Keys) -> Values:
    return settings.model("MiniMaxM2", "minimax_m2") | _minimax(keys)


def _m3(keys: Keys) -> Values:
    keys.require("expert_shared_count", 1)
    keys.require("expert_weights_norm", True)
    values = settings.model("MiniMaxM3VL", "minimax_m3_vl_text") | _minimax(keys)
    num_dense = keys.integer("leading_dense_block_count", 0)
    has_experts = [layer >= num_dense for layer in range(values["num_hidden_layers"])]
    shared = keys.header.tensors.get(f"blk.{num_dense}.ffn_up_shexp.weight")
    return values | {
        "dense_intermediate_size": keys.integer("feed_forward_length"),
        "shared_intermediate_size": shared.shape[0] if shared else values["intermediate_size"],
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "moe_layer_freq": list(map(int, has_experts)),
        "sparse_attention_config": {
            "sparse_attention_freq": list(map(int, keys.per_layer("attention.indexer.types", bool, has_experts))),
            "sparse_num_index_heads": keys.integer("attention.indexer.head_count"),
            "sparse_index_dim": keys.integer("attention.indexer.key_length"),
            "sparse_topk_blocks": keys.integer("attention.indexer.top_k"),
            "sparse_block_size": keys.integer("attention.indexer.block_size"),
            "sparse_local_block": keys.integer("attention.indexer.local_blocks"),
        },
    }


_INDEXER = {f"indexer.{name}": f"self_attn.indexer.{name}.{{}}" for name in ("q_proj", "k_proj", "q_norm", "k_norm")}

M2 = GgufMapping(_m2)
M3 = GgufMapping(_m3, _INDEXER, restore=restoring.centre_norms)
