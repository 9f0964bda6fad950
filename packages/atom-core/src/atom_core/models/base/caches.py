"""All of a model's caches, as a host handles them."""

from collections.abc import Hashable, Mapping, Sequence

from torch import Tensor, nn

from atom_core.layers.attention.cache import ContextParallelPlan, PagedCache
from atom_core.layers.attention.cross import CrossAttention, CrossPlan
from atom_core.layers.buffers import Buffer
from atom_core.layers.recurrent.layer import RecurrentLayer
from atom_core.parallel.groups import Group
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import CachePlan


class ModelCaches:
    """Finds the caches among a model's modules, and names each by its path."""

    def __init__(self, model: nn.Module, pcp: Group) -> None:
        self.by_name = {name: module for name, module in model.named_modules() if isinstance(module, PagedCache)}
        for name, cache in self.by_name.items():
            cache.name = name
        self._recurrent_layers = [module for module in model.modules() if isinstance(module, RecurrentLayer)]
        self._cross_layers = {one.cache.name: one for one in model.modules() if isinstance(one, CrossAttention)}
        self._pcp = pcp

    def new_plans(self, names: Sequence[str], page_size: int) -> dict[str, CachePlan]:
        by_kind: dict[Hashable, CachePlan] = {}
        plans = {}
        for name in names:
            cache = self.by_name[name]
            if cache.plan_kind not in by_kind:
                by_kind[cache.plan_kind] = self._new_plan(cache, page_size)
            plans[name] = by_kind[cache.plan_kind]
        return plans

    def commit_accepted(self, plans: Mapping[str, CachePlan], num_rejected: Tensor) -> None:
        tables_by_plan: dict[StatePlan, list[Tensor]] = {}
        for layer in self._recurrent_layers:
            plan = plans[layer.cache.name]
            assert isinstance(plan, StatePlan)
            if plan not in tables_by_plan:
                tables_by_plan[plan] = plan.commit_segments(num_rejected)
            for segments in tables_by_plan[plan]:
                layer.commit_accepted(segments)

    def fill_cross(self, plans: Mapping[str, CachePlan], pages: Tensor, encoding: Tensor, buffer: Buffer) -> None:
        (plan,) = set(plans.values())
        assert isinstance(plan, CrossPlan)
        plan.plan_write(pages)
        for name in plans:
            self._cross_layers[name].fill_cache(encoding, plan, buffer)

    def _new_plan(self, cache: PagedCache, page_size: int) -> CachePlan:
        plan = cache.new_plan(page_size)
        if self._pcp.size == 1:
            return plan
        return ContextParallelPlan(self._pcp, write_plan=cache.new_plan(page_size), read_plan=plan)
