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

_HONOURED_KEYWORDS = {"scaling", "s_aux", "softcap", "is_causal", "dropout"}
# Models pass these along, but they do not change what transformers' eager attention computes. That goes by its mask,
# whatever `sliding_window` says.
_INERT_KEYWORDS = {
    "sliding_window",
    "position_ids",
    "cache_position",
    "use_cache",
    "return_dict",
    "logits_to_keep",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
}
_KNOWN_KEYWORDS = _HONOURED_KEYWORDS | _INERT_KEYWORDS


class Call(NamedTuple):
    """One layer's request for attention. The tensors are [tokens, heads, width]."""

    layer: int
    module: Any
    mask: Tensor | None
    queries: Tensor
    keys: Tensor
    values: Tensor
    scale: float
    sinks: Tensor | None
    soft_cap: float


class _Listener:
    def __init__(self, attend: Callable[[Call], Tensor]) -> None:
        self.attend = attend
        self.num_calls = 0


_listener: ContextVar[_Listener] = ContextVar("listener")


def register(name: str = IMPLEMENTATION) -> None:
    """Makes this attention known to transformers."""
    from transformers import AttentionInterface

    AttentionInterface.register(name, _attention)


@contextlib.contextmanager
def attending(attend: Callable[[Call], Tensor]) -> Iterator[None]:
    """For one forward pass. `attend` returns [tokens, heads, width]."""
    token = _listener.set(_Listener(attend))
    try:
        yield
    finally:
        _listener.reset(token)


def require_no_mask(mask: Tensor | None) -> None:
    """transformers makes none for IMPLEMENTATION, so any mask is the model's own."""
    if mask is not None:
        raise UnsupportedError("its attention has a mask of its own")


def run_decoder(model: Any, token_ids: Tensor, positions: Tensor, use_cache: bool = False) -> Any:
    """The decoder's output for one row of tokens."""
    return model.get_decoder()(input_ids=token_ids[None], position_ids=positions[None], use_cache=use_cache)


def _check_keywords(module: Any, options: dict[str, Any]) -> None:
    if unknown := [name for name, value in options.items() if name not in _KNOWN_KEYWORDS and value is not None]:
        raise UnsupportedError(f"its attention takes the keyword {unknown[0]}, which ATOM does not understand")
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise UnsupportedError("its attention is not causal")
    if options.get("dropout"):
        raise UnsupportedError("its attention has dropout even outside training")


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    _check_keywords(module, options)
    listener = _listener.get()
    queries, keys, values = (_by_token(heads) for heads in (query, key, value))
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    soft_cap = options.get("softcap") or 0.0
    call = Call(
        listener.num_calls, module, attention_mask, queries, keys, values, scale, options.get("s_aux"), soft_cap
    )
    listener.num_calls += 1
    return listener.attend(call)[None], None


def _by_token(heads: Tensor) -> Tensor:
    """From [1, heads, tokens, width]."""
    by_token = heads[0].transpose(0, 1)
    return by_token if by_token.stride(-1) == 1 else by_token.contiguous()
