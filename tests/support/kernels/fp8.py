"""How any back end must round what it writes to an FP8 cache."""

import torch

from atom_core.runtime.cache import FP8
from tests.support.kernels import batches
from tests.support.models import fp8_cache


def assert_rounds_as_torch(kernels, device="cpu"):
    """Every float16, which includes each tie, and what lies beyond 448."""
    rows = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.float16).view(512, 1, 128)
    batch, pages, _ = batches.ragged_batch([(len(rows), 0)], 16)
    batch = type(batch)(*(tensor.to(device) for tensor in vars(batch).values() if tensor is not None))
    plan = kernels.attention_plan(1, 1, 16, None)
    plan.update(batch)
    cache = torch.zeros(pages, 16, 1, 128, dtype=FP8, device=device)
    kernels.write_cache(cache, rows.to(device), plan)
    expected = fp8_cache.rounded(rows.float(), 1).where(rows.isfinite(), torch.nan)
    torch.testing.assert_close(cache.float().flatten(0, 1)[batch.slots].cpu(), expected, atol=0, rtol=0, equal_nan=True)
