"""The engine's side of a request."""

from collections.abc import Callable
from typing import Any

from atom_omni.serving.admission import Admission
from atom_omni.serving.signals import Signals


def start(warm_up: Callable[[Any], None], engine: Any) -> None:
    """Takes the warm-up's place. A CPU has nothing to compile, and two steps at 512 x 512 would take minutes."""
    engine._request_cancellations = Signals()
    engine.atom_admission = engine.collective_rpc("describe_admission", unique_reply_rank=0)


def admit(prepare: Callable[..., Any], engine: Any, request: Any) -> Any:
    """Wraps a pipeline's preprocessing, which may put in a size of its own choice."""
    # The requests that profile a paged cache come before the start.
    getattr(engine, "atom_admission", Admission()).admit(request)
    return prepare(engine, request)
