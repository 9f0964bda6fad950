"""Drafts with a small model of the same tokenizer, whose table of tokens may be padded to another size.

It reads a request's tokens only once drafts are wanted for it, so it costs nothing while they are not. Each slot of its
cache carries a hash of the tokens up to that one. That tells what is left to read, be it after rejected drafts,
a pause, a prefix hit, or the reuse of a page.
"""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.long_context import RopeRun
from atom_core.runtime.step import PagedBatch, Step
from atom_core.speculation.caches import DraftCaches
from atom_core.speculation.drafter import Draft, Drafter
from atom_core.speculation.records import Requests

TOKENS_IN_FIRST_PASS = 2
"""At most, for each request: the last draft if all were accepted, and the token after it."""
_MIXER = np.uint64(0x9E3779B97F4A7C15)


class _Unread(NamedTuple):
    """Consecutive tokens of a request, each with its position, slot, hash and RoPE length."""

    tokens: NDArray[Any]
    positions: NDArray[Any]
    slots: NDArray[Any]
    hashes: NDArray[Any]
    rope_lengths: NDArray[Any]

    def part(self, which: slice) -> "_Unread":
        return _Unread(*(values[which] for values in self))


class ModelDrafter(Drafter):
    """Every TP rank runs all of the small model."""

    caches: DraftCaches

    def __init__(self, target: LanguageModel, model: LanguageModel) -> None:
        self._model = model
        self._target_vocab_size = target.vocab_size
        self.caches = DraftCaches(target, model, model.cache_specs)
        self._hashes = np.zeros(0, np.uint64)

    def start(self, requests: Requests) -> Iterator[Draft]:
        if not len(self._hashes):
            self._hashes = np.zeros(self.caches.num_pages * self.caches.page_size, np.uint64)
        max_tokens = self._model.context.max_tokens
        page_table = requests.page_table
        latest = []
        for index, (history, capacity) in enumerate(
            zip(requests.histories(), requests.capacities.tolist(), strict=True)
        ):
            unread = self._unread(history[:capacity], page_table[index].numpy())
            if len(unread.tokens) > TOKENS_IN_FIRST_PASS:
                backlog = unread.part(slice(-1))
                for first in range(0, len(backlog.tokens), max_tokens):
                    self._read([backlog.part(slice(first, first + max_tokens))], page_table[index, None])
                unread = unread.part(slice(-1, None))
            latest.append(unread)
        return self._drafts(requests, latest)

    def _drafts(self, requests: Requests, latest: Sequence[_Unread]) -> Iterator[Draft]:
        hidden = self._read(latest, requests.page_table)
        hashes = np.array([unread.hashes[-1] for unread in latest])
        for depth in count(1):
            draft = Draft.likeliest(self._model, hidden, self._target_vocab_size)
            yield draft
            positions = requests.lengths + depth
            slots = self.caches.plan_one_token_each(requests, positions).numpy()
            hidden = self._run(draft.tokens, positions)
            hashes += _hash_terms(draft.tokens.numpy(), positions.numpy())
            self._hashes[slots[slots >= 0]] = hashes[slots >= 0]

    def _unread(self, history: NDArray[Any], pages: NDArray[Any]) -> _Unread:
        """From the first token whose slot holds something else. The newest always counts, for its hidden state."""
        page_size = self.caches.page_size
        positions = np.arange(len(history))
        slots = pages[positions // page_size].astype(np.int64) * page_size + positions % page_size
        rule = self._model.length_rule
        rope_length = rule.rope_length(0, len(history)) if rule else 0  # a drafter is not told where the prompt ends
        hashes = _hash_terms(history, positions).cumsum() + np.uint64(rope_length)
        tokens = history.clip(0, self._model.vocab_size - 1)
        whole = _Unread(tokens, positions, slots, hashes, np.full(len(history), rope_length))
        kept = whole.part(slice(-(self.caches.window or 0), None))
        is_stale = self._hashes[kept.slots] != kept.hashes
        is_stale[-1] = True
        return kept.part(slice(is_stale.argmax(), None))

    def _read(self, parts: Sequence[_Unread], page_table: Tensor) -> Tensor:
        """One pass. Returns the hidden state at the end of each part."""
        joined = _Unread(*map(np.concatenate, zip(*parts, strict=True)))
        query_starts = torch.from_numpy(np.cumsum([0, *(len(part.tokens) for part in parts)]))
        last_tokens = query_starts[1:] - 1
        positions = torch.from_numpy(joined.positions)
        self.caches.plan(
            PagedBatch(query_starts, positions[last_tokens] + 1, page_table, torch.from_numpy(joined.slots))
        )
        rope_runs = [RopeRun(int(part.rope_lengths[0]), len(part.tokens)) for part in parts]
        hidden = self._run(torch.from_numpy(joined.tokens), positions, rope_runs)
        self._hashes[joined.slots] = joined.hashes
        return hidden[last_tokens]

    def _run(self, tokens: Tensor, positions: Tensor, rope_runs: Sequence[RopeRun] = ()) -> Tensor:
        """Past the end of a table of positions, a draft is poor, but the request goes on."""
        if limit := self._model.max_length:
            positions = positions.clamp(max=limit - 1)
        hidden: Tensor = self._model(Step(tokens, positions, self.caches.plans, rope_runs=rope_runs))
        return hidden


def _hash_terms(tokens: NDArray[Any], positions: NDArray[Any]) -> NDArray[Any]:
    """A prefix's hash is the sum of its tokens' terms. A collision would only make for a poor draft."""
    mixed = (tokens.astype(np.uint64) + 1 + (positions.astype(np.uint64) << 32)) * _MIXER
    terms: NDArray[Any] = (mixed ^ (mixed >> 29)) * _MIXER
    return terms
