"""Spares a text encoder the work that its pipeline does not read, and prompts that it has just seen."""

import copy
import functools
from collections.abc import Hashable
from typing import Any

import cachetools
from torch import Tensor, nn
from torch.utils import _pytree

from atom_omni.kernels import current_forward, replace_forward

_CACHE_BYTES = 256 << 20
# Others may generate text with their encoder, to rewrite a prompt.
_READ_ONLY_HIDDEN_STATES = (
    "Flux2KleinPipeline",
    "QwenImagePipeline",
    "QwenImageEditPipeline",
    "QwenImageEditPlusPipeline",
    "ZImagePipeline",
)


def trim(pipeline: Any) -> None:
    """Drops the output layer and the layers after the last one that is read."""
    encoder = getattr(pipeline, "text_encoder", None)
    if encoder is None or type(pipeline).__name__ not in _READ_ONLY_HIDDEN_STATES:
        return
    encoder.config.get_text_config().use_cache = False
    if hasattr(encoder, "lm_head"):
        encoder.lm_head = nn.Identity()
    decoder = encoder.base_model
    read = getattr(pipeline, "text_encoder_out_layers", ())
    if read and min(read) >= 0 and max(read) < len(decoder.layers):
        decoder.layers = decoder.layers[: max(read)]
        decoder.norm = nn.Identity()  # which only the last of the hidden states passes
    elif type(pipeline).__name__ == "ZImagePipeline":  # it reads the last state but one, so their count must stay
        last = decoder.layers[-1]
        for name, _ in list(last.named_children()):
            delattr(last, name)
        replace_forward(last, lambda layer, hidden_states, *args, **kwargs: hidden_states)


def cache_prompts(encoder: nn.Module) -> None:
    """By tokens, since what a pipeline makes of a text may depend on more than that text."""
    forward = current_forward(encoder)
    cache: Any = cachetools.LRUCache(_CACHE_BYTES, getsizeof=_size_of)

    @functools.wraps(getattr(forward, "__func__", forward))
    def cached(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        key = None if _is_watched(module) else _key_of((args, kwargs))
        if key in cache:
            return copy.deepcopy(cache[key])
        output = forward(*args, **kwargs)
        if key is not None and _size_of(output) <= _CACHE_BYTES:
            cache[key] = copy.deepcopy(output)  # some pipelines write into it
        return output

    replace_forward(encoder, cached)
    vars(encoder)["atom_prompts"] = cache


def forget_prompts(encoder: nn.Module) -> None:
    """For when its weights change."""
    getattr(encoder, "atom_prompts", {}).clear()


def _is_watched(encoder: nn.Module) -> bool:
    """Some pipelines take a layer's output through a hook, which only a real pass calls."""
    hooks = (hook for module in encoder.modules() for hook in module._forward_hooks.values())
    return any(not getattr(hook, "__module__", "").startswith("transformers.") for hook in hooks)


def _key_of(arguments: Any) -> Hashable:
    """None unless they are only tokens, masks and flags."""
    leaves, structure = _pytree.tree_flatten(arguments)
    parts: list[Hashable] = [str(structure)]
    for leaf in leaves:
        if isinstance(leaf, Tensor) and not leaf.is_floating_point():
            parts.append((leaf.shape, leaf.dtype, leaf.numpy().tobytes()))
        elif leaf is None or isinstance(leaf, int | str):
            parts.append(leaf)
        else:
            return None
    return tuple(parts)


def _size_of(output: Any) -> int:
    """Anything but tensors, such as a cache of keys and values, counts as too large."""
    leaves = [leaf for leaf in _pytree.tree_leaves(output) if leaf is not None]
    return sum(leaf.nbytes if isinstance(leaf, Tensor) else _CACHE_BYTES + 1 for leaf in leaves)
