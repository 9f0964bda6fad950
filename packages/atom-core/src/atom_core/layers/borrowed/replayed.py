"""An op for code that passes new tensors around. Binding one costs more than a decode's work, so it is replayed."""

from collections.abc import Callable, Hashable

from torch import Tensor

from atom_core.kernels.replay import Replays
from atom_core.layers.context import Context

# Above this a step is a prompt, whose size seldom comes again and whose work outweighs its Python.
_MAX_ROWS = 32


class Replayed:
    """Calls `op(out, *inputs)`, all of whose tensors have the same rows, and returns a new `out`."""

    def __init__(self, context: Context, *out_shape: int) -> None:
        buffers = context.buffers
        self._dtype = context.dtype
        self._max_rows = min(_MAX_ROWS, context.max_tokens)
        self._out_shape = out_shape
        self._input_buffers = (buffers.normalized, buffers.queries, buffers.qkv)
        self._out_buffer = buffers.update
        self.replays = Replays(context.kernels)

    def __call__(self, op: Callable[..., None], *inputs: Tensor, key: Hashable = None) -> Tensor:
        """Calls with an equal `key` must have the same `op`."""
        num_rows = inputs[0].shape[0]
        if num_rows > self._max_rows or inputs[0].dtype != self._dtype:
            out = inputs[0].new_empty(num_rows, *self._out_shape)
            op(out, *(x.contiguous() for x in inputs))
            return out
        fixed = [buffer(*x.shape).copy_(x) for buffer, x in zip(self._input_buffers, inputs, strict=False)]

        def run() -> Tensor:
            out = self._out_buffer(num_rows, *self._out_shape)
            op(out, *fixed)
            return out

        return self.replays.run((num_rows, key), run).clone()
