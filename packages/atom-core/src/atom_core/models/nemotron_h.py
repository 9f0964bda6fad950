"""NVIDIA's Nemotron-H and Nemotron 3, in which a layer is only one of Mamba-2, attention, an MLP and an MoE."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint import limits
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import omissions, recurrent, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Tensors, Values
from atom_core.kernels.moe import SQUARED_RELU, Routing
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.context import Context
from atom_core.layers.decoder import Decoder
from atom_core.layers.draft import DraftHead, MtpHead
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.moe.latent import LatentMoE
from atom_core.layers.moe.layer import MoE
from atom_core.layers.partial import PartialLayer
from atom_core.layers.recurrent.mamba import Mamba2, MambaKeys, MambaOptions, respelled
from atom_core.models.llama import Llama
from atom_core.models.mamba2 import BACKBONE_RENAMES

_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
"""transformers' kinds of layer, as the released configs spell them."""
_FEED_FORWARD = "-E"
_KEYS = MambaKeys(
    "mamba_num_heads",
    "n_groups",
    "ssm_state_size",
    "conv_kernel",
    "use_conv_bias",
    "use_bias",
    "use_bias",
    "mamba_hidden_act",
)
_IN_LAYER = re.compile(r"model\.layers\.(?P<layer>\d{1,9})\.(?P<module>norm|mixer)\.(?P<rest>.+)")


class NemotronH(Llama):
    """It has no RoPE. Its MLPs and experts have no gate, and square their ReLU."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": 8,
        "mamba_num_heads": 128,
        "n_groups": 8,
        "ssm_state_size": 128,
        "conv_kernel": 4,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {
        "mlp_hidden_act": ["relu2"],
        "mlp_bias": [False],
        "attention_bias": [False],
        "sliding_window": [0],
        "n_shared_experts": [1],
    }
    renames: ClassVar[Mapping[str, str]] = {
        **BACKBONE_RENAMES,
        ".gate.e_score_correction_bias": ".e_score_correction_bias",
        ".fc1_latent_proj.": ".routed_expert_down_proj.",
        ".fc2_latent_proj.": ".routed_expert_up_proj.",
    }
    # The head is stored as two layers.
    head_renames: ClassVar[Mapping[str, str]] = {
        "^mtp.layers.0.norm.": "mtp.{}.input_layernorm.",
        "^mtp.layers.0.mixer.": "mtp.{}.self_attn.",
        "^mtp.layers.0.": "mtp.{}.",
        "^mtp.layers.1.norm.": "mtp.{}.post_attention_layernorm.",
        "^mtp.layers.1.mixer.": "mtp.{}.mlp.",
        "^mtp.layers.1.final_layernorm.": "mtp.{}.norm.",
    }

    def with_defaults(self, config: Config) -> Config:
        num_layers = len(_pattern(config))
        values = {
            "num_hidden_layers": num_layers,
            "rms_norm_eps": config.number("layer_norm_epsilon", 1e-5),
            "head_dim": config.integer(config.first_of("head_dim", "attention_head_dim"), 128),
        }
        if config.integer("num_hidden_layers", num_layers) != num_layers:
            raise config.invalid("num_hidden_layers", f"its pattern has {num_layers} layers")
        return super().with_defaults(config).with_values(values)

    def own_name(self, stored_name: str) -> str:
        """Which half of a layer its norm and its mixer are depends on the pattern."""
        name = super().own_name(stored_name)
        found = _IN_LAYER.fullmatch(name)
        if not found or int(found["layer"]) >= self.num_layers:
            return name
        if self._pattern[int(found["layer"])] in _FEED_FORWARD:
            modules = {"norm": "post_attention_layernorm", "mixer": "mlp"}
        else:
            modules = {"norm": "input_layernorm", "mixer": "self_attn"}
        return f"model.layers.{found['layer']}.{modules[found['module']]}.{found['rest']}"

    def build_decoder(self, config: Config, context: Context) -> Decoder:
        self._pattern = _pattern(config)
        new_norm = self.norms(config, context)

        def new_layer(index: int) -> PartialLayer:
            if self._pattern[index] in _FEED_FORWARD:
                return PartialLayer(new_norm, None, self.mlp(config, context, index))
            return PartialLayer(new_norm, self.attention(config, context, index), None)

        return Decoder(config, context, None, new_layer, new_norm())

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        if self._pattern[layer] == "*":
            return Attention(config, context, rope=False)
        inner_size = config.integer("mamba_num_heads") * config.integer("mamba_head_dim", 64)
        return Mamba2(config, context, inner_size, MambaOptions(_KEYS))

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        if self._pattern[layer] == "E":
            return _moe(config, context)
        return GatedMLP(config, context, config.integer("intermediate_size"), activation=SQUARED_RELU)

    def draft_layers(self, config: Config) -> int:
        return config.integer("num_nextn_predict_layers", 0, minimum=0)

    def build_draft_head(self, config: Config, context: Context) -> DraftHead:
        heads = [["attention", "moe"], ["full_attention", "moe"]]
        config.require({"mtp_hybrid_override_pattern": ["*E"], "mtp_layers_block_type": heads})
        attention = Attention(config, context, rope=False)
        return MtpHead(context, None, self.norms(config, context), attention, _moe(config, context))


def _pattern(config: Config) -> str:
    """A letter for each layer."""
    key = config.first_of("layers_block_type", "layer_types", "hybrid_override_pattern")
    if key == "hybrid_override_pattern":
        pattern = config.text(key)
    else:
        pattern = "".join(_LETTERS.get(kind, "?") for kind in config.texts(key))
    if not 0 < len(pattern) <= limits.LAYERS or set(pattern) - set(_LETTERS.values()):
        raise config.invalid(key, f"must name up to {limits.LAYERS} layers of Mamba, attention, an MLP or an MoE")
    return pattern


def _moe(config: Config, context: Context) -> MoE:
    routing = Routing(
        "sigmoid",
        renormalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        num_groups=config.integer("n_group", 1),
        topk_groups=config.integer("topk_group", 1),
        best_per_group=2,
    )
    size = config.integer("moe_intermediate_size")
    shared_size = config.integer("moe_shared_expert_intermediate_size")
    if config.has("moe_latent_size"):
        return LatentMoE(config, context, routing, size, shared_size, SQUARED_RELU, config.integer("moe_latent_size"))
    return MoE(
        config,
        context,
        routing,
        size,
        correction_bias=True,
        shared_intermediate_size=shared_size,
        activation=SQUARED_RELU,
    )


def _nemotron_h_config(keys: Keys) -> Values:
    keys.ignore("rope.dimension_count")
    keys.require("rope.scaling.finetuned", False)  # which means no RoPE
    marks = {"M": "ssm_a", "*": "attn_output.weight", "E": "ffn_gate_inp.weight"}
    layers = {letter: recurrent.layers_with(keys, name) for letter, name in marks.items()}
    counts = settings.draft_layers(keys)
    letters = (next((letter for letter in marks if layers[letter][layer]), "-") for layer in range(keys.num_blocks))
    sizes = recurrent.mamba_sizes(keys)
    keys.ignore("feed_forward_length")  # the converter may give 0 for an MLP, if the config has keys for experts
    mlps = (info for name, info in keys.header.tensors.items() if name.endswith(".ffn_up.weight") and info.shape)
    values = settings.decoder(keys, intermediate_size=next((info.shape[0] for info in mlps), 1))
    del values["rope_parameters"]
    return {
        **settings.model("NemotronH", "nemotron_h"),
        **values,
        **settings.head_sizes(keys),
        **counts,
        **respelled(sizes, _KEYS),
        "hybrid_override_pattern": "".join(letters)[: counts["num_hidden_layers"]],
        "layer_norm_epsilon": values["rms_norm_eps"],
        "mamba_head_dim": sizes["mamba_d_head"],
    }


def _nemotron_h_moe_config(keys: Keys) -> Values:
    keys.require("expert_shared_count", 1)
    keys.require("expert_gating_func", 2)  # sigmoid
    num_groups, topk_groups = omissions.stated_expert_groups(keys)
    return {
        **_nemotron_h_config(keys),
        **settings.experts(keys, "n_routed_experts"),
        "moe_intermediate_size": keys.integer("expert_feed_forward_length"),
        "moe_shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.integer("moe_latent_size", 0) or None,
        "norm_topk_prob": keys.flag("expert_weights_norm", False),
        "routed_scaling_factor": keys.number("expert_weights_scale", 0.0) or 1.0,
        "n_group": num_groups,
        "topk_group": topk_groups,
    }


_HEAD_IN_GGUF = {
    "post_attention_layernorm.": "1.norm.",
    "mlp.": "1.mixer.",
    "shared_head_norm.": "1.final_layernorm.",
    "self_attn.": "0.mixer.",
    "": "0.",
}


def _restore(tensors: Tensors, config: Values) -> None:
    """A file has the MTP head as one more layer. It gets the names of the released checkpoint."""
    recurrent.restore_mamba(tensors, config)
    head = f"model.layers.{config['num_hidden_layers']}."
    for name in [name for name in tensors if name.startswith(head) and config["num_nextn_predict_layers"]]:
        rest = name.removeprefix(head)
        start = next(filter(rest.startswith, _HEAD_IN_GGUF))
        tensors[f"mtp.layers.{_HEAD_IN_GGUF[start]}{rest.removeprefix(start)}"] = tensors.pop(name)


_IN_LAYERS = {
    **recurrent.mamba_names("self_attn"),
    "attn_norm": "norm.{}",
    "post_attention_norm": "post_attention_layernorm.{}",
    "ffn_latent_down": "mlp.routed_expert_down_proj.{}",
    "ffn_latent_up": "mlp.routed_expert_up_proj.{}",
    **{f"nextn.{name}": f"{name}.{{}}" for name in ("eh_proj", "enorm", "hnorm", "shared_head_norm")},
}
GGUF = GgufMapping(_nemotron_h_config, _IN_LAYERS, restore=_restore)
MOE_GGUF = GgufMapping(_nemotron_h_moe_config, _IN_LAYERS, restore=_restore)
