"""Refuses a connector wherever the pages that it moves would not be all of a request's state."""

from collections.abc import Collection, Iterator
from typing import Any

from atom_core.errors import UnsupportedError
from atom_core.hosting import releases
from atom_core.hosting.refusals import flags, unsupported
from atom_sglang import compat
from atom_sglang.connectors import settings

_DISK_CACHE = "a prompt cache on disk (--enable-hierarchical-cache)"


def of_the_server(server_args: Any, given: Collection[str], on_gpu: bool) -> Iterator[str]:
    """From the record of what the user gave. `given` names the options that differ from their defaults."""
    if settings.has_disk_cache(server_args):
        yield from _of_any(_DISK_CACHE, server_args, on_gpu)
        if server_args.hicache_storage_backend is None:
            yield unsupported(
                "a second cache in the host's memory, where the first already lies",
                "To keep prompts on disk, add --hicache-storage-backend file.",
            )
    elif ignored := [name for name in given if name.startswith("hicache_")]:
        yield f"ATOM needs --enable-hierarchical-cache beside {flags(ignored)}."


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


def check_model(args: Any, model_config: Any) -> None:
    """In the front process, once the arguments are resolved."""
    if settings.has_disk_cache(args):
        _check_caches(_DISK_CACHE, model_config)
        if args.disable_radix_cache:
            raise UnsupportedError(unsupported(f"{_DISK_CACHE} with --disable-radix-cache", "Leave one of them out."))
        settings.disk_of(args)


def _check_caches(connector: str, model_config: Any) -> None:
    for is_so, what in (
        (not model_config.is_generation, "embeds or classifies"),
        (model_config.atom_audio_window, "takes audio"),
        (model_config.atom_has_state, "has recurrent layers, whose state is in no page"),
        (model_config.atom_packs_caches, "has compressed caches, whose rows are not SGLang's slots"),
    ):
        if is_so:
            raise UnsupportedError(unsupported(f"{connector} for a model that {what}", "Leave it out."))
