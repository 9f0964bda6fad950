"""Rules that change a request's logits before sampling. All work in place, on float32."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

_FORCED = 1e9


def rows_of(logits: Tensor, expanded_idx_mapping: Tensor) -> Iterator[tuple[int, Array, int]]:
    """For each row of logits: its index, the row itself, and its request's state row."""
    return zip(range(len(logits)), logits.numpy(), expanded_idx_mapping.tolist(), strict=True)


def _unpack(words: Array, count: int) -> Array:
    return np.unpackbits(words.view(np.uint8), count=count, bitorder="little").view(bool)


def _drafts_before(index: int, input_ids: Tensor, expanded_local_pos: Tensor) -> Array:
    """The draft tokens that a row of logits takes as accepted."""
    return input_ids.numpy()[index + 1 - expanded_local_pos.numpy()[index] : index + 1]


def apply_grammar(
    logits_ptr: Tensor,
    logits_stride: int,
    logits_indices_ptr: Tensor,
    cu_num_logits_ptr: Tensor,
    bitmask_ptr: Tensor,
    bitmask_stride: int,
    vocab_size: int,
    MASK_STRIDE: int,
    BLOCK_SIZE: int = 0,
) -> None:
    """Bans the tokens whose bit is clear in a row's mask."""
    logits = logits_ptr.numpy()
    bounds = cu_num_logits_ptr.tolist()
    for allowed, place in zip(bitmask_ptr.numpy(), logits_indices_ptr.tolist(), strict=True):
        request, position = divmod(place, MASK_STRIDE)
        if bounds[request] + position < bounds[request + 1]:
            np.putmask(logits[bounds[request] + position], ~_unpack(allowed, vocab_size), -np.inf)


def apply_logit_bias(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    pos: Tensor,
    num_allowed_token_ids: Tensor,
    allowed_token_ids: Tensor,
    num_logit_bias: Tensor,
    logit_bias_token_ids: Tensor,
    logit_bias: Tensor,
    min_lens: Tensor,
    num_stop_token_ids: Tensor,
    restore_when_all_masked: Tensor,
    stop_token_ids: Tensor,
    check_all_masked_rows: bool = False,
) -> None:
    """allowed_token_ids, then logit_bias, then min_tokens."""

    def listed(table: Tensor, lengths: Tensor, request: int) -> Array:
        return table.numpy()[request, : lengths.numpy()[request]]

    for index, scores, request in rows_of(logits, expanded_idx_mapping):
        if len(allowed := listed(allowed_token_ids, num_allowed_token_ids, request)):
            allowed = allowed[allowed < len(scores)]
            kept = scores[allowed]
            scores[:] = -np.inf
            scores[allowed] = kept
        scores[listed(logit_bias_token_ids, num_logit_bias, request)] += listed(logit_bias, num_logit_bias, request)

        if pos.numpy()[index] + 1 < min_lens.numpy()[request]:
            stops = listed(stop_token_ids, num_stop_token_ids, request)
            stops = stops[(stops >= 0) & (stops < len(scores))]
            before = scores[stops]
            scores[stops] = -np.inf
            # A finished grammar allows nothing but stopping, and that outranks min_tokens.
            if check_all_masked_rows and restore_when_all_masked[request] and scores.max() == -np.inf:
                scores[stops] = np.where(np.isfinite(before), before, -np.inf)


def count_tokens(
    expanded_idx_mapping: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    prefill_len: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
    max_prefill_len: int,
) -> None:
    """The penalties' state for new requests. One that was preempted already has output."""
    for request in expanded_idx_mapping.tolist():
        prompt, output = np.split(
            all_token_ids.numpy()[request, : int(prefill_len[request])], [int(prompt_len[request])]
        )
        in_prompt = np.zeros(32 * prompt_bin_mask.shape[1], dtype=bool)
        in_prompt[prompt] = True
        prompt_bin_mask.numpy()[request] = np.packbits(in_prompt, bitorder="little").view(np.int32)
        output_bin_counts.numpy()[request] = np.bincount(output, minlength=output_bin_counts.shape[1])


def apply_penalties(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    token_ids: Tensor,
    expanded_local_pos: Tensor,
    repetition_penalty: Tensor,
    frequency_penalty: Tensor,
    presence_penalty: Tensor,
    prompt_bin_mask: Tensor,
    output_bin_counts: Tensor,
) -> None:
    """The repetition penalty counts the prompt too. The frequency and presence penalties count only the output."""
    for index, scores, request in rows_of(logits, expanded_idx_mapping):
        repetition = repetition_penalty.numpy()[request]
        frequency = frequency_penalty.numpy()[request]
        presence = presence_penalty.numpy()[request]
        if (repetition, frequency, presence) == (1, 0, 0):
            continue
        counts = output_bin_counts.numpy()[request]
        if len(drafts := _drafts_before(index, token_ids, expanded_local_pos)):
            counts = counts + np.bincount(drafts[drafts >= 0], minlength=len(counts))
        in_output = counts > 0
        seen = np.flatnonzero(in_output | _unpack(prompt_bin_mask.numpy()[request], len(scores)))
        damped = np.where(scores[seen] > 0, scores[seen] / repetition, scores[seen] * repetition)
        scores[seen] = damped - frequency * counts[seen] - presence * in_output[seen]


def apply_bad_words(
    logits: Tensor,
    expanded_idx_mapping: Tensor,
    bad_word_token_ids: Tensor,
    bad_word_offsets: Tensor,
    num_bad_words: Tensor,
    all_token_ids: Tensor,
    prompt_len: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    max_num_bad_words: int,
) -> None:
    """Bans the token that would complete a bad word."""
    for index, scores, request in rows_of(logits, expanded_idx_mapping):
        if not (words := num_bad_words.numpy()[request]):
            continue
        committed = all_token_ids.numpy()[request, prompt_len.numpy()[request] : total_len.numpy()[request]]
        output = np.concatenate([committed, _drafts_before(index, input_ids, expanded_local_pos)])
        ends = bad_word_offsets.numpy()[request, 1 : words + 1]
        for word in np.split(bad_word_token_ids.numpy()[request], ends)[:-1]:
            if len(word) and _ends_with(output, word[:-1]):
                scores[word[-1] : word[-1] + 1] = -np.inf


def apply_thinking_budget(
    logits: Tensor,
    req_ids: Tensor,
    expanded_idx_mapping: Tensor,
    thinking_token_budget: Tensor,
    all_token_ids: Tensor,
    total_len: Tensor,
    input_ids: Tensor,
    expanded_local_pos: Tensor,
    cached_last_start: Tensor,
    cached_last_end: Tensor,
    cached_scan_pos: Tensor,
    reasoning_start_token_ids: Tensor,
    natural_reasoning_end_token_ids: Tensor,
    reasoning_end_token_ids: Tensor,
) -> None:
    """Once reasoning has used its budget, forces the closing marker, one token a step."""
    opening = reasoning_start_token_ids.numpy()
    natural_end = natural_reasoning_end_token_ids.numpy()
    closing = reasoning_end_token_ids.numpy()
    for index, scores, request in rows_of(logits, expanded_idx_mapping):
        if (budget := thinking_token_budget.numpy()[request]) < 0:
            continue
        committed = all_token_ids.numpy()[request, : total_len.numpy()[request]]
        tokens = np.concatenate([committed, _drafts_before(index, input_ids, expanded_local_pos)])
        opened = _last_occurrence(tokens, opening)
        if opened > _last_occurrence(tokens, natural_end) and len(tokens) - opened - len(opening) >= budget:
            written = max(count for count in range(len(closing)) if _ends_with(tokens, closing[:count]))
            scores[closing[written]] = _FORCED


def _ends_with(tokens: Array, suffix: Array) -> bool:
    return len(suffix) <= len(tokens) and bool((tokens[len(tokens) - len(suffix) :] == suffix).all())


def _last_occurrence(tokens: Array, marker: Array) -> int:
    if len(tokens) < len(marker):
        return -1
    return int(np.flatnonzero((sliding_window_view(tokens, len(marker)) == marker).all(axis=1)).max(initial=-1))
