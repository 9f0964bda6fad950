"""Temperature, truncation and the draw itself."""

import torch
from torch import Tensor

from atom_core.hosting import sampling
from atom_vllm.runner_ops.logits import rows_of


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    """In place. A temperature of 0 means greedy, and leaves its row as it is."""
    for _, scores, request in rows_of(logits, expanded_idx_mapping):
        if (divisor := temperature.numpy()[request]) not in (0, 1):
            scores /= divisor


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    """In place, with each request's own min_p."""
    for _, scores, request in rows_of(logits, expanded_idx_mapping):
        sampling.keep_min_p(scores, min_p.numpy()[request])


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Tensor:
    """In place, top_k first. `k` and `p` have a value for each row."""
    for limits, keep in ((k, sampling.keep_top_k), (p, sampling.keep_top_p)):
        if limits is not None:
            for scores, limit in zip(logits.numpy(), limits.tolist(), strict=True):
                keep(scores, limit)
    return logits


def sample(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    temperature: Tensor,
    seed: Tensor,
    pos: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    logits_cache: Tensor | None = None,
    logits_cache_col: Tensor | None = None,
    use_fp64: bool = False,
    logits_cache_source: Tensor | None = None,
    logits_cache_row_mapping: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """A token for each row: the likeliest at temperature 0, or else a draw by its seed and position."""
    if apply_temperature or is_drafting or logits_cache is not None or bias is not None:
        raise NotImplementedError("ATOM drafts greedily, and never samples for a proposer.")
    temperatures = temperature.numpy()
    seeds = seed.numpy()
    positions = pos.tolist()
    tokens = logits.numpy().argmax(axis=1)
    for index, scores, request in rows_of(logits, expanded_idx_mapping):
        if temperatures[request] != 0:
            tokens[index] = sampling.draw(scores, int(seeds[request]), positions[index])
    return torch.from_numpy(tokens)
