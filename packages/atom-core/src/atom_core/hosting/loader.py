"""The sequence by which every plugin loads a model: checks in the front process, then the weights in each worker."""

import logging
from collections.abc import Callable
from dataclasses import replace

from atom_core.backbone import Backbone
from atom_core.checkpoint.files import mmproj_of, shown_name
from atom_core.checkpoint.plan import StoredBytes
from atom_core.errors import CheckpointError, NoVisionEncoderError, UnsupportedError
from atom_core.hosting.images import require_axes
from atom_core.hosting.refusals import naming_default_head
from atom_core.hosting.source import Source
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.budget import GIB
from atom_core.settings import Settings
from atom_core.speculation import loading
from atom_core.speculation.records import DEFAULT_HEAD, Options
from atom_core.speculation.speculator import Speculator
from atom_core.standalone.rehearsal import rehearse


def default_speculation(
    source: Source, backbone: Backbone, build: Callable[[Backbone], LanguageModel]
) -> Options | None:
    """For a user on a CPU who has named no drafter: the checkpoint's MTP head, if it has one that would load."""
    has_dp = backbone.groups is not None and backbone.groups.dp.size > 1
    if not Settings.from_environment().drafts or source.random_weights or backbone.pools or has_dp:
        return None
    try:
        source.check(build(replace(backbone, speculation="head", images=False)))
    except (CheckpointError, UnsupportedError):
        return None
    return DEFAULT_HEAD


def check_checkpoint(
    source: Source,
    model: LanguageModel,
    backbone: Backbone,
    speculation: Options | None,
    *,
    host_name: str,
    host_has_axes: bool,
    on_gpu: bool = False,
) -> StoredBytes:
    """In the front process, on the `model` that `backbone` has planned. Returns the stored size of its weights."""
    try:
        stored_bytes = source.check(model, on_gpu)
    except NoVisionEncoderError as error:
        raise NoVisionEncoderError(f"{error} In {host_name}, that is --language-model-only.") from None
    if speculation:
        loading.check(speculation, backbone, model, on_gpu)
    require_axes(model, host_has_axes)
    return stored_bytes


def load_checkpoint(
    source: Source,
    model: LanguageModel,
    backbone: Backbone,
    speculation: Options | None,
    *,
    logger: logging.Logger,
    on_gpu: bool,
) -> Speculator | None:
    """In a worker: binds the weights of the `model` that `backbone` has built, and those of any drafter."""
    logger.info("ATOM is loading the weights")
    with naming_default_head(speculation is not None and speculation.in_bursts):
        source.load(model)
    _announce_model(logger, shown_name(source.model), model)
    if model.vision_encoder and (mmproj := mmproj_of(source.folder(weights=False))):
        logger.info("ATOM takes images with %s", mmproj)
    speculator = None
    if speculation:
        speculator = loading.load_speculator(speculation, backbone, model)
        _announce_speculation(logger, speculation)
    if on_gpu:
        rehearse(model, backbone.max_requests)  # before the host gives the memory that is left to its cache
    return speculator


def _announce_model(logger: logging.Logger, name: str, model: LanguageModel) -> None:
    """Logs what is served, and on which kernels."""
    logger.info("ATOM is serving %s as %s.%s", name, type(model).__module__, type(model).__name__)
    if model.on_transformers:
        logger.info("ATOM uses its Transformers back end: transformers' code runs on ATOM's kernels and cache.")
    logger.info("ATOM kernels: %s, in %s", model.context.kernels.describe(), model.context.dtype)
    if quantize := Settings.from_environment().quantize:
        logger.info("ATOM quantized the weights to %s, and they now take %.2f GiB", quantize, model.weight_bytes / GIB)


def _announce_speculation(logger: logging.Logger, options: Options) -> None:
    """Logs where drafts come from. A host's own log may name another method."""
    source = f" from {shown_name(options.model)}" if options.model else ""
    logger.info("ATOM speculates by %s%s, with up to %d drafts", options.method, source, options.max_drafts)
