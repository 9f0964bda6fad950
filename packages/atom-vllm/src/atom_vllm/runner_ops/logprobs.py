"""What is reported about the logits, apart from the sampled token."""

import numpy as np
import torch
from torch import Tensor

from atom_vllm.runner_ops.batch import spans


def compute_token_logprobs(logits: Tensor, token_ids: Tensor) -> Tensor:
    """The logprobs of `token_ids` [rows, count], in float32."""
    # Row by row, so that a long prompt's logits are never copied whole.
    rows = [row.log_softmax(-1, dtype=torch.float32)[ids] for row, ids in zip(logits, token_ids, strict=True)]
    return torch.stack(rows) if rows else logits.new_empty(token_ids.shape, dtype=torch.float32)


def rank_tokens(
    output_ptr: Tensor, logits_ptr: Tensor, logits_stride: int, token_ids_ptr: Tensor, vocab_size: int, BLOCK_SIZE: int
) -> None:
    """Each token's rank in its row, from 1."""
    rows = zip(logits_ptr.numpy(), token_ids_ptr.tolist(), strict=True)
    output_ptr.numpy()[:] = [np.count_nonzero(scores >= scores[token]) for scores, token in rows]


def choose_reported_tokens(
    out_token_ids_ptr: Tensor,
    out_token_ids_stride: int,
    out_valid_mask_ptr: Tensor,
    out_valid_mask_stride: int,
    sampled_token_ids_ptr: Tensor,
    topk_indices_ptr: Tensor,
    topk_indices_stride: int,
    expanded_idx_mapping_ptr: Tensor,
    num_per_req_token_ids_ptr: Tensor,
    per_req_token_ids_ptr: Tensor,
    per_req_token_ids_stride: int,
    NUM_TOPK: int,
    PADDED_COLS: int,
) -> None:
    """The sampled token, then the request's own logprob_token_ids if it has any, or else the top ones."""
    out_token_ids_ptr[:, 0] = sampled_token_ids_ptr
    out_valid_mask_ptr[:, 0] = True
    for index, request in enumerate(expanded_idx_mapping_ptr.tolist()):
        asked = int(num_per_req_token_ids_ptr[request])
        if count := asked or NUM_TOPK:
            source = per_req_token_ids_ptr[request] if asked else topk_indices_ptr[index]
            out_token_ids_ptr[index, 1 : 1 + count] = source[:count]
            out_valid_mask_ptr[index, 1 : 1 + count] = True


def next_prompt_tokens(
    num_tokens: int, query_start_loc: Tensor, idx_mapping: Tensor, num_computed_tokens: Tensor, all_token_ids: Tensor
) -> Tensor:
    """For each token of the step, the one that follows it in its request."""
    following = torch.zeros(num_tokens, dtype=torch.int64)
    for row, start, end in spans(idx_mapping, query_start_loc):
        known = all_token_ids[row, int(num_computed_tokens[row]) + 1 :][: end - start]
        following[start : start + len(known)] = known
    return following


def count_nans(logits: Tensor) -> Tensor:
    """For each row."""
    return logits.isnan().sum(-1, dtype=torch.int32)
