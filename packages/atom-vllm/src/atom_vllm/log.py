"""The plugin's logger, and messages that are fit for a client."""

import logging
import re

from atom_core.hosting import progress

logger = progress.logger_in("vllm")


def forward_core_logs() -> None:
    """Show the core's messages as vLLM shows its own."""
    core = progress.CORE
    if core.handlers:
        return
    host = logging.getLogger("vllm")
    core.setLevel(host.getEffectiveLevel())
    core.handlers = list(host.handlers)
    core.propagate = host.propagate


def shorten_paths(message: str) -> str:
    """Keeps each file's name and its own folder's. vLLM blanks any longer path in what it tells a client."""
    return re.sub(r"\S*/(?=[^/\s]+/)", "", message)
