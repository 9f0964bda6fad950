"""SGLang's command, for `atom serve`. It imports no SGLang."""

from collections.abc import Sequence

from atom_core.hosting import parsers
from atom_core.hosting.command import Command, Service
from atom_core.hosting.loopback import ADDRESS

_PORT = 8000  # vLLM's, so that clients need not know the host


def command(service: Service) -> Command:
    """SGLang chooses most parsers by itself, and by default lets requests finish when it is told to stop."""
    options: dict[str, Sequence[object]] = {
        "--host": [ADDRESS],
        "--port": [_PORT],
        "--served-model-name": [service.short_name],
    }
    if service.context_length:
        options["--context-length"] = [service.context_length]
    if parsers.tool_parser(service) == parsers.LISTED_CALLS:
        options["--tool-call-parser"] = [parsers.LISTED_CALLS]
    elif service.chat_template:
        options |= {"--tool-call-parser": ["auto"], "--reasoning-parser": ["auto"]}
    return Command(["sglang", "serve", "--model-path", service.model], options, {"DO_NOT_TRACK": "1"})
