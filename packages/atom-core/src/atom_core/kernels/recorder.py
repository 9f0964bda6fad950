"""Records what a step does, so that later steps of its shape run without the layers' Python."""

from collections.abc import Callable, Sequence
from functools import partial

Action = Callable[[], object]
"""An op, a launch or a piece of Python, bound to its buffers."""


class Recorder:
    """A back end passes all that it does through `call`."""

    def __init__(self) -> None:
        self._actions: list[Action] | None = None

    @property
    def is_recording(self) -> bool:
        return self._actions is not None

    def record(self, ops: Action) -> Callable[[], None] | None:
        """Runs `ops`. Returns what repeats it on the same buffers and plans, or None if nothing can."""
        actions = self._actions = []
        try:
            ops()
        finally:
            self._actions = None
        return partial(_run_all, self.merged(actions))

    def call(self, action: Action) -> None:
        """Runs it, and adds it to any recording as one piece."""
        actions = self._actions
        self._actions = None  # or the actions inside it would be repeated twice
        try:
            action()
        finally:
            self._actions = actions
        if actions is not None:
            actions.append(action)

    def merged(self, actions: list[Action]) -> list[Action]:
        """The same work, in fewer actions if the back end can run several as one."""
        return actions


def _run_all(actions: Sequence[Action]) -> None:
    for action in actions:
        action()
