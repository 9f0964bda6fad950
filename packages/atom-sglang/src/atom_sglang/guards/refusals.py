"""Refuses the options that ATOM would not honour. Each is named, before any weight is read."""

from collections.abc import Iterator
from typing import Any

import msgspec
from sglang.srt.environ import envs

from atom_core.errors import UnsupportedError
from atom_core.hosting import patching, releases
from atom_core.hosting.audio import NO_LORA_WITH_AUDIO
from atom_core.hosting.refusals import cache_dtype_refusal, flags, refuse_all, refuse_unclassified, unsupported
from atom_sglang import compat
from atom_sglang.guards import connectors, options


def check(server_args: Any, on_gpu: bool = False) -> None:
    """Refuse all that is unsupported in the record of what the user gave, at once."""
    given = _given(server_args)
    refused = [
        feature.refusal(flags([name])) for feature in options.FEATURES for name in feature.names if name in given
    ]
    for name, choices in options.CHOICES.items():
        if name in given and given[name] not in choices:
            allowed = " or ".join(map(str, choices))
            refused.append(unsupported(f"{flags([name])} {given[name]}", f"Leave it out, or give {allowed}."))
    refused += _of_the_server(server_args)
    refused += connectors.of_the_server(server_args, given, on_gpu)
    refuse_all(refused, separator="\n")
    refuse_unclassified(given, options.CLASSIFIED)


def _given(server_args: Any) -> dict[str, Any]:
    """The options that differ from their defaults. To turn off what has no default asks for nothing."""
    defaults = msgspec.structs.asdict(type(server_args)(model_path=server_args.model_path))
    return {
        name: value
        for name, default in defaults.items()
        if not name.startswith("_") and (value := getattr(server_args, name)) != default and (value or default)
    }


def _of_the_server(server_args: Any) -> Iterator[str]:
    if compat.replicas(server_args) > 1:
        yield unsupported("whole replicas (--dp-size)", "Use --attn-dp-size.")
    for variable in ("SGLANG_RUST_SERVER", "SGLANG_GRPC_PORT"):
        if hasattr(envs, variable) and getattr(envs, variable).get():
            yield f"ATOM can check only the requests of SGLang's Python server. Unset {variable}."
    if server_args.tokenizer_worker_num > 1:
        workers_load_plugins = patching.exists("sglang.srt.entrypoints.http_server:load_plugins")
        if releases.SGLANG.is_newer or not workers_load_plugins:
            yield "ATOM cannot check several tokenizer workers in this SGLang. Leave out --tokenizer-worker-num."


def check_model(args: Any, model_config: Any) -> None:
    """Refuse options that do not suit this model."""
    if model_config.atom_has_state and args.page_size != 1 and not args.disable_radix_cache:
        raise UnsupportedError(
            "With recurrent layers, ATOM supports the radix cache only at --page-size 1. "
            "Give that, or --disable-radix-cache."
        )
    if model_config.atom_audio_window:
        _check_audio_model(args)
    if args.page_size % model_config.atom_page_unit:
        raise UnsupportedError(
            f"ATOM needs a multiple of {model_config.atom_page_unit} as this model's --page-size. Leave it out."
        )
    remedy = "Leave out --kv-cache-dtype, or give fp8_e4m3."
    if refusal := cache_dtype_refusal(args.kv_cache_dtype, model_config.dtype, remedy):
        raise UnsupportedError(refusal)


def _check_audio_model(args: Any) -> None:
    if args.enable_lora or args.lora_paths:
        raise UnsupportedError(NO_LORA_WITH_AUDIO)
    if args.page_size != 1 or args.language_model_only or args.skip_tokenizer_init:
        raise UnsupportedError(
            "ATOM does not support --page-size, --language-model-only or --skip-tokenizer-init "
            "for a model that takes audio. Leave them out."
        )
    if releases.SGLANG.is_newer:
        raise UnsupportedError(
            "ATOM cannot check a model that takes audio on an untested release of SGLang. "
            "Install the tested release, or serve it with atom-vllm."
        )
