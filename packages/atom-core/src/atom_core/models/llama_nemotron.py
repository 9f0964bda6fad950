"""NVIDIA's Llama-Nemotron: a Llama that a search has pruned, so that its layers differ and may lack a half."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn

from atom_core.checkpoint import stored_rope
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder, DecoderLayer
from atom_core.layers.mlp import GatedMLP, activation_of
from atom_core.layers.partial import PartialLayer
from atom_core.models.llama import Llama

_MLP_UNIT = 256
_NOT_IMPLEMENTED: Mapping[str, Sequence[Any]] = {
    "replace_with_linear": [False],
    "sparsify": [[]],
    "window_length": [0],
    "num_sink_tokens": [0],
}


class LlamaNemotron(Llama):
    """`block_configs` gives each layer's KV heads and the width of its MLP, or says that it has no such half."""

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        new_norm = self.norms(config, context)
        blocks = config.sections("block_configs", self.num_layers)

        def new_layer(index: int) -> nn.Module:
            attention = self._attention(config, context, blocks[index].section("attention"), index)
            mlp = self._mlp(config, context, blocks[index].section("ffn"))
            if attention and mlp:
                return DecoderLayer(new_norm, attention, mlp)
            return PartialLayer(new_norm, attention, mlp)

        return Decoder(config, context, self.rope(config, context), new_layer, new_norm())

    def _attention(self, config: Config, context: Context, half: Config, layer: int) -> nn.Module | None:
        if half.flag("no_op", False):
            return None
        half.require(_NOT_IMPLEMENTED)
        num_kv_heads, rest = divmod(config.integer("num_attention_heads"), half.integer("n_heads_in_group"))
        if rest:
            raise half.invalid("n_heads_in_group", "must divide num_attention_heads")
        return self.attention(config.with_values({"num_key_value_heads": num_kv_heads}), context, layer)

    def _mlp(self, config: Config, context: Context, half: Config) -> nn.Module | None:
        if half.flag("no_op", False):
            return None
        half.require(_NOT_IMPLEMENTED)
        if half.has("ffn_mult"):
            size = -(-int(2 * half.number("ffn_mult") * self.hidden_size / 3) // _MLP_UNIT) * _MLP_UNIT
            half = half.with_values({"intermediate_size": size})
        activation = activation_of(half if half.has("hidden_act") else config, "hidden_act")
        return GatedMLP(config, context, half.integer("intermediate_size"), config.flag("mlp_bias", False), activation)


def _deci_config(keys: Keys) -> Values:
    all_heads, kv_heads, mlp_sizes = (
        keys.per_layer(key, int) for key in ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
    )
    values = settings.decoder(keys, intermediate_size=max(1, *mlp_sizes))
    head_dim = keys.integer("attention.key_length", values["hidden_size"] // max(1, values["num_attention_heads"]))
    keys.require("attention.value_length", head_dim)
    keys.require("rope.dimension_count", head_dim)
    blocks = [
        {
            "attention": {
                "no_op": not heads,
                "replace_with_linear": heads > 0 and not own_kv_heads,
                "n_heads_in_group": heads // max(1, own_kv_heads),
            },
            "ffn": {"no_op": not size, "intermediate_size": size},
        }
        for heads, own_kv_heads, size in zip(all_heads, kv_heads, mlp_sizes, strict=True)
    ]
    own = {"block_configs": blocks, "head_dim": head_dim, stored_rope.INTERLEAVED_KEY: True}
    return settings.model("DeciLM", "nemotron-nas") | values | own


GGUF = GgufMapping(_deci_config)
