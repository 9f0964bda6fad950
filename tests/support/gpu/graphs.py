"""A GPU's graphs, for Triton's interpreter: a list of the launches and torch ops that a capture met.

A replay runs no other Python, and so shows what a device would: a step that needs Python between its launches, or moves
a buffer, gives wrong tokens.
"""

import contextlib
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from atom_core.kernels.triton.launching import Launcher

replayed = []
"""The size of each graph that was replayed, in actions."""


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function is not torch.ops.aten._local_scalar_dense.default, "a capture has read from the device"
        call = partial(function, *args, **kwargs or {})
        result = call()
        # An op such as `to` counts as a view even where it copies.
        is_view = function.is_view and _storage(result) == _storage(args)
        if not is_view and "empty" not in function.__name__:
            self.actions.append(partial(_again, call, result))
        return result

    def later(self, function):
        """A device's capture runs no kernel or collective either."""
        return lambda *args, **kwargs: self.actions.append(partial(function, *args, **kwargs))

    def replay(self):
        replayed.append(len(self.actions))
        with _disable_current_modes():
            for action in self.actions:
                action()


def _storage(tensors):
    return tree_leaves(tensors)[0].untyped_storage().data_ptr()


def _again(call, earlier):
    result = call()
    for old, new in zip(tree_leaves(earlier), tree_leaves(result), strict=True):
        if torch.is_tensor(old) and old is not new:
            old.copy_(new)


@contextlib.contextmanager
def capturing(cuda_graph, *args, **kwargs):
    collectives = [(torch.distributed, name) for name in ("all_reduce", "all_gather_single", "reduce_scatter_single")]
    with contextlib.ExitStack() as stack:
        for owner, name in [(Launcher, "launch"), *collectives]:
            stack.enter_context(mock.patch.object(owner, name, cuda_graph.later(getattr(owner, name))))
        with cuda_graph:
            yield
