"""What both stand-ins record, and ask of their arguments."""

import collections

calls = collections.Counter()


def dense(dtype, *tensors):
    for tensor in tensors:
        assert tensor.dtype in (dtype if isinstance(dtype, tuple) else (dtype,))
        assert tensor.is_contiguous()
