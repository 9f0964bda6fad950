"""The ops that choose tokens, each with its definition in NumPy. Tensors are on the CPU, and scores in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from atom_core.runtime.sampling import BANNED_BELOW, TOP, UNUSED, Fault, Logprobs, Sampling, ThinkingBudget

Array = NDArray[Any]

_FORCED = 1e9
_BUCKET = 256
_FIRST_TOKEN_ENTRANT = 1 << 32


@dataclass(eq=False)
class Rules:
    """A request's `Sampling`, bound to the memory of its tokens."""

    sampling: Sampling
    token_ids: Tensor
    """In int32: the prompt, the output, and room for more."""
    num_prompt_tokens: int


class SamplingPlan:
    """Says whose rules each row of scores follows. Made once, and updated whenever that changes."""

    rows: Sequence[Rules] = ()

    def update(self, rows: Sequence[Rules]) -> None:
        self.rows = rows


class SamplingKernels:
    """`scores` is [rows, vocabulary]. A row follows the first `lengths[row]` tokens of its request.

    `tokens` [rows] and `lengths` are int64.
    """

    def rules(self, sampling: Sampling, token_ids: Tensor, num_prompt_tokens: int) -> Rules:
        return Rules(sampling, token_ids, num_prompt_tokens)

    def new_plan(self) -> SamplingPlan:
        return SamplingPlan()

    def apply_rules(
        self,
        tokens: Tensor,
        scores: Tensor,
        plan: SamplingPlan,
        lengths: Tensor,
        masks: Tensor | None = None,
        banned: Tensor | None = None,
        raw: Tensor | None = None,
    ) -> None:
        """In place, the rules before `thinking_budget`. `tokens` gets Fault.NOT_FINITE for such a row, and else 0.

        First the `banned` token ids are banned in every row, and `raw` gets a copy. Then come `masks`, which are
        [rows, words] in int32 with a bit for each token, set if it is allowed.
        """
        for row, (rules, row_scores) in enumerate(zip(plan.rows, scores.numpy(), strict=True)):
            if not np.isfinite(row_scores).all():
                tokens[row] = Fault.NOT_FINITE
                continue
            tokens[row] = 0
            if banned is not None:
                row_scores[_within(banned.tolist(), row_scores)] = -np.inf
            if raw is not None:
                raw[row] = scores[row]
            if masks is not None:
                bits = np.unpackbits(masks[row].numpy().view(np.uint8), count=len(row_scores), bitorder="little")
                row_scores[bits == 0] = -np.inf
            with np.errstate(over="ignore", invalid="ignore"):
                _apply_rules(row_scores, rules, rules.token_ids.numpy()[: int(lengths[row])])

    def choose(
        self, tokens: Tensor, scores: Tensor, plan: SamplingPlan, lengths: Tensor, tempered: Tensor | None = None
    ) -> None:
        """In place, the other rules. Each row that has no `Fault` yet gets its token, or one.

        `tempered` gets a copy of the scores after the temperature, and before `min_p`.
        """
        for row, (rules, row_scores) in enumerate(zip(plan.rows, scores.numpy(), strict=True)):
            if tokens[row] < 0:
                continue
            sampling = rules.sampling
            length = int(lengths[row])
            if sampling.thinking_budget:
                _force_closing(row_scores, sampling.thinking_budget, rules.token_ids.numpy()[:length])
            if fault := _temper(row_scores, sampling.temperature):
                tokens[row] = fault
                continue
            if tempered is not None:
                tempered[row] = scores[row]
            if sampling.temperature:
                _truncate(row_scores, sampling)
                tokens[row] = _draw(row_scores, sampling.seed, length - 1)
            else:
                tokens[row] = int(row_scores.argmax())

    def logprobs(self, out: Logprobs, scores: Tensor, tokens: Tensor, asked: Tensor, as_logits: bool = False) -> None:
        """Of each row's token, and of the int32 `asked` [rows, count], which holds token ids, TOP or UNUSED.

        With `as_logits` the scores are not normalized. A row with a `Fault`, a NaN or no finite best gets NaN.
        """
        for row, (row_scores, token) in enumerate(zip(scores.numpy(), tokens.tolist(), strict=True)):
            best = row_scores.max()
            if token < 0 or not np.isfinite(best):
                out.tokens[row] = out.ranks[row] = 0
                out.values[row] = np.nan
                continue
            wanted = np.concatenate([[token], asked[row].numpy()])
            is_top = wanted == TOP
            wanted[is_top] = _likeliest_first(row_scores)[: is_top.sum()]
            shift = 0 if as_logits else best + np.log(np.exp(row_scores - best).sum())
            out.tokens.numpy()[row] = wanted.clip(min=0)
            out.values.numpy()[row] = np.where(wanted == UNUSED, -np.inf, row_scores[wanted.clip(min=0)] - shift)
            out.ranks[row] = int(np.count_nonzero(row_scores >= row_scores[token]))


def _within(token_ids: Sequence[int] | Array, scores: Array) -> Array:
    return np.array([token for token in token_ids if 0 <= token < len(scores)], np.int64)


def _apply_rules(scores: Array, rules: Rules, history: Array) -> None:
    sampling = rules.sampling
    output = history[rules.num_prompt_tokens :]
    if sampling.allowed_tokens:
        scores[~np.isin(np.arange(len(scores)), _within(sampling.allowed_tokens, scores))] = -np.inf

    def add_bias() -> None:
        for token in _within(list(sampling.logit_bias), scores):
            scores[token] += np.float32(sampling.logit_bias[token])

    def damp_repeats() -> None:
        seen = _within(history if sampling.penalizes_prompt else output, scores)
        penalty = np.float32(sampling.repetition_penalty)
        scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)

    def subtract_counts() -> None:
        counts = np.bincount(_within(output, scores), minlength=len(scores))
        scores[:] -= sampling.frequency_penalty * counts + sampling.presence_penalty * (counts > 0)

    changes = (add_bias, damp_repeats, subtract_counts)
    for change in reversed(changes) if sampling.bias_last else changes:
        change()

    if len(output) < sampling.min_tokens:
        stops = _within(sampling.stop_tokens, scores)
        before = scores[stops]
        scores[stops] = -np.inf
        if sampling.stops_if_forced and scores.max() == -np.inf:
            scores[stops] = before
    for word in sampling.bad_words:
        if word and _ends_with(output, word[:-1]):
            scores[_within(word[-1:], scores)] = -np.inf


def _force_closing(scores: Array, budget: ThinkingBudget, history: Array) -> None:
    opened = _last_occurrence(history, budget.opening)
    is_thinking = opened > _last_occurrence(history, budget.natural_end)
    if is_thinking and len(history) - opened - len(budget.opening) >= budget.num_tokens:
        written = max(count for count in range(len(budget.closing)) if _ends_with(history, budget.closing[:count]))
        scores[_within(budget.closing[written : written + 1], scores)] = _FORCED


def _ends_with(tokens: Array, suffix: Sequence[int]) -> bool:
    return len(suffix) <= len(tokens) and tokens[len(tokens) - len(suffix) :].tolist() == list(suffix)


def _last_occurrence(tokens: Array, marker: Sequence[int]) -> int:
    if len(tokens) < len(marker):
        return -1
    return int(np.flatnonzero((sliding_window_view(tokens, len(marker)) == marker).all(axis=1)).max(initial=-1))


def _temper(scores: Array, temperature: float) -> Fault | None:
    if scores.max() < BANNED_BELOW:
        return Fault.ALL_BANNED
    with np.errstate(over="ignore", invalid="ignore"):
        scores /= np.float32(temperature or 1)
    return None if np.isfinite(scores.max()) else Fault.OVERFLOW


def _likeliest_first(scores: Array) -> Array:
    return np.argsort(-scores, kind="stable")


def _truncate(scores: Array, sampling: Sampling) -> None:
    order = _likeliest_first(scores)
    ranked = scores[order]
    count = min(sampling.top_k or len(scores), len(scores))
    if sampling.min_p:
        count = min(count, int(np.count_nonzero(ranked >= ranked[0] + np.log(np.float32(sampling.min_p)))))
    if sampling.top_p < 1:
        mass = np.exp(ranked - ranked[0]).cumsum(dtype=np.float64)
        total = mass[-1] if sampling.top_p_first else mass[count - 1]
        count = min(count, 1 + int(np.searchsorted(mass, sampling.top_p * total)))
    scores[order[count:]] = -np.inf


def _draw(scores: Array, seed: int, position: int) -> int:
    """An exponential race among buckets, then within the winner. That is exact, and needs few random numbers.

    Unlike a search of the cumulative sum, it seldom changes its outcome when rounding nudges the scores.
    """
    weights = np.exp(scores - scores.max())
    key = _mix(_mix(np.array([seed % 2**64], np.uint64)) + np.uint64(position))

    def race(entrants: Array, first: int) -> int:
        bits = _mix(key + np.arange(first, first + len(entrants), dtype=np.uint64))
        uniform = ((bits >> np.uint64(12)) + 0.5) * 2.0**-52
        return int((entrants / -np.log(uniform)).argmax())

    start = race(np.add.reduceat(weights, np.arange(0, len(weights), _BUCKET)), 0) * _BUCKET
    return start + race(weights[start : start + _BUCKET], _FIRST_TOKEN_ENTRANT + start)


def _mix(counters: Array) -> Array:
    """The outputs of SplitMix64 (Steele et al., 2014) at these counts."""
    bits = (counters + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed: Array = bits ^ (bits >> np.uint64(31))
    return mixed
