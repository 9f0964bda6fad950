"""Makes the installed host's command for a model, and becomes that."""

import importlib
import os
import re
import sys
import sysconfig
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import click
import torch

from atom_core import machine
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import CONFIG, PIPELINE_INDEX
from atom_core.cli import inspect
from atom_core.errors import CheckpointError, UnavailableError, UnsupportedError
from atom_core.hosting.command import Command, Service, flags_in

_PLUGINS = ("atom-vllm", "atom-sglang")
_PIPELINE_PLUGIN = "atom-omni"
# With these the host reads other files than the name alone means, or takes options that a default here would override.
_UNFORESEEABLE = {
    "--config",
    "--revision",
    "--download-dir",
    "--hf-token",
    "--hf-overrides",
    "--chat-template",
    "--tokenizer",
    "--tokenizer-path",
}
_TEMPLATE = "chat_template.jinja"
_TOKENIZER_CONFIG = "tokenizer_config.json"


def run(model: str, users_words: Sequence[str]) -> NoReturn:
    """Prints the command first."""
    if unforeseeable := sorted(flags_in(users_words) & _UNFORESEEABLE):
        click.echo(f"With {unforeseeable[0]}, ATOM chooses no parsers and no context length.", err=True)
        service = Service(model, _short_name(model))
    else:
        service = replace(_describe(model), context_length=_context_to_ask(model))
    command = _command_for(service)
    if command is None:
        needed = _PIPELINE_PLUGIN if service.is_pipeline else " or ".join(_PLUGINS)
        raise UnavailableError(f"No host that serves {model} is installed. Install {needed} beside atom-core.")
    unset = {name: value for name, value in command.variables.items() if name not in os.environ}
    click.echo(replace(command, variables=unset).line(users_words), err=True)
    program, *arguments = command.words(users_words)
    sys.stderr.flush()
    path = Path(sysconfig.get_path("scripts"), program)
    os.execvpe(path if path.exists() else program, [program, *arguments], unset | os.environ)


def host_command(model: str, report: dict[str, Any]) -> str | None:
    """What `run` would start, given the report of `inspect`. None without a host, or if it needs another tokenizer."""
    try:
        service = _describe(model)
    except CheckpointError:
        return None
    command = _command_for(replace(service, context_length=_shortened_context(report)))
    return command.line() if command else None


def _shortened_context(report: dict[str, Any]) -> int | None:
    fitting = report.get("fitting_context_length")
    return None if fitting == report.get("context_length") else fitting


def _command_for(service: Service) -> Command | None:
    """That of the first plugin which is installed."""
    for plugin in (_PIPELINE_PLUGIN,) if service.is_pipeline else _PLUGINS:
        if machine.version_of(plugin):
            command: Command = importlib.import_module(f"{plugin.replace('-', '_')}.command").command(service)
            return command
    return None


def _describe(model: str) -> Service:
    """From its settings and its tokenizer's."""
    folder = locate(model, weights=False, tokenizer=True)
    if (folder / PIPELINE_INDEX).exists():
        return Service(model, _short_name(model), is_pipeline=True)
    model_type = read_json(folder / CONFIG).get("model_type") if (folder / CONFIG).exists() else None
    return Service(model, _short_name(model), str(model_type or ""), _chat_template(folder))


def _short_name(model: str) -> str:
    """Without the owner or the folders. It has no colon, after which SGLang would look for an adapter's name."""
    name = Path(os.path.abspath(model)).name
    return re.sub(r"(-\d+-of-\d+)?\.gguf$", "", name).replace(":", "-") or "model"


def _chat_template(folder: Path) -> str:
    """All of them, if it has several."""
    if (folder / _TEMPLATE).is_file():
        return (folder / _TEMPLATE).read_text(encoding="utf-8", errors="replace")
    if (folder / _TOKENIZER_CONFIG).is_file():
        return str(read_json(folder / _TOKENIZER_CONFIG).get("chat_template") or "")
    return ""


def _context_to_ask(model: str) -> int | None:
    if torch.cuda.is_available():  # the cache is then not in this memory
        return None
    try:
        return _shortened_context(inspect.examine(model, most_ranks=1))
    except (CheckpointError, UnsupportedError):  # the host says the same, unless the user's flags mend it
        return None
