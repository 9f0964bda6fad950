"""The logprobs of a prompt's own tokens."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from atom_core.decoding.request import Outcome, PromptQuery, Request
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.lora import LoraRun
from atom_core.runtime.sampling import Fault, Logprobs

PROMPT_ROWS = 64
"""Of logits at once. They take 64 MiB with the largest vocabularies, and are enough to keep a matmul busy."""


def score_prompt(model: LanguageModel, request: Request, hidden: Tensor, outcome: Outcome, as_logits: bool) -> None:
    """`hidden` is that of the request's tokens in a step, which `num_computed` does not count yet."""
    start = request.num_computed
    if start >= request.num_prompt_tokens:
        return
    end = min(start + len(hidden), request.num_prompt_tokens - 1)
    for first in range(max(start, min(query.first for query in request.prompt_queries)), end, PROMPT_ROWS):
        positions = range(first, min(first + PROMPT_ROWS, end))
        with model.using_loras([LoraRun(request.lora, len(positions))]):
            logits = model.logits(hidden[positions.start - start : positions.stop - start])
        if not (logits.amax().isfinite() and logits.amin().isfinite()):
            outcome.fault = Fault.NOT_FINITE
        for query, pieces in zip(request.prompt_queries, request.prompt_logprobs, strict=True):
            if wanted := range(max(positions.start, query.first), positions.stop):
                pieces.append(_answer(model, request, query, wanted, logits[-len(wanted) :], as_logits))
    if start + len(hidden) >= request.num_prompt_tokens:
        for query, pieces in zip(request.prompt_queries, request.prompt_logprobs, strict=True):
            outcome.prompt_logprobs.append((query, joined([_unfilled(0, query), *pieces])))
        request.prompt_queries = ()
        request.prompt_logprobs = []


def joined(pieces: Sequence[Logprobs]) -> Logprobs:
    """Their rows, end to end."""
    return Logprobs._make(map(torch.cat, zip(*pieces, strict=True)))


def _answer(
    model: LanguageModel, request: Request, query: PromptQuery, positions: range, logits: Tensor, as_logits: bool
) -> Logprobs:
    if query.asked.ndim == 1:
        asked = np.tile(query.asked, (len(positions), 1))
    else:
        asked = query.asked[positions.start - query.first : positions.stop - query.first]
    out = _unfilled(len(positions), query)
    following = torch.from_numpy(request.token_ids[positions.start + 1 : positions.stop + 1]).long()
    model.kernels.sampling.logprobs(out, logits, following, torch.from_numpy(asked), as_logits)
    return out


def _unfilled(num_rows: int, query: PromptQuery) -> Logprobs:
    shape = (num_rows, 1 + query.asked.shape[-1])
    return Logprobs(
        tokens=torch.empty(shape, dtype=torch.int32),
        values=torch.empty(shape, dtype=torch.float32),
        ranks=torch.empty(num_rows, dtype=torch.int32),
    )
