"""The masks of SGLang's grammars, in the decode loop's form."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from sglang.srt.runtime_context import get_server_args

_WORD_BITS = 32


def can_roll_back(grammar: Any) -> bool:
    """Whether a request with this grammar, or with None, can take back a draft."""
    return grammar is None or get_server_args().grammar_backend != "outlines"


def masks_of(grammar: Any, drafts: Sequence[int], vocab_size: int) -> NDArray[np.int32] | None:
    """A mask for the next token, and one after each of the first `drafts` that the grammar can go on from."""
    if grammar is None or grammar.finished or grammar.is_terminated():
        return None
    masks = grammar.allocate_vocab_mask(vocab_size, 1 + len(drafts), "cpu")
    if masks is None:
        return None
    grammar.fill_vocab_mask(masks, 0)
    if masks.dtype == torch.bool:
        return _packed(~masks.numpy()[:1])

    words: NDArray[np.int32] = masks.numpy()
    num_masks = 1
    num_accepted = 0
    for draft in drafts:
        if not _allows(words[num_masks - 1], draft):
            break
        grammar.accept_token(draft)
        num_accepted += 1
        if grammar.is_terminated():
            break
        grammar.fill_vocab_mask(masks, num_masks)
        num_masks += 1
    if num_accepted:  # the scheduler gives it the tokens that stand
        grammar.rollback(num_accepted)
    return words[:num_masks]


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


def _allows(words: NDArray[np.int32], token: int) -> bool:
    word, bit = divmod(token, _WORD_BITS)
    return word < len(words) and bool(words[word] >> bit & 1)


def _packed(allowed: NDArray[np.bool_]) -> NDArray[np.int32]:
    whole_words = np.pad(allowed, ((0, 0), (0, -allowed.shape[1] % _WORD_BITS)))
    return np.packbits(whole_words, axis=1, bitorder="little").view(np.int32)
