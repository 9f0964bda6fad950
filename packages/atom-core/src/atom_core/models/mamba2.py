"""Mamba-2 (Dao and Gu, 2024), such as Codestral Mamba: a model with no attention and no MLP."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import recurrent, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.partial import PartialLayer
from atom_core.layers.recurrent import mamba
from atom_core.models.llama import Llama

BACKBONE_RENAMES = {
    "^backbone.": "model.",
    "^model.embeddings.": "model.embed_tokens.",
    "^model.norm_f.": "model.norm.",
    "^embeddings.": "model.embed_tokens.",
    "^norm_f.": "model.norm.",
}
_KEYS = mamba.MambaKeys("num_heads", "n_groups", "state_size", "conv_kernel", "use_conv_bias", "use_bias", "use_bias")


class Mamba2(Llama):
    """Each layer is a norm and a Mamba-2."""

    defaults: ClassVar[Mapping[str, Any]] = {"n_groups": 8, "state_size": 128, "conv_kernel": 4}
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"rms_norm": [True]}
    renames: ClassVar[Mapping[str, str]] = {**BACKBONE_RENAMES, ".mixer.": ".self_attn."}

    def own_name(self, stored_name: str) -> str:
        return re.sub(r"(?<=\d)\.norm\.", ".input_layernorm.", super().own_name(stored_name))

    def with_defaults(self, config: Config) -> Config:
        epsilon = config.number("layer_norm_epsilon", 1e-5)
        return super().with_defaults(config).with_values({"rms_norm_eps": epsilon})

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        new_norm = self.norms(config, context)
        inner_size = config.integer("num_heads") * config.integer("head_dim")

        def new_layer(index: int) -> PartialLayer:
            return PartialLayer(new_norm, mamba.Mamba2(config, context, inner_size, mamba.MambaOptions(_KEYS)), None)

        return Decoder(config, context, None, new_layer, new_norm())


def _mamba2_config(keys: Keys) -> Values:
    sizes = recurrent.mamba_sizes(keys)
    decoder = settings.decoder(keys, intermediate_size=sizes["mamba_d_ssm"])
    keys.require("feed_forward_length", 0)
    kept = ("vocab_size", "tie_word_embeddings", "num_hidden_layers", "hidden_size", "max_position_embeddings")
    return {
        **settings.model("Mamba2", "mamba2"),
        **{key: decoder[key] for key in kept},
        "layer_norm_epsilon": decoder["rms_norm_eps"],
        "expand": sizes["mamba_expand"],
        "head_dim": sizes["mamba_d_head"],
        **mamba.respelled(sizes, _KEYS),
    }


GGUF = GgufMapping(_mamba2_config, recurrent.mamba_names("self_attn"), restore=recurrent.restore_mamba)
