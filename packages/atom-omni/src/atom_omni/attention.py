"""Omni's attention on the core's kernel."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl

from atom_omni import activations
from atom_omni.kernels import dense_rows, kernels_on
from atom_omni.log import logger


class AtomAttention(SDPAImpl):
    """Attention with no cache, in which every query sees every key."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor, attn_metadata: Any = None) -> Tensor:
        """All are [batch, tokens, heads, width]. A mask of [batch, keys] leaves padding out."""
        mask = attn_metadata.attn_mask if attn_metadata else None
        if self.causal or (mask is not None and mask.shape != key.shape[:2]):
            _warn_once()
            attended: Tensor = self._forward_impl(query, key, value, attn_metadata)
            return attended
        return attend(query, key, value, mask, self.softmax_scale)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    """All are [batch, tokens, heads, width]. Each query sees the keys that any mask [batch, keys] marks."""
    kernels = kernels_on(query.device, query.dtype)
    out = activations.new_empty(query, (*query.shape[:-1], value.shape[-1]))
    for i in range(len(query)):
        seen = slice(None) if mask is None else mask[i].to(torch.bool)
        queries, keys, values = map(dense_rows, (query[i], key[i, seen], value[i, seen]))
        if len(keys):
            kernels.full_attention(out[i], queries, keys, values, scale or query.shape[-1] ** -0.5)
        else:  # an empty prompt, for which torch gives the same
            out[i] = 0
    return out


@functools.cache
def _warn_once() -> None:
    logger.warning("ATOM leaves attention that is causal, or masked query by query, to torch.")


class AtomBackend(SDPABackend):
    """What the platform offers omni in place of torch's attention."""

    @staticmethod
    def get_impl_cls() -> type[AtomAttention]:
        return AtomAttention
