"""Translates between the core's caches and plans and SGLang's token pools and batches."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from torch import Tensor
from torch.nn.functional import pad

from atom_core.decoding.batches import CacheGroup
from atom_core.decoding.request import Pages
from atom_core.hosting import startup
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.images import image_spans
from atom_core.runtime.long_context import RopeRun
from atom_core.runtime.state import ONE_PAGE
from atom_core.runtime.step import CachePlan, PagedBatch
from atom_sglang.log import logger
from atom_sglang.translation import packing


@dataclass
class _Group:
    """The caches of one pool."""

    plans: dict[str, CachePlan]
    own_slots: Callable[[Tensor], Tensor]
    """From the slots that SGLang hands to requests."""
    latest: PagedBatch | None = None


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
        self.rope_runs: Sequence[RopeRun] = ()
        """Of the next step. `long_context` sets them."""
        self.prompt_lens: Sequence[int] = ()
        """Of the next step that has prompts, in a model that generates. `steps` sets them."""
        self._page_size = runner.page_size
        core: LanguageModel = runner.model.core
        self._images_see_ahead = core.images_see_ahead
        specs = core.cache_specs
        pool = self.token_to_kv_pool
        self._num_pages: dict[str, int] = {}
        bind = self._bind_packed if runner.model_config.atom_packs_caches else self._bind_layers
        if size := bind(core):
            startup.announce_cache(logger, size, runner.max_total_num_tokens // self._page_size, self._page_size)

        states = [name for name, spec in specs.items() if spec.kind == "state"]
        sliding = [name for name, spec in specs.items() if spec.window and runner.model_config.is_hybrid_swa]
        cross = [name for name, spec in specs.items() if spec.kind == "cross"]
        full = [name for name in specs if name not in (*sliding, *states, *cross)]
        self._groups = [_Group(core.new_plans(full, self._page_size), lambda slots: slots)]
        if sliding:
            self._groups.append(_Group(core.new_plans(sliding, self._page_size), pool.translate_loc_from_full_to_swa))
        state_plans = core.new_plans(states, ONE_PAGE)
        self._state_plans = set(state_plans.values())
        self.plans = state_plans | {name: plan for group in self._groups for name, plan in group.plans.items()}
        self.cache_groups = [CacheGroup(group.plans, self._page_size) for group in self._groups]
        """For the decode loop, which plans its own steps."""
        if states:
            self.cache_groups.append(CacheGroup(state_plans, ONE_PAGE))
        self._audio_pages = specs[cross[0]].length // self._page_size if cross else 0
        if cross:
            self.cache_groups.append(CacheGroup(core.new_plans(cross, self._page_size), self._page_size))

    def pages(self, rows: Tensor, lengths: Sequence[int]) -> list[Sequence[Pages]]:
        """For each request, the pages of its first tokens in each of the `cache_groups`."""
        tables = [self._page_table(group, rows, max(lengths)).numpy() for group in self._groups]
        if self._state_plans:
            tables.append(self.req_to_token_pool.get_mamba_indices(rows).numpy()[:, None])
        counts = (-(-length // self._page_size) for length in lengths)
        if first := self._audio_pages:
            (table,) = tables
            return [[pages[first:count], pages[:first]] for pages, count in zip(table, counts, strict=True)]
        return [[table[index, :count] for table in tables] for index, count in enumerate(counts)]

    def num_pages(self, name: str) -> int:
        return self._num_pages[name]

    def latest_batch(self, name: str) -> PagedBatch:
        """What one cache's plan was last updated with."""
        latest = self._group_of(name).latest
        assert latest
        return latest

    def page_table(self, name: str, rows: Tensor, length: int) -> Tensor:
        """One cache's pages for the first `length` tokens of these requests."""
        return self._page_table(self._group_of(name), rows, length)

    def _group_of(self, name: str) -> _Group:
        """A drafter follows a state only if it has no caches, and then any group's batch will do."""
        return next((group for group in self._groups if name in group.plans), self._groups[0])

    def _page_table(self, group: _Group, rows: Tensor, length: int) -> Tensor:
        page_starts = self.req_to_token_pool.req_to_token[:, : length : self._page_size].index_select(0, rows)
        pages: Tensor = group.own_slots(page_starts) // self._page_size
        return pages

    def _bind_layers(self, core: LanguageModel) -> int:
        """Each cache is a layer of a pool. Returns their bytes."""
        cross = [name for name, spec in core.cache_specs.items() if spec.kind == "cross"]
        for layer, name in enumerate(cross):  # in other slots of the same layers
            self._bind(core, name, layer)
        others = (name for name in core.cache_specs if name not in cross)
        return sum(self._bind(core, name, layer) for layer, name in enumerate(others))

    def _bind_packed(self, core: LanguageModel) -> int:
        size = 0
        for layer, specs in enumerate(packing.layers(core.cache_specs)):
            memory = self.token_to_kv_pool.get_key_buffer(layer)
            size += memory.nbytes
            for name, tensors in packing.carve(memory, specs, self._page_size).items():
                self._bind_pages(core, name, tensors)
        return size

    def _bind_pages(self, core: LanguageModel, name: str, tensors: list[Tensor]) -> None:
        self._num_pages[name] = len(tensors[0])
        core.bind_cache(name, *tensors)

    def _bind(self, core: LanguageModel, name: str, layer: int) -> int:
        if core.cache_specs[name].kind == "state":
            requests = self.req_to_token_pool
            state = requests.mamba_pool.mamba2_layer_cache(requests.mamba_map[layer])
            parts = [part.view(len(part), -1) for part in (*state.conv, state.temporal) if part.numel()]
            self._bind_pages(core, name, parts)
            return int(state.conv[0].nbytes + state.temporal.nbytes)
        pool = self.token_to_kv_pool
        buffers = [pool.get_key_buffer(layer)]
        if core.cache_specs[name].kind != "latent":
            buffers.append(pool.get_value_buffer(layer))
        whole_pages = len(buffers[0]) // self._page_size * self._page_size
        self._bind_pages(core, name, [buffer[:whole_pages].unflatten(0, (-1, self._page_size)) for buffer in buffers])
        return sum(buffer.nbytes for buffer in buffers)

    def init_forward_metadata(self, forward_batch: Any) -> None:
        self._plan(forward_batch, query_lengths(forward_batch))

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """The padded requests stay, with no tokens, so that a replay has the shapes of its capture."""
        padding = getattr(forward_batch, "num_padding", None) or 0
        self._plan(forward_batch, [1] * (forward_batch.batch_size - padding) + [0] * padding)

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """The plans already have buffers for the largest step."""

    def plan_with_drafts(self, forward_batch: Any, is_real: Tensor) -> None:
        """For a decode whose requests each have the tokens of `is_real` [requests, 1 + max_drafts], and not one."""
        rows = forward_batch.req_pool_indices
        counts = is_real.sum(1)
        max_tokens = is_real.shape[1]
        positions = forward_batch.seq_lens[:, None] - 1 + torch.arange(max_tokens, device=rows.device)
        slots = self.req_to_token_pool.req_to_token[rows[:, None], positions][is_real].long()
        has_drafts = counts > 1
        batch = PagedBatch(
            query_starts=pad(counts.cumsum(0), (1, 0)),
            context_lens=forward_batch.seq_lens - 1 + counts,
            page_table=rows,
            slots=slots,
            has_drafts=has_drafts if self._state_plans and has_drafts.any() else None,
        )
        self._update(batch, int(forward_batch.seq_lens_cpu.max()) - 1 + max_tokens)

    def _plan(self, forward_batch: Any, counts: list[int]) -> None:
        lengths = forward_batch.seq_lens[: len(counts)]
        rows = forward_batch.req_pool_indices[: len(counts)]
        known = lengths if forward_batch.seq_lens_cpu is None else forward_batch.seq_lens_cpu[: len(counts)]
        bounds = [0, *accumulate(counts)]
        batch = PagedBatch(
            query_starts=torch.tensor(bounds).to(rows.device, non_blocking=True),
            context_lens=lengths,
            page_table=rows,
            slots=forward_batch.out_cache_loc[: bounds[-1]],
            image_spans=_image_spans(forward_batch, counts) if self._images_see_ahead else None,
            prompt_lens=self._prompt_lens(forward_batch, known),
        )
        self._update(batch, max(known.tolist(), default=0), padding=len(forward_batch.input_ids) - bounds[-1])

    def _prompt_lens(self, forward_batch: Any, lengths: Tensor) -> Tensor | None:
        if not forward_batch.forward_mode.is_extend():
            return None
        # A step that embeds has only prompts. DP attention may add a request of padding.
        given = self.prompt_lens[: len(lengths)]
        return torch.tensor([*given, *lengths[len(given) :].tolist()], dtype=torch.int64)

    def _update(self, batch: PagedBatch, longest: int, padding: int = 0) -> None:
        """`batch` has SGLang's slots, and its requests' rows in place of their pages."""
        rows = batch.page_table
        for group in self._groups:
            slots = pad(group.own_slots(batch.slots), (0, padding), value=-1)
            group.latest = replace(batch, page_table=self._page_table(group, rows, longest), slots=slots)
            for plan in set(group.plans.values()):
                plan.update(group.latest)
        for plan in self._state_plans:
            plan.update(replace(batch, page_table=self.req_to_token_pool.get_mamba_indices(rows)[:, None]))

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        return 1

    get_cuda_graph_seq_len_fill_value = get_cpu_graph_seq_len_fill_value

    def support_triton(self) -> bool:
        return bool(self.req_to_token_pool.req_to_token.is_cuda)
