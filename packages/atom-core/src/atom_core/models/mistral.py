"""Mistral (Jiang et al., 2023), Ministral, and Mistral 3."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.kernels.arguments import Growth
from atom_core.layers.attention.gqa import Attention, head_dim_of, layer_window
from atom_core.layers.attention.rope import Rope, RopeNames, RopeSet, rope_parameters, with_rope_values
from atom_core.layers.context import Context
from atom_core.models.base.family import LLAVA_RENAMES
from atom_core.models.llama import Llama
from atom_core.models.pixtral.gguf import PIXTRAL_VISION
from atom_core.models.pixtral.vision import PIXTRAL_RENAMES, PixtralEncoder


class Mistral(Llama):
    """Llama with a sliding window."""

    defaults: ClassVar[Mapping[str, Any]] = {
        **Llama.defaults,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        return Attention(config, context, window=layer_window(config, layer, slides_by_default=True))


class Ministral3(Llama):
    """Mistral whose queries grow with their position, beyond the original context."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
    }

    def rope(self, config: Config, context: Context) -> nn.Module:
        parameters = rope_parameters(config)
        rate = parameters.number("llama_4_scaling_beta", self.default_growth(config), allow_zero=True)
        growth = Growth(rate, parameters.integer("original_max_position_embeddings"))
        config = with_rope_values(config, {"llama_4_scaling_beta": 0})
        head_dim = head_dim_of(config)
        return RopeSet(
            {"growing": Rope(config, context, head_dim, growth=growth), "plain": Rope(config, context, head_dim)}
        )

    def default_growth(self, config: Config) -> float | None:
        """None makes the key a required one."""
        return None

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        window = layer_window(config, layer, slides_by_default=True)
        return Attention(config, context, window=window, rope=RopeNames(queries="growing", keys="plain"))


class Mistral3(Ministral3):
    """Mistral or Ministral 3, with Pixtral's vision encoder."""

    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"model_type": ["mistral", "ministral3"]}
    renames: ClassVar[Mapping[str, str]] = LLAVA_RENAMES
    vision_renames: ClassVar[Mapping[str, str]] = PIXTRAL_RENAMES

    def with_defaults(self, config: Config) -> Config:
        family = Ministral3 if _is_ministral3(config) else Mistral
        return config.with_defaults({**family.defaults, "tie_word_embeddings": True})

    def default_growth(self, config: Config) -> float | None:
        return None if _is_ministral3(config) else 0.0

    def build_vision_encoder(self, whole: Config, context: Context) -> PixtralEncoder | None:
        if not whole.has("vision_config"):
            return None
        return PixtralEncoder(whole, context, self.hidden_size, self._config.number("rms_norm_eps"))


def _is_ministral3(config: Config) -> bool:
    return config.text("model_type", "mistral") == "ministral3"


def _gguf_config(keys: Keys) -> Values:
    """Mistral Small 3 is a plain Mistral, and Ministral 3 always has YaRN."""
    values = settings.decoder(keys) | settings.paired_channels(keys)
    values["sliding_window"] = None
    rope = values["rope_parameters"]
    if rope["rope_type"] != "yarn":
        keys.require("attention.temperature_scale", 0)
        return settings.model("Mistral", "mistral") | values
    rope["llama_4_scaling_beta"] = keys.number("attention.temperature_scale", 0.0)
    rope |= {"mscale": 1.0, "mscale_all_dim": keys.number("rope.scaling.yarn_log_multiplier", 0.0)}
    return settings.model("Ministral3", "ministral3") | values


GGUF = GgufMapping(_gguf_config, vision=[PIXTRAL_VISION])
