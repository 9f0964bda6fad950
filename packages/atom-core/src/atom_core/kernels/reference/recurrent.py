from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from atom_core.kernels.interface import DeltaGates


def _each(runs: Tensor, state: Tensor) -> Iterator[tuple[slice, Tensor, int]]:
    for first, tokens, source, target in runs.tolist():
        if tokens:
            yield slice(first, first + tokens), state[source] if source >= 0 else torch.zeros_like(state[0]), target


def causal_conv(x: Tensor, taps: Tensor, history: Tensor, runs: Tensor) -> None:
    for tokens, before, target in _each(runs, history):
        inputs = torch.cat([before, x[tokens].float()])
        x[tokens] = silu((inputs.unfold(0, len(taps), 1) * taps.movedim(0, -1)).sum(-1))
        if target >= 0:
            history[target] = inputs[len(inputs) - len(before) :]


def delta_rule(
    out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, gates: DeltaGates, memory: Tensor, runs: Tensor
) -> None:
    def unit(x: Tensor) -> Tensor:
        return (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()).repeat_interleave(values.shape[2], dim=1)[
            ..., None
        ]

    queries = unit(queries.float()) * keys.shape[-1] ** -0.5
    keys = unit(keys.float())
    betas = gates.betas.float().flatten(1).sigmoid()
    decays = (-gates.a_log.float().exp() * softplus(gates.time_steps.float().flatten(1) + gates.dt_bias)).exp()
    for tokens, state, target in _each(runs, memory):
        for t in range(tokens.start, tokens.stop):
            state = state * decays[t, :, None, None]
            delta = (values[t].flatten(0, 1) - (state * keys[t]).sum(1)) * betas[t, :, None]
            state = state + keys[t] * delta[:, None]
            out[t] = (state * queries[t]).sum(1)
        if target >= 0:
            memory[target] = state
