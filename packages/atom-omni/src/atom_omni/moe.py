"""The core's fused MoE and token exchange for a diffusion transformer, and the three hooks around them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import parallel_state

from atom_core.kernels.moe import Activation, Expert, ExpertTable, Routing
from atom_core.parallel.choice import choose_exchange
from atom_core.parallel.exchange import Routed, expert_map
from atom_core.parallel.groups import Group, Groups, TokenBounds
from atom_omni.kernels import kernels_on


@dataclass
class _State:
    """Omni's hooks carry no context of their own, and its forward context does not open vLLM's."""

    made_from: object = None
    groups: Groups | None = None
    bounds: TokenBounds | None = None


_state = _State()


def prepare() -> Groups:
    """With expert parallelism omni has already made vLLM's PCP of its SP, and vLLM's DP of its CFG x DP."""
    state = parallel_state
    if _state.groups is None or _state.made_from is not state._TP:
        tp = Group.of(state._TP)
        if state._EP is None:
            groups = Groups(tp=tp, ep=tp)
        else:
            dp = Group.of(state._DP)
            pcp = Group.of(state._PCP)
            ep = Group.of(state._EP)
            groups = Groups(tp=tp, dp=dp, pcp=pcp, ep=ep, expert_shards=ep.size)
        _state.made_from = state._TP
        _state.groups = groups
        _state.bounds = None
    return _state.groups


def pre_forward(module: object, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    """Agrees the token bounds at the first MoE layer of a forward pass."""
    if _state.bounds is None:
        hidden = kwargs["hidden_states"] if "hidden_states" in kwargs else args[0]
        _state.bounds = prepare().token_bounds(hidden.shape[:-1].numel())


def reset(*hook_arguments: object) -> None:
    """Forget the token bounds, so that the next MoE layer agrees them again."""
    _state.bounds = None


class FusedExperts:
    """Of one layer. The weights stay the host's."""

    def __init__(self, groups: Groups, num_experts: int, top_k: int, routing: Routing, device: torch.device) -> None:
        self.local_experts = groups.expert_ep.share(num_experts, "experts")
        self._groups = groups
        self._num_experts = num_experts
        self._top_k = top_k
        self._routing = routing
        self._exchange = choose_exchange(groups, device, num_experts, top_k)
        self._table: ExpertTable | None = None
        self._addresses: list[int] = []

    def __call__(self, x: Tensor, logits: Tensor, experts: Sequence[Expert], shared: Tensor | None) -> Tensor:
        """`experts` are this rank's, and `shared` is its term of the shared experts' sum over TP."""
        kernels = kernels_on(x.device, x.dtype)
        table = self._table_of(experts, x)
        ids = x.new_empty(len(x), self._top_k, dtype=torch.int32)
        tokens = Routed(x, ids, torch.empty_like(ids, dtype=torch.float32))
        kernels.route(ids, tokens.weights, logits.float(), None, self._routing)
        out = torch.zeros_like(x) if shared is None else shared
        if self._exchange is None:
            kernels.moe(out, *tokens, table, Activation(), out)
        else:
            assert _state.bounds
            self._exchange.add_experts(
                out, tokens, _state.bounds, lambda results, arrived: kernels.moe(results, *arrived, table, Activation())
            )
        self._groups.tp.all_reduce(out)
        return out

    def _table_of(self, experts: Sequence[Expert], x: Tensor) -> ExpertTable:
        """Made again whenever offloading has moved the weights."""
        addresses = [matrix.weight.data_ptr() for expert in experts for matrix in expert]
        if self._table is None or self._addresses != addresses:
            local_ids = expert_map(self.local_experts, self._num_experts, x.device)
            self._table = kernels_on(x.device, x.dtype).expert_table(experts, local_ids)
            self._addresses = addresses
        return self._table
