"""Translates between the core's caches and plans and vLLM's attention layers and metadata."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import MambaAttentionBackendEnum
from vllm.v1.kv_cache_interface import KVCacheLayout

from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import CachePlan, PagedBatch
from atom_vllm import compat


def _page_of(spec: CacheSpec, every: set[CacheSpec], block_size: int) -> tuple[int, int | None]:
    """Its tokens, and the bytes to pad it to. vLLM keeps all pages in one pool, so they must be of one size.

    Where rows differ in width, the widest get a quarter of `block_size`, and narrower ones up to four times it.
    """
    if len({(one.row_bytes, one.tokens_per_row) for one in every}) == 1 and spec.tokens_per_row == 1:
        return block_size, None
    min_tokens = max(1, block_size // 4)

    def size(one: CacheSpec, tokens: int) -> int:
        return tokens // one.tokens_per_row * one.row_bytes

    page_bytes = max(size(one, math.lcm(min_tokens, one.tokens_per_row)) for one in every)
    tokens = math.lcm(min_tokens, spec.tokens_per_row)
    while tokens < 4 * block_size and size(spec, 2 * tokens) <= page_bytes:
        tokens *= 2
    return tokens, page_bytes


class CacheLayer(AttentionLayerBase):
    """Represents one of the core's caches, so that vLLM allocates it. It computes nothing."""

    builder: "PlanBuilder"

    def __init__(self, model: LanguageModel, name: str) -> None:
        self.model = model
        self.name = name
        self.spec = model.cache_specs[name]
        # vLLM gives layers one metadata builder only if they agree on this.
        self.num_heads = model.get_submodule(name).query_heads
        self._pages: torch.Tensor | None = None

    def get_attn_backend(self) -> type["AtomBackend"]:
        return AtomBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        paged = {spec for spec in self.model.cache_specs.values() if spec.kind != "state"}
        return compat.describe_cache(self.spec, *_page_of(self.spec, paged, vllm_config.cache_config.block_size))

    get_kv_cache_spec = get_kv_cache_config

    @property
    def kv_cache(self) -> torch.Tensor | None:
        """vLLM reads it to clear a hybrid's new pages, as a library's attention needs. It sets it only to free them."""
        return self._pages

    @kv_cache.setter
    def kv_cache(self, emptied: Any) -> None:
        self._pages = None
        self.model.unbind_cache(self.name)

    def bind_kv_cache(self, kv_cache: torch.Tensor) -> None:
        """vLLM's view is [pages, heads, page_size, all the widths side by side]."""
        self._pages = kv_cache
        self.model.bind_cache(self.name, *kv_cache.transpose(1, 2).split_with_sizes(self.spec.widths, dim=-1))


def _without_drafts(vllm_config: Any) -> Any:
    """vLLM would add a slot of state for each draft token. The core needs none."""
    plain = copy.copy(vllm_config)
    plain.speculative_config = None
    return plain


class StateLayer(MambaBase):
    """Represents one recurrent layer's state, so that vLLM allocates it. It computes nothing."""

    mamba_type = MambaAttentionBackendEnum.GDN_ATTN
    builder: "PlanBuilder"

    def __init__(self, model: LanguageModel, name: str) -> None:
        self.model = model
        self.name = name
        self.spec = model.cache_specs[name]

    def get_attn_backend(self) -> type["AtomBackend"]:
        return StateBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        return super().get_kv_cache_config(_without_drafts(vllm_config))

    def get_kv_cache_spec(self, vllm_config: Any) -> Any:
        return super().get_kv_cache_spec(_without_drafts(vllm_config))

    def get_state_shape(self) -> list[tuple[int]]:
        return [(width,) for width in self.spec.widths]

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return (self.spec.dtype,) * len(self.spec.widths)

    @property
    def kv_cache(self) -> Sequence[torch.Tensor]:
        """vLLM sets it to the parts of the state, and later to none to free them."""
        cache: Any = self.model.get_submodule(self.name)
        states: Sequence[torch.Tensor] = cache.tensors
        return states

    @kv_cache.setter
    def kv_cache(self, states: Sequence[torch.Tensor]) -> None:
        if states:
            self.model.bind_cache(self.name, *states)
        else:
            self.model.unbind_cache(self.name)


class PlanBuilder(AttentionMetadataBuilder):
    """On a GPU, vLLM calls this once a step for each group of like layers. Their metadata is the core's plan."""

    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = [vllm_config.compilation_config.static_forward_context[name] for name in layer_names]
        for layer in layers:
            layer.builder = self
        self.page_size: int = kv_cache_spec.block_size
        (plan,) = set(layers[0].model.new_plans(layer_names, self.page_size).values())
        self.plan: CachePlan = plan

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> CachePlan:
        step = common_attn_metadata
        self.batch = PagedBatch(step.query_start_loc, step.seq_lens, step.block_table_tensor, step.slot_mapping)
        self.plan.update(self.batch)
        return self.plan


class AtomBackend(AttentionBackend):
    """Tells vLLM the layouts of the paged caches, and how to plan a step."""

    @staticmethod
    def get_name() -> str:
        return "ATOM"

    @staticmethod
    def get_builder_cls() -> type[PlanBuilder]:
        return PlanBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """The kernels take any. With heads outside tokens, a thread reads one contiguous range."""
        return KVCacheLayout.LBHNC, KVCacheLayout.LBNHC

    @classmethod
    def supports_pcp(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> NoReturn:
        raise NotImplementedError("ATOM's attention runs inside its model, not through vLLM's layer.")


class StateBackend(AtomBackend):
    """The same for recurrent state."""

    @staticmethod
    def get_name() -> str:
        return "ATOM_STATE"

    @classmethod
    def is_ssm(cls) -> bool:
        return True
