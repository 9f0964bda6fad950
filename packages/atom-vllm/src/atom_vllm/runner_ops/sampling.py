"""Temperature, truncation and the draw itself."""

import numpy as np
import torch
from torch import Tensor

from atom_vllm.runner_ops.logits import Array, rows_of

_BUCKET = 256


def apply_temperature(logits: Tensor, expanded_idx_mapping: Tensor, temperature: Tensor) -> None:
    for _, scores, request in rows_of(logits, expanded_idx_mapping):
        if (divisor := temperature.numpy()[request]) not in (0, 1):
            scores /= divisor


def apply_min_p(logits: Tensor, expanded_idx_mapping: Tensor, min_p: Tensor) -> None:
    for _, scores, request in rows_of(logits, expanded_idx_mapping):
        if share := min_p.numpy()[request]:
            _drop_below(scores, scores.max() + np.log(share))


def apply_top_k_top_p(logits: Tensor, k: Tensor | None, p: Tensor | None, has_topp_only_rows: bool = True) -> Tensor:
    """Tokens that tie with the last one kept are kept too."""
    if k is not None:
        for scores, count in zip(logits.numpy(), k.tolist(), strict=True):
            if count < len(scores):
                _drop_below(scores, np.partition(scores, -count)[-count])
    if p is not None:
        for scores, mass in zip(logits.numpy(), p.tolist(), strict=True):
            if mass < 1 and np.isfinite(peak := scores.max()):
                _drop_below(scores, _nucleus_floor(scores, peak, mass))
    return logits


def _drop_below(scores: Array, floor: float) -> None:
    np.putmask(scores, scores < floor, -np.inf)


def _nucleus_floor(scores: Array, peak: float, mass: float) -> float:
    total = float(np.exp(scores - peak).sum())
    # Tokens under this bound weigh less than 1 - mass all together, so only the others need sorting.
    bound = min(peak, peak + np.log((1 - mass) * total / len(scores)))
    candidates = np.sort(scores[scores >= bound])[::-1]
    needed = np.searchsorted(np.exp(candidates - peak).cumsum(dtype=np.float64), mass * total)
    return float(candidates[min(int(needed), len(candidates) - 1)])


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
    """A draw depends only on the logits, the request's seed and the position, never on the rest of the batch."""
    if apply_temperature or is_drafting or logits_cache is not None or bias is not None:
        raise NotImplementedError("ATOM does not sample for speculative decoding.")
    temperatures, seeds, positions = temperature.numpy(), seed.numpy(), pos.tolist()
    tokens = logits.numpy().argmax(axis=1)
    for index, scores, request in rows_of(logits, expanded_idx_mapping):
        if temperatures[request] != 0 and np.isfinite(peak := scores[tokens[index]]):
            random = np.random.default_rng([int(seeds[request]) % 2**64, positions[index]])
            tokens[index] = _draw(np.exp(scores - peak), random)
    return torch.from_numpy(tokens)


def _draw(weights: Array, random: np.random.Generator) -> int:
    """An exponential race among buckets, then within the winner.

    That is exact, and needs few random numbers. Unlike a search of the cumulative sum, it seldom changes its
    outcome when rounding nudges the weights, as a different batch size can.
    """

    def race(entrants: Array) -> int:
        return int((entrants / np.maximum(random.standard_exponential(len(entrants)), 1e-300)).argmax())

    first = race(np.add.reduceat(weights, np.arange(0, len(weights), _BUCKET))) * _BUCKET
    return first + race(weights[first : first + _BUCKET])
