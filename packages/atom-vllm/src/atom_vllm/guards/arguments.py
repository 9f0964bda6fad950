"""Lets the core see a checkpoint's config, and the user's arguments, before vLLM acts on them."""

import copy
import functools
from typing import Any

from atom_core.hosting.source import Source
from atom_vllm import compat
from atom_vllm.guards import refusals
from atom_vllm.translation import checkpoint


def screen_config(
    get_config: Any, model: str, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    """The core must see config.json before vLLM does, and no platform hook runs that early."""
    source, read, read_plain = _readers(get_config, model, trust_remote_code, revision, *args, **kwargs)
    return source.screen_config(read, read_plain)


def note_config(
    get_config: Any, model: str, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
) -> Any:
    """On a GPU, where vLLM's own model may yet serve."""
    source, read, read_plain = _readers(get_config, model, trust_remote_code, revision, *args, **kwargs)
    return source.note_config(read, read_plain)


def _readers(
    get_config: Any, model: str, trust_remote_code: bool, revision: str | None = None, *args: Any, **kwargs: Any
) -> tuple[Any, Any, Any]:
    """The checkpoint, a function that reads its config, and one that reads it without overrides if there are any."""
    read = functools.partial(get_config, model, trust_remote_code, revision, *args, **kwargs)
    no_overrides = {name: None for name in ("hf_overrides_kw", "hf_overrides_fn") if kwargs.get(name)}
    read_plain = functools.partial(read, **no_overrides) if no_overrides else None
    return Source(model, revision, token=kwargs.get("token")), read, read_plain


def screen_arguments(create: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the making of the config."""
    refusals.check_arguments(arguments)
    checkpoint.note_step_size(arguments)
    checkpoint.note_implementation(arguments)
    # vLLM's search for a draft model parses config.json, whatever its size, before `get_config` is called.
    Source(arguments.model, arguments.revision, token=arguments.hf_token).stored_config()
    return create(arguments, *args, **kwargs)


def screen_speculation(create: Any, args: Any, target_model_config: Any, *others: Any, **kwargs: Any) -> Any:
    """vLLM would first fetch a draft model, or stumble over a checkpoint that has no head."""
    flags = {"method": "spec_method", "model": "spec_model", "num_speculative_tokens": "spec_tokens"}
    options = {key: value for key, flag in flags.items() if (value := compat.option(args, flag)) is not None}
    options |= {key.replace("-", "_"): value for key, value in (args.speculative_config or {}).items()}
    if not options:
        return create(args, target_model_config, *others, **kwargs)
    refusals.check_speculation(options)
    if options.get("method") == "mtp":
        checkpoint.check_head(target_model_config)
    if options.get("model"):
        # vLLM would load the draft with its own code. For n-grams it only schedules what a proposer gives it.
        checkpoint.note_draft(args, options)
        args = copy.copy(args)
        args.spec_method = args.spec_model = args.spec_tokens = None
        args.speculative_config = {"method": "ngram", "num_speculative_tokens": options["num_speculative_tokens"]}
    return create(args, target_model_config, *others, **kwargs)


def allow_ngrams(unsupported_features: Any, vllm_config: Any) -> list[str]:
    """Older releases would switch to their V1 model runner, which alone has their proposer."""
    return [feature for feature in unsupported_features(vllm_config) if feature != "speculative method 'ngram'"]
