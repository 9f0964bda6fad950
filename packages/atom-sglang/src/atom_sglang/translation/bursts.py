"""Several tokens for each request in one of SGLang's plain decode steps.

The scheduler prepares a step of one token. A burst borrows slots for more, and then leaves the batch as that many
steps would have: it adds all but a request's last token itself, and the scheduler takes that one as the step's.
No slot stays borrowed while the scheduler decides, so bursts cause no retraction and keep no request waiting.
"""

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.allocation import alloc_for_spec_decode
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.utils.common import ceil_align

from atom_core.decoding.loop import BURST_SECONDS
from atom_core.decoding.request import Outcome
from atom_core.parallel.groups import Groups
from atom_sglang.translation import answers, grammars
from atom_sglang.translation.answers import NewToken

Decode = Callable[[Sequence[Any], bool], list[Outcome]]
"""A step of the loop for these requests, given whether the loop itself may burst."""

_MOST_TOKENS = 64
# Drafts may make more tokens than the last burst did.
_GROWTH = 1.25
_FOR_DRAFTS = 3
_MICROSECONDS = 1_000_000


class Bursts:
    """Those of one scheduler: `borrow`, and then `run`."""

    def __init__(self, scheduler: Any, groups: Groups) -> None:
        self._scheduler = scheduler
        self._groups = groups
        self._has_state = scheduler.model_config.atom_has_state
        # A few more than fitted in the time of the last. Unused slots are slow to free, and scatter the rest.
        self._num_tokens = 2

    def borrow(self, batch: Any) -> None:
        """Raises each request's `kv_allocated_len`, as far as the pool has room."""
        num_extra = min(self._num_tokens - 1, *map(self._slots_left, batch.reqs))
        if num_extra <= 0 or self._groups.dp.size > 1 or any(req.to_finish for req in batch.reqs):
            return
        allocator = batch.token_to_kv_pool_allocator
        page_size = allocator.page_size
        evict_from_tree_cache(batch.tree_cache, ceil_align(num_extra, page_size) * len(batch.reqs))
        num_extra = min(num_extra, allocator.available_size() // len(batch.reqs) // page_size * page_size)
        if num_extra <= 0:
            return
        # Whole pages, since the loop takes every slot of a page to be its own.
        ends = [
            min(ceil_align(req.seqlen + num_extra, page_size), req.seqlen + self._slots_left(req)) for req in batch.reqs
        ]
        new_lengths = torch.tensor(ends)
        alloc_for_spec_decode(
            batch.tree_cache,
            batch.req_to_token_pool,
            reqs=batch.reqs,
            req_pool_indices=batch.req_pool_indices,
            cur_kv_lens=batch.seq_lens_cpu,
            cur_kv_lens_cpu=batch.seq_lens_cpu,
            nxt_kv_lens=new_lengths,
            nxt_kv_lens_cpu=new_lengths,
            num_needed_tokens=sum(ends) - sum(req.seqlen for req in batch.reqs),
            batch=batch,
        )

    def run(self, batch: Any, decode: Decode) -> tuple[list[NewToken], int]:
        """Returns each request's last token, and how many came before those in all."""
        lengths = [req.seqlen for req in batch.reqs]
        start = time.perf_counter()
        if any(map(self._needs_each_token, batch.reqs)):
            last = self._token_by_token(batch.reqs, decode, start)
        else:
            outcomes = decode(batch.reqs, all(map(_has_spare_slot, batch.reqs)))
            last = list(map(self._add_all_but_last, batch.reqs, map(answers.new_tokens, outcomes)))
        counts = [req.seqlen - length for req, length in zip(batch.reqs, lengths, strict=True)]
        num_steps = 1 + max(counts)
        fitting = num_steps * BURST_SECONDS / self._seconds_since(start)
        self._num_tokens = min(int(_GROWTH * fitting) + _FOR_DRAFTS, _MOST_TOKENS)
        _return_slots(batch)
        if any(counts):
            self._advance(batch, counts)
        return last, sum(counts)

    def _slots_left(self, req: Any) -> int:
        """How many it can use beyond that of its newest token. The last token of all needs none."""
        left: int = req.sampling_params.max_new_tokens - len(req.output_ids) - 1
        rule = self._scheduler.model_config.atom_length_rule
        if rule and rule.recomputes and req.seqlen <= rule.original:  # it must then start again
            left = min(left, rule.original - req.seqlen)
        return left

    def _needs_each_token(self, req: Any) -> bool:
        """Whether the request must have a token before the loop goes on to the next."""
        params = req.sampling_params
        # Recurrent state could not go back to a stop string.
        may_overshoot = self._has_state and (params.stop_strs or params.stop_regex_strs)
        return bool(not grammars.can_follow(req.grammar) or req.custom_logit_processor or may_overshoot)

    def _token_by_token(self, reqs: Sequence[Any], decode: Decode, start: float) -> list[NewToken]:
        last: dict[Any, NewToken] = {}
        running = reqs
        num_steps = 0
        while running:
            outcomes = decode(running, False)
            num_steps += 1
            may_go_on = not last and all(map(_has_spare_slot, running))
            may_go_on = may_go_on and self._seconds_since(start) * (num_steps + 1) / num_steps <= BURST_SECONDS
            for req, outcome in zip(running, outcomes, strict=True):
                (new,) = answers.new_tokens(outcome)
                if not may_go_on or new.fault or not self._add(req, new):
                    last[req] = new
            running = [req for req in running if req not in last]
        return [last[req] for req in reqs]

    def _add_all_but_last(self, req: Any, new: Sequence[NewToken]) -> NewToken:
        """Returns the last, or else the first that would end the request."""
        for one in new[:-1]:
            if not self._add(req, one):
                return one
        return new[-1]

    def _add(self, req: Any, new: NewToken) -> bool:
        """Gives a request a token and the slot after it, unless it would end the request. Returns whether it did."""
        req.output_ids.append(new.token)
        req.update_finish_state()
        if req.finished() or not grammars.advance(req.grammar, new.token):
            req.output_ids.pop()
            req.finished_reason = req.finished_len = None
            return False
        answers.record(req, new)
        self._scheduler.batch_result_processor._maybe_update_reasoning_tokens(req, new.token)
        req.kv.kv_committed_len += 1
        req.decode_batch_idx += 1
        return True

    def _advance(self, batch: Any, counts: Sequence[int]) -> None:
        """What the scheduler would have done in that many more steps."""
        extra = torch.tensor(counts, dtype=batch.orig_seq_lens.dtype)
        batch.seq_lens = batch.seq_lens + extra
        batch.seq_lens_cpu = batch.seq_lens_cpu + extra
        batch.orig_seq_lens = batch.orig_seq_lens + extra
        for _ in range(max(counts)):
            self._scheduler.new_token_ratio_tracker.decay_step()
        # It would do this only after it has looked for room, and might retract for want of it.
        batch.maybe_evict_swa()

    def _seconds_since(self, start: float) -> float:
        """The longest of any TP rank. Each has a scheduler, and all must decide alike."""
        return self._groups.tp.largest(1 + int((time.perf_counter() - start) * _MICROSECONDS)) / _MICROSECONDS


def _has_spare_slot(req: Any) -> bool:
    return bool(req.kv.kv_allocated_len > req.kv.kv_committed_len)


def _return_slots(batch: Any) -> None:
    unused = [req.kv for req in batch.reqs if _has_spare_slot(req)]
    if not unused:
        return
    allocator = batch.token_to_kv_pool_allocator
    allocator.free_group_begin()
    for kv in unused:
        start = ceil_align(kv.kv_committed_len, allocator.page_size)
        if start < kv.kv_allocated_len:
            batch.tree_cache.free_kv_row(kv, [(start, kv.kv_allocated_len)])
        kv.kv_allocated_len = kv.kv_committed_len
    allocator.free_group_end()
