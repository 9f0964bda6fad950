"""The seam of HunyuanImage-3, and of any other model that builds omni's `FusedMoE`."""

from typing import Any

from torch import Tensor
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

from atom_core.checkpoint.sharding import Materializer
from atom_core.errors import UnsupportedError
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Expert, Routing
from atom_omni import moe
from atom_omni.linear import released

_OF_THE_RUNNER = ("gate", "shared_expert_gate", "routed_input_transform", "routed_output_transform")
_OF_THE_EXPERTS = (
    "use_grouped_topk",
    "custom_routing_function",
    "e_score_correction_bias",
    "swiglu_limit",
    "apply_router_weight_on_input",
)


def prepare() -> None:
    """Have vLLM build ATOM's runner for every fused MoE layer from now on."""
    moe.prepare()
    if "MoERunner" not in op_registry_oot:
        PluggableLayer.register_oot(AtomMoERunner, name="MoERunner")


class AtomMoERunner(MoERunner):
    """vLLM's loaders still fill the weights. Its own dispatch would leave out the gather across SP."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.moe_config
        layer = self.routed_experts
        groups = moe.prepare()
        routing = Routing(
            layer.scoring_func, layer.renormalize, self.routed_scaling_factor * layer.routed_scaling_factor
        )
        self._fused = moe.FusedExperts(
            groups, config.num_experts, config.experts_per_token, routing, layer.w2_weight.device
        )

        self._quantized: list[Expert] | None = None

        refused = [name for name in _OF_THE_RUNNER if getattr(self, name) is not None]
        refused += [
            name for name in _OF_THE_EXPERTS if getattr(layer, name) is not None and getattr(layer, name) is not False
        ]
        if not isinstance(layer.quant_method, UnquantizedFusedMoEMethod) or config.has_bias:
            refused.append("quantized or biased experts")
        if config.activation.value != "silu":
            refused.append(f"the activation {config.activation.value}")
        if config.tp_size != groups.expert_tp.size:
            refused.append("DP without --enable-expert-parallel")
        if layer.expert_map is not None:
            placed_here = (layer.expert_map >= 0).nonzero()[:, 0].tolist()
            if placed_here != list(self._fused.local_experts):
                refused.append("any placement of experts but linear")
        if refused:
            raise UnsupportedError(
                f"ATOM's diffusion MoE does not support {'; '.join(refused)}. "
                "Start without that, or use omni's own MoE on a GPU by setting ATOM_DISABLE_OMNI_PLUGIN=1."
            )
        # For a GPU's own back ends, vLLM would swap or shuffle the weights after loading.
        layer.quant_method.unquantized_backend = UnquantizedMoeBackend.OOT

    def _experts(self) -> list[Expert]:
        stacks = zip(self.routed_experts.w13_weight, self.routed_experts.w2_weight, strict=True)
        return [Expert(*map(Matrix, (*gate_up.chunk(2), down))) for gate_up, down in stacks]

    def atom_quantize(self, materializer: Materializer) -> None:
        layer = self.routed_experts
        self._quantized = [Expert(*map(materializer.matrix, one)) for one in self._experts()]
        layer.w13_weight = released(layer.w13_weight)
        layer.w2_weight = released(layer.w2_weight)

    def forward(self, hidden_states: Tensor, router_logits: Tensor) -> Tensor:
        experts = self._quantized or self._experts()
        shared = None if self._shared_experts is None else self._shared_experts._layer(hidden_states)
        return self._fused(hidden_states, router_logits, experts, shared)
