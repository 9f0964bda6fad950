"""Chooses the tokens of a GPU's step that has drafts. SGLang's sampler takes each depth as if it were a step."""

import copy
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from torch import Tensor

from atom_core.runtime.budget import logit_rows
from atom_core.speculation.records import NO_TOKEN
from atom_core.speculation.verify import count_new_tokens
from atom_sglang import compat, failures
from atom_sglang.translation import grammars, penalties

# Each holds an item for each row of logits.
_LOGPROB_LISTS = (
    "next_token_top_logprobs_val",
    "next_token_top_logprobs_idx",
    "next_token_token_ids_logprobs_val",
    "next_token_token_ids_logprobs_idx",
)


class Verdict(NamedTuple):
    """A step's new tokens."""

    tokens: Tensor
    """[requests, depths], of which each row's first `num_new` are accepted."""
    num_new: Tensor
    logits_output: Any
    """With logprobs and hidden states for every depth."""


def may_have_drafts(request: Any) -> bool:
    """False if its choice of a token needs something that SGLang updates only between steps."""
    if compat.samples_by_batch() and penalties.is_penalized(request):
        return False
    return not request.custom_logit_processor and grammars.can_roll_back(request.grammar)


def choose(runner: Any, requests: Sequence[Any], forward_batch: Any, hidden: Tensor, drafts: Tensor) -> Verdict:
    """`hidden` has a row for each request's newest token, and for each of its `drafts` [requests, max_drafts]."""
    core = runner.model.core
    # One pass over the output layer is the fastest, but a depth at a time takes no more memory than a plain step.
    all_logits = core.logits(hidden) if len(hidden) <= logit_rows(core.vocab_size) else None
    counts = 1 + (drafts != NO_TOKEN).sum(1)
    first_rows = counts.cumsum(0) - counts
    is_live = torch.ones_like(counts, dtype=torch.bool)
    outputs = []
    columns = []
    rows_by_depth = []
    advanced: Counter[Any] = Counter()
    for depth in range(drafts.shape[1] + 1):
        rows = first_rows + depth * is_live
        rows_by_depth.append(rows)
        output = LogitsProcessorOutput(core.logits(hidden[rows]) if all_logits is None else all_logits[rows])
        failures.judge_logits(output)
        tokens = runner.sample(output, _at_depth(forward_batch, depth, is_live) if depth else forward_batch).long()
        if depth:
            output.next_token_logits = None
            tokens = tokens.where(is_live & output.atom_faults.is_sound, NO_TOKEN)
        outputs.append(output)
        columns.append(tokens)
        if depth == drafts.shape[1]:
            break
        is_live = (tokens == drafts[:, depth]) & (tokens != NO_TOKEN) & output.atom_faults.is_sound
        _advance_grammars(requests, tokens, is_live, advanced)
        if not is_live.any():
            break
    for grammar, num_tokens in advanced.items():  # the scheduler gives them the accepted tokens
        grammar.rollback(num_tokens)

    chosen = torch.stack(columns, dim=1)
    merged = _merged(outputs, forward_batch.return_logprob)
    if forward_batch.capture_hidden_mode.need_capture():
        merged.hidden_states = hidden[torch.stack(rows_by_depth, dim=1).flatten()]
    return Verdict(chosen, count_new_tokens(drafts[:, : len(columns) - 1], chosen), merged)


def _at_depth(forward_batch: Any, depth: int, is_live: Tensor) -> Any:
    later = copy.copy(forward_batch)
    later.positions = forward_batch.positions + depth
    later.sampling_info = compat.for_live_rows(forward_batch.sampling_info, is_live)
    return later


def _advance_grammars(requests: Sequence[Any], tokens: Tensor, is_live: Tensor, advanced: Counter[Any]) -> None:
    """A request whose grammar has ended is live no more."""
    for row, request in enumerate(requests):
        if request.grammar is not None and is_live[row]:
            request.grammar.accept_token(int(tokens[row]))
            advanced[request.grammar] += 1
            is_live[row] = not request.grammar.is_terminated()


def _merged(outputs: Sequence[Any], has_logprobs: bool) -> Any:
    """The first depth's, whose faults alone fail a request, with the logprobs of all."""
    merged = copy.copy(outputs[0])
    if not has_logprobs:
        return merged
    merged.next_token_logprobs = torch.stack([output.next_token_logprobs for output in outputs], dim=1)
    for name in _LOGPROB_LISTS:
        if getattr(merged, name) is not None:
            by_request = zip(*(getattr(output, name) for output in outputs), strict=True)
            setattr(merged, name, [row for rows in by_request for row in rows])
    return merged
