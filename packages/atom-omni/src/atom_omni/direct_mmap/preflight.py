"""Proves from the headers that every tensor can be mapped, or tells omni why to use its ordinary loader."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm_omni.diffusion.model_loader import host_weight_plan as omni
from vllm_omni.diffusion.offloader.offload_plan import get_offload_plan

from atom_core.checkpoint.claims import Claims
from atom_core.checkpoint.formats.weight_format import WeightFormat
from atom_core.checkpoint.safetensors import StoredTensor, read_headers
from atom_core.errors import CheckpointError
from atom_omni.direct_mmap import Adapter, Policy, adapters
from atom_omni.log import logger

_CHANGES_WEIGHTS = {
    "use_hsdp": "HSDP",
    "online_quantization": "online quantization",
    "has_distilled_lora": "a distilled LoRA",
}


def plan(omnis_own: Callable[..., Any], pipeline: nn.Module, *args: Any, **options: Any) -> Any:
    """Wraps omni's planning of a direct mmap."""
    if (adapter := adapters.find(pipeline)) is None:
        return omnis_own(pipeline, *args, **options)
    try:
        if options["tensor_parallel_size"] != 1:
            raise CheckpointError(f"TP {options['tensor_parallel_size']} divides the weights.")
        for option, feature in _CHANGES_WEIGHTS.items():
            if options[option]:
                raise CheckpointError(f"The weights are changed by {feature}.")
        transformers = dict(options["dit_modules"])
        prefixes = _outermost({f"{name}." for name in transformers})
        stored = _stored(pipeline, options["sources"], prefixes)
        bindings = _bind(pipeline, adapter, prefixes, _staged(pipeline, transformers), stored)
    except CheckpointError as reason:
        return omni.HostWeightPlanResult(None, str(reason))  # which omni logs
    logger.info("ATOM maps %d tensors straight from the checkpoint.", len(bindings))
    return omni.HostWeightPlanResult(omni.HostWeightPlan("checkpoint_mmap", bindings, prefixes))


def _outermost(prefixes: set[str]) -> frozenset[str]:
    """Cosmos3 also lists the language model inside its transformer, and one folder holds both."""
    return frozenset(prefix for prefix in prefixes if not prefix.startswith(tuple(prefixes - {prefix})))


def _staged(pipeline: nn.Module, transformers: dict[str, nn.Module]) -> tuple[str, ...]:
    """The prefixes of the blocks that omni offloads."""
    nested = [*map(".".join, getattr(get_offload_plan(pipeline), "offload_submodules", {}).items())]
    return tuple(
        f"{path}.{stack}."
        for path, transformer in transformers.items()
        for stack in (*getattr(transformer, "_layerwise_offload_blocks_attrs", ()), *nested)
    )


def _stored(pipeline: nn.Module, sources: Sequence[Any], prefixes: frozenset[str]) -> dict[str, StoredTensor]:
    """By runtime name."""
    if absent := prefixes - {source.prefix for source in sources}:
        raise CheckpointError(f"No folder holds only the weights of {', '.join(sorted(absent))}")
    rename = getattr(type(pipeline), "_remap_ckpt_key", lambda name: name)
    stored: dict[str, StoredTensor] = {}
    for source in (source for source in sources if source.prefix in prefixes):
        folder = Path(omni._resolve_source_root(source))
        stem = "diffusion_pytorch_model" if any(folder.glob("diffusion_pytorch_model*.safetensors")) else "model"
        for key, tensor in read_headers(folder, f"{stem}.safetensors").items():
            if (name := rename(source.prefix + key)) and stored.setdefault(name, tensor) is not tensor:
                raise CheckpointError(f"{name} is stored twice, as {stored[name].name} and as {key}.")
    return stored


def _bind(
    pipeline: nn.Module,
    adapter: Adapter,
    prefixes: frozenset[str],
    staged: tuple[str, ...],
    stored: dict[str, StoredTensor],
) -> dict[str, Any]:
    claims = Claims(stored, WeightFormat())
    bindings = {}
    for prefix in sorted(prefixes):
        for name, tensor in pipeline.get_submodule(prefix[:-1]).state_dict(prefix=prefix, keep_vars=True).items():
            policy = adapter.policy(pipeline, name, tensor) or Policy()
            if hasattr(tensor, "weight_loader") and not policy.bypass_loader:
                claims.report("Tensors that need their own loader", name)
            if policy.transform and not name.startswith(staged):
                claims.report("Tensors that omni would not transform, being outside its offloaded blocks", name)
            if name in stored:
                bindings[name] = omni.TensorBinding(stored[name].name, str(stored[name].file), policy.transform)
                if policy.transform:
                    stored[name] = _transformed(stored[name], policy.transform)
            claims.take(name, [tensor.dtype], tuple(tensor.shape))
    if problems := claims.problems():
        raise CheckpointError(problems)
    return bindings


def _transformed(stored: StoredTensor, transform: Callable[[Tensor], Tensor]) -> StoredTensor:
    try:
        result = transform(torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
    except (RuntimeError, ValueError) as error:
        raise CheckpointError(f"The transform of {stored.name} fails on its header: {error}") from error
    return replace(stored, shape=tuple(result.shape), dtype=result.dtype)
