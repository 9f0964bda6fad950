"""Which connectors ATOM takes, and what it fills into their settings."""

import copy
import os
import socket
from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from typing import Any

import psutil
from vllm import envs

from atom_core import machine
from atom_core.errors import UnsupportedError
from atom_core.hosting import patching, prompt_cache
from atom_core.hosting.cache_identity import cache_identity, digest_of, package_digest
from atom_core.hosting.refusals import refuse_all, unsupported
from atom_core.models.base.language_model import LanguageModel
from atom_vllm import compat
from atom_vllm.translation import checkpoint

DISK = "OffloadingConnector"
NIXL = "NixlConnector"
FS_BACKEND = "atom"
_SPEC = "FSOffloadingSpec"
_IDENTITY = "atom_cache_identity"
_LEAVE_OUT = "Start without --kv-transfer-config."
# Of kv_connector_extra_config.
_KEYS = {
    DISK: {"spec_name", "root_dir", "max_bytes"},
    NIXL: {"kv_lease_duration", "engine_ttl", "num_threads", "ucx_backend_params"},
}
# Older releases reach a disk only through a GPU, and read a prefill server's pages even after it has reused them.
_NEEDED = {
    DISK: "vllm.v1.kv_offload.fs.factory:FSWorkerFactory.register_backend",
    NIXL: "vllm.distributed.kv_transfer.kv_connector.v1.nixl.base_worker:"
    "NixlBaseConnectorWorker._get_lease_lapsed_recvs",
}


def connector_of(vllm_config: Any) -> str | None:
    """The name of the engine's connector, if it has one."""
    name: str | None = compat.option(vllm_config, "kv_transfer_config.kv_connector")
    return name


def identity_of(vllm_config: Any) -> dict[str, str]:
    """What `take_over` has noted."""
    identity: dict[str, str] = getattr(vllm_config.kv_transfer_config, _IDENTITY)
    return identity


def _new_connector(vllm_config: Any) -> str | None:
    """vLLM checks a config again in its engine, by when it may have changed the size of a page."""
    return None if hasattr(vllm_config.kv_transfer_config, _IDENTITY) else connector_of(vllm_config)


def refusals(vllm_config: Any) -> Iterator[str]:
    """Those that need no model."""
    name = _new_connector(vllm_config)
    if name is None:
        return
    if vllm_config.device_config.device_type != "cpu":
        yield unsupported("KV connectors on a GPU", _LEAVE_OUT)
    elif name not in _KEYS or vllm_config.kv_transfer_config.kv_connector_module_path:
        yield unsupported(
            f"the KV connector {name}",
            f"Use vLLM's {DISK} for a prompt cache on disk, or its {NIXL} for separate prefill and decode.",
        )
    elif not patching.exists(_NEEDED[name]):
        yield unsupported(f"{name} in this release of vLLM", "Upgrade to vLLM 0.36.")
    elif name == NIXL and not find_spec("nixl"):
        yield f"ATOM needs NIXL for {NIXL}. Install atom-vllm with its extra nixl."
    else:
        yield from _of_settings(name, vllm_config.kv_transfer_config)
        yield from _of_engine(vllm_config)


def _of_settings(name: str, transfer: Any) -> Iterator[str]:
    extra = transfer.kv_connector_extra_config
    switches = [key for key in ("enable_kv_checksum", "enable_permute_local_kv") if getattr(transfer, key)]
    if others := [*switches, *sorted(set(extra) - _KEYS[name])]:
        yield unsupported(f"{name} with {', '.join(others)}", "Leave that out of --kv-transfer-config.")
    if transfer.kv_buffer_device != "cpu":
        yield unsupported(f"the kv_buffer_device {transfer.kv_buffer_device}", "Leave it out.")
    if name != DISK:
        return
    if extra.get("spec_name") != _SPEC:
        yield unsupported(
            "offloading to memory, where its cache already is", f'For a disk, give "spec_name": "{_SPEC}".'
        )
    max_bytes = extra.get("max_bytes", 1)
    if type(max_bytes) is not int or max_bytes < 1:
        yield f"ATOM needs max_bytes to be a whole number of at least 1, and not {max_bytes!r}."
    if not isinstance(extra.get("root_dir", ""), str):
        yield f"ATOM needs root_dir to be a path, and not {extra['root_dir']!r}."


def _of_engine(vllm_config: Any) -> Iterator[str]:
    parallel = vllm_config.parallel_config
    if parallel.world_size_across_dp > parallel.tensor_parallel_size or parallel.nnodes > 1:
        yield unsupported("a KV connector with PP, PCP, DP or several nodes", "Use --tensor-parallel-size alone.")
    speculation = checkpoint.speculation_of(vllm_config)
    if speculation and speculation.method != "ngram":
        yield unsupported(
            f"a KV connector with speculation by {speculation.method}, whose own caches it would not carry",
            "Speculate by ngram, or not at all.",
        )
    is_sha256 = vllm_config.cache_config.prefix_caching_hash_algo.startswith("sha256")
    if connector_of(vllm_config) == DISK and not is_sha256:
        yield unsupported(
            "a prompt cache on disk with hashes that may collide", "Leave out --prefix-caching-hash-algo."
        )


def _of_model(core: LanguageModel) -> Iterator[str]:
    if core.context.task != "generate" or core.audio_encoder:
        yield unsupported("a KV connector for a model that embeds, classifies or transcribes", _LEAVE_OUT)
    if core.length_rule:
        yield unsupported(
            "a KV connector for a RoPE that changes with a request's length",
            f"Give a --max-model-len of at most {core.length_rule.original}.",
        )


def take_over(vllm_config: Any) -> None:
    """After the checkpoint has been checked: notes the identity of the cache, and completes the settings."""
    name = _new_connector(vllm_config)
    if name is None:
        return
    core = checkpoint.planned(vllm_config)
    refuse_all(list(_of_model(core)), separator=" ")
    identity = _identity(vllm_config, core)
    # A copy, since the user may give the same object to another engine.
    transfer = vllm_config.kv_transfer_config = copy.copy(vllm_config.kv_transfer_config)
    setattr(transfer, _IDENTITY, identity)
    given = transfer.kv_connector_extra_config
    if name == DISK:
        transfer.kv_connector_extra_config = _for_disk(given, digest_of(identity))
        transfer.kv_load_failure_policy = "recompute"
    else:
        transfer.kv_connector_extra_config = _for_nixl(given)


def _identity(vllm_config: Any, core: LanguageModel) -> dict[str, str]:
    """It leaves out --mm-processor-kwargs, since an image is named by its pixels after processing."""
    cache = vllm_config.cache_config
    has_state = any(spec.kind == "state" for spec in core.cache_specs.values())
    return cache_identity(
        checkpoint.source_of(vllm_config.model_config, vllm_config.load_config),
        core,
        release=machine.version_of("vllm"),
        plugin=package_digest("atom_vllm"),
        pages=[
            cache.block_size,
            envs.VLLM_KV_CACHE_LAYOUT,
            bool(vllm_config.scheduler_config.disable_hybrid_kv_cache_manager),
        ],
        state=[cache.enable_prefix_caching, cache.mamba_block_size] if has_state else None,
    )


def _for_disk(given: Mapping[str, Any], digest: str) -> dict[str, Any]:
    root = given.get("root_dir") or prompt_cache.default_root()
    folder = prompt_cache.private_folder(root, digest)
    prompt_cache.check_folder(folder)
    return {
        "spec_name": _SPEC,
        "fs_backend": FS_BACKEND,
        "root_dir": str(folder),
        "max_bytes": given.get("max_bytes", prompt_cache.DEFAULT_MAX_BYTES),
        "fs_index_size": 1,  # files may go at any time, so vLLM must look for them and not remember them
    }


def _for_nixl(given: Mapping[str, Any]) -> dict[str, Any]:
    # vLLM's own check wants the same path of the model on both sides. ATOM compares identities with each request.
    settings = {"enforce_handshake_compat": False, "num_threads": 0, **given}
    interface = _interface_of(envs.VLLM_NIXL_SIDE_CHANNEL_HOST)
    if not os.environ.get("UCX_NET_DEVICES"):  # UCX would listen on every interface
        params = settings["ucx_backend_params"] = dict(given.get("ucx_backend_params", {}))
        params["engine_config"] = f"NET_DEVICES={interface},{params.get('engine_config', '')}".rstrip(",")
    return settings


def _interface_of(host: str) -> str:
    try:
        addresses = {address[0] for *_, address in socket.getaddrinfo(host, None)}
    except OSError:
        addresses = set()
    for interface, own in psutil.net_if_addrs().items():
        if addresses.intersection(one.address for one in own):
            return interface
    raise UnsupportedError(
        f"ATOM finds no network interface with the address {host}. "
        "Set VLLM_NIXL_SIDE_CHANNEL_HOST to the one address at which the other server reaches this one."
    )
