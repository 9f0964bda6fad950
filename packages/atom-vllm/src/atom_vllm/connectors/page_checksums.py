"""A prefill server reuses its pages after the first read, so a request that is retried elsewhere may fetch any bytes.

vLLM's own checksums need a GPU.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from atom_vllm.log import logger


class PageChecksums:
    """Each rank sums its own part of a page, over all the layers of the page's group."""

    def __init__(self, kv_cache_config: Any, caches: Mapping[str, Tensor]) -> None:
        self._groups = [
            [caches[name].view(torch.uint8).numpy() for name in group.layer_names]
            for group in kv_cache_config.kv_cache_groups
        ]
        self._expected: dict[str, list[dict[int, int]]] = {}

    def of_all_ranks(self, pages: Mapping[str, Sequence[Sequence[int]]]) -> dict[str, list[list[dict[int, int]]]]:
        """By request id, as `pages` are. Every rank must call it."""
        if not pages:
            return {}
        own = {request_id: self._of(tables) for request_id, tables in pages.items()}
        tp = get_tp_group()
        ranks = [own] * tp.world_size
        if tp.world_size > 1:
            torch.distributed.all_gather_object(ranks, own, group=tp.cpu_group)
        return {request_id: [rank[request_id] for rank in ranks] for request_id in pages}

    def expect(self, checksums: Mapping[str, list[list[list[int]]]], transfers: Mapping[str, Any]) -> None:
        """Before these transfers begin. Each fetches only the last pages, which the local prefix cache lacks."""
        for request_id, by_rank in checksums.items():
            groups = zip(transfers[request_id].local_block_ids, by_rank[get_tp_group().rank_in_group], strict=True)
            self._expected[request_id] = [dict(zip(pages[::-1], sums[::-1], strict=False)) for pages, sums in groups]

    def mismatched(self, ended: Collection[str], failed: Collection[str]) -> set[str]:
        """Of the requests whose transfers have ended and not failed, those that got other bytes."""
        found = set()
        for request_id in ended:
            expected = self._expected.pop(request_id)
            if request_id not in failed and self._of(expected) != expected:
                logger.warning("ATOM drops the pages of request %s: the prefill server has reused them.", request_id)
                found.add(request_id)
        return found

    def _of(self, tables: Sequence[Collection[int]]) -> list[dict[int, int]]:
        groups = zip(self._groups, tables, strict=True)
        return [{page: _checksum(layers, page) for page in set(pages)} for layers, pages in groups]


def _checksum(layers: Sequence[Any], page: int) -> int:
    checksum = 0
    for layer in layers:
        checksum = zlib.crc32(np.ascontiguousarray(layer[page]).data, checksum)
    return checksum
