"""What both stand-ins record, and ask of their arguments."""

import collections

import torch

calls = collections.Counter()


def dense(dtype, *tensors):
    for tensor in tensors:
        assert tensor.dtype in (dtype if isinstance(dtype, tuple) else (dtype,))
        assert tensor.is_contiguous()


def weighted_sum(probs, values, hidden):
    """Attention's result. A NaN among the values reaches only the queries that it is not `hidden` from."""
    sees_nan = (~hidden).float() @ values.isnan().flatten(1).float() > 0
    result = torch.einsum("hqk,khd->qhd", probs, values.nan_to_num(0, torch.inf, -torch.inf))
    return result.masked_fill(sees_nan.view(result.shape), torch.nan)
