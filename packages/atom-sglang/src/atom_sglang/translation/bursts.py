"""Several tokens for each request in one of SGLang's plain decode steps.

The scheduler prepares a step of one token. A burst borrows slots for more, and then leaves the batch as that many
steps would have: it adds all but a request's last token itself, and the scheduler takes that one as the step's.
No slot stays borrowed while the scheduler decides, so bursts cause no retraction and keep no request waiting.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.allocation import alloc_for_spec_decode
from sglang.srt.mem_cache.common import evict_from_tree_cache
from sglang.srt.utils.common import ceil_align

from atom_core.decoding.loop import BURST_SECONDS
from atom_core.decoding.request import Work
from atom_core.parallel.groups import Groups
from atom_sglang.translation import answers
from atom_sglang.translation.answers import NewToken

_MOST_TOKENS = 64
_MICROSECONDS = 1_000_000


class Bursts:
    """Those of one scheduler."""

    def __init__(self, scheduler: Any, groups: Groups) -> None:
        self._scheduler = scheduler
        self._groups = groups
        self._has_state = scheduler.model_config.atom_has_state
        # As many as fitted in the time of the last. Slots that come back unused are slow to free, and scatter the rest.
        self._num_tokens = 2

    def are_possible(self, batch: Any) -> bool:
        """Whether no request of a decode needs the scheduler between two tokens."""
        return self._groups.dp.size == 1 and not any(map(self._needs_scheduler, batch.reqs))

    def borrow(self, batch: Any, work: Sequence[Work]) -> bool:
        """Raises each request's `kv_allocated_len`, as far as the pool has room. Returns whether it did."""
        allocator = batch.token_to_kv_pool_allocator
        tokens_left = min(one.request.max_length - one.request.length for one in work)
        num_extra = min(self._num_tokens, tokens_left) - 1
        if num_extra <= 0:
            return False
        page_size = allocator.page_size
        evict_from_tree_cache(batch.tree_cache, ceil_align(num_extra, page_size) * len(work))
        num_extra = min(num_extra, allocator.available_size() // len(work) // page_size * page_size)
        if num_extra <= 0:
            return False
        # The loop takes every slot of a page to be its own, and the last token of all needs none.
        ends = torch.tensor(
            [min(ceil_align(one.request.length + num_extra, page_size), one.request.max_length - 1) for one in work]
        )
        alloc_for_spec_decode(
            batch.tree_cache,
            batch.req_to_token_pool,
            reqs=batch.reqs,
            req_pool_indices=batch.req_pool_indices,
            cur_kv_lens=batch.seq_lens_cpu,
            cur_kv_lens_cpu=batch.seq_lens_cpu,
            nxt_kv_lens=ends,
            nxt_kv_lens_cpu=ends,
            num_needed_tokens=int((ends - batch.seq_lens_cpu).sum()),
            batch=batch,
        )
        return True

    @contextlib.contextmanager
    def timing(self, work: Sequence[Work]) -> Iterator[None]:
        """Around a burst, to size the next."""
        request = work[0].request
        length = request.length
        start = time.perf_counter()
        yield
        # Each TP rank has a scheduler, and all must borrow alike.
        microseconds = self._groups.tp.largest(round((time.perf_counter() - start) * _MICROSECONDS))
        fitting = (request.length - length) * BURST_SECONDS * _MICROSECONDS / max(microseconds, 1)
        self._num_tokens = min(int(fitting), _MOST_TOKENS)

    def settle(self, batch: Any, new: Sequence[Sequence[NewToken]]) -> tuple[list[NewToken], int]:
        """Returns each request's last token, and how many came before those in all."""
        counts = [self._add_early_tokens(req, own) for req, own in zip(batch.reqs, new, strict=True)]
        _return_slots(batch)
        if any(counts):
            extra = torch.tensor(counts, dtype=batch.orig_seq_lens.dtype)
            batch.seq_lens = batch.seq_lens + extra
            batch.seq_lens_cpu = batch.seq_lens_cpu + extra
            batch.orig_seq_lens = batch.orig_seq_lens + extra
            for _ in range(max(counts)):
                self._scheduler.new_token_ratio_tracker.decay_step()
            # The scheduler would do this only after it has looked for room, and might retract for want of it.
            batch.maybe_evict_swa()
        return [own[count] for own, count in zip(new, counts, strict=True)], sum(counts)

    def _needs_scheduler(self, req: Any) -> bool:
        params = req.sampling_params
        # A stop string shows only after the burst, and recurrent state cannot go back to it.
        may_overshoot = self._has_state and (params.stop_strs or params.stop_regex_strs)
        return bool(req.grammar is not None or req.custom_logit_processor or req.to_finish or may_overshoot)

    def _add_early_tokens(self, req: Any, new: Sequence[NewToken]) -> int:
        """Those before the last, or before one that ends the request. Returns how many there are."""
        early = []
        for one in new[:-1]:
            req.output_ids.append(one.token)
            req.update_finish_state()
            if req.finished():  # as the scheduler will find again
                req.output_ids.pop()
                req.finished_reason = req.finished_len = None
                break
            answers.record(req, one)
            early.append(one.token)
        if early:
            self._scheduler.batch_result_processor._maybe_update_reasoning_tokens(req, early)
            req.kv.kv_committed_len += len(early)
            req.decode_batch_idx += len(early)
        return len(early)


def _return_slots(batch: Any) -> None:
    unused = [req.kv for req in batch.reqs if req.kv.kv_allocated_len > req.kv.kv_committed_len]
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
