"""The tokens and the steps that `atom verify` runs, and how it measures a difference."""

from itertools import pairwise

import torch
from torch import Tensor

from atom_core.comparison import relative_error
from atom_core.decoding.batches import Chunk
from atom_core.models.base.language_model import LanguageModel
from atom_core.standalone.pages import PagePool, page_size_for

LARGEST_ERROR = 1e9
"""Also stands for a value that is not finite, which JSON cannot hold."""

# The kernels for a long chunk, a short one and a single token all differ. From the third on, decodes are replayed.
_SHORT_CHUNK = 7
_DECODES = 8


def random_tokens(model: LanguageModel, count: int) -> Tensor:
    """From half of the vocabulary, since its end may hold an image's marks."""
    return torch.randint(max(1, model.vocab_size // 2), (count,), generator=torch.Generator().manual_seed(0))


def in_steps(model: LanguageModel, ids: Tensor) -> Tensor:
    """Each token's logits, or its hidden state if the model pools: a prompt in two chunks, and then decodes.

    A model that is not causal takes all in one step.
    """
    length = len(ids)
    cuts = [length - _DECODES - _SHORT_CHUNK, *range(length - _DECODES, length)] if model.is_causal else []
    page_size = page_size_for(model)
    pages = range(-(-length // page_size))
    pool = PagePool(model, len(pages), page_size)
    outputs = []
    for start, end in pairwise([0, *(cut for cut in cuts if cut > 0), length]):
        (hidden,) = pool.run([Chunk(ids[start:end].tolist(), start, pages)])
        output = model.logits(hidden) if model.context.task == "generate" else hidden
        outputs.append(output.to("cpu", torch.float32, copy=True))
    pool.unbind()
    return torch.cat(outputs)


def token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Each token's difference, as a share of its length."""
    # In float64, where the squares of large but finite values do not overflow.
    expected = expected.flatten(1).double()
    return relative_error(actual.flatten(1), expected, dim=1).clamp(max=LARGEST_ERROR)
