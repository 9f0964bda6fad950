"""vLLM's command, for `atom serve`. It imports no vLLM."""

from collections.abc import Sequence

from atom_core.hosting import parsers
from atom_core.hosting.command import Command, Service
from atom_core.hosting.loopback import ADDRESS
from atom_core.settings import LOG_LEVEL

NO_REPORTS = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}
_FEW_LINES = {"VLLM_LOGGING_LEVEL": "WARNING", LOG_LEVEL: "info"}
_DRAIN_SECONDS = 60


def command(service: Service) -> Command:
    """The model answers to its short name and to its whole one."""
    options: dict[str, Sequence[object]] = {
        "--host": [ADDRESS],
        "--served-model-name": [*dict.fromkeys([service.short_name, service.model])],
        "--shutdown-timeout": [_DRAIN_SECONDS],
    }
    if service.context_length:
        options["--max-model-len"] = [service.context_length]
    if parser := parsers.tool_parser(service):
        options |= {"--enable-auto-tool-choice": [], "--tool-call-parser": [parser]}
    if parser := parsers.reasoning_parser(service):
        options["--reasoning-parser"] = [parser]
    variables = NO_REPORTS | _FEW_LINES if service.is_quiet else NO_REPORTS
    return Command(["vllm", "serve", service.model], options, variables)
