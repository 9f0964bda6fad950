"""The plugin's logger, and messages that are fit for a client."""

import logging
import re

# Under vLLM's own logger, so that its level, format and handlers apply.
logger = logging.getLogger("vllm.atom")


def forward_core_logs() -> None:
    """Show the core's messages as vLLM shows its own."""
    core = logging.getLogger("atom_core")
    if core.handlers:
        return
    host = logging.getLogger("vllm")
    core.setLevel(host.getEffectiveLevel())
    core.handlers = list(host.handlers)
    core.propagate = host.propagate


def shorten_paths(message: str) -> str:
    """Keeps each file's name and its own folder's. vLLM blanks any longer path in what it tells a client."""
    return re.sub(r"\S*/(?=[^/\s]+/)", "", message)
