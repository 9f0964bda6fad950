"""What the layers of one model share."""

from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn

from atom_core.errors import UnsupportedError
from atom_core.kernels import features
from atom_core.kernels.features import Feature
from atom_core.kernels.interface import Kernels
from atom_core.kernels.matrix import Matrix
from atom_core.layers.buffers import Buffers
from atom_core.parallel.groups import Groups, TokenBounds
from atom_core.runtime.lora import Lora

Task = Literal["generate", "embed", "classify", "token_classify"]
Speculation = Literal["head", "host"] | None
"""Where draft tokens come from: the model's MTP head, the host, or nowhere."""


@dataclass(eq=False)
class Context:
    """A model's kernels, ranks and activation memory. Every layer is built with it."""

    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    max_tokens: int
    """The most in one step."""
    groups: Groups
    images: bool
    """Whether the model has its vision encoder."""
    speculation: Speculation
    cache_dtype: torch.dtype
    """Of keys, values and dense latents: `dtype`, or FP8."""
    context_length: int = 0
    """The longest request that the host admits, or 0 to leave that to the model."""
    task: Task = "generate"
    num_new_tokens: int = field(default=0, init=False)
    """The last ones of the vocabulary, which only LoRA adapters have and the checkpoint lacks."""
    buffers: Buffers = field(init=False)
    joined: dict[tuple[nn.Module, ...], Matrix] = field(default_factory=dict, init=False)
    """The one matrix of linear layers that were sharded together."""
    bounds: TokenBounds | None = field(default=None, init=False)
    """Set for the length of one forward pass, in a model that exchanges tokens."""
    loras: tuple[Lora, ...] = field(default=(), init=False)
    """Those of the current step. `buffers.token_loras` has each token's index among them, or -1."""
    only_ops_follow: bool = field(default=False, init=False)
    """Set inside the stack of layers, where nothing but the kernels reads a sum, so that it may wait for its norm."""
    needs: dict[Feature, str] = field(default_factory=dict, init=False)
    """What the layers have asked of the kernels."""

    def __post_init__(self) -> None:
        self.buffers = Buffers(self.max_tokens, self.dtype, self.device)

    def require(self, feature: Feature, user: str) -> None:
        """Called by a layer that only some back ends can run. `user` names it in the refusal."""
        features.require(self.kernels.features, {feature: user})
        self.needs[feature] = user

    def require_one_stage(self, feature: str) -> None:
        """Called by a model whose layers pass on more than the residual."""
        if self.groups.pp.size > 1:
            raise UnsupportedError(f"ATOM does not support {feature} under PP. Use TP instead.")

    def sum_over_tp(self, partial: Tensor) -> Tensor:
        """All-reduces in place."""
        tp = self.groups.tp
        if tp.channel:
            self.kernels.all_reduce(partial, tp.channel)
        elif tp.sum_and_norm and self.only_ops_follow:
            self.kernels.sum_before_next_op(partial, tp.all_reduce, tp.sum_and_norm)
        elif tp.size > 1:
            self.kernels.call(lambda: tp.all_reduce(partial))
        return partial


def declare_weight(*shape: int) -> nn.Parameter:
    """A parameter with no memory. The load plan replaces it with the stored tensor, in its stored type."""
    return nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)
