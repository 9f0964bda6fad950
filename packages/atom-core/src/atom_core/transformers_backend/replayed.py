"""An op for code that passes new tensors around. Binding one costs more than a decode's work, so it is replayed."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from atom_core.layers.context import Context

# Above this a step is a prompt, whose size seldom comes again and whose work outweighs its Python.
_MAX_ROWS = 32


class _Bound(NamedTuple):
    """A recording, and its buffers in the shapes that the caller has."""

    replay: Callable[[], None]
    inputs: list[Tensor]
    out: Tensor


class Replayed:
    """Calls `op(out, *inputs)` on rows, and returns a new `out`.

    A row is the last `len(out_shape)` axes of each tensor. The axes before those are flattened for the op alone.
    """

    def __init__(self, context: Context, *out_shape: int) -> None:
        buffers = context.buffers
        self._recorder = context.kernels.recorder
        self._dtype = context.dtype
        self._max_rows = min(_MAX_ROWS, context.max_tokens)
        self._out_shape = out_shape
        self._input_buffers = (buffers.normalized, buffers.queries, buffers.qkv)
        self._out_buffer = buffers.update
        self._bound: dict[Hashable, _Bound] = {}
        self._has_run = False

    def __call__(self, op: Callable[..., None], *inputs: Tensor, key: Hashable = None) -> Tensor:
        """Calls with an equal `key` must have the same `op`."""
        key = (inputs[0].shape, inputs[0].dtype, key)
        bound = self._bound.get(key)
        if bound is None:
            return self._run(op, inputs, key)
        for buffer, x in zip(bound.inputs, inputs, strict=True):
            buffer.copy_(x)
        bound.replay()
        return bound.out.clone()

    def clear(self) -> None:
        """Forgets the recordings, as is needed when a tensor that they use has moved."""
        self._bound.clear()

    def _run(self, op: Callable[..., None], inputs: Sequence[Tensor], key: Hashable) -> Tensor:
        row_axes = len(self._out_shape)
        leading = inputs[0].shape[:-row_axes]
        num_rows = leading.numel()
        rows = [x.reshape(num_rows, *x.shape[-row_axes:]) for x in inputs]
        # An op's first run may allocate its buffers, which a recording must not do.
        if not self._has_run or num_rows > self._max_rows or inputs[0].dtype != self._dtype:
            self._has_run = True
            out = inputs[0].new_empty(num_rows, *self._out_shape)
            op(out, *(x.contiguous() for x in rows))
            return out.view(*leading, *self._out_shape)

        fixed = [buffer(*x.shape).copy_(x) for buffer, x in zip(self._input_buffers, rows, strict=False)]
        out = self._out_buffer(num_rows, *self._out_shape)
        shaped_out = out.view(*leading, *self._out_shape)
        if self._recorder is None:
            op(out, *fixed)
        elif replay := self._recorder.record(lambda: op(out, *fixed)):
            shaped = [buffer.view(x.shape) for buffer, x in zip(fixed, inputs, strict=True)]
            self._bound[key] = _Bound(replay, shaped, shaped_out)
        return shaped_out.clone()
