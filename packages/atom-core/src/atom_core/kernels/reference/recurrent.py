"""The gated delta net (Yang et al., 2024): its short convolution, and its recurrence, token by token."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from atom_core.kernels.arguments import DeltaGates
from atom_core.runtime.state import SegmentColumn


class Segment(NamedTuple):
    """Consecutive tokens of one request."""

    tokens: slice
    initial_state: Tensor
    write_slot: int


def nonempty_segments(segments: Tensor, states: Tensor) -> Iterator[Segment]:
    """The rows of a `StatePlan`'s table, each with its request's part of `states`."""
    for row in segments.tolist():
        first_token = row[SegmentColumn.FIRST_TOKEN]
        num_tokens = row[SegmentColumn.NUM_TOKENS]
        read_slot = row[SegmentColumn.READ_SLOT]
        if num_tokens:
            yield Segment(
                tokens=slice(first_token, first_token + num_tokens),
                initial_state=states[read_slot] if read_slot >= 0 else torch.zeros_like(states[0]),
                write_slot=row[SegmentColumn.WRITE_SLOT],
            )


def causal_conv(
    x: Tensor, filters: Tensor, conv_state: Tensor, segments: Tensor, bias: Tensor | None = None, with_silu: bool = True
) -> None:
    """`Kernels.causal_conv`, which may also add a bias [num_heads, head_dim], or leave out the SiLU."""
    for segment in nonempty_segments(segments, conv_state):
        inputs = torch.cat([segment.initial_state, x[segment.tokens].float()])
        windows = inputs.unfold(0, len(filters), 1)  # [num_tokens, num_heads, head_dim, kernel_size]
        sums = (windows * filters.movedim(0, -1)).sum(-1) + (0 if bias is None else bias)
        x[segment.tokens] = silu(sums) if with_silu else sums
        if segment.write_slot >= 0:
            conv_state[segment.write_slot] = inputs[len(inputs) - len(segment.initial_state) :]


def delta_rule(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    gates: DeltaGates,
    recurrent_state: Tensor,
    segments: Tensor,
) -> None:
    """`Kernels.delta_rule`."""
    group_size = values.shape[2]
    k_head_dim = keys.shape[-1]

    def normalized(x: Tensor) -> Tensor:
        """At unit length, as [num_tokens, num_v_heads, k_head_dim, 1]."""
        unit = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return unit.repeat_interleave(group_size, dim=1)[..., None]

    queries = normalized(queries.float()) * k_head_dim**-0.5
    keys = normalized(keys.float())
    betas = gates.betas.float().flatten(1).sigmoid()
    decays = _decays(gates)
    for segment in nonempty_segments(segments, recurrent_state):
        state = segment.initial_state
        for token in range(segment.tokens.start, segment.tokens.stop):
            state = state * decays[token, ..., None]
            recalled = (state * keys[token]).sum(1)
            delta = (values[token].flatten(0, 1) - recalled) * betas[token, :, None]
            state = state + keys[token] * delta[:, None]
            out[token] = (state * queries[token]).sum(1)
        if segment.write_slot >= 0:
            recurrent_state[segment.write_slot] = state


def _decays(gates: DeltaGates) -> Tensor:
    """[num_tokens, num_v_heads, k_head_dim or 1]"""
    num_heads = len(gates.a_log)
    steps: Tensor = (gates.time_steps.float().flatten(1) + gates.dt_bias.flatten()).unflatten(1, (num_heads, -1))
    rates = gates.a_log.float().exp()[:, None]
    if gates.min_log_decay:
        return (gates.min_log_decay * (rates * steps).sigmoid()).exp()
    return torch.exp(-rates * softplus(steps))
