"""The one sampler: from rows of logits to tokens and logprobs."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atom_core.decoding.request import Request, Work
from atom_core.kernels.sampling import Rules
from atom_core.layers.buffers import Buffer
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.budget import logit_rows
from atom_core.runtime.sampling import TOP, UNUSED, Logprobs
from atom_core.speculation.choices import Likeliest

_CPU = torch.device("cpu")


class Row(NamedTuple):
    """One row of logits."""

    request: Request
    length: int
    """How many of the request's tokens and drafts it follows."""
    mask: NDArray[np.int32] | None = None


def rows_of(work: Work) -> list[Row]:
    """One for the newest token, and one for each draft."""
    request = work.request
    depths = range(1 + len(work.drafts))
    return [Row(request, request.length + depth, None if work.masks is None else work.masks[depth]) for depth in depths]


@dataclass(frozen=True)
class SamplerOptions:
    """What a host sets for all its requests."""

    logprobs_of: Literal["raw", "untempered", "tempered", "final"] = "raw"
    """The model's logits, the scores just before or after the temperature, or those that the token was drawn from."""
    reports_logits: bool = False
    """Leaves logprobs unnormalized."""
    banned_tokens: Sequence[int] = ()
    """Even in the raw logits."""
    processor: Callable[[Tensor, Sequence[Row]], None] | None = None
    """Changes scores in place, between the bad words and the thinking budget."""


class _LogprobBuffers:
    def __init__(self, max_rows: int) -> None:
        self._tokens = Buffer(max_rows, torch.int32, _CPU)
        self._values = Buffer(max_rows, torch.float32, _CPU)
        self._ranks = Buffer(max_rows, torch.int32, _CPU)

    def __call__(self, num_rows: int, num_asked: int) -> Logprobs:
        shape = (num_rows, 1 + num_asked)
        return Logprobs(self._tokens(*shape), self._values(*shape), self._ranks(num_rows))


class Sampler:
    """Takes up to `max_rows` at a time: `load` them, `run` on their logits, and then read the results."""

    def __init__(self, model: LanguageModel, options: SamplerOptions, num_likeliest: int = 0) -> None:
        """It also finds the `num_likeliest` best scores of each row."""
        self.max_rows = logit_rows(model.vocab_size)
        self.options = options
        self._kernels = model.kernels
        self._plan = model.kernels.sampling.new_plan()
        self._vocab_size = model.vocab_size
        self._transcript_rules = model.transcript_rules
        self._lengths = self._buffer(torch.int64)
        self._masks = self._buffer(torch.int32)
        self._asked = self._buffer(torch.int32)
        self._copy_of_scores = self._buffer(torch.float32)
        self._reported = _LogprobBuffers(self.max_rows)
        self._likeliest = _LogprobBuffers(self.max_rows)
        self._all_top = torch.full((self.max_rows, min(num_likeliest, model.vocab_size)), TOP, dtype=torch.int32)
        self._banned = torch.tensor(options.banned_tokens) if options.banned_tokens else None
        self._rows: Sequence[Row] = ()
        self._has_masks = self._has_processor = False
        self._num_asked: int | None = None

    @property
    def lengths(self) -> Tensor:
        """Of the rows. Whoever gives each of their requests a token may add one, in place of loading them again."""
        return self._lengths(len(self._rows))

    def load(self, rows: Sequence[Row]) -> Hashable:
        """Returns their shape: `run` has the same ops for all rows of one shape."""
        self._rows = rows
        self._plan.update([self._rules_of(row.request) for row in rows])
        self.lengths.numpy()[:] = [row.length for row in rows]
        self._has_masks = any(row.mask is not None for row in rows)
        self._has_processor = any(row.request.has_processor for row in rows)
        if self._has_masks:
            self._load_masks()
        widths = [len(row.request.asked) for row in rows if row.request.asked is not None]
        # Few shapes, since each keeps buffers of its own.
        self._num_asked = 1 << max(0, max(widths) - 1).bit_length() if widths else None
        if self._num_asked:
            self._load_asked(self._num_asked)
        return self, self._has_masks, self._has_processor, self._num_asked

    def run(self, tokens: Tensor, logits: Tensor) -> None:
        """`tokens` [rows] gets each one's token, or its `Fault`. It runs only ops, and overwrites the logits."""
        ops = self._kernels.sampling
        options = self.options
        num_rows = len(self._rows)
        stage = options.logprobs_of if self._num_asked else None
        reported = logits if stage in (None, "final") else self._copy_of_scores(num_rows, self._vocab_size)
        masks = self._mask_words() if self._has_masks else None
        raw = reported if stage == "raw" else None
        ops.apply_rules(tokens, logits, self._plan, self.lengths, masks, self._banned, raw)
        if self._transcript_rules:
            self._kernels.call(lambda: self._apply_transcript_rules(logits))
        if self._has_processor and (processor := options.processor):
            self._kernels.call(lambda: processor(logits, self._current_rows()))
        if stage == "untempered":
            self._kernels.call(lambda: reported.copy_(logits))
        ops.choose(tokens, logits, self._plan, self.lengths, reported if stage == "tempered" else None)
        if self._num_asked:
            asked = self._asked(num_rows, self._num_asked)
            ops.logprobs(self._reported(*asked.shape), reported, tokens, asked, options.reports_logits)
        if self._all_top.numel():
            asked = self._all_top[:num_rows]
            ops.logprobs(self._likeliest(*asked.shape), logits, tokens, asked, as_logits=True)

    def likeliest(self) -> list[Likeliest]:
        """For each row of the last `run`, among the scores that its token was chosen from."""
        tokens, scores, _ = self._likeliest(len(self._rows), self._all_top.shape[1])
        return [Likeliest(own[1:], best[1:]) for own, best in zip(tokens.tolist(), scores.tolist(), strict=True)]

    def logprobs(self, index: int) -> Logprobs | None:
        """Those of one row of the last `run`, if its request has asked."""
        asked = self._rows[index].request.asked
        if asked is None or self._num_asked is None:
            return None
        reported = self._reported(len(self._rows), self._num_asked)
        tokens, values, ranks = (part.numpy()[index : index + 1] for part in reported)
        parts = (tokens[:, : 1 + len(asked)], values[:, : 1 + len(asked)], ranks)
        return Logprobs._make(torch.from_numpy(part.copy()) for part in parts)

    def _buffer(self, dtype: torch.dtype) -> Buffer:
        return Buffer(self.max_rows, dtype, _CPU)

    def _rules_of(self, request: Request) -> Rules:
        if request.rules is None:
            assert request.sampling
            token_ids = torch.from_numpy(request.token_ids)
            request.rules = self._kernels.sampling.rules(request.sampling, token_ids, request.num_prompt_tokens)
        return request.rules

    def _current_rows(self) -> list[Row]:
        return [row._replace(length=length) for row, length in zip(self._rows, self.lengths.tolist(), strict=True)]

    def _apply_transcript_rules(self, scores: Tensor) -> None:
        assert self._transcript_rules
        for own_scores, row in zip(scores.numpy(), self._current_rows(), strict=True):
            self._transcript_rules.apply(own_scores, row.request.token_ids[: row.length])

    def _mask_words(self) -> Tensor:
        return self._masks(len(self._rows), -(-self._vocab_size // 32))

    def _load_masks(self) -> None:
        for words, row in zip(self._mask_words().numpy(), self._rows, strict=True):
            if row.mask is None:
                words[:] = -1
            else:  # a grammar may know fewer tokens than the model, or more
                words[: len(row.mask)] = row.mask[: len(words)]
                words[len(row.mask) :] = 0

    def _load_asked(self, width: int) -> None:
        table = self._asked(len(self._rows), width).numpy()
        table[:] = UNUSED
        for columns, row in zip(table, self._rows, strict=True):
            if row.request.asked is not None:
                columns[: len(row.request.asked)] = row.request.asked
