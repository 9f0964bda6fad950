"""The draw at a real vocabulary's size, which spans many buckets."""

import pytest
import torch

from atom_vllm.runner_ops.sampling import sample

pytestmark = pytest.mark.every_version


def test_draws_at_successive_positions_are_independent_and_fair():
    probabilities = {0: 0.3, 1: 0.05, 255: 0.1, 256: 0.15, 30_000: 0.25, 49_999: 0.15}
    logits = torch.full((1, 50_000), -torch.inf)
    logits[0, list(probabilities)] = torch.tensor(list(probabilities.values())).log() + 40
    draws = 4000
    request = torch.zeros(draws, dtype=torch.int64)
    one = torch.ones(1)
    tokens = sample(logits.expand(draws, -1), request, one, torch.tensor([-3]), torch.arange(draws), False, False)

    assert set(tokens.tolist()) == set(probabilities)
    repeats = sum(p * p for p in probabilities.values())
    for happened, p in [
        *((tokens == token, p) for token, p in probabilities.items()),
        (tokens[1:] == tokens[:-1], repeats),
    ]:
        assert abs(happened.float().mean() - p) < 4 * (p * (1 - p) / draws) ** 0.5
