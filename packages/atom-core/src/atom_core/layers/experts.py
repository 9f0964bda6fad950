"""One layer's routed experts, however a checkpoint lays them out."""

from collections.abc import Callable, Sequence

from torch import Tensor

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.keeping import Keeper
from atom_core.checkpoint.matrices import StoredMatrix, claim_matrix, stored_name
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.moe import Activation, Expert, ExpertTable
from atom_core.layers.context import Context, declare_weight
from atom_core.parallel.exchange import expert_map


class Experts(SelfLoading):
    """Stored one by one, or as two stacks with the gate's rows before the up's.

    `gpt_oss_layout` means biases, gate and up in alternate rows, and stacks transposed unless quantized.
    """

    table: ExpertTable

    def __init__(
        self, context: Context, count: int, hidden: int, width: int, activation: Activation, gpt_oss_layout: bool
    ) -> None:
        super().__init__()
        self.context, self.activation = context, activation
        self.count, self.hidden, self.width = count, hidden, width
        self.gpt_oss_layout = gpt_oss_layout
        self.own = context.groups.expert_list.share(count, "experts")
        self.columns = context.groups.expert_width.channel_share(width, "channels of each expert")
        self.share = len(self.own) * len(self.columns) / (count * width)
        self.gate_up_proj = declare_weight(count, 2 * width, hidden)
        self.down_proj = declare_weight(count, hidden, width)
        self.gate_up_proj_bias = declare_weight(count, 2 * width) if gpt_oss_layout else None
        self.down_proj_bias = declare_weight(count, hidden) if gpt_oss_layout else None
        self._stored: list[Expert] | None = None

    def keep(self, keeper: Keeper) -> None:
        experts = self._stored or self._pair_up(
            *(
                [Matrix(stack[i], None if biases is None else biases[i]) for i in range(self.count)]
                for stack, biases in (
                    (self.gate_up_proj, self.gate_up_proj_bias),
                    (self.down_proj, self.down_proj_bias),
                )
            )
        )
        cut = self.columns.start, self.columns.stop
        with keeper.untied():
            own = [
                Expert(*map(keeper.matrix, (gate.rows(*cut), up.rows(*cut), down.inputs(*cut))))
                for gate, up, down in experts[self.own.start : self.own.stop]
            ]
        places = expert_map(self.own, self.count, self.context.device)
        self.table = self.context.kernels.expert_table(own, places, self.activation)
        del self.gate_up_proj, self.down_proj, self.gate_up_proj_bias, self.down_proj_bias, self._stored

    def claim(self, claims: Claims, path: str) -> Binder:
        if stored_name(claims, f"{path}.0.gate_up_proj.weight"):
            load = self._claim_each_fused(claims, path)
        elif (
            self.gpt_oss_layout
            or stored_name(claims, f"{path}.gate_up_proj")
            or stored_name(claims, f"{path}.down_proj")
        ):
            load = self._claim_stacks(claims, path)
        else:
            load = self._claim_each(claims, path)

        def bind(fetch: Fetch) -> None:
            self._stored = load(fetch)

        return bind

    def _claim_stacks(self, claims: Claims, path: str) -> Callable[[Fetch], list[Expert]]:
        gate_up, down = (
            claim_matrix(
                claims, stem, tuple(stack.shape), f"{stem}_bias" if self.gpt_oss_layout else None, self.gpt_oss_layout
            )
            for stem, stack in ((f"{path}.gate_up_proj", self.gate_up_proj), (f"{path}.down_proj", self.down_proj))
        )
        claims.cuts[path] = down.check_cut
        return lambda fetch: self._pair_up(gate_up.bind(fetch), down.bind(fetch))

    def _claim_each_fused(self, claims: Claims, path: str) -> Callable[[Fetch], list[Expert]]:
        """Quark cuts GPT-OSS's stacks into ordinary linear layers, which are never transposed."""

        def claim_one(module: str, stack: Tensor) -> StoredMatrix:
            bias = f"{module}.bias" if self.gpt_oss_layout else None
            return claim_matrix(claims, f"{module}.weight", tuple(stack.shape[1:]), bias)

        gate_ups = [claim_one(f"{path}.{expert}.gate_up_proj", self.gate_up_proj) for expert in range(self.count)]
        downs = [claim_one(f"{path}.{expert}.down_proj", self.down_proj) for expert in range(self.count)]
        claims.cuts[path] = downs[0].check_cut
        return lambda fetch: self._pair_up(*([part.bind(fetch)[0] for part in parts] for parts in (gate_ups, downs)))

    def _claim_each(self, claims: Claims, path: str) -> Callable[[Fetch], list[Expert]]:
        shapes = {"gate": (self.width, self.hidden), "up": (self.width, self.hidden), "down": (self.hidden, self.width)}
        stored = [
            [claim_matrix(claims, f"{path}.{expert}.{part}_proj.weight", shape, None) for part, shape in shapes.items()]
            for expert in range(self.count)
        ]
        claims.cuts[path] = stored[0][-1].check_cut
        return lambda fetch: [Expert(*(part.bind(fetch)[0] for part in parts)) for parts in stored]

    def _pair_up(self, gate_ups: Sequence[Matrix], downs: Sequence[Matrix]) -> list[Expert]:
        both = 2 * self.width
        gate, up = ((0, both, 2), (1, both, 2)) if self.gpt_oss_layout else ((0, self.width, 1), (self.width, both, 1))
        return [Expert(fused.rows(*gate), fused.rows(*up), down) for fused, down in zip(gate_ups, downs, strict=True)]
