"""Takes over the attention of transformers' models, through its attention interface.

A step goes through such a model as one row of tokens, with no mask or cache. Only attention tells requests apart.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from atom_core.errors import UnsupportedError

IMPLEMENTATION = "atom"


class Call(NamedTuple):
    """One layer's request for attention. The tensors are [tokens, heads, width]."""

    layer: int
    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    sinks: Tensor | None
    soft_cap: float
    options: dict[str, Any]


class _Listener:
    def __init__(self, attend: Callable[[Call], Tensor]) -> None:
        self.attend = attend
        self.num_calls = 0


_listener: ContextVar[_Listener] = ContextVar("listener")


def register() -> None:
    """Makes IMPLEMENTATION known to transformers."""
    from transformers import AttentionInterface

    AttentionInterface.register(IMPLEMENTATION, _attention)


@contextlib.contextmanager
def attending(attend: Callable[[Call], Tensor]) -> Iterator[None]:
    """For one forward pass. `attend` returns [tokens, heads, width]."""
    token = _listener.set(_Listener(attend))
    try:
        yield
    finally:
        _listener.reset(token)


def check_causal(module: Any, mask: Tensor | None, options: dict[str, Any]) -> None:
    """Raises if this call of a module's attention asks for anything else."""
    is_causal = getattr(module, "is_causal", True) and options.get("is_causal") is not False
    if mask is not None or not is_causal:
        raise UnsupportedError("its attention has a mask of its own, or is not causal")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    check_causal(module, attention_mask, options)
    listener = _listener.get()
    queries, keys, values = (_by_token(heads) for heads in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    call = Call(
        listener.num_calls, queries, keys, values, scale, options.get("s_aux"), options.get("softcap") or 0.0, options
    )
    listener.num_calls += 1
    return listener.attend(call)[None], None


def _by_token(heads: Tensor) -> Tensor:
    """From [1, heads, tokens, width]."""
    by_token = heads[0].transpose(0, 1)
    return by_token if by_token.stride(-1) == 1 else by_token.contiguous()
