"""Lets the core see a checkpoint's config, and the user's arguments, before vLLM acts on them."""

import functools
from collections.abc import Iterable
from typing import Any

from vllm import ModelRegistry
from vllm.platforms import current_platform

from atom_core import registry
from atom_core.checkpoint.files import split_tag
from atom_core.hosting.gguf import point_at_folder
from atom_core.hosting.source import Source
from atom_vllm import compat
from atom_vllm.guards import refusals
from atom_vllm.names import model_class_name
from atom_vllm.translation import checkpoint


def screen_config(
    get_config: Any, model: str, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    """The core must see config.json before vLLM does, and no platform hook runs that early."""
    read = functools.partial(get_config, model, trust_remote_code, revision, *args, **kwargs)
    no_overrides = {name: None for name in ("hf_overrides_kw", "hf_overrides_fn") if kwargs.get(name)}
    read_plain = functools.partial(read, **no_overrides) if no_overrides else None
    source = Source(model, revision, token=kwargs.get("token"))
    if current_platform.is_cuda_alike():  # where vLLM's own model may yet serve
        return source.note_config(read, read_plain)
    config = source.screen_config(read, read_plain)
    _import_model_classes(config.architectures or ())
    return config


def _import_model_classes(names: Iterable[str]) -> None:
    """vLLM inspects a class that it knows only by name in a new interpreter, which takes as long as its own start."""
    from atom_vllm.translation import model

    for name in names:
        if row := registry.architectures().get(name):
            ModelRegistry.register_model(name, getattr(model, model_class_name(row)))


def screen_arguments(create: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the making of the config. vLLM reads no GGUF, so it is given a folder that is generated from the file."""
    _resolve_model(arguments)
    refusals.check_arguments(arguments)
    checkpoint.note_step_size(arguments)
    checkpoint.note_implementation(arguments)
    # vLLM's search for a draft model parses config.json, whatever its size, before `get_config` is called.
    Source(arguments.model, arguments.revision, token=arguments.hf_token).stored_config()
    return create(arguments, *args, **kwargs)


def screen_model(create_model_config: Any, arguments: Any) -> Any:
    """Some commands start here. vLLM would next fetch a draft model, or stumble over a checkpoint that has no head."""
    _resolve_model(arguments)
    model_config = create_model_config(arguments)
    flags = {"method": "spec_method", "model": "spec_model", "num_speculative_tokens": "spec_tokens"}
    options = {key: value for key, flag in flags.items() if (value := compat.option(arguments, flag)) is not None}
    options |= {key.replace("-", "_"): value for key, value in (arguments.speculative_config or {}).items()}
    # vLLM adds these to arguments that it has made a config from.
    options = {key: options[key] for key in options if key not in ("target_model_config", "target_parallel_config")}
    if options:
        refusals.check_speculation(options)
    if options.get("method") == "mtp":
        checkpoint.check_head(model_config)
    if options.get("model"):
        # vLLM would load the draft with its own code. For n-grams it only schedules what a proposer gives it.
        checkpoint.note_draft(arguments, options)
        arguments.spec_method = arguments.spec_model = arguments.spec_tokens = None
        arguments.speculative_config = {"method": "ngram", "num_speculative_tokens": options["num_speculative_tokens"]}
    return model_config


def _resolve_model(arguments: Any) -> None:
    point_at_folder(arguments, model_field="model", tokenizer_field="tokenizer", token=arguments.hf_token)
    source = Source(arguments.model, arguments.revision, arguments.download_dir, arguments.hf_token)
    pools = arguments.runner == "pooling" or arguments.convert == "classify"
    overrides = arguments.hf_overrides or {}
    arguments.hf_overrides = source.with_token_labels(overrides, pools=pools, tokenizer=arguments.tokenizer)


def keep_tagged_name(get_model_path: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    """Offline, vLLM replaces a hub name with its cached folder at once, and fails on one such as ORG/REPO:Q4_K_M."""
    _, tag = split_tag(str(model))
    return model if tag else get_model_path(model, *args, **kwargs)


def allow_ngrams(unsupported_features: Any, vllm_config: Any) -> list[str]:
    """Older releases would switch to their V1 model runner, which alone has their proposer."""
    return [feature for feature in unsupported_features(vllm_config) if feature != "speculative method 'ngram'"]
