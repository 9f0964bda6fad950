"""Builds a step's inputs from the requests' state, and updates that state afterwards."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor


def spans(idx_mapping: Tensor, boundaries: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's state row, with the start and end of its tokens. Any boundaries past the requests are padding."""
    bounds = boundaries.tolist()
    return zip(idx_mapping.tolist(), bounds, bounds[1:], strict=False)


def prepare_prefill_inputs(
    input_ids: Tensor,
    next_prefill_tokens: Tensor,
    idx_mapping: Tensor,
    query_start_loc: Tensor,
    all_token_ids: Tensor,
    prefill_len: Tensor,
    num_computed_tokens: Tensor,
) -> None:
    """Copies each prompt's next chunk into the step, and notes the tokens that follow it."""
    inputs = input_ids.numpy()
    lookahead = next_prefill_tokens.numpy()
    history = all_token_ids.numpy()
    lengths = prefill_len.numpy()
    computed = num_computed_tokens.numpy()
    for row, start, end in spans(idx_mapping, query_start_loc):
        if computed[row] >= lengths[row]:
            continue
        reached = computed[row] + end - start
        inputs[start:end] = history[row, computed[row] : reached]
        upcoming = history[row, reached : lengths[row]][: len(lookahead)]
        lookahead[:, row] = 0
        lookahead[: len(upcoming), row] = upcoming


def prepare_pos_seq_lens(
    idx_mapping: Tensor, query_start_loc: Tensor, num_computed_tokens: Tensor, pos: Tensor, seq_lens: Tensor
) -> None:
    """Each token's position, and each request's length at the end of the step."""
    computed = num_computed_tokens.numpy()[idx_mapping.numpy()]
    starts = query_start_loc.numpy()[: len(computed) + 1]
    lengths = seq_lens.numpy()
    counts = starts[1:] - starts[:-1]
    lengths[: len(computed)] = computed + counts
    lengths[len(computed) :] = 0
    pos.numpy()[: starts[-1]] = np.arange(starts[-1]) + (computed - starts[:-1]).repeat(counts)


def prepare_axis_positions_by_count(
    self: Any, idx_mapping: Tensor, query_start_loc: Tensor, prefill_lens: Tensor, num_computed_tokens: Tensor
) -> None:
    """For older versions, which pass no positions."""
    plain = torch.empty_like(self.positions[0])
    lengths = torch.empty_like(idx_mapping)
    prepare_pos_seq_lens(idx_mapping, query_start_loc, num_computed_tokens, plain, lengths)
    prepare_axis_positions(self, idx_mapping, query_start_loc, prefill_lens, plain)


def prepare_axis_positions(
    self: Any, idx_mapping: Tensor, query_start_loc: Tensor, prefill_lens: Tensor, input_positions: Tensor
) -> None:
    """Multi-axis positions: a prompt's come from a table, and later ones are plain ones, shifted."""
    positions = self.positions.numpy()
    table = self.prefill_positions.gpu.numpy().reshape(-1, self.num_dims, self.max_model_len)
    for row, start, end in spans(idx_mapping, query_start_loc):
        own = input_positions.numpy()[start:end]
        in_prompt = len(own) and own[0] < prefill_lens[row]
        positions[:, start:end] = table[row][:, own] if in_prompt else own + self.prefill_delta.np[row]


def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    idx_mapping: Tensor,
    last_sampled_tokens: Tensor,
    query_start_loc: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    draft_tokens: Tensor,
    cu_num_logits: Tensor,
    num_logits: int,
    num_new_sampled_tokens: int = 1,
) -> Tensor:
    """Feeds generated tokens back in, and returns the index of each token whose logits are wanted."""
    inputs = input_ids.numpy()
    sampled = last_sampled_tokens.numpy()
    drafts = draft_tokens.numpy()
    ends = query_start_loc.tolist()[1:]
    lengths = seq_lens.tolist()
    prefilled = prefill_len.numpy()
    wanted: list[int] = []
    for i, (row, first_logit, end_logit) in enumerate(spans(idx_mapping, cu_num_logits)):
        count = end_logit - first_logit
        end = ends[i]
        wanted += range(end - count, end)
        if lengths[i] <= prefilled[row]:
            continue
        if num_new_sampled_tokens and lengths[i] - count >= prefilled[row]:
            inputs[end - count] = sampled[row, 0]
        if (drafted := count - num_new_sampled_tokens) > 0:
            inputs[end - drafted : end] = drafts[row, :drafted].clip(min=0)
    return torch.from_numpy(np.array(wanted, dtype=np.int64))


def get_num_sampled_and_rejected(
    num_sampled: Tensor,
    seq_lens: Tensor,
    cu_num_logits: Tensor,
    idx_mapping: Tensor,
    prefill_len: Tensor,
    single_token: bool = False,
) -> tuple[Tensor, Tensor]:
    """A request that is still in its prompt neither samples nor rejects."""
    rows = idx_mapping.numpy()
    sampled = num_sampled.numpy()
    if single_token:  # `num_sampled` then arrives uninitialized
        sampled[:] = 1
    bounds = cu_num_logits.numpy()
    generating = seq_lens.numpy()[: len(rows)] >= prefill_len.numpy()[rows]
    sampled *= generating
    return num_sampled, torch.from_numpy((bounds[1:] - bounds[:-1] - sampled) * generating)


def post_update_num_computed_tokens(idx_mapping: Tensor, num_computed_tokens: Tensor, query_start_loc: Tensor) -> None:
    """Advances each request by its tokens in the step, where nothing was sampled."""
    num_computed_tokens.numpy()[idx_mapping.numpy()] += np.diff(query_start_loc.numpy()[: len(idx_mapping) + 1])


def post_update(
    idx_mapping: Tensor,
    num_computed_tokens: Tensor,
    last_sampled_tokens: Tensor,
    output_bin_counts: Tensor | None,
    sampled_tokens: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    query_start_loc: Tensor | None,
    all_token_ids: Tensor,
    total_len: Tensor,
    draft_tokens: Tensor | None = None,
    draft_tokens_out: Tensor | None = None,
) -> None:
    """Appends the new tokens to each request's history, and advances it by the tokens that were not rejected."""
    computed = num_computed_tokens.numpy()
    last = last_sampled_tokens.numpy()
    history = all_token_ids.numpy()
    lengths = total_len.numpy()
    counts = None if output_bin_counts is None else output_bin_counts.numpy()
    starts = None if query_start_loc is None else query_start_loc.tolist()
    requests = zip(
        idx_mapping.tolist(), sampled_tokens.tolist(), num_sampled.tolist(), num_rejected.tolist(), strict=True
    )
    for i, (row, tokens, kept, rejected) in enumerate(requests):
        if row < 0:
            continue
        if draft_tokens is not None and draft_tokens_out is not None:
            draft_tokens_out[row] = draft_tokens[i]
        for token in tokens[:kept]:
            # A request's very last token may fall just past its row. Nothing reads it.
            history[row, lengths[row] : lengths[row] + 1] = token
            lengths[row] += 1
            last[row] = token
            if counts is not None:
                counts[row, token] += 1
        computed[row] += (starts[i + 1] - starts[i] if starts else 0) - rejected
