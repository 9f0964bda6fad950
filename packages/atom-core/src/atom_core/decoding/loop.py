"""The decode loop."""

import time
from collections.abc import Callable, Sequence
from itertools import accumulate, count

import numpy as np
import torch

from atom_core.decoding.batches import CacheGroup, page_table
from atom_core.decoding.forward import Pass, forward
from atom_core.decoding.prompt_logprobs import score_prompt
from atom_core.decoding.replayed import ReplayedDecode
from atom_core.decoding.request import Outcome, Request, Work
from atom_core.decoding.sampler import Row, Sampler, SamplerOptions
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.sampling import ALL_BANNED, OVERFLOW, Fault, Logprobs
from atom_core.speculation.records import NO_TOKEN, Requests, Verified
from atom_core.speculation.speculator import Speculator
from atom_core.speculation.verify import count_new_tokens

BURST_SECONDS = 0.047
"""With the host's own part of a step, a stream gets a piece every 50 ms."""


class DecodeLoop:
    """Runs each step that a host has scheduled, on caches that the host has bound. Every rank makes the same calls."""

    def __init__(
        self,
        model: LanguageModel,
        groups: Sequence[CacheGroup],
        options: SamplerOptions | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        """A `speculator` must have allocated its caches."""
        self._model = model
        self._groups = groups
        self._speculator = speculator
        self._sampler = Sampler(model, options or SamplerOptions())
        self._replayed = ReplayedDecode(model, groups, self._sampler)
        ranks = model.context.groups
        self._is_alone = ranks.pp.size * ranks.dp.size * ranks.pcp.size == 1
        self._votes = torch.zeros(1, 1, dtype=torch.float32)

    @torch.inference_mode()
    def step(
        self, work: Sequence[Work], may_burst: bool = False, tokens_across_dp: Sequence[int] | None = None
    ) -> list[Outcome]:
        """The outcome of each request. Only those of the last pipeline stage count.

        If it `may_burst`, a step of nothing but decodes is repeated for up to BURST_SECONDS, until a request has
        a stop token, its greatest length or no room in its pages. Every request then has as many new tokens.
        `tokens_across_dp` is as in `Step`.
        """
        outcomes = [Outcome(fault=one.request.fault) for one in work]
        live = [outcome for outcome in outcomes if not outcome.fault]
        work = [one for one in work if not one.request.fault]
        only_decodes = bool(work) and all(map(_is_decode, work)) and not self._speculator
        most_steps = min(map(self._room, work)) if may_burst and only_decodes and self._is_alone else 1
        with self._model.holding_threads():
            if only_decodes and self._replayed.takes(work):
                self._replay(work, live, most_steps, tokens_across_dp)
            else:
                self._repeat(lambda: self._any_step(work, live, tokens_across_dp), work, most_steps)
        return outcomes

    @torch.inference_mode()
    def choose(self, work: Sequence[Work], logits: torch.Tensor) -> list[Outcome]:
        """A token for each request, where the host has run the model itself. It overwrites `logits`, a row for each."""
        outcomes = [Outcome(fault=one.request.fault) for one in work]
        choices = self._sample([_rows(one)[0] for one in work], logits.__getitem__)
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
        if work.masks is not None:
            return 1
        in_pages = min(len(pages) * group.page_size for pages, group in zip(request.pages, self._groups, strict=True))
        room = min(in_pages - request.num_computed, request.max_length - request.length)
        rule = self._model.length_rule
        if rule and rule.recomputes and request.length <= rule.original:
            room = min(room, rule.original + 1 - request.length)
        return room

    def _repeat(self, next_step: Callable[[], None], work: Sequence[Work], most_steps: int) -> None:
        start = time.perf_counter()
        for num_steps in count(1):
            next_step()
            if num_steps >= most_steps or any(_has_stopped(one.request) for one in work):
                return
            after_another = (time.perf_counter() - start) * (num_steps + 1) / num_steps
            if self._on_any_rank(after_another > BURST_SECONDS):
                return

    def _on_any_rank(self, vote: bool) -> bool:
        """TP ranks must decide alike, though each has its own clock and its own view of the files."""
        context = self._model.context
        if context.groups.tp.size == 1:
            return vote
        return bool(context.sum_over_tp(self._votes.fill_(vote)))

    def _replay(
        self, work: Sequence[Work], outcomes: Sequence[Outcome], most_steps: int, across_dp: Sequence[int] | None
    ) -> None:
        with self._replayed.loaded(work, across_dp) as replay:

            def next_step() -> None:
                for index, token in enumerate(replay()):
                    _accept(work[index].request, outcomes[index], [token], [self._sampler.logprobs(index)])

            self._repeat(next_step, work, most_steps)
        if self._on_any_rank(self._model.files.damage() is not None):
            for outcome in outcomes:
                _fail(outcome, Fault.NOT_FINITE)

    def _any_step(self, work: Sequence[Work], outcomes: Sequence[Outcome], across_dp: Sequence[int] | None) -> None:
        model = self._model
        if self._speculator:
            self._speculator.begin_step()
        ends = [one.request.num_computed + one.num_tokens for one in work]
        computed = forward(model, self._groups, work, across_dp)
        is_last_stage = model.context.groups.is_last_stage
        rows: list[list[Row]] = []
        hidden_rows: list[int] = []
        last_tokens = list(accumulate(one.num_tokens for one in work))
        for one, outcome, end, last_token in zip(work, outcomes, ends, last_tokens, strict=True):
            request = one.request
            if request.prompt_queries and is_last_stage:
                hidden = computed.hidden[last_token - one.num_tokens : last_token]
                score_prompt(model, request, hidden, outcome, self._sampler.options.reports_logits)
            request.num_computed = end - len(one.drafts)
            is_sampled = end >= request.length and is_last_stage and not outcome.fault
            rows.append(_rows(one) if is_sampled else [])
            hidden_rows += range(last_token - len(rows[-1]), last_token)

        all_rows = [row for own in rows for row in own]
        choices = iter(self._sample(all_rows, lambda piece: model.logits(computed.hidden[hidden_rows[piece]]).cpu()))
        chosen = [[next(choices) for _ in own] for own in rows]
        counts = _count_new(work, [[token for token, _ in own] for own in chosen])
        for one, outcome, own, num_new, last_token in zip(work, outcomes, chosen, counts, last_tokens, strict=True):
            if own:
                _accept(one.request, outcome, *zip(*own[:num_new], strict=True))
            if own and one.request.wants_hidden and not one.request.fault:
                outcome.hidden.extend(computed.hidden[last_token - len(own) :][:num_new].clone())
        if self._speculator:
            self._commit(self._speculator, computed, [one.request for one in work], ends)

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

    def _commit(self, speculator: Speculator, computed: Pass, requests: Sequence[Request], ends: Sequence[int]) -> None:
        verified = Verified(
            computed.step,
            computed.batches[self._followed_group(speculator)],
            computed.hidden,
            rows=_integers([request.row for request in requests]),
            num_rejected=_integers([end - request.num_computed for request, end in zip(requests, ends, strict=True)]),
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


def _rows(work: Work) -> list[Row]:
    """One for the newest token, and one for each draft."""
    request = work.request
    depths = range(1 + len(work.drafts))
    return [Row(request, request.length + depth, None if work.masks is None else work.masks[depth]) for depth in depths]


def _count_new(work: Sequence[Work], chosen: Sequence[Sequence[int]]) -> list[int]:
    """How many of each request's chosen tokens stand."""
    if not any(one.drafts for one in work):
        return [1] * len(work)
    drafts = np.full((len(work), max(len(one.drafts) for one in work)), NO_TOKEN)
    tokens = np.full((len(work), 1 + drafts.shape[1]), NO_TOKEN)
    for index, (one, own) in enumerate(zip(work, chosen, strict=True)):
        drafts[index, : len(one.drafts)] = one.drafts
        tokens[index, : len(own)] = own
    return count_new_tokens(torch.from_numpy(drafts), torch.from_numpy(tokens.clip(min=NO_TOKEN))).tolist()


def _accept(request: Request, outcome: Outcome, tokens: Sequence[int], logprobs: Sequence[Logprobs | None]) -> None:
    """A fault after a burst's first token waits for the next step, since a stop string may end the request before."""
    if tokens[0] < 0:
        request.fault = Fault(tokens[0])
        outcome.fault = None if outcome.tokens else request.fault
        return
    request.put(request.length, tokens)
    request.num_computed = request.length - 1
    outcome.tokens += tokens
    outcome.logprobs += filter(None, logprobs)


def _fail(outcome: Outcome, fault: Fault) -> None:
    outcome.fault = fault
    outcome.tokens.clear()
    outcome.logprobs.clear()


def _integers(values: Sequence[int]) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int64))
