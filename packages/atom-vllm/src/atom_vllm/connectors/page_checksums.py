"""A prefill server reuses its pages after the first read, so a request that is retried elsewhere may fetch any bytes.

vLLM's own checksums need a GPU.
"""

import zlib
from collections.abc import Collection, Mapping, Sequence
from concurrent import futures
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from atom_vllm.connectors.handoff import ChecksumsInOrder
from atom_vllm.log import logger
from atom_vllm.translation.outputs import ChecksumsByPage


class PageChecksums:
    """Each rank sums its own part of a page, over all the layers of the page's group."""

    def __init__(self, kv_cache_config: Any, caches: Mapping[str, Tensor]) -> None:
        self._groups = [
            [caches[name].view(torch.uint8).numpy() for name in group.layer_names]
            for group in kv_cache_config.kv_cache_groups
        ]
        self._expected: dict[str, list[dict[int, int]]] = {}
        self._checks: dict[str, futures.Future[list[dict[int, int]]]] = {}
        self._checker = futures.ThreadPoolExecutor(1, "atom-check-pages")

    def of_all_ranks(self, pages: Mapping[str, Sequence[Sequence[int]]]) -> dict[str, ChecksumsByPage]:
        """By request id, as `pages` are. Every rank must call it."""
        if not pages:
            return {}
        own = {request_id: self._of(tables) for request_id, tables in pages.items()}
        tp = get_tp_group()
        ranks = [own] * tp.world_size
        if tp.world_size > 1:
            torch.distributed.all_gather_object(ranks, own, group=tp.cpu_group)
        return {request_id: [rank[request_id] for rank in ranks] for request_id in pages}

    def expect(self, checksums: Mapping[str, ChecksumsInOrder], transfers: Mapping[str, Any]) -> None:
        """Before these transfers begin. Each fetches only the last pages, which the local prefix cache lacks."""
        for request_id, by_rank in checksums.items():
            groups = zip(transfers[request_id].local_block_ids, by_rank[get_tp_group().rank_in_group], strict=True)
            self._expected[request_id] = [
                dict(zip(pages, sums[len(sums) - len(pages) :], strict=True)) for pages, sums in groups
            ]

    def check(self, results: Any) -> None:
        """Changes vLLM's `results`, so that a transfer ends only once a thread has checked its pages.

        On the step's own thread, a long prompt would hold up every stream.
        """
        for request_id in results.finished_recving - results.failed_recving:
            self._checks[request_id] = self._checker.submit(self._of, self._expected[request_id])
        checked = {request_id for request_id, check in self._checks.items() if check.done()}
        results.finished_recving = (results.finished_recving & results.failed_recving) | checked
        for request_id in results.finished_recving:
            expected = self._expected.pop(request_id)
            if request_id in checked and self._checks.pop(request_id).result() != expected:
                logger.warning("ATOM drops the pages of request %s: the prefill server has reused them.", request_id)
                results.failed_recving.add(request_id)

    def _of(self, tables: Sequence[Collection[int]]) -> list[dict[int, int]]:
        groups = zip(self._groups, tables, strict=True)
        return [{page: _checksum(layers, page) for page in set(pages)} for layers, pages in groups]


def _checksum(layers: Sequence[Any], page: int) -> int:
    checksum = 0
    for layer in layers:
        checksum = zlib.crc32(np.ascontiguousarray(layer[page]).data, checksum)
    return checksum
