"""Gives a scheduler the connectors that its user has asked for, under the identity of the model that it loads."""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_server_args

from atom_core import machine
from atom_core.errors import CheckpointError
from atom_core.hosting import patching
from atom_core.hosting.cache_identity import cache_identity, digest_of, package_digest, weights_digest
from atom_core.hosting.patching import Patch
from atom_sglang.connectors import settings
from atom_sglang.log import logger

_IMAGE_OPTIONS = ("mm_process_config", "image_processor_backend", "disable_fast_image_processor")


def attach(initialize: Callable[..., None], scheduler: Any) -> None:
    """Wraps the loading of a scheduler's model. Its radix cache and its queues are made afterwards."""
    args = resolving_view(get_server_args())
    if not settings.has_any(args):
        initialize(scheduler)
        return
    source = scheduler.model_config.atom_source
    weights_before = None if source.random_weights else weights_digest(source.folder())
    initialize(scheduler)
    identity = _identity(scheduler, args)
    if weights_before not in (None, identity["weights"]):
        raise CheckpointError(f"The weights in {source.folder()} changed while ATOM loaded them. Start again.")
    patching.apply(_patches(scheduler, args, identity), logger)


def name_images(fingerprint: Callable[..., str], processor: Any, hf_config: Any, *args: Any, **kwargs: Any) -> str:
    """Wraps a part of each image's hash. With the model's path in it, two servers could disagree on one prompt."""
    config = SimpleNamespace(to_dict=lambda: _without_path(hf_config.to_dict()))
    return fingerprint(processor, config, *args, **kwargs)


def _without_path(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {name: _without_path(value) for name, value in config.items() if name != "_name_or_path"}


def _patches(scheduler: Any, args: Any, identity: dict[str, str]) -> Iterator[Patch]:
    if settings.has_disk_cache(args):
        from atom_sglang.connectors import disk_cache

        yield from disk_cache.patches(settings.disk_of(args), digest_of(identity), scheduler.model_config.context_len)
    if settings.is_disaggregated(args):
        from atom_sglang.connectors import disaggregation

        yield from disaggregation.patches(identity)


def _identity(scheduler: Any, args: Any) -> dict[str, str]:
    config = scheduler.model_config
    image_options = [getattr(args, name, None) for name in _IMAGE_OPTIONS]
    return cache_identity(
        config.atom_source,
        scheduler.tp_worker.model_runner.model.core,
        release=f"SGLang {machine.version_of('sglang')}",
        plugin=package_digest("atom_sglang"),
        page_size=args.page_size,
        has_window_pool=config.is_hybrid_swa,
        images=image_options if config.is_multimodal else None,
    )
