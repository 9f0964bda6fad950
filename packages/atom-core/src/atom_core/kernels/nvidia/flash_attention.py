"""FlashAttention 3, which a host lends. It reads a step's lengths on the device, so one graph serves any mix."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from atom_core.kernels.arguments import LatentShape, LentAttention
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.triton.backend import LibraryKernels, TritonKernels
from atom_core.kernels.triton.library_plan import LibraryPlan
from atom_core.kernels.triton.plan import SPARE_EXPANDED_ROWS, TritonPlan
from atom_core.runtime.step import CachePlan

_DEEPSEEK = LatentShape(num_heads=0, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)


def _takes_attention(
    out: Tensor,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    plan: TritonPlan,
    scale: float,
    sinks: Tensor | None,
    soft_cap: float,
) -> bool:
    head_dim = keys.shape[-1]
    has_one_dtype = keys.dtype == queries.dtype and (sinks is None or sinks.dtype == queries.dtype)
    return has_one_dtype and keys.shape == values.shape and head_dim <= 256 and head_dim % 8 == 0


def _takes_latents(
    out: Tensor,
    queries: Tensor,
    cache: Tensor,
    kv_b_proj: Matrix,
    plan: TritonPlan,
    scale: float,
    topk_indices: Tensor | None,
) -> bool:
    assert plan.latent
    return plan.latent._replace(num_heads=0) == _DEEPSEEK and cache.dtype == queries.dtype and topk_indices is None


_RULES: dict[str, Callable[..., bool]] = {"attention": _takes_attention, "latent_attention": _takes_latents}


class FlashAttentionKernels(LibraryKernels):
    """Paged attention and MLA in 16 bits."""

    name = "flash-attention"

    def __init__(self, triton: TritonKernels, lent: LentAttention) -> None:
        super().__init__(triton)
        self._lent = lent
        self._spare_rows = torch.arange(SPARE_EXPANDED_ROWS, device=self.launch.device)

    def describe(self) -> str:
        return f"FlashAttention 3 ({self._lent.source})"

    def takes(self, op: str, *arguments: Any) -> bool:
        return op in _RULES and _RULES[op](*arguments)

    def attention(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: CachePlan,
        scale: float,
        sinks: Tensor | None = None,
        soft_cap: float = 0.0,
    ) -> None:
        assert isinstance(plan, LibraryPlan)
        plan.note_use()
        window = (plan.window - 1, 0) if plan.window else None
        self._paged(out, queries, keys, values, plan, scale, window_size=window, softcap=soft_cap, s_aux=sinks)

    def _attend_to_expanded(
        self, out: Tensor, queries: Tensor, keys: Tensor, values: Tensor, plan: TritonPlan, scale: float
    ) -> None:
        assert isinstance(plan, LibraryPlan)
        key_starts = plan.expansion.first_rows[: len(plan.requests.query_starts)]
        # It reads values in whole tiles, and a weight of 0 does not cancel a NaN that was left after the last row.
        values.index_fill_(0, key_starts[-1] + self._spare_rows, 0)
        self._attend(out, queries, keys, values, plan, scale, cu_seqlens_k=key_starts, max_seqlen_k=len(keys))

    def _attend_to_latents(
        self, out: Tensor, queries: Tensor, cache: Tensor, plan: TritonPlan, scale: float, topk_indices: Tensor | None
    ) -> None:
        """It takes the rotary channels as the query and the key, and adds `q_v` times the value to each score."""
        assert isinstance(plan, LibraryPlan)
        absorbed, rotary_queries = queries.tensor_split([out.shape[-1]], dim=-1)
        latents, rotary_keys = cache.tensor_split([out.shape[-1]], dim=-1)
        self._paged(out, rotary_queries, rotary_keys, latents, plan, scale, q_v=absorbed)

    def _paged(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: LibraryPlan,
        scale: float,
        **more: object,
    ) -> None:
        pages = {"block_table": plan.requests.page_table, "seqused_k": plan.requests.context_lens}
        self._attend(out, queries, keys, values, plan, scale, max_seqlen_k=plan.max_context, **pages, **more)
        out.masked_fill_(plan.is_padding, 0)

    def _attend(
        self,
        out: Tensor,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        plan: LibraryPlan,
        scale: float,
        **more: object,
    ) -> None:
        self._lent.run(
            q=queries,
            k=keys,
            v=values,
            out=out,
            cu_seqlens_q=plan.requests.query_starts,
            max_seqlen_q=plan.num_tokens,
            softmax_scale=scale,
            causal=True,
            **more,
        )
