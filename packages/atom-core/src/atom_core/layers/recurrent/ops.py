"""The ops of Mamba-2 and of short convolutions. `segments` is a `StatePlan`'s table, and padding is not written."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.kernels.reference import recurrent


class ScanWeights(NamedTuple):
    """A head's step is dt = softplus(time_step + dt_bias), within the limits. Each tensor is [num_heads]."""

    a_log: Tensor
    """The state decays by exp(-exp(a_log) * dt)."""
    dt_bias: Tensor
    skip: Tensor
    """The paper's D: the share of x that goes straight to the output."""
    min_step: float
    max_step: float


def short_conv(
    x: Tensor, filters: Tensor, bias: Tensor | None, silu: bool, conv_state: Tensor, segments: Tensor
) -> None:
    """`Kernels.causal_conv`, with any bias [num_heads, head_dim], and with SiLU only if asked."""
    recurrent.causal_conv(x, filters, conv_state, segments, bias, silu)


def selective_scan(
    out: Tensor,
    x: Tensor,
    b: Tensor,
    c: Tensor,
    time_steps: Tensor,
    gates: Tensor | None,
    weights: ScanWeights,
    state: Tensor,
    segments: Tensor,
) -> None:
    """Mamba-2's recurrence: S = decay * S + outer(b, dt * x), and out = (c S + skip * x) * silu(gates).

    out, x, gates: [num_tokens, num_heads, head_dim]
    b, c: [num_tokens, num_groups, state_size], each shared by a group of consecutive heads
    time_steps: [num_tokens, num_heads]
    state: float32 [slots, num_heads, state_size, head_dim]
    """
    x = x.float()
    b, c = (by_group.float().repeat_interleave(x.shape[1] // b.shape[1], dim=1)[..., None] for by_group in (b, c))
    steps = functional.softplus(time_steps.float() + weights.dt_bias).clamp(weights.min_step, weights.max_step)
    decays = torch.exp(-weights.a_log.float().exp() * steps)
    for segment in recurrent.nonempty_segments(segments, state):
        current = segment.initial_state
        for token in range(segment.tokens.start, segment.tokens.stop):
            current = current * decays[token, :, None, None] + b[token] * (x[token] * steps[token, :, None])[:, None]
            result = (current * c[token]).sum(1) + weights.skip[:, None] * x[token]
            out[token] = result if gates is None else result * functional.silu(gates[token].float())
        if segment.write_slot >= 0:
            state[segment.write_slot] = current
