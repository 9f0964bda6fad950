"""What all recurrent layers share: a state in place of a cache, which drafts move only once they are accepted."""

from typing import Generic, TypeVar

from torch import Tensor

from atom_core.checkpoint.sharding import ShardedModule
from atom_core.layers.context import Context
from atom_core.layers.recurrent.cache import StateCache
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import Step

Inputs = TypeVar("Inputs", bound=tuple[Tensor, ...])
"""A named tuple of what a recurrence reads, each with a row for every token."""


class RecurrentLayer(ShardedModule, Generic[Inputs]):
    """Keeps a float32 state of these shapes for each request. A subclass defines `run_segments`."""

    def __init__(self, context: Context, *state_shapes: tuple[int, ...]) -> None:
        super().__init__()
        self.context = context
        self.cache = StateCache(context, *state_shapes)

    def run_segments(self, inputs: Inputs, segments: Tensor) -> Tensor:
        """The recurrence's output, for a `StatePlan`'s table. It may overwrite `inputs`."""
        raise NotImplementedError

    def recur(self, inputs: Inputs, step: Step) -> Tensor:
        """`run_segments` for a step."""
        plan = self.cache.plan(step)
        if plan.draft_token_indices is not None:
            self.context.kernels.call(lambda: self._save_drafts(inputs, plan))
        return self.run_segments(inputs, plan.segments)

    def commit_accepted(self, segments: Tensor) -> None:
        """Repeats the recurrence over the accepted part of the last step's drafts, and this time stores the state."""
        self.run_segments(self._drafts, segments)

    def _save_drafts(self, inputs: Inputs, plan: StatePlan) -> None:
        self._drafts: Inputs = type(inputs)(*(part[plan.draft_token_indices] for part in inputs))
