"""Qwen3-Next's attention, in which a sigmoid gates each head's output."""

from torch import Tensor

from atom_core.kernels.arguments import Angles
from atom_core.layers.attention.gqa import Attention
from atom_core.layers.linear import Linear, channels
from atom_core.runtime.step import Step


class GatedAttention(Attention):
    """`q_proj` follows each head's query with that head's gate."""

    overrides_agree_with_write_cache = True

    def build_inputs(self, in_features: int, bias: bool) -> tuple[Linear, ...]:
        super().build_inputs(in_features, bias)
        rows = channels(self.local_heads, 2 * self.head_dim)
        self.q_proj = Linear(in_features, 2 * self.num_heads * self.head_dim, bias, rows=rows)
        return self.q_proj, self.k_proj, self.v_proj

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, angles: Angles, step: Step) -> Tensor:
        out = super().attend(queries[:, ::2], keys, values, angles, step)
        self.context.kernels.sigmoid_gate(out, queries[:, 1::2])
        return out
