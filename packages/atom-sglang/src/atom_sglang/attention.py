"""Translates between the core's caches and plans and SGLang's token pools and batches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor
from torch.nn.functional import pad

from atom_core.hosting import startup
from atom_core.layers.language_model import LanguageModel
from atom_core.runtime.images import image_spans
from atom_core.runtime.state import ONE_PAGE
from atom_core.runtime.step import CachePlan, PagedBatch
from atom_sglang.log import logger


@dataclass(frozen=True)
class _Group:
    """The caches of one pool."""

    plans: set[CachePlan]
    own_slots: Callable[[Tensor], Tensor]
    """From the slots that SGLang hands to requests."""


def query_lengths(forward_batch: Any) -> list[int]:
    """Each request's tokens in the step. Under DP attention SGLang pads both the requests and the tokens."""
    requests = len(forward_batch.seq_lens[: forward_batch._original_batch_size])
    return (
        list(forward_batch.extend_seq_lens_cpu[:requests]) if forward_batch.forward_mode.is_extend() else [1] * requests
    )


def _image_spans(forward_batch: Any, counts: list[int]) -> Tensor | None:
    if not (forward_batch.forward_mode.is_extend() and forward_batch.contains_mm_inputs()):
        return None
    items = (inputs.mm_items if inputs else () for inputs in forward_batch.mm_inputs[: len(counts)])
    images = [[range(first, last + 1) for item in own for first, last in item.offsets] for own in items]
    return image_spans(forward_batch.extend_prefix_lens_cpu[: len(counts)], counts, images)


class AtomBackend(AttentionBackend):
    """Plans each step. The attention itself runs inside the core's model."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self._page_size = runner.page_size
        core: LanguageModel = runner.model.core
        self._images_see_ahead = core.images_see_ahead
        names = list(core.cache_specs)
        pool = self.token_to_kv_pool
        if size := sum(self._bind(core, name, layer) for layer, name in enumerate(names)):
            startup.announce_cache(logger, size, runner.max_total_num_tokens // self._page_size, self._page_size)

        sliding = [names[layer] for layer in runner.model_config.swa_attention_layer_ids or ()]
        states = [name for name in names if core.cache_specs[name].kind == "state"]
        self.plans = core.new_plans([name for name in names if name not in (*sliding, *states)], self._page_size)
        self._groups = [_Group(set(self.plans.values()), lambda slots: slots)]
        if sliding:
            plans = core.new_plans(sliding, self._page_size)
            self.plans |= plans
            self._groups.append(_Group(set(plans.values()), pool.translate_loc_from_full_to_swa))
        state_plans = core.new_plans(states, ONE_PAGE)
        self.plans |= state_plans
        self._state_plans = set(state_plans.values())

    def _bind(self, core: LanguageModel, name: str, layer: int) -> int:
        if core.cache_specs[name].kind == "state":
            requests = self.req_to_token_pool
            state = requests.mamba_pool.mamba2_layer_cache(requests.mamba_map[layer])
            core.bind_cache(name, *(part.view(len(part), -1) for part in (*state.conv, state.temporal)))
            return int(state.conv[0].nbytes + state.temporal.nbytes)
        pool = self.token_to_kv_pool
        buffers = [pool.get_key_buffer(layer)]
        if core.cache_specs[name].kind == "kv":
            buffers.append(pool.get_value_buffer(layer))
        whole_pages = len(buffers[0]) // self._page_size * self._page_size
        core.bind_cache(name, *(buffer[:whole_pages].unflatten(0, (-1, self._page_size)) for buffer in buffers))
        return sum(buffer.nbytes for buffer in buffers)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._plan(forward_batch, query_lengths(forward_batch))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """The padded requests stay, with no tokens, so that a replay has the shapes of its capture."""
        padding = getattr(forward_batch, "num_padding", None) or 0
        self._plan(forward_batch, [1] * (forward_batch.batch_size - padding) + [0] * padding)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The plans already have buffers for the largest step."""

    def _plan(self, forward_batch: Any, counts: list[int]) -> None:
        lengths = forward_batch.seq_lens[: len(counts)]
        rows = forward_batch.req_pool_indices[: len(counts)]
        known = lengths if forward_batch.seq_lens_cpu is None else forward_batch.seq_lens_cpu[: len(counts)]
        bounds = [0, *accumulate(counts)]
        table = self.req_to_token_pool.req_to_token[:, : max(known.tolist(), default=0) : self._page_size]
        starts = torch.tensor(bounds).to(rows.device, non_blocking=True)
        page_starts = table.index_select(0, rows)
        padding = (0, len(forward_batch.input_ids) - bounds[-1])
        spans = _image_spans(forward_batch, counts) if self._images_see_ahead else None
        for group in self._groups:
            slots = pad(group.own_slots(forward_batch.out_cache_loc[: bounds[-1]]), padding, value=-1)
            batch = PagedBatch(
                starts, lengths, group.own_slots(page_starts) // self._page_size, slots, image_spans=spans
            )
            for plan in group.plans:
                plan.update(batch)
        for plan in self._state_plans:
            plan.update(replace(batch, page_table=self.req_to_token_pool.get_mamba_indices(rows)[:, None]))

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        return 1

    get_cuda_graph_seq_len_fill_value = get_cpu_graph_seq_len_fill_value

    def support_triton(self) -> bool:
        return bool(self.req_to_token_pool.req_to_token.is_cuda)
