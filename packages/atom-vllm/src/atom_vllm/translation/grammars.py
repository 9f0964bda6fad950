"""The masks of vLLM's grammars, and the grammars themselves where the decode loop may follow them."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from atom_core.errors import IncompatibleHostError
from atom_core.runtime.grammar import WORD_BITS, Grammar, Mask

_CAN_ROLL_BACK = ("XgrammarGrammar", "GuidanceGrammar")


class _Grammar(Grammar):
    def __init__(self, request_id: str, grammar: Any) -> None:
        self._request_id = request_id
        self._grammar = grammar

    def mask(self) -> Mask:
        words = np.empty((1, -(-self._grammar.vocab_size // WORD_BITS)), np.int32)
        self._grammar.fill_bitmask(torch.from_numpy(words), 0)
        return words.ravel()

    def accept(self, token: int) -> bool:
        if not self._grammar.accept_tokens(self._request_id, [token]):
            return False
        if self._grammar.is_terminated():
            self._grammar.rollback(1)
            return False
        return True

    def roll_back(self, count: int) -> None:
        self._grammar.rollback(count)


def to_follow(vllm_config: Any, request: Any) -> Grammar | None:
    """A request's grammar, if it is in the runner's process and nothing but the grammar decides its masks."""
    structured = request.structured_output_request
    if structured is None or vllm_config.parallel_config.distributed_executor_backend != "uni":
        return None
    may_be_reasoning = vllm_config.structured_outputs_config.reasoning_parser and not structured.reasoning_ended
    grammar = structured.grammar
    if may_be_reasoning or type(grammar).__name__ not in _CAN_ROLL_BACK or grammar.is_terminated():
        return None
    return _Grammar(request.request_id, grammar)


def masks_of(scheduled: Any, grammars: Any) -> Iterator[tuple[str, NDArray[np.int32]]]:
    """By request. Newer releases give each the rows for the most drafts, and older ones only those that it needs."""
    request_ids = grammars.structured_output_request_ids
    masks = grammars.grammar_bitmask
    counts = [1 + len(scheduled.scheduled_spec_decode_tokens.get(request_id, ())) for request_id in request_ids]
    stride, leftover = divmod(len(masks), len(counts))
    is_packed = len(masks) == sum(counts)
    if not is_packed and (leftover or stride < max(counts)):
        raise IncompatibleHostError(f"It gave {len(masks)} masks to grammars that need {counts}.")
    first = 0
    for request_id, count in zip(request_ids, counts, strict=True):
        yield request_id, masks[first : first + count]
        first += count if is_packed else stride
