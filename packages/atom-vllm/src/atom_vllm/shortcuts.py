"""Spares vLLM's start the work that only a GPU needs, or that it would do twice."""

from collections.abc import Callable
from typing import Any, Self

from atom_vllm import compat


def verify_only_if_quantized(verify: Callable[[Any], None], model_config: Any) -> None:
    """vLLM imports its quantizers and their GPU compilers even if there is no quantization to verify."""
    sources = ("quantization", "quantization_config", "model_arch_config.quantization_config")
    if any(compat.option(model_config, source) is not None for source in sources):
        verify(model_config)


class _Shared:
    def __deepcopy__(self, memo: object) -> Self:
        return self


class _SharedDict(_Shared, dict[Any, Any]):
    pass


class _SharedList(_Shared, list[Any]):
    pass


def share_vocabulary(make_proxy: Callable[[Any], Any], tokenizer: Any) -> Any:
    """vLLM copies a tokenizer for each thread, along with the tables that it was built from and never changes."""
    for name in ("_vocab", "_merges"):
        table = vars(tokenizer).get(name)
        if type(table) is dict:
            setattr(tokenizer, name, _SharedDict(table))
        elif type(table) is list:
            setattr(tokenizer, name, _SharedList(table))
    return make_proxy(tokenizer)
