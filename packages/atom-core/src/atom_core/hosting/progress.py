"""The few lines that tell how a start goes, even where the host logs only its warnings."""

import functools
import logging
import os
import time
from collections.abc import Awaitable, Callable
from typing import Any

import psutil

from atom_core.hosting.patching import Patch
from atom_core.settings import LOG_LEVEL, Settings

CORE = logging.getLogger("atom_core")


def logger_in(host: str) -> logging.Logger:
    """A plugin's logger. It is under the host's, with that level and format, unless ATOM has a level of its own."""
    return CORE.getChild(host) if os.environ.get(LOG_LEVEL, "").strip() else logging.getLogger(f"{host}.atom")


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        message = super().format(record)
        return message if record.levelno == logging.INFO else f"{record.levelname}: {message}"


@functools.cache
def apply_own_level() -> None:
    """If ATOM_LOG_LEVEL is set, ATOM's messages go to standard error."""
    if level := Settings.from_environment().log_level:
        CORE.setLevel(level.upper())
        handler = logging.StreamHandler()
        handler.setFormatter(_Formatter())
        CORE.addHandler(handler)
        CORE.propagate = False


def drop_messages(logger_name: str, beginning: str) -> None:
    """For a host's warning that is about GPUs, or about a choice of ATOM's."""
    logging.getLogger(logger_name).addFilter(lambda record: not str(record.msg).startswith(beginning))


async def _announce_address(start: Callable[..., Awaitable[None]], server: Any, *args: Any, **kwargs: Any) -> None:
    await start(server, *args, **kwargs)
    if not server.started:
        return
    config = server.config
    scheme = "https" if config.is_ssl else "http"
    host = config.host or "0.0.0.0"
    address = config.uds or f"{scheme}://{f'[{host}]' if ':' in host else host}:{config.port}"
    CORE.info("ATOM listens at %s, %.0f s after its start", address, time.time() - psutil.Process().create_time())


PATCH = Patch("uvicorn.server:Server.startup", _announce_address, "says where the server listens", essential=False)
