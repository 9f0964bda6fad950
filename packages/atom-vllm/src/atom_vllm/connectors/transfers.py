"""A worker's calls of its connector."""

import functools
from collections.abc import Callable
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group, kv_transfer
from vllm.v1.outputs import KVConnectorOutput

from atom_core.errors import cannot_load
from atom_core.hosting import patching
from atom_core.hosting.cache_identity import weights_digest
from atom_core.hosting.patching import Patch
from atom_core.models.base.language_model import LanguageModel
from atom_vllm.connectors import config
from atom_vllm.connectors.handoff import PageChecks
from atom_vllm.connectors.page_checksums import PageChecksums
from atom_vllm.log import logger
from atom_vllm.translation import checkpoint

_POLL_MICROSECONDS = 100_000


def _leave_last_token(backoff: Callable[[Any], int], scheduler: Any) -> int:
    """The decode server computes a prompt's last token in any case, to get its logits.

    A prefill server that has computed it too has already freed the oldest token of its sliding window.
    """
    return max(1, backoff(scheduler))


def _fix_delay(target: str, delay: int) -> None:
    """With a delay, NIXL's thread sleeps until a message comes. Its Python API always sets none."""
    stock = patching.find(target)
    patching.assign(target, property(stock.fget, lambda agent_config, _: stock.fset(agent_config, delay)))


# In this order, since vLLM sets a variable for UCX before it imports NIXL.
NIXL_PATCHES = (
    Patch(
        "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_scheduler:NixlBaseConnectorScheduler._prefill_backoff",
        _leave_last_token,
        "hands over the whole of a sliding window",
    ),
    Patch(
        "nixl._bindings:nixlAgentConfig.pthrDelay",
        _POLL_MICROSECONDS,
        "keeps NIXL from spinning on a core",
        essential=False,
        install=_fix_delay,
    ),
)


@functools.cache
def prepare(name: str) -> None:
    """In each process, before vLLM makes its half of that connector."""
    if name == config.DISK:
        from vllm.v1.kv_offload.fs.factory import FSWorkerFactory

        FSWorkerFactory.register_backend(config.FS_BACKEND, "atom_vllm.connectors.page_files", "PageFiles")
    else:
        patching.apply(NIXL_PATCHES, logger)


class Transfers:
    """Both connectors move whole pages between steps, so neither needs a call for each layer."""

    def __init__(self, vllm_config: Any, kv_cache_config: Any, caches: dict[str, Tensor], core: LanguageModel) -> None:
        """The weights are loaded, and the caches are bound."""
        source = checkpoint.source_of(vllm_config.model_config, vllm_config.load_config)
        if not source.random_weights and weights_digest(source.folder()) != config.identity_of(vllm_config)["weights"]:
            raise cannot_load("its weights were replaced during the start", "Start again.")
        name = config.connector_of(vllm_config)
        prepare(name)
        kv_transfer.ensure_kv_transfer_initialized(vllm_config, kv_cache_config)
        self._connector = kv_transfer.get_kv_transfer_group()
        self._connector.register_kv_caches(caches)
        self._core = core
        self._files = self._connector.connector_worker.worker if name == config.DISK else None
        self._checksums = PageChecksums(kv_cache_config, caches)
        self._failed: set[str] = set()

    def handshake(self) -> dict[tuple[int, int], Any] | None:
        """What a peer needs to reach this rank, by its pipeline stage and its TP rank."""
        metadata = self._connector.get_handshake_metadata()
        return None if metadata is None else {(0, get_tp_group().rank_in_group): metadata}

    def around(self, scheduled: Any, checks: PageChecks | None, step: Callable[[], Any]) -> Any:
        """The output of `step`, with the transfers that have ended. Those that begin go on beside it."""
        connector = self._connector
        metadata = scheduled.kv_connector_metadata
        if self._files:
            self._files.note_requests(metadata.load_jobs.values(), metadata.store_jobs.values())
        self._withhold_unsound(metadata)
        connector.handle_preemptions(metadata)
        connector.bind_connector_metadata(metadata)
        if checks:
            self._checksums.expect(checks.to_receive, metadata.reqs_to_recv)
        connector.start_load_kv(None)
        output = step()
        self._failed.update(output.causes)
        self._withhold_unsound(metadata)
        self._failed -= scheduled.finished_req_ids
        connector.wait_for_save()
        results = connector.get_transfer_results(scheduled.finished_req_ids)
        connector.get_block_ids_with_load_errors()  # only to empty the list: their requests fail as a whole
        if checks:
            output.page_checksums = self._checksums.of_all_ranks(checks.to_send)
            self._checksums.check(results)
        output.kv_connector_output = KVConnectorOutput(
            finished_sending=results.finished_sending or None,
            finished_recving=results.finished_recving or None,
            failed_recving=results.failed_recving,
            kv_connector_stats=connector.get_kv_connector_stats(),
            kv_connector_worker_meta=connector.build_connector_worker_meta(),
        )
        connector.clear_connector_metadata()
        return output

    def _withhold_unsound(self, metadata: Any) -> None:
        """What came from a lost LoRA adapter, or from weights that changed in use, would outlive its cause on disk."""
        if self._files is None or not metadata.store_jobs:
            return
        is_damaged = self._core.files.damage() is not None
        job_ids = sorted(metadata.store_jobs)
        unsound = [is_damaged or metadata.store_jobs[job_id].req_id in self._failed for job_id in job_ids]
        self._files.withheld.update(compress(job_ids, _on_any_rank(unsound)))


def _on_any_rank(flags: list[bool]) -> list[int]:
    """Each rank has its own view of the files, and one's NaN can reach the caches of all."""
    counts = torch.tensor(flags, dtype=torch.int32)
    tp = get_tp_group()
    if tp.world_size > 1:
        torch.distributed.all_reduce(counts, group=tp.cpu_group)
    return counts.tolist()
