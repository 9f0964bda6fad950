"""The checkpoint and the model that SGLang's arguments name."""

import copy
import functools
import os
from dataclasses import replace
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.configs.model_config import AttentionArch, ModelConfig

from atom_core import registry
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sentence_transformers.pooling import declares_pooling
from atom_core.errors import UnsupportedError
from atom_core.hosting.loader import default_speculation
from atom_core.hosting.source import Source, build_screened
from atom_core.models.base.language_model import LanguageModel
from atom_core.parallel.groups import Groups
from atom_core.runtime.cache import FP8_CACHE_NAMES, CacheSpec
from atom_core.speculation.records import Options
from atom_sglang import compat
from atom_sglang.connectors import settings as connector_settings
from atom_sglang.names import SERVING, host_name
from atom_sglang.translation import packing, ranks, speculation, state

# SGLang keeps this many tokens of the context from a prompt, even from one that it will not continue.
_RESERVED_TOKENS = 6
_SGLANGS_MOST_PIXELS = 1003520


def source_of(server_args: Any) -> Source:
    """Where the weights come from."""
    args = resolving_view(server_args)
    # The record keeps what the user gave, whatever was resolved from it.
    return Source(args.model_path, args.revision, args.download_dir, random_weights=server_args.load_format == "dummy")


def screen_config(get_config: Any, model: str, *args: Any, **kwargs: Any) -> Any:
    """The core must see config.json before SGLang does, and a config factory can only act before or after it all."""

    def read(**changes: Any) -> Any:
        return copy.deepcopy(get_config(model, *args, **kwargs | changes))  # SGLang caches what it has read

    plain = functools.partial(read, model_override_args=None) if kwargs.get("model_override_args") else None
    hf_config = Source(model, kwargs.get("revision")).screen_config(read, plain)
    row = registry.find(hf_config.architectures)
    hf_config.architectures = [host_name(row)]
    indexer_key = row.host_keys.indexer
    if getattr(hf_config, indexer_key, None):
        # The core keeps an indexer's keys in the rows of the latents. SGLang would make a pool of its own for them.
        vars(hf_config)[indexer_key] = None
    return hf_config


def keep_image_sizes(get_processor: Any, tokenizer_name: str, *args: Any, **kwargs: Any) -> Any:
    """For some models SGLang puts limits of its own in place of the checkpoint's, and so scales images otherwise."""
    processor = get_processor(tokenizer_name, *args, **kwargs)
    images: Any = getattr(processor, "image_processor", None)
    if getattr(getattr(images, "size", None), "longest_edge", None) == _SGLANGS_MOST_PIXELS:
        images.size = type(images).from_pretrained(tokenizer_name, revision=kwargs.get("revision")).size
    return processor


def backbone_of(args: Any, model_config: Any, groups: Groups, planning: bool = False) -> Backbone:
    """SGLang's device and limits, in the core's terms. With `planning`, no GPU is touched."""
    options = model_config.atom_speculation
    decode_tokens = args.max_running_requests * (1 + options.max_drafts if options else 1)
    chunk = args.chunked_prefill_size
    prompts = chunk if chunk > 0 else max(args.max_prefill_tokens, model_config.context_len)
    # A mixed step also decodes, and SGLang may round a chunk up to a page, and a step to a multiple of its ranks.
    return Backbone(
        "sglang",
        device=None if planning and args.device != "cpu" else args.device,
        max_tokens=prompts + decode_tokens + args.page_size + args.tp_size,
        groups=groups,
        images=model_config.is_multimodal,
        speculation=options and options.kind,
        max_requests=args.max_running_requests,
        max_context=model_config.context_len,
        fp8_cache=args.kv_cache_dtype in FP8_CACHE_NAMES,
        context_length=model_config.atom_longest_input if model_config.atom_pooling else model_config.context_len,
        pools=model_config.atom_pooling is not None,
        on_transformers=model_config.atom_on_transformers,
    )


def build(backbone: Backbone, model_config: Any) -> LanguageModel:
    """The model with the user's overrides, on the meta device."""
    return build_screened(backbone, model_config.hf_config, model_config.dtype, model_config.model_override_args)


def model_config(server_args: Any, **options: Any) -> Any:
    """SGLang's own, but with the caches that the model declares. SGLang would infer them from its name."""
    # A view is no ServerArgs, so it does not lead back here.
    config = ModelConfig.from_server_args(resolving_view(server_args), **options)
    config.atom_source = source_of(server_args)
    model = build(planning_backbone(resolving_view(server_args), config.atom_source), config)
    config.atom_speculation = speculation.options_of(server_args) or _default_speculation(server_args, config)
    config.atom_packs_caches = packing.is_needed(model.cache_specs)
    config.atom_page_unit = packing.page_unit(model.cache_specs)
    config.atom_on_transformers = model.on_transformers
    config.atom_length_rule = model.length_rule
    config.model_impl = "auto"  # "transformers" means the core's Transformers back end, and not SGLang's
    config.is_embedding_gemma = False  # by this SGLang would choose its own model, whatever the architecture
    _describe_caches(config, cache_specs(model), model.context.groups.tp.size)
    # Keeping images whole costs every prompt its chunks, so the user must ask for those.
    is_unasked = model.images_see_ahead and not resolving_view(server_args).enable_multimodal
    is_only_text = any([row.text_alias] == config.hf_config.architectures for row in registry.architectures().values())
    if model.lacks_vision_encoder or is_unasked or is_only_text or model.context.task != "generate":
        config.is_multimodal = config.is_image_understandable_model = False
    config.atom_needs_whole_images = model.images_see_ahead and config.is_multimodal
    config.is_generation = model.context.task == "generate"
    config.atom_pooling = None
    config.atom_needs_whole_inputs = False
    config.atom_audio_window = model.audio_encoder and model.audio_encoder.window
    if not config.is_generation:
        _describe_pooling(config, model, resolving_view(server_args))
    elif model.audio_encoder:
        _describe_audio(config, model, resolving_view(server_args))
    elif model.max_length and resolving_view(server_args).context_length is None:
        # A RoPE keeps to its original context unless the user asks for more.
        config.context_len = min(config.context_len, model.max_length)
    return config


def _default_speculation(server_args: Any, config: Any) -> Options | None:
    args = resolving_view(server_args)
    # A connector would not move the head's cache.
    if SERVING in os.environ or args.enable_mixed_chunk or connector_settings.has_any(args):
        return None
    backbone = planning_backbone(args, config.atom_source)
    return default_speculation(config.atom_source, backbone, functools.partial(build, model_config=config))


def planning_backbone(args: Any, source: Source) -> Backbone:
    """Enough to learn a model's caches and its task."""
    # As in SGLang alone, a decoder that has its output layer generates unless the user says otherwise.
    folder = source.folder(weights=False)
    pools = args.is_embedding or (declares_pooling(folder) and _is_base_model(Config.read(folder)))
    return Backbone(
        "sglang",
        None,
        groups=ranks.planned(args),
        context_length=args.context_length or 0,
        pools=pools,
        on_transformers=args.model_impl == "transformers",
    )


def _is_base_model(config: Config) -> bool:
    return any(name.endswith("Model") for name in config.architectures)


def cache_specs(model: LanguageModel) -> list[CacheSpec]:
    """SGLang's layers. It schedules by their slots, so a model with no paged cache gets one of two numbers a token."""
    if packing.is_needed(model.cache_specs):
        return [packing.as_one_layer(specs) for specs in packing.layers(model.cache_specs)]
    # A recording has slots of its own, so each of its caches shares a layer with one of the tokens'.
    specs = [spec for spec in model.cache_specs.values() if spec.kind != "cross"]
    is_paged = any(spec.kind != "state" for spec in specs)
    return specs if is_paged else [*specs, CacheSpec("kv", 1, (1, 1), model.context.dtype)]


def _describe_pooling(config: Any, model: LanguageModel, args: Any) -> None:
    if compat.attention_dp_size(args) > 1:
        raise UnsupportedError("ATOM does not embed or classify under DP attention. Use --tp-size alone.")
    pooling = config.atom_source.pooling(model)
    if registry.Capability.CLASSIFIER in registry.find(config.hf_config.architectures).capabilities:
        pooling = replace(pooling, per_token=False)  # SGLang gives a reward model's score for the whole input
    config.atom_pooling = replace(pooling, normalize=pooling.normalize and not compat.forbids_normalizing(args))
    config.atom_needs_whole_inputs = not model.is_causal or pooling.mode != "last" or pooling.per_token
    # The user's --context-length outranks what the model was made for, but not the positions that it has.
    limits = [config.context_len, model.max_length, None if args.context_length else pooling.max_length]
    config.atom_longest_input = min(filter(None, limits))
    config.context_len = config.atom_longest_input + _RESERVED_TOKENS


def _describe_audio(config: Any, model: LanguageModel, args: Any) -> None:
    """To SGLang it is a plain decoder, whose prompts begin with a placeholder for each row of the recording."""
    config.is_encoder_decoder = False
    config.atom_needs_whole_inputs = True
    config.atom_longest_text = min(filter(None, (model.max_length, args.context_length)))
    config.context_len = config.atom_audio_window.length + config.atom_longest_text + _RESERVED_TOKENS


def _describe_caches(config: Any, every: list[CacheSpec], tp_size: int) -> None:
    specs = [spec for spec in every if spec.kind != "state"]
    state.describe(config, every)
    # SGLang frees what is behind a window only beside layers that have none, and only then may the two differ.
    sliding = [layer for layer, spec in enumerate(specs) if spec.window]
    config.is_hybrid_swa = 0 < len(sliding) < len(specs) and not config.disable_hybrid_swa_memory
    if config.is_hybrid_swa:
        full = _one_shape([spec for spec in specs if not spec.window])
        windowed = _one_shape([spec for spec in specs if spec.window])
    else:
        full = windowed = _one_shape(specs)
    config.num_hidden_layers = config.num_attention_layers = len(every)
    config.get_num_kv_heads = _Constant(full.num_kv_heads)
    config.get_swa_num_kv_heads = _Constant(windowed.num_kv_heads)
    if full.kind == "latent":
        config.attention_arch = AttentionArch.MLA
        # SGLang only adds these two up.
        config.kv_lora_rank = full.widths[0]
        config.qk_rope_head_dim = 0
    else:
        config.attention_arch = AttentionArch.MHA
        config.head_dim, config.v_head_dim = full.widths
        config.swa_head_dim, config.swa_v_head_dim = windowed.widths

    compat.forget_cache_layout(config)
    # SGLang's name for two pools whose heads differ.
    config.is_hybrid_swa_compress = (full.num_kv_heads, full.widths) != (windowed.num_kv_heads, windowed.widths)
    config.hf_text_config.swa_num_key_value_heads = windowed.num_kv_heads * tp_size
    config.attention_chunk_size = None  # it would free pages by chunks, which the window already covers
    config.swa_attention_layer_ids = config.full_attention_layer_ids = None
    if config.is_hybrid_swa:
        config.sliding_window_size = max(spec.window or 0 for spec in specs)
        config.swa_attention_layer_ids = sliding
        config.full_attention_layer_ids = [layer for layer in range(len(specs)) if layer not in sliding]


def _one_shape(specs: list[CacheSpec]) -> CacheSpec:
    if len({(spec.kind, spec.num_kv_heads, spec.widths) for spec in specs}) != 1:
        raise UnsupportedError(
            "ATOM cannot make SGLang allocate this model's caches, which differ in shape. "
            "Leave out any --disable-hybrid-swa-memory, or serve it with atom-vllm."
        )
    return specs[0]


class _Constant:
    """A function that can be pickled, as the config is."""

    def __init__(self, value: int) -> None:
        self._value = value

    def __call__(self, *args: Any, **kwargs: Any) -> int:
        return self._value
