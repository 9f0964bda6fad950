"""Verifies draft tokens."""

import numpy as np
import torch
from torch import Tensor

from atom_core.hosting import sampling
from atom_core.speculation.records import NO_TOKEN
from atom_core.speculation.verify import count_new_tokens
from atom_vllm.runner_ops.batch import spans


def expand_idx_mapping(
    idx_mapping: Tensor, total_num_logits: int, cu_num_logits: Tensor, max_expand_len: int
) -> tuple[Tensor, Tensor]:
    """For each row of logits: its request's state row, and its place among that request's."""
    bounds = cu_num_logits.numpy()
    counts = bounds[1:] - bounds[:-1]
    places = np.arange(total_num_logits, dtype=np.int32) - bounds[:-1].repeat(counts)
    return torch.from_numpy(idx_mapping.numpy().repeat(counts)), torch.from_numpy(places)


def gather_draft_sampled(
    input_ids: Tensor,
    positions: Tensor,
    logits_indices: Tensor,
    expanded_idx_mapping: Tensor,
    expanded_local_pos: Tensor,
    prefill_len: Tensor,
) -> tuple[Tensor, Tensor]:
    """The token and the position behind each row of logits. Drafts after a prompt's last token are padding."""
    wanted = logits_indices.numpy()
    places = expanded_local_pos.numpy()
    tokens = input_ids.numpy()[wanted]
    token_positions = positions.numpy()[wanted]
    tokens[(places > 0) & (token_positions - places < prefill_len.numpy()[expanded_idx_mapping.numpy()])] = -1
    return torch.from_numpy(tokens), torch.from_numpy(token_positions)


def verify(
    logits: Tensor,
    input_ids: Tensor,
    cu_num_logits: Tensor,
    positions: Tensor,
    rows: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    max_drafts: int,
) -> tuple[Tensor, Tensor]:
    """Each request's new tokens, and their count. Nothing is drawn after a rejected draft."""
    scores = logits.numpy()
    tokens = input_ids.numpy()
    token_positions = positions.tolist()
    drafts = np.full((len(rows), max_drafts), NO_TOKEN)
    chosen = np.full((len(rows), max_drafts + 1), NO_TOKEN)
    for request, (row, first, end) in enumerate(spans(rows, cu_num_logits)):
        greedy = temperatures.numpy()[row] == 0
        seed = int(seeds.numpy()[row])
        drafts[request, : end - first - 1] = tokens[first + 1 : end]
        for i in range(first, end):
            token = scores[i].argmax() if greedy else sampling.draw(scores[i], seed, token_positions[i])
            if i == first or np.isfinite(scores[i, token]):
                chosen[request, i - first] = token
            if i + 1 < end and tokens[i + 1] != chosen[request, i - first]:
                break
    sampled = torch.from_numpy(chosen)
    return sampled, count_new_tokens(torch.from_numpy(drafts), sampled).int()


def flatten_sampled(
    flat_sampled_ptr: Tensor,
    sampled_ptr: Tensor,
    sampled_stride: int,
    num_sampled_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
    num_warps: int = 0,
) -> None:
    """Puts each request's new tokens at its rows of logits."""
    for tokens, count, first in zip(sampled_ptr, num_sampled_ptr.tolist(), cu_num_logits_ptr.tolist(), strict=False):
        flat_sampled_ptr[first : first + count] = tokens[:count]
