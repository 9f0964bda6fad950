"""The gated delta rule on a chunk of tokens, as matmuls (Yang et al., 2024).

Each token adds key * delta to the state, where its delta is beta times what the state does not yet recall of its value.
A delta thus depends on the chunk's earlier ones, through a triangular system that is solved for all of them at once.
"""

import triton
import triton.language as tl

from atom_core.kernels.triton.common import is_finite


@triton.jit
def _invert(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a strictly lower triangle, by doubling the blocks on its diagonal.

    A series in powers of `lower` would take as many matmuls, and cancel badly where keys repeat.
    """
    row = tl.arange(0, lower.shape[0])[:, None]
    column = tl.arange(0, lower.shape[0])[None, :]
    distance = row ^ column
    inverse = tl.where(distance == 0, 1.0, tl.where(distance == 1, -lower, 0.0))
    size = 2
    while size < lower.shape[0]:
        corners = tl.where((distance >= size) & (distance < 2 * size), lower, 0.0)
        inverse -= tl.dot(inverse, tl.dot(corners, inverse, input_precision=PRECISION), input_precision=PRECISION)
        size *= 2
    return inverse


@triton.jit
def delta_chunk(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    betas: tl.tensor,
    log_decays: tl.tensor,
    PRECISION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The results [tokens, v], and the state [k, v] after them. The gates are [tokens, 1]. Padding has keys of 0."""
    row = tl.arange(0, keys.shape[0])[:, None]
    column = tl.arange(0, keys.shape[0])[None, :]

    # A matmul would carry a NaN to earlier tokens too. So it is left out, and put back where it belongs.
    marks = tl.sum(keys * 0, axis=1, keep_dims=True) + tl.sum(values * 0, axis=1, keep_dims=True) + betas
    is_sound = is_finite(marks) & (log_decays == log_decays)
    first_spoiled = tl.min(tl.where(is_sound, keys.shape[0], row))
    keys = tl.where(is_sound, keys, 0.0)
    values = tl.where(is_sound, values, 0.0)
    betas = tl.where(is_sound, betas, 0.0)
    log_decays = tl.where(is_sound, log_decays, 0.0)

    # Summed for each pair of tokens, since the difference of two long sums would lose the small terms.
    later_terms = tl.where(row > column, log_decays, 0.0)
    between = tl.exp(tl.cumsum(later_terms, axis=0))
    until_end = tl.exp(tl.sum(later_terms, axis=0))[:, None]
    since_start = tl.exp(tl.cumsum(log_decays, axis=0))

    overlaps = tl.dot(keys, tl.trans(keys), input_precision=PRECISION)
    inverse = _invert(tl.where(row > column, betas * between * overlaps, 0.0), PRECISION)
    recalled = since_start * tl.dot(keys, state, input_precision=PRECISION)
    deltas = tl.dot(inverse, betas * (values - recalled), input_precision=PRECISION)

    scores = tl.where(row >= column, between * tl.dot(queries, tl.trans(keys), input_precision=PRECISION), 0.0)
    results = since_start * tl.dot(queries, state, input_precision=PRECISION)
    results = tl.dot(scores, deltas, results, input_precision=PRECISION)
    state = tl.dot(tl.trans(keys), until_end * deltas, state * tl.exp(tl.sum(log_decays)), input_precision=PRECISION)
    results = tl.where(row < first_spoiled, results, float("nan"))
    return results, tl.where(first_spoiled == keys.shape[0], state, float("nan"))
