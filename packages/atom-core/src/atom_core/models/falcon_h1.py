"""TII's Falcon-H1, in which every layer runs attention and Mamba-2 side by side."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.gguf import recurrent, settings
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.mappings import GgufMapping, Values
from atom_core.kernels.moe import Activation
from atom_core.layers.attention.gqa import Attention, head_dim_of
from atom_core.layers.attention.rope import CosSin
from atom_core.layers.context import Context
from atom_core.layers.decoder import Multipliers
from atom_core.layers.mlp import GatedMLP
from atom_core.layers.recurrent.mamba import Mamba2, MambaKeys, MambaOptions
from atom_core.models.llama import Llama
from atom_core.runtime.step import Step


class _SideBySide(nn.Module):
    """The sum of attention and Mamba-2, each with a constant factor on its input and on its output."""

    def __init__(self, config: Config, context: Context) -> None:
        super().__init__()
        bias = config.flag("attention_bias", False)
        # RoPE is linear, so the keys' factor can wait for the scores.
        scale = config.number("key_multiplier", 1.0) * head_dim_of(config) ** -0.5
        self.attention = Attention(config, context, qkv_bias=bias, output_bias=bias, scale=scale)
        norm = "before gate" if config.flag("mamba_norm_before_gate", True) else "after gate"
        options = MambaOptions(
            MambaKeys(out_bias="projectors_bias"),
            norm if config.flag("mamba_rms_norm", False) else None,  # type: ignore[arg-type]
            _multipliers(config, "ssm_multipliers", 5),
        )
        inner_size = config.integer("mamba_d_ssm", config.integer("mamba_expand", 2) * config.integer("hidden_size"))
        self.mamba = Mamba2(config, context, inner_size, options)
        self._kernels = context.kernels
        self._input = context.buffers.named("branch_input")
        self._sum = context.buffers.named("branch_sum")
        self._branches = [
            (branch, config.number(f"{name}_in_multiplier", 1.0), config.number(f"{name}_out_multiplier", 1.0))
            for name, branch in (("attention", self.attention), ("ssm", self.mamba))
        ]

    def forward(self, x: Tensor, cos_sin: CosSin, step: Step) -> Tensor:
        scaled = self._input(*x.shape)
        total = self._sum(*x.shape)
        for index, (branch, in_multiplier, out_multiplier) in enumerate(self._branches):
            self._kernels.scale(scaled, x, in_multiplier)
            self._kernels.scale(total, branch(scaled, cos_sin, step), out_multiplier, total if index else None)
        return total


class _ScaledMLP(GatedMLP):
    """SwiGLU with a constant factor on the gate and another on the output."""

    def __init__(self, config: Config, context: Context) -> None:
        of_gate, of_output = _multipliers(config, "mlp_multipliers", 2)
        # silu(m * gate) = m * gate * sigmoid(m * gate), and that first m can wait for the output.
        super().__init__(config, context, config.integer("intermediate_size"), activation=Activation(alpha=of_gate))
        self._multiplier = of_gate * of_output

    def forward(self, x: Tensor) -> Tensor:
        out = super().forward(x)
        self.context.kernels.scale(out, out, self._multiplier)
        return out


class FalconH1(Llama):
    """Llama with Mamba-2 beside its attention, and muP's multipliers throughout."""

    defaults: ClassVar[Mapping[str, Any]] = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "num_key_value_heads": 8,
        "mamba_d_ssm": 1024,
        "mamba_n_heads": 128,
        "mamba_n_groups": 1,
        "mamba_d_state": 256,
        "mamba_d_conv": 4,
    }
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"mlp_bias": [False], "mamba_use_mlp": [True]}
    renames: ClassVar[Mapping[str, str]] = {
        ".self_attn.": ".self_attn.attention.",
        ".mamba.": ".self_attn.mamba.",
        ".feed_forward.": ".mlp.",
        ".pre_ff_layernorm.": ".post_attention_layernorm.",
        "final_layernorm.": "norm.",
    }

    def multipliers(self, config: Config) -> Multipliers:
        return Multipliers(
            table=config.number("embedding_multiplier", 1.0), logits=config.number("lm_head_multiplier", 1.0)
        )

    def attention(self, config: Config, context: Context, layer: int) -> nn.Module:
        return _SideBySide(config, context)

    def mlp(self, config: Config, context: Context, layer: int) -> nn.Module:
        return _ScaledMLP(config, context)


def _multipliers(config: Config, key: str, count: int) -> list[float]:
    return config.numbers(key, count) if config.has(key) else [1.0] * count


def _falcon_h1_config(keys: Keys) -> Values:
    """The converter has folded every multiplier into the weights."""
    return {
        **settings.model("FalconH1", "falcon_h1"),
        **settings.decoder(keys),
        **settings.grouped_query(keys),
        **recurrent.mamba_sizes(keys),
        "attention_bias": settings.has_query_bias(keys),
        "projectors_bias": recurrent.has_tensor(keys, "ssm_out.bias"),
        "mamba_rms_norm": recurrent.has_tensor(keys, "ssm_norm.weight"),
        "mamba_norm_before_gate": False,
    }


# llama.cpp's name for the MLP's norm lacks the usual ending.
_IN_LAYERS = {**recurrent.mamba_names("mamba"), "ffn_norm": "post_attention_layernorm.weight"}
GGUF = GgufMapping(_falcon_h1_config, _IN_LAYERS, restore=recurrent.restore_mamba)
