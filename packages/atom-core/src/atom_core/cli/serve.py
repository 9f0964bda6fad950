"""Makes the installed host's command for a model, and becomes that."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import click
import torch

from atom_core import machine
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.hub import Repository, is_repository_name
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import CONFIG, PIPELINE_INDEX
from atom_core.cli import inspect
from atom_core.errors import CheckpointError, UnavailableError, UnsupportedError
from atom_core.hosting import quick_start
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
_LOGGING_FLAG = re.compile(r"\blog(ging)?\b")
_LOGGING_VARIABLE = re.compile("(VLLM|SGLANG)_.*LOGGING")
_TEMPLATE = "chat_template.jinja"
_TOKENIZER_CONFIG = "tokenizer_config.json"


def prepare(model: str, users_words: Sequence[str]) -> Callable[[], Any]:
    """Prints the host's command, gives this process its arguments and variables, and returns its entry point.

    The host then runs in this interpreter. A new one would import torch again, which takes seconds.
    """
    flags = flags_in(users_words)
    service = replace(_service_for(model, flags), is_quiet=not _chooses_logging(flags))
    command = _command_for(service)
    programs = entry_points(group="console_scripts")
    if command is None or command.start[0] not in programs.names:
        needed = _PIPELINE_PLUGIN if service.is_pipeline else " or ".join(_PLUGINS)
        raise UnavailableError(f"No host that serves {model} is installed. Install {needed} beside atom-core.")
    unset = {name: value for name, value in command.variables.items() if name not in os.environ}
    click.echo(replace(command, variables=unset).line(users_words), err=True)
    click.echo("ATOM is starting the host", err=True)
    os.environ.update(unset)
    sys.argv[:] = command.words(users_words)
    return lambda: programs[command.start[0]].load()()


def _service_for(model: str, flags: set[str]) -> Service:
    if unforeseeable := sorted(flags & _UNFORESEEABLE):
        click.echo(f"With {unforeseeable[0]}, ATOM chooses no parsers and no context length.", err=True)
        return Service(model, _short_name(model), is_pipeline="--omni" in flags or _is_pipeline(model))
    service = _describe(model)
    if service.is_pipeline or torch.cuda.device_count():  # on a GPU, the cache is not in this memory
        return service
    try:
        report = inspect.examine(model, most_ranks=1)
    except (CheckpointError, UnsupportedError):  # the host says the same, unless the user's flags mend it
        return service
    if report["residency"] == "whole":
        quick_start.read_ahead(report["weight_files"])
    return replace(service, context_length=_shortened_context(report))


def _is_pipeline(model: str) -> bool:
    """As far as the name alone tells. It downloads no weights, since the user may want others, or another place."""
    path = Path(model).expanduser()
    if path.exists() or model.endswith(".gguf") or not is_repository_name(model):
        return (path / PIPELINE_INDEX).exists()
    with contextlib.suppress(CheckpointError):
        return PIPELINE_INDEX in Repository(model).listing().files
    return False


def _chooses_logging(flags: set[str]) -> bool:
    return any(map(_LOGGING_FLAG.search, flags)) or any(map(_LOGGING_VARIABLE.match, os.environ))


def host_command(model: str, report: dict[str, Any]) -> str | None:
    """What `atom serve` would start, given `inspect`'s report. None without a host, or without a tokenizer."""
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
