"""One prompt, ways to run it, and how near its logits must be."""

import torch

from atom_core.decoding.batches import Chunk
from atom_core.standalone.pages import PagePool
from tests.support.models import checkpoints
from tests.support.models.checkpoints import prompt

TOKENS = prompt(90)
PAGES = [7, 3, 11, 0, 5, 9, 1, 2, 10, 4, 8, 6]


def assert_logits(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def in_chunks(model, size, page_size=8):
    pool = PagePool(model, pages=12, page_size=page_size)
    chunks = (Chunk(TOKENS[start : start + size], start, PAGES) for start in range(0, len(TOKENS), size))
    return torch.cat([model.logits(*pool.run([chunk])) for chunk in chunks])


# Each rounding moves its values by half a percent. A misread layout moves the logits by all of their length.
LARGEST_MEDIAN_ERROR = 0.05


def median_error(logits, exact):
    return float(((logits - exact).norm(dim=1) / exact.norm(dim=1)).median())


def assert_near(runner, exact):
    assert median_error(runner.logits(TOKENS), exact) < LARGEST_MEDIAN_ERROR
    assert median_error(in_chunks(runner.model, 1), exact) < LARGEST_MEDIAN_ERROR


def without_choices(name):
    """Changes to a config that make each token take every expert and every row."""
    options = checkpoints.TINY[name].options
    if options.get("num_experts_per_tok") == 1:
        return {"num_local_experts": 1}
    experts = options.get("n_routed_experts") or options.get("num_experts") or options.get("num_local_experts")
    everything = {
        "num_experts_per_tok": experts,
        "top_k_experts": experts,
        "topk_group": options.get("n_group"),
        "index_topk": len(TOKENS),
        "index_topk_blocks": len(TOKENS),
    }
    return {key: value for key, value in everything.items() if key in options}
