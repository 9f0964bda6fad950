"""The checkpoint and the model that a vLLM config names."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from vllm import envs
from vllm.config import CUDAGraphMode

from atom_core.backbone import Backbone
from atom_core.checkpoint.plan import StoredBytes
from atom_core.errors import UnsupportedError
from atom_core.hosting import startup
from atom_core.hosting.audio import NO_LORA_WITH_AUDIO
from atom_core.hosting.loader import check_checkpoint, default_speculation
from atom_core.hosting.source import Source, build_screened
from atom_core.models.base.language_model import LanguageModel
from atom_core.parallel.groups import Groups
from atom_core.runtime.audio import AudioWindow
from atom_core.runtime.budget import GIB
from atom_core.runtime.cache import FP8_CACHE_NAMES
from atom_core.runtime.images import ImageGeometry
from atom_core.runtime.long_context import LengthRule
from atom_core.speculation import loading
from atom_core.speculation.records import DEFAULT_HEAD, Options
from atom_vllm import compat
from atom_vllm.log import logger
from atom_vllm.translation import ranks

MAPPED = "atom"
RANDOM = "atom_dummy"
SEQUENCE_POOLING = {"first": "CLS", "last": "LAST", "mean": "MEAN"}
"""vLLM's name for each of the core's modes."""
_ON_TRANSFORMERS = "atom_on_transformers"
_DRAFT = "atom_draft"
_DEFAULT_HEAD = "atom_default_head"
_TABLE_PADDING = 128
_IMAGE_GEOMETRY = "atom_image_geometry"
_AUDIO_WINDOW = "atom_audio_window"
_LENGTH_RULE = "atom_length_rule"
_PACED = "atom_paced"
_LOAD_FORMATS = {"auto": MAPPED, "hf": MAPPED, "safetensors": MAPPED, "dummy": RANDOM, MAPPED: MAPPED, RANDOM: RANDOM}


def note_implementation(arguments: Any) -> None:
    """--model-impl transformers means the core's Transformers back end, so vLLM must not look for a model itself."""
    if arguments.model_impl == "transformers":
        arguments.model_impl = "auto"
        arguments.additional_config = arguments.additional_config | {_ON_TRANSFORMERS: True}


def take_over(vllm_config: Any) -> None:
    """Select ATOM's loader, and check the checkpoint at once."""
    load_config = vllm_config.load_config
    if load_config.load_format not in _LOAD_FORMATS:
        raise UnsupportedError(f"ATOM does not support --load-format {load_config.load_format}. Use auto or dummy.")
    load_config.load_format = _LOAD_FORMATS[load_config.load_format]
    on_gpu = vllm_config.device_config.device_type != "cpu"
    source = source_of(vllm_config.model_config, load_config)
    if not (on_gpu or speculation_of(vllm_config)):
        _note_default_head(vllm_config, source)
    core = planned(vllm_config)
    stored_bytes = check_checkpoint(
        source,
        core,
        _planning_backbone(vllm_config),
        speculation_of(vllm_config),
        host_name="vLLM",
        host_has_axes=vllm_config.model_config.uses_mrope,
        on_gpu=on_gpu,
    )
    _check_task(vllm_config, core)
    if core.vision_encoder:
        vllm_config.additional_config[_IMAGE_GEOMETRY] = core.vision_encoder.geometry._asdict()
        if core.images_see_ahead:
            _keep_images_whole(vllm_config.scheduler_config)
    if core.audio_encoder:
        _take_audio(vllm_config, core.audio_encoder.window)
    _check_length(vllm_config.model_config, core)
    if core.length_rule:
        vllm_config.additional_config[_LENGTH_RULE] = core.length_rule._asdict()
    if not on_gpu:
        _check_cache(vllm_config, core, stored_bytes)


def _note_default_head(vllm_config: Any, source: Source) -> None:
    if vllm_config.parallel_config.pipeline_parallel_size > 1:  # which a planned model does not show
        return
    if not default_speculation(source, _planning_backbone(vllm_config), partial(build, vllm_config=vllm_config)):
        return
    if compat.option(vllm_config, "kv_transfer_config.kv_connector"):
        _log_unused_head(source.folder())
    else:
        vllm_config.additional_config[_DEFAULT_HEAD] = True


@cache
def _log_unused_head(folder: Path) -> None:
    """Once, though vLLM checks a config again."""
    logger.info("ATOM leaves the MTP head of %s unused, since a KV connector would not carry its cache.", folder)


def exact_cache_bytes(cache_config: Any) -> int | None:
    """The size that the user has given the cache, if any."""
    return cache_config.kv_cache_memory_bytes or (envs.VLLM_CPU_KVCACHE_SPACE or 0) * GIB or None


def _check_cache(vllm_config: Any, core: LanguageModel, stored_bytes: StoredBytes) -> None:
    cache_config = vllm_config.cache_config
    # Pages have no final size yet, and a length of -1 asks vLLM to fit the context to the cache.
    if cache_config.num_gpu_blocks_override or vllm_config.model_config.original_max_model_len == -1:
        return
    startup.check_cache(
        core,
        stored_bytes=stored_bytes,
        longest=vllm_config.model_config.max_model_len,
        page_size=cache_config.block_size or 1,
        exact=exact_cache_bytes(cache_config),
        fraction=compat.chosen_memory_fraction(cache_config),
        length_flag="--max-model-len",
        stages=vllm_config.parallel_config.pipeline_parallel_size,
        ranks_here=ranks.count_here(vllm_config),
    )


def _keep_images_whole(scheduler_config: Any) -> None:
    if scheduler_config.long_prefill_token_threshold:
        raise UnsupportedError(
            "ATOM needs each of this model's images in one step. Leave out --long-prefill-token-threshold."
        )
    scheduler_config.disable_chunked_mm_input = True


def _take_audio(vllm_config: Any, window: AudioWindow) -> None:
    if vllm_config.lora_config:
        raise UnsupportedError(NO_LORA_WITH_AUDIO)
    if vllm_config.cache_config.enable_prefix_caching:
        raise UnsupportedError("ATOM shares no prefix between recordings. Leave out --enable-prefix-caching.")
    vllm_config.additional_config[_AUDIO_WINDOW] = window._asdict()
    # One recording in a step, so that streams go on between them. vLLM also sizes a request's pages by this.
    vllm_config.scheduler_config.max_num_encoder_input_tokens = window.length


def _check_task(vllm_config: Any, core: LanguageModel) -> None:
    model_config = vllm_config.model_config
    task = core.context.task
    asked = "generate" if model_config.runner_type == "generate" else model_config.convert_type
    if asked not in ("none", task.removeprefix("token_")):
        raise UnsupportedError(f"ATOM can only {task} with this checkpoint. Leave out --runner and --convert.")
    if task == "generate":
        return
    mode = core.classifier and core.classifier.mode
    if mode and model_config._pooler_config_sources.get("seq_pooling_type") != "user":
        model_config.pooler_config.seq_pooling_type = SEQUENCE_POOLING[mode]
    scheduler = vllm_config.scheduler_config
    cuts_inputs = scheduler.enable_chunked_prefill or scheduler.long_prefill_token_threshold
    needs_whole_inputs = not core.is_causal or model_config.pooler_config.seq_pooling_type != "LAST"
    if needs_whole_inputs and (cuts_inputs or vllm_config.cache_config.enable_prefix_caching):
        raise UnsupportedError(
            "ATOM needs each of this model's inputs whole in one step. Leave out --enable-chunked-prefill, "
            "--long-prefill-token-threshold and --enable-prefix-caching."
        )


def _check_length(model_config: Any, core: LanguageModel) -> None:
    if core.max_length and core.max_length < model_config.max_model_len:  # some positions may be reserved
        if (model_config.original_max_model_len or 0) > 0:
            raise UnsupportedError(f"ATOM has positions for only {core.max_length} tokens. Lower --max-model-len.")
        model_config.max_model_len = core.max_length


def is_served(vllm_config: Any) -> bool:
    """Whether the engine's model is ATOM's. On a GPU it may be vLLM's own."""
    return vllm_config.load_config.load_format in (MAPPED, RANDOM)


def image_geometry(vllm_config: Any) -> ImageGeometry | None:
    """None for a model that runs without a vision encoder."""
    noted = vllm_config.additional_config.get(_IMAGE_GEOMETRY)
    return ImageGeometry(**noted) if noted else None


def audio_window(vllm_config: Any) -> AudioWindow | None:
    """None for a model that takes no audio."""
    noted = vllm_config.additional_config.get(_AUDIO_WINDOW)
    return AudioWindow(**noted) if noted else None


def length_rule(vllm_config: Any) -> LengthRule | None:
    """The model's, for the scheduler, which has no model."""
    noted = vllm_config.additional_config.get(_LENGTH_RULE)
    return LengthRule(**noted) if noted else None


def note_step_size(arguments: Any) -> None:
    """Before vLLM fills in its own default, after which nothing tells that from the user's choice."""
    sizes = ("max_num_batched_tokens", "max_num_scheduled_tokens", "long_prefill_token_threshold")
    if not any(getattr(arguments, name) for name in sizes):
        arguments.additional_config = arguments.additional_config | {_PACED: True}


def is_paced(vllm_config: Any) -> bool:
    """Whether the user has left the size of a step to ATOM."""
    return _PACED in vllm_config.additional_config


def planned(vllm_config: Any) -> LanguageModel:
    """The model as the front process sees it: with no weights, no process groups and no GPU."""
    return build(_planning_backbone(vllm_config), vllm_config)


def _planning_backbone(vllm_config: Any) -> Backbone:
    backbone = backbone_of(vllm_config, ranks.planned(vllm_config))
    return backbone if backbone.device == "cpu" else replace(backbone, device=None)


def note_draft(arguments: Any, options: Mapping[str, Any]) -> None:
    """Keeps a draft checkpoint for the core, since vLLM is not told of it."""
    model = options["model"]
    revision = options.get("revision")
    draft = {
        "method": options.get("method")
        or loading.method_of(model, revision, arguments.download_dir, arguments.hf_token),
        "model": model,
        "revision": revision,
    }
    arguments.additional_config = arguments.additional_config | {_DRAFT: draft}


def speculation_of(vllm_config: Any) -> Options | None:
    """In the core's terms."""
    config = vllm_config.speculative_config
    if config is None:
        return DEFAULT_HEAD if _DEFAULT_HEAD in vllm_config.additional_config else None
    max_drafts = config.num_speculative_tokens
    if draft := vllm_config.additional_config.get(_DRAFT):
        source = source_of(vllm_config.model_config, vllm_config.load_config)
        return Options(max_drafts=max_drafts, cache_dir=source.cache_dir, token=source.token, **draft)
    if config.method == "ngram":
        return Options(
            "ngram", max_drafts, shortest_match=config.prompt_lookup_min, longest_match=config.prompt_lookup_max
        )
    return Options(config.method, max_drafts)


def check_head(model_config: Any) -> None:
    """Raise unless the config declares an MTP head that ATOM can draft with."""
    _build(Backbone("vllm", images=False, speculation="head"), model_config)


def backbone_of(vllm_config: Any, groups: Groups) -> Backbone:
    """vLLM's device and limits, in the core's terms."""
    media = vllm_config.model_config.multimodal_config
    images = media is not None and all(media.get_limit_per_prompt(kind) for kind in ("image", "vision_chunk"))
    speculation = speculation_of(vllm_config)
    # A page table is padded past the longest request.
    padding = _TABLE_PADDING * (vllm_config.cache_config.block_size or 1)
    return Backbone(
        "vllm",
        device=vllm_config.device_config.device_type,
        max_tokens=vllm_config.scheduler_config.max_num_batched_tokens,
        groups=groups,
        images=images,
        speculation=speculation.kind if speculation else None,
        max_requests=vllm_config.scheduler_config.max_num_seqs,
        max_context=vllm_config.model_config.max_model_len + padding,
        captures_prompts=vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL,
        fp8_cache=vllm_config.cache_config.cache_dtype in FP8_CACHE_NAMES,
        # With no flag, a RoPE keeps to its original context, and `_check_length` makes that the engine's.
        context_length=vllm_config.model_config.max_model_len if vllm_config.model_config.original_max_model_len else 0,
        pools=vllm_config.model_config.runner_type == "pooling",
        on_transformers=_ON_TRANSFORMERS in vllm_config.additional_config,
    )


def build(backbone: Backbone, vllm_config: Any) -> LanguageModel:
    """The model with the user's overrides, on the meta device."""
    return _build(backbone, vllm_config.model_config)


def _build(backbone: Backbone, model_config: Any) -> LanguageModel:
    overrides = model_config.hf_overrides
    if model_config.disable_sliding_window and not callable(overrides):
        overrides = {**overrides, "sliding_window": None}
    return build_screened(backbone, model_config.hf_config, model_config.dtype, overrides)


def source_of(model_config: Any, load_config: Any) -> Source:
    """Where the weights come from."""
    random_weights = load_config.load_format == RANDOM
    return Source(
        model_config.model, model_config.revision, load_config.download_dir, model_config.hf_token, random_weights
    )
