"""SGLang's command, for `atom serve`. It imports no SGLang."""

import re
from collections.abc import Sequence

from atom_core.hosting import parsers
from atom_core.hosting.command import Command, Service
from atom_core.hosting.loopback import ADDRESS
from atom_core.settings import LOG_LEVEL

_PORT = 8000  # vLLM's, so that clients need not know the host
# To choose a parser, SGLang loads the tokenizer once more, and it warns if it finds none.
_TOOLS = re.compile("tool|function", re.IGNORECASE)
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)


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
    elif _TOOLS.search(service.chat_template):
        options["--tool-call-parser"] = ["auto"]
    if _REASONING.search(service.chat_template):
        options["--reasoning-parser"] = ["auto"]
    variables = {"DO_NOT_TRACK": "1"}
    if service.is_quiet:
        options |= {"--log-level": ["warning"], "--log-level-http": ["info"]}
        variables[LOG_LEVEL] = "info"
    return Command(["sglang", "serve", "--model-path", service.model], options, variables)
