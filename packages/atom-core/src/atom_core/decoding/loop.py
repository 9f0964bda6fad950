"""The decode loop."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

import numpy as np
import torch

from atom_core.decoding.batches import CacheGroup, page_table
from atom_core.decoding.default_drafts import DefaultDrafts
from atom_core.decoding.forward import Pass, forward
from atom_core.decoding.prompt_logprobs import score_prompt
from atom_core.decoding.replayed import ReplayedDecode
from atom_core.decoding.request import Outcome, Request, Work
from atom_core.decoding.sampler import Row, Sampler, SamplerOptions, rows_of
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.grammar import Walk
from atom_core.runtime.lora import one_row_each
from atom_core.runtime.sampling import ALL_BANNED, OVERFLOW, Fault, Logprobs
from atom_core.settings import Settings
from atom_core.speculation.choices import NUM_LIKELIEST
from atom_core.speculation.records import NO_TOKEN, Requests, Verified
from atom_core.speculation.speculator import Speculator

BURST_SECONDS = 0.047
"""With the host's own part of a step, a stream gets a piece every 50 ms."""

_Replay = Callable[[Sequence[Work]], list[int]]


class _Chosen(NamedTuple):
    """What a step has chosen for each request."""

    tokens: list[list[int]]
    """Of each of its rows."""
    counts: list[int]
    """How many of those stand."""


class DecodeLoop:
    """Runs each step that a host has scheduled, on caches that the host has bound. Every rank makes the same calls."""

    def __init__(
        self,
        model: LanguageModel,
        groups: Sequence[CacheGroup],
        options: SamplerOptions | None = None,
        speculator: Speculator | None = None,
        may_draft: bool = True,
    ) -> None:
        """A `speculator` must have allocated its caches. Bursts draft if it `may_draft`."""
        self._model = model
        self._groups = groups
        self._speculator = speculator
        settings = Settings.from_environment()
        has_drafts = may_draft and settings.drafts and model.context.device.type == "cpu" and not self.host_speculates
        self._sampler = Sampler(model, options or SamplerOptions(), NUM_LIKELIEST if has_drafts else 0)
        self._replayed = ReplayedDecode(model, groups, self._sampler)
        ranks = model.context.groups
        self._is_alone = ranks.pp.size * ranks.dp.size * ranks.pcp.size == 1
        self._shared = torch.zeros(1, 2, dtype=torch.float32)
        self._drafts = None
        if has_drafts:
            most_tokens = min(self._sampler.max_rows, model.context.max_tokens)
            self._drafts = DefaultDrafts(model.vocab_size, most_tokens, settings.fixed_drafts)

    @property
    def host_speculates(self) -> bool:
        """Whether the host must ask for drafts with `propose`, and schedule them."""
        return self._speculator is not None and not self._speculator.in_bursts

    @torch.inference_mode()
    def step(
        self, work: Sequence[Work], may_burst: bool = False, tokens_across_dp: Sequence[int] | None = None
    ) -> list[Outcome]:
        """The outcome of each request. Only those of the last pipeline stage count.

        If it `may_burst`, a step of nothing but decodes is repeated, with drafts of its own, for up to BURST_SECONDS.
        That ends once a request has a stop token, its greatest length or no room in its pages.
        `tokens_across_dp` is as in `Step`.
        """
        outcomes = [Outcome(fault=one.request.fault) for one in work]
        live = [outcome for outcome in outcomes if not outcome.fault]
        work = [one for one in work if not one.request.fault]
        only_decodes = bool(work) and all(map(_is_decode, work)) and not self.host_speculates
        with self._model.holding_threads():
            if not only_decodes:
                self._any_step(work, live, tokens_across_dp, self._speculator)
                return outcomes
            with self._replayed.steps(tokens_across_dp) as replay:
                if may_burst and self._is_alone:
                    self._burst(work, live, replay)
                else:
                    self._decode(work, live, replay, tokens_across_dp)
            # A replay does not look at the files itself.
            if self._mean_over_tp(self._model.files.damage() is not None, 0)[0]:
                for outcome in live:
                    _fail(outcome, Fault.NOT_FINITE)
        return outcomes

    @torch.inference_mode()
    def choose(self, work: Sequence[Work], logits: torch.Tensor) -> list[Outcome]:
        """A token for each request, where the host has run the model itself. It overwrites `logits`, a row for each."""
        outcomes = [Outcome(fault=one.request.fault) for one in work]
        choices = self._sample([rows_of(one)[0] for one in work], logits.__getitem__)
        for one, outcome, (token, logprobs) in zip(work, outcomes, choices, strict=True):
            if not outcome.fault:
                _accept(one.request, outcome, [token], [logprobs])
        return outcomes

    @torch.inference_mode()
    def propose(self, requests: Sequence[Request]) -> list[list[int]]:
        """Drafts for the next step of requests that have just had a token. Call it after every step."""
        assert self._speculator
        group = self._followed_group(self._speculator)
        page_size = self._groups[group].page_size
        tables = [request.pages[group] for request in requests]
        capacities = [min(len(request.pages[group]) * page_size, request.max_length) for request in requests]
        wanting = Requests(
            rows=_integers([request.row for request in requests]),
            lengths=_integers([request.num_computed for request in requests]),
            capacities=_integers(capacities),
            page_table=torch.from_numpy(page_table(tables)),
            histories=lambda: [request.token_ids[: request.length] for request in requests],
        )
        with self._model.holding_threads():
            drafts = self._speculator.propose(wanting).tolist()
        return [[token for token in row if token != NO_TOKEN] for row in drafts]

    def _room(self, work: Work) -> int:
        """How many decodes a request can take before its host must see it."""
        request = work.request
        if work.masks is not None and work.grammar is None:
            return 1
        tables = zip(request.pages, self._groups, strict=True)
        in_pages = min(len(pages) * group.page_size for pages, group in tables if not group.is_cross)
        room = min(in_pages - request.num_computed, request.max_length - request.length)
        rule = self._model.length_rule
        if rule and rule.recomputes and request.length <= rule.original:
            room = min(room, rule.original + 1 - request.length)
        return room

    def _burst(self, work: Sequence[Work], outcomes: Sequence[Outcome], replay: _Replay) -> None:
        start = time.perf_counter()
        walks = [Walk(one.grammar, one.masks[0]) if one.grammar and one.masks is not None else None for one in work]
        rooms = list(map(self._room, work))
        while True:
            step_start = time.perf_counter()
            work = self._next_work(work, rooms, walks)
            chosen = self._decode(work, outcomes, replay)
            rooms = [room - count for room, count in zip(rooms, chosen.counts, strict=True)]
            goes_on = min(rooms) > 0 and not any(_has_stopped(one.request) for one in work)
            if self._drafts:
                self._drafts.learn(work, *chosen, self._sampler.likeliest)
            now = time.perf_counter()
            seconds, total_seconds = self._mean_over_tp(now - step_start, now - start)
            if self._drafts:
                self._drafts.timed(sum(one.num_tokens for one in work), chosen.counts, seconds)
            if not goes_on or total_seconds + seconds > BURST_SECONDS or not _advance(walks, chosen):
                break
        for walk in filter(None, walks):
            walk.rewind()

    def _next_work(self, work: Sequence[Work], rooms: Sequence[int], walks: Sequence[Walk | None]) -> list[Work]:
        requests = [one.request for one in work]
        drafts: list[list[int]] = [[]] * len(work)
        if self._drafts:
            asks_head = self._speculator and all(request.is_followed for request in requests)
            from_head = self.propose(requests) if asks_head else drafts
            drafts = self._drafts.propose(requests, rooms, walks, from_head, BURST_SECONDS)
        return [
            Work(one.request, 1 + len(own), own, walk.masks if walk else one.masks)
            for one, own, walk in zip(work, drafts, walks, strict=True)
        ]

    def _mean_over_tp(self, first: float, second: float) -> Sequence[float]:
        """TP ranks must decide alike, though each has its own clock and its own view of the files."""
        context = self._model.context
        if context.groups.tp.size == 1:
            return first, second
        self._shared.numpy()[0] = first, second
        return [total / context.groups.tp.size for total in context.sum_over_tp(self._shared)[0].tolist()]

    def _decode(
        self, work: Sequence[Work], outcomes: Sequence[Outcome], replay: _Replay, across_dp: Sequence[int] | None = None
    ) -> _Chosen:
        speculator = self._speculator
        if speculator and not speculator.rests(len(work)):
            return self._any_step(work, outcomes, across_dp, speculator)
        if self._replayed.takes(work):
            chosen = self._replay(work, outcomes, replay)
        else:
            chosen = self._any_step(work, outcomes, across_dp, None)
        if speculator:
            group = self._followed_group(speculator)
            for one, count in zip(work, chosen.counts, strict=True):
                request = one.request
                request.is_followed = False
                if not request.fault:
                    speculator.pass_over(
                        request.pages[group], range(request.num_computed - count, request.num_computed)
                    )
        return chosen

    def _replay(self, work: Sequence[Work], outcomes: Sequence[Outcome], replay: _Replay) -> _Chosen:
        _place_drafts(work)
        tokens = replay(work)
        chosen = _Chosen([], [])
        first = 0
        for one, outcome in zip(work, outcomes, strict=True):
            own = tokens[first : first + one.num_tokens]
            count = _count_new(one.drafts, own)
            _accept(one.request, outcome, own[:count], list(map(self._sampler.logprobs, range(first, first + count))))
            chosen.tokens.append(own)
            chosen.counts.append(count)
            first += one.num_tokens
        return chosen

    def _any_step(
        self,
        work: Sequence[Work],
        outcomes: Sequence[Outcome],
        across_dp: Sequence[int] | None,
        speculator: Speculator | None,
    ) -> _Chosen:
        """Any `speculator` follows it."""
        model = self._model
        if speculator:
            speculator.begin_step()
        _place_drafts(work)
        ends = [one.request.num_computed + one.num_tokens for one in work]
        # In the step: each request's tokens, and those among them that a token is chosen after.
        spans = [range(*bounds) for bounds in pairwise([0, *accumulate(one.num_tokens for one in work)])]
        sampled = [
            span[-1 - len(one.drafts) :] if end >= one.request.length else range(0)
            for one, span, end in zip(work, spans, ends, strict=True)
        ]
        read = [
            span if one.request.prompt_queries else own for one, span, own in zip(work, spans, sampled, strict=True)
        ]
        wanted = [row for own in read for row in own]
        computed = forward(model, self._groups, work, across_dp, None if speculator else wanted)

        is_last_stage = model.context.groups.is_last_stage
        for index, (one, outcome, span) in enumerate(zip(work, outcomes, spans, strict=True)):
            if one.request.prompt_queries and is_last_stage:
                hidden = computed.hidden[span.start : span.stop]
                score_prompt(model, one.request, hidden, outcome, self._sampler.options.reports_logits)
            one.request.num_computed = ends[index] - len(one.drafts)
            if outcome.fault or not is_last_stage:
                sampled[index] = range(0)
        chosen = self._choose_after(work, outcomes, computed.hidden, sampled)

        requests = [one.request for one in work]
        num_rejected = [end - request.num_computed for request, end in zip(requests, ends, strict=True)]
        if speculator:
            self._commit(speculator, computed, requests, num_rejected)
        elif any(one.drafts for one in work):
            model.commit_accepted(computed.step.plans, _integers(num_rejected))
        return chosen

    def _choose_after(
        self, work: Sequence[Work], outcomes: Sequence[Outcome], hidden: torch.Tensor, sampled: Sequence[range]
    ) -> _Chosen:
        """Gives each request the tokens that follow its `sampled` rows of `hidden`."""
        rows = [row for one, own in zip(work, sampled, strict=True) if own for row in rows_of(one)]
        hidden_rows = [row for own in sampled for row in own]

        def logits_of(piece: slice) -> torch.Tensor:
            with self._model.using_loras(one_row_each([row.request.lora for row in rows[piece]])):
                return self._model.logits(hidden[hidden_rows[piece]]).cpu()

        choices = iter(self._sample(rows, logits_of))
        chosen = _Chosen([], [])
        for one, outcome, own in zip(work, outcomes, sampled, strict=True):
            own_choices = list(islice(choices, len(own)))
            chosen.tokens.append([token for token, _ in own_choices])
            count = _count_new(one.drafts, chosen.tokens[-1]) if own else 0
            chosen.counts.append(count)
            if own:
                _accept(one.request, outcome, *zip(*own_choices[:count], strict=True))
            if own and one.request.wants_hidden and not one.request.fault:
                outcome.hidden.extend(hidden[own.start : own.start + count].clone())
        return chosen

    def _sample(self, rows: list[Row], logits_of: Callable[[slice], torch.Tensor]) -> list[tuple[int, Logprobs | None]]:
        sampler = self._sampler
        choices = []
        for first in range(0, len(rows), sampler.max_rows):
            piece = slice(first, first + sampler.max_rows)
            sampler.load(rows[piece])
            tokens = torch.empty(len(rows[piece]), dtype=torch.int64)
            sampler.run(tokens, logits_of(piece))
            choices += [(token, sampler.logprobs(index)) for index, token in enumerate(tokens.tolist())]
        return choices

    def _commit(
        self, speculator: Speculator, computed: Pass, requests: Sequence[Request], num_rejected: Sequence[int]
    ) -> None:
        verified = Verified(
            computed.step,
            computed.batches[self._followed_group(speculator)],
            computed.hidden,
            rows=_integers([request.row for request in requests]),
            num_rejected=_integers(num_rejected),
            next_tokens=_integers([request.token_ids[request.num_computed] for request in requests]),
        )
        speculator.commit(verified)

    def _followed_group(self, speculator: Speculator) -> int:
        followed = speculator.followed
        return next(index for index, group in enumerate(self._groups) if followed in group.plans)


def explain(model: LanguageModel, fault: Fault) -> str:
    """The cause and the remedy, for the error of a request."""
    if fault == Fault.NOT_FINITE:
        return model.explain_non_finite()
    return ALL_BANNED if fault == Fault.ALL_BANNED else OVERFLOW


def _is_decode(work: Work) -> bool:
    request = work.request
    return work.num_tokens == 1 and request.num_prompt_tokens <= request.num_computed == request.length - 1


def _has_stopped(request: Request) -> bool:
    return request.fault is not None or int(request.token_ids[request.length - 1]) in request.stop_tokens


def _place_drafts(work: Sequence[Work]) -> None:
    """After their requests' tokens, where the model and the rules of sampling read them."""
    for one in work:
        if one.drafts:
            one.request.token_ids[one.request.length : one.request.length + len(one.drafts)] = one.drafts


def _advance(walks: Sequence[Walk | None], chosen: _Chosen) -> bool:
    """Whether every grammar goes on after the new tokens."""
    steps = zip(walks, chosen.tokens, chosen.counts, strict=True)
    return all(walk.advance(count - 1, tokens[count - 1]) for walk, tokens, count in steps if walk)


def _count_new(drafts: Sequence[int], chosen: Sequence[int]) -> int:
    """As `count_new_tokens`, for one request and without tensors. A row with a `Fault` waits until it comes first."""
    count = 1
    while count <= len(drafts) and drafts[count - 1] == chosen[count - 1] and chosen[count] >= 0:
        count += 1
    return count


def _accept(request: Request, outcome: Outcome, tokens: Sequence[int], logprobs: Sequence[Logprobs | None]) -> None:
    """A fault after a burst's first token waits for the next step, since a stop string may end the request before."""
    if tokens[0] < 0:
        request.fault = Fault(tokens[0])
        outcome.fault = None if outcome.tokens else request.fault
        return
    request.put(request.length, tokens)
    request.is_followed = True
    request.num_computed = request.length - 1
    outcome.tokens += tokens
    outcome.logprobs += filter(None, logprobs)


def _fail(outcome: Outcome, fault: Fault) -> None:
    outcome.fault = fault
    outcome.tokens.clear()
    outcome.logprobs.clear()


def _integers(values: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))
