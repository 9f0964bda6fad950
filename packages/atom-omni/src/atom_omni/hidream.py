"""HiDream has a MoE of its own, which calls none of omni's hooks."""

from typing import Any

from torch import Tensor, nn

from atom_core.kernels.moe import Expert, Routing
from atom_core.parallel.groups import Groups
from atom_omni import moe
from atom_omni.linear import linear, matrices_of

_MODULE = "vllm_omni.diffusion.models.hidream_image.hidream_image_transformer"


class AtomMoE(nn.Module):
    """Takes over the children of omni's module, under their own names."""

    def __init__(self, original: Any, groups: Groups) -> None:
        super().__init__()
        self.gate = original.gate
        self.shared_experts = original.shared_experts
        routing = Routing(renormalize=self.gate.norm_topk_prob)
        self._fused = moe.FusedExperts(groups, len(original.experts), self.gate.top_k, routing, self.gate.weight.device)
        self.experts: Any = nn.ModuleDict({str(i): original.experts[i] for i in self._fused.local_experts})
        for layer in self.experts.modules():
            vars(layer)["atom_takes_lora"] = False  # the fused kernel reads only their weights
        self.register_forward_pre_hook(moe.pre_forward, with_kwargs=True)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.flatten(0, -2)
        experts = [
            Expert(*(matrices_of(part, part.weight)[0] for part in (one.w1, one.w3, one.w2)))
            for one in self.experts.values()
        ]
        routed = self._fused(x, linear(None, x, self.gate.weight, None), experts, None)
        return routed.add_(self.shared_experts(x)).view_as(hidden_states)


def announce_experts(create_config: Any, device: Any, od_config: Any) -> Any:
    """Wraps the making of vLLM's config. Omni makes expert groups only if it finds the count under another name."""
    if num_experts := od_config.tf_model_config.get("num_routed_experts"):
        od_config.tf_model_config.params.setdefault("num_experts", num_experts)
    return create_config(device, od_config)


def adopt(pipeline: nn.Module) -> None:
    """Replace the MoE layers of a loaded pipeline with the core's. Other pipelines stay as they are."""
    for path, module in list(pipeline.named_modules()):
        name = type(module).__name__ if type(module).__module__ == _MODULE else None
        if name == "MOEFeedForwardSwiGLU":
            # Under TP alone each rank has whole experts, and needs no other.
            groups = moe.prepare()
            pipeline.set_submodule(path, AtomMoE(module, groups if groups.expert_shards > 1 else Groups()))
        elif name == "HiDreamImageTransformer2DModel":
            # The text's tokens join the image's between the two stacks, so each has bounds of its own.
            for stack in ("double_stream_blocks", "single_stream_blocks"):
                for first in getattr(module, stack)[:1]:
                    first.register_forward_pre_hook(moe.reset)
