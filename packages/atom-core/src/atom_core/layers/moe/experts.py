"""One layer's routed experts."""

from collections.abc import Iterable

from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.experts import ExpertLayout, LazyExpert, claim_experts
from atom_core.checkpoint.lazy import LazyMatrix, LazyShard
from atom_core.checkpoint.paging import PagedLayer, PagedModule
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.kernels.features import Feature
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.layers.context import Context, declare_weight
from atom_core.parallel.exchange import expert_map


class Experts(SelfLoading, PagedModule):
    """The experts' weights, declared as two stacks. A rank keeps some experts, and some channels of each."""

    weight_bytes: int

    def __init__(self, context: Context, layout: ExpertLayout, activation: Activation) -> None:
        super().__init__()
        num_experts = layout.num_experts
        self.context = context
        self.layout = layout
        self.activation = activation
        self.num_experts = num_experts
        self.local_experts = context.groups.expert_ep.share(num_experts, "experts")
        self.columns = context.groups.expert_tp.channel_share(layout.intermediate_size, "channels of each expert")
        self.local_fraction = len(self.local_experts) * len(self.columns) / (num_experts * layout.intermediate_size)
        if not layout.has_gate:
            context.require(Feature.SQUARED_RELU, "experts with no gate")
        self.gate_up_proj = declare_weight(num_experts, *layout.gate_up_shape)
        self.down_proj = declare_weight(num_experts, *layout.down_shape)
        self.gate_up_proj_bias = declare_weight(num_experts, 2 * layout.intermediate_size) if layout.gpt_oss else None
        self.down_proj_bias = declare_weight(num_experts, layout.hidden_size) if layout.gpt_oss else None
        self._stored: list[LazyExpert] | None = None

    def claim(self, claims: Claims, path: str) -> Binder:
        bind_experts = claim_experts(claims, path, self.layout)

        def bind(fetch: Fetch) -> None:
            self._stored = bind_experts(fetch)

        return bind

    def expert_shards(self) -> dict[int, list[LazyShard]]:
        experts = self._stored or self._declared_experts()
        return {index: self._shards_of(experts[index]) for index in self.local_experts}

    def keep(self, experts: Iterable[list[Matrix]], weight_bytes: int, pages: PagedLayer | None) -> None:
        shards = [Expert(inputs[0], inputs[-1], down) for *inputs, down in experts]
        self.weight_bytes = weight_bytes
        self._pages = pages
        groups = self.context.groups
        may_exchange = groups.ep.size > groups.tp.size or groups.exchange is not None
        local_index_by_id = expert_map(self.local_experts, self.num_experts, self.context.device, padded=may_exchange)
        self._table = self.context.kernels.expert_table(shards, local_index_by_id, self.activation)
        del self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias, self._stored

    def table_for(self, topk_ids: Tensor) -> ExpertTable:
        """What the `moe` op takes, if it comes next and reads these experts. Any that are paged out are paged in."""
        if pages := self._pages:
            self.context.kernels.call(lambda: pages.page_in(topk_ids))
        return self._table

    def _shards_of(self, expert: LazyExpert) -> list[LazyShard]:
        start = self.columns.start
        stop = self.columns.stop
        hidden = range(self.layout.hidden_size)
        inputs = (expert.gate, expert.up) if self.layout.has_gate else (expert.up,)
        return [*(LazyShard(one.rows(start, stop), hidden) for one in inputs), LazyShard(expert.down, self.columns)]

    def _declared_experts(self) -> list[LazyExpert]:
        """With no checkpoint, for random weights."""
        gate_ups = _unstack(self.gate_up_proj, self.gate_up_proj_bias)
        downs = _unstack(self.down_proj, self.down_proj_bias)
        return self.layout.split(gate_ups, downs)


def _unstack(weights: Tensor, biases: Tensor | None) -> list[LazyMatrix]:
    return [LazyMatrix.of(Matrix(weights[i], None if biases is None else biases[i])) for i in range(len(weights))]
