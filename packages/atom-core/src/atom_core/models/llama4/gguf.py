"""The language model of Llama 4, from llama.cpp's files."""

from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values

_MAVERICK_EXPERTS = 128


def _config(keys: Keys) -> Values:
    """No key holds the chunks' size, the queries' growth or whether there is a QK norm. They are as released."""
    values = settings.model("Llama4", "llama4_text") | settings.decoder(keys) | settings.grouped_query(keys)
    keys.require("attention.sliding_window", 0)
    has_chunks = not keys.has("attention.sliding_window")
    keys.ignore("interleave_moe_layer_step")
    layers = range(values["num_hidden_layers"])
    num_experts = keys.integer("expert_count", 0)
    return values | {
        "attention_bias": settings.has_query_bias(keys),
        "attention_chunk_size": 8192 if has_chunks else None,
        "no_rope_layers": settings.rope_layers(keys, period=4 if has_chunks else len(layers) + 1),
        "use_qk_norm": num_experts != _MAVERICK_EXPERTS,
        "intermediate_size_mlp": values["intermediate_size"],
        "intermediate_size": keys.integer("expert_feed_forward_length"),
        "moe_layers": [layer for layer in layers if f"blk.{layer}.ffn_gate_inp.weight" in keys.header.tensors],
        "num_local_experts": num_experts,
        "num_experts_per_tok": keys.integer("expert_used_count", 0),
    }


GGUF = GgufMapping(_config)
