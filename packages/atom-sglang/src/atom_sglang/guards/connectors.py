"""Refuses a connector wherever the pages that it moves would not be all of a request's state."""

import importlib
import os
from collections.abc import Collection, Iterator
from typing import Any

from sglang.srt.environ import envs

from atom_core.errors import UnsupportedError
from atom_core.hosting import releases
from atom_core.hosting.refusals import flags, unsupported
from atom_sglang import compat
from atom_sglang.connectors import settings

_DISK_CACHE = "a prompt cache on disk (--enable-hierarchical-cache)"
_DISAGGREGATION = "separate prefill and decode (--disaggregation-mode)"


def of_the_server(server_args: Any, given: Collection[str], on_gpu: bool) -> Iterator[str]:
    """From the record of what the user gave. `given` names the options that differ from their defaults."""
    if settings.has_disk_cache(server_args):
        yield from _of_any(_DISK_CACHE, server_args, on_gpu)
        if server_args.hicache_storage_backend is None:
            yield unsupported(
                "a second cache in the host's memory, where the first already lies",
                "To keep prompts on disk, add --hicache-storage-backend file.",
            )
        if server_args.disable_radix_cache:
            yield unsupported(f"{_DISK_CACHE} with --disable-radix-cache", "Leave one of them out.")
    elif ignored := [name for name in given if name.startswith("hicache_")]:
        yield f"ATOM needs --enable-hierarchical-cache beside {flags(ignored)}."
    if settings.is_disaggregated(server_args):
        yield from _of_any(_DISAGGREGATION, server_args, on_gpu)
        yield from _of_disaggregation(server_args)
    elif ignored := [name for name in given if name.startswith("disaggregation_")]:
        yield f"ATOM needs --disaggregation-mode beside {flags(ignored)}."


def _of_any(connector: str, server_args: Any, on_gpu: bool) -> Iterator[str]:
    if on_gpu:
        yield unsupported(f"{connector} on a GPU", "Leave it out.")
    if releases.SGLANG.is_newer:
        yield f"ATOM cannot check {connector} on an untested release of SGLang. Install the tested release."
    if server_args.speculative_algorithm:
        yield unsupported(
            f"{connector} with --speculative-algorithm, since a drafter's state would stay behind",
            "Leave that out: the default drafts still work.",
        )
    if compat.attention_dp_size(server_args) > 1:
        yield unsupported(f"{connector} under DP attention", "Use --tp-size alone.")


def _of_disaggregation(server_args: Any) -> Iterator[str]:
    if not compat.sends_without_a_gpu():
        yield unsupported(f"{_DISAGGREGATION} in this SGLang, which needs a GPU's driver for it", "Install 1.0.1.")
    if server_args.enable_lora or server_args.lora_paths:
        yield unsupported(
            f"{_DISAGGREGATION} with LoRA, since the servers cannot compare their adapters", "Merge the adapter."
        )
    if server_args.disaggregation_mode == "decode" and settings.has_disk_cache(server_args):
        yield unsupported(f"{_DISK_CACHE} on a decode server", "Give it to the prefill server.")
    if envs.SGLANG_DISAGG_STAGING_BUFFER.get():
        yield "ATOM has no GPU to stage a transfer on. Unset SGLANG_DISAGG_STAGING_BUFFER."
    if not os.environ.get("SGLANG_HOST_IP"):
        yield f"ATOM needs SGLANG_HOST_IP for {_DISAGGREGATION}. Set it to the address at which the other finds this."
    try:
        importlib.import_module("mooncake.engine")
    except ImportError as error:
        yield (
            f"ATOM needs Mooncake for {_DISAGGREGATION}, and cannot import it: {error}. "
            "Install atom-sglang's extra mooncake, and the system's libibverbs and libcurl."
        )


def check_model(args: Any, model_config: Any) -> None:
    """In the front process, before the model changes any argument."""
    if settings.has_disk_cache(args):
        _check_caches(_DISK_CACHE, model_config)
        settings.disk_of(args)
    if settings.is_disaggregated(args):
        _check_caches(_DISAGGREGATION, model_config)
        if model_config.is_hybrid_swa:
            raise UnsupportedError(
                unsupported(
                    f"{_DISAGGREGATION} with a pool of its own for sliding windows",
                    "Give both servers --disable-hybrid-swa-memory.",
                )
            )
        if rule := model_config.atom_length_rule:
            raise UnsupportedError(
                unsupported(
                    f"{_DISAGGREGATION} beyond the original context of dynamic RoPE or LongRoPE",
                    f"Use a --context-length of at most {rule.original}.",
                )
            )


def _check_caches(connector: str, model_config: Any) -> None:
    for is_so, what in (
        (not model_config.is_generation, "embeds or classifies"),
        (model_config.atom_audio_window, "takes audio"),
        (model_config.atom_has_state, "has recurrent layers, whose state is in no page"),
        (model_config.atom_packs_caches, "has compressed caches, whose rows are not SGLang's slots"),
    ):
        if is_so:
            raise UnsupportedError(unsupported(f"{connector} for a model that {what}", "Leave it out."))
