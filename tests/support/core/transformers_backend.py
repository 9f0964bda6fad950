"""Compares a model on the Transformers back end with transformers itself."""

import torch

from atom_core.decoding.batches import Chunk
from atom_core.standalone.pages import PagePool
from tests.support.models import reference
from tests.support.models.checkpoints import prompt

TOKENS = prompt(40)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@torch.inference_mode()
def assert_like_transformers(model, folder):
    """Whole; then beside another request, in chunks and token by token; then after a prefix hit."""
    expected = reference.logits(folder, TOKENS)
    other = prompt(40, seed=1)
    pool = PagePool(model, 20, 8)
    assert_close(model.logits(pool.run([Chunk(TOKENS, 0, range(5))])[0]), expected)
    for start, end in [(0, 3), (3, 20), *((i, i + 1) for i in range(20, 24))]:
        _, hidden = pool.run(
            [Chunk(other[start:end], start, range(5, 10)), Chunk(TOKENS[start:end], start, range(10, 15))]
        )
        assert_close(model.logits(hidden), expected[start:end])
    (hidden,) = pool.run([Chunk(TOKENS[16:], 16, [0, 1, 15, 16, 17])])
    assert_close(model.logits(hidden), expected[16:])
