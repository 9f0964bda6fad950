"""Which host drives this process, and what that host supplies. Models are built through it."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, get_args

from atom_core import registry
from atom_core.errors import NO_HEAD_REMEDY, UnsupportedError, cannot_load

if TYPE_CHECKING:
    import torch

    from atom_core.checkpoint.config import Config
    from atom_core.kernels.arguments import LentAttention
    from atom_core.layers.context import Speculation, Task
    from atom_core.models.base.language_model import LanguageModel
    from atom_core.parallel.groups import Groups

Host = Literal["standalone", "vllm", "sglang", "omni"]


@dataclass(frozen=True)
class Backbone:
    """A host, with the device, the ranks and the limits that it gives a model."""

    host: Host = "standalone"
    device: str | None = "cpu"
    """None builds a model that can only be planned, and touches no device."""
    max_tokens: int = 2048
    """The most tokens in one step."""
    groups: "Groups | None" = None
    """None means one rank."""
    images: bool = True
    """Whether to build a model's vision encoder."""
    speculation: "Speculation" = None
    """Where draft tokens come from, if steps verify any."""
    max_requests: int = 1
    max_context: int = 1
    """A host that captures graphs must give both."""
    fp8_cache: bool = False
    context_length: int = 0
    """The longest request that the host admits, without any padding. 0 keeps a RoPE to its original context."""
    pools: bool = False
    """Whether the host wants hidden states to pool, from a decoder that could also generate."""
    on_transformers: bool = False
    """Uses the Transformers back end even for an architecture that has a row."""
    captures_prompts: bool = False
    """Whether a graph of the host's may serve any mix of prompts and decodes."""
    lent_attention: "LentAttention | None" = None

    def __post_init__(self) -> None:
        if self.host not in get_args(Host):
            raise ValueError(f"Unknown backbone {self.host!r}. Use one of: {', '.join(get_args(Host))}.")

    def build(
        self, config: "Config", dtype: "torch.dtype", row: registry.Architecture | None = None
    ) -> "LanguageModel":
        """The model with its weights on the meta device, ready for a load plan. Its config names the usual `row`."""
        import torch

        from atom_core.checkpoint.transformers_classes import find_row, transformers_row
        from atom_core.kernels.arguments import Capacity
        from atom_core.kernels.choice import backend_names, choose_kernels
        from atom_core.kernels.reference.backend import ReferenceKernels
        from atom_core.layers.context import Context
        from atom_core.parallel import amd, shared_memory
        from atom_core.parallel.groups import Groups
        from atom_core.runtime.cache import FP8

        row = row or (transformers_row if self.on_transformers else find_row)(config)
        if self.speculation == "head" and registry.Capability.DRAFT_HEAD not in row.capabilities:
            raise cannot_load(f"{row.name} has no MTP head to draft with", NO_HEAD_REMEDY)
        device = torch.device(self.device or "cpu")
        groups = self.groups or Groups()
        capacity = Capacity(self.max_tokens, self.max_requests, self.max_context, self.captures_prompts)
        kernels = choose_kernels(device, dtype, capacity, self.lent_attention) if self.device else ReferenceKernels()
        if "aiter" in backend_names(kernels):
            groups = amd.with_aiter(groups, device)
        if self.device and device.type == "cpu":
            groups = shared_memory.with_channel(groups, kernels.channel_bytes(groups.tp.size))
        images = self.images and not self.pools and registry.Capability.MULTIMODAL in row.capabilities
        cache_dtype = FP8 if self.fp8_cache else dtype
        context = Context(
            kernels,
            device,
            dtype,
            self.max_tokens,
            groups,
            images,
            self.speculation,
            cache_dtype,
            self.context_length,
            self._task(row),
        )
        model: LanguageModel = row.load()(config, context)
        # Not by its row: some checkpoints of a hybrid architecture have only attention.
        if context.task != "generate" and any(spec.kind == "state" for spec in model.cache_specs.values()):
            raise _cannot_pool(row)
        if self.fp8_cache and any(spec.dtype != FP8 for spec in model.cache_specs.values() if spec.kind != "state"):
            raise UnsupportedError(
                f"ATOM has no 8-bit cache for the sparse attention of {row.name}. Leave out --kv-cache-dtype."
            )
        return model.eval()

    def _task(self, row: registry.Architecture) -> "Task":
        if not (self.pools or row.only_pools):
            return "generate"
        if registry.Capability.AUDIO in row.capabilities:
            raise _cannot_pool(row)
        if registry.Capability.TOKEN_CLASSIFIER in row.capabilities:
            return "token_classify"
        return "classify" if registry.Capability.CLASSIFIER in row.capabilities else "embed"


def _cannot_pool(row: registry.Architecture) -> UnsupportedError:
    return UnsupportedError(f"ATOM does not pool the hidden states of {row.name}. It only generates with that.")


_selected: Backbone | None = None
# Freeing a parent's process groups in a forked child would wait for threads that the child does not have.
_inherited: list[Backbone | None] = []
os.register_at_fork(after_in_child=lambda: _inherited.append(_selected))


def current() -> Backbone:
    """The selected backbone, or else the standalone one."""
    return _selected or Backbone()


def select(backbone: Backbone) -> Backbone:
    """Record the host. Call this when it really builds a model, never when a plugin is merely discovered."""
    global _selected
    if (
        _selected is not None
        and _selected.host != backbone.host
        and (_selected.host, backbone.host) != ("vllm", "omni")
    ):
        raise RuntimeError(
            f"Cannot select the {backbone.host} backbone: this process is already driven by {_selected.host}."
        )
    _selected = backbone
    return backbone
