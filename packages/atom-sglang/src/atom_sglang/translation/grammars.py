"""SGLang's grammars and their masks, in the decode loop's form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.runtime_context import get_server_args

from atom_core.runtime.grammar import WORD_BITS, Grammar, Mask, Walk


class HostGrammar(Grammar):
    """One that has not ended."""

    def __init__(self, grammar: Any, vocab_size: int) -> None:
        self._grammar = grammar
        self._vocab_size = vocab_size

    def mask(self) -> Mask:
        masks = self._grammar.allocate_vocab_mask(self._vocab_size, 1, "cpu")
        if masks is None:  # it does not apply yet
            return np.full(-(-self._vocab_size // WORD_BITS), -1, np.int32)
        self._grammar.fill_vocab_mask(masks, 0)
        words: Mask = _packed(~masks.numpy()[0]) if masks.dtype == torch.bool else masks.numpy()[0].copy()
        return words

    def accept(self, token: int) -> bool:
        return advance(self._grammar, token)

    def roll_back(self, count: int) -> None:
        self._grammar.rollback(count)


def can_roll_back(grammar: Any) -> bool:
    """Whether a request with this grammar, or with None, can take back a draft."""
    return grammar is None or get_server_args().grammar_backend != "outlines"


def can_follow(grammar: Any) -> bool:
    """Whether the loop may take this grammar, or None, through a whole burst and back. One around reasoning may not."""
    return grammar is None or type(grammar).__name__ in ("XGrammarGrammar", "GuidanceGrammar")


def grammar_of(req: Any, vocab_size: int) -> Grammar | None:
    """None once it has ended."""
    grammar = req.grammar
    return None if grammar is None or grammar.finished or grammar.is_terminated() else HostGrammar(grammar, vocab_size)


def masks_of(grammar: Grammar, drafts: Sequence[int]) -> list[Mask]:
    """A mask for the next token, and one after each of the first `drafts` that the grammar can go on from."""
    walk = Walk(grammar, grammar.mask())
    for draft in drafts:
        if not walk.add_draft(draft):
            break
    walk.rewind()  # the scheduler gives it the tokens that stand
    return walk.masks


def advance(grammar: Any, token: int) -> bool:
    """Gives a grammar, or None, a token, unless it would end or fail there. Returns whether it did."""
    if grammar is None:
        return True
    try:
        grammar.accept_token(token)
    except ValueError:  # which the scheduler will meet again, and report
        return False
    if grammar.is_terminated():
        grammar.rollback(1)
        return False
    return True


def _packed(allowed: NDArray[np.bool_]) -> Mask:
    return np.packbits(np.pad(allowed, (0, -len(allowed) % WORD_BITS)), bitorder="little").view(np.int32)
