"""The decode loop's outcomes, in the forms that SGLang reads."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from atom_core.decoding.request import Outcome
from atom_core.runtime.sampling import Fault

_LOWEST_LOGPROB = np.finfo(np.float32).min
"""SGLang reports this for a banned token, since JSON has no infinity."""
_NOTHING = torch.empty(0)


class NewToken(NamedTuple):
    """One token of an answer, with what its request wants to know about it."""

    token: int
    asked_tokens: NDArray[np.int32] | None = None
    """The token itself, the likeliest ones, and then those that the request has named."""
    logprobs: NDArray[np.float32] | None = None
    """Of `asked_tokens`."""
    hidden: Tensor | None = None
    fault: Fault | None = None


NO_ANSWER = NewToken(0)
"""SGLang wants a token even for a prompt that goes on, and for a request that fails. Neither returns it."""


def new_tokens(outcome: Outcome) -> list[NewToken]:
    """At least one."""
    if not outcome.tokens:
        return [NO_ANSWER._replace(fault=outcome.fault)]
    nothing = [None] * len(outcome.tokens)
    asked_tokens = [row for piece in outcome.logprobs for row in piece.tokens.numpy()]
    logprobs = [row for piece in outcome.logprobs for row in np.maximum(piece.values.numpy(), _LOWEST_LOGPROB)]
    return list(map(NewToken, outcome.tokens, asked_tokens or nothing, logprobs or nothing, outcome.hidden or nothing))


def report(output: Any, reqs: Sequence[Any], new: Sequence[NewToken]) -> Tensor:
    """Gives a `LogitsProcessorOutput` a row for each of `new`, whose requests are `reqs`. Returns their tokens."""
    if any(req.return_logprob for req in reqs):
        _report_logprobs(output, reqs, new)
    if states := [one.hidden for one in new if one.hidden is not None]:
        output.hidden_states = torch.stack([states[0] if one.hidden is None else one.hidden for one in new])
    return torch.tensor([one.token for one in new], dtype=torch.int64)


def record(req: Any, new: NewToken) -> None:
    """Adds to a request what SGLang would keep about a token, had it been the token of a step."""
    if new.hidden is not None and req.return_hidden_states is True:
        req.hidden_states.append(new.hidden.tolist())
    if new.logprobs is None or new.asked_tokens is None:
        return
    kept = req.logprob
    top, named = _columns(req)
    tokens = new.asked_tokens.tolist()
    logprobs = new.logprobs.tolist()
    kept.output_token_logprobs_idx.append(tokens[0])
    kept.output_token_logprobs_val.append(logprobs[0])
    if kept.top_logprobs_num:
        kept.output_top_logprobs_idx.append(tokens[top])
        kept.output_top_logprobs_val.append(logprobs[top])
    if kept.token_ids_logprob is not None:
        kept.output_token_ids_logprobs_idx.append(tokens[named])
        kept.output_token_ids_logprobs_val.append(logprobs[named])


def _report_logprobs(output: Any, reqs: Sequence[Any], new: Sequence[NewToken]) -> None:
    output.next_token_logprobs = torch.tensor([0.0 if one.logprobs is None else float(one.logprobs[0]) for one in new])
    output.next_token_top_logprobs_idx = [_NOTHING] * len(new)
    output.next_token_top_logprobs_val = [_NOTHING] * len(new)
    output.next_token_token_ids_logprobs_idx = [req.logprob.token_ids_logprob for req in reqs]
    output.next_token_token_ids_logprobs_val = [_NOTHING] * len(new)
    for row, (req, one) in enumerate(zip(reqs, new, strict=True)):
        if one.logprobs is not None and one.asked_tokens is not None:
            top, named = _columns(req)
            output.next_token_top_logprobs_idx[row] = torch.from_numpy(one.asked_tokens[top])
            output.next_token_top_logprobs_val[row] = torch.from_numpy(one.logprobs[top])
            output.next_token_token_ids_logprobs_val[row] = torch.from_numpy(one.logprobs[named])


def _columns(req: Any) -> tuple[slice, slice]:
    """Of `NewToken.asked_tokens`: the likeliest tokens, and those that the request has named."""
    end_of_top = 1 + req.logprob.top_logprobs_num
    return slice(1, end_of_top), slice(end_of_top, None)
