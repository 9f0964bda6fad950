"""The subcommands and their options."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from atom_core.cli.text import TerminalProgress
from atom_core.errors import CheckpointError, UnavailableError, UnsupportedError
from atom_core.hosting import quick_start
from atom_core.quantization.text import DEFAULT_TOKENS, FEWEST_TOKENS

# Errors whose message is enough, with no traceback.
_EXPLAINED = (CheckpointError, UnavailableError, UnsupportedError, FloatingPointError, MemoryError, OSError, ValueError)
_json = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
_DTYPES = click.Choice(["float32", "bfloat16", "float16"])
_dtype = click.option("--dtype", type=_DTYPES, help="By default the checkpoint's.")


class _HandOverError(Exception):
    """Takes a host's entry point out of click, which would hide some of the host's errors."""


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().main(*args, **kwargs)
        except _HandOverError as handed:
            (host,) = handed.args
        sys.exit(host())

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this
        except _EXPLAINED as error:
            raise click.ClickException(str(error) or type(error).__name__) from error


def _show(report: Any, as_json: bool, describe: Callable[[Any], str]) -> None:
    click.echo(json.dumps(report, indent=2) if as_json else describe(report))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="atom-core", message="atom %(version)s")
def atom() -> None:
    """Serve a model, try it without a host, and look at checkpoints and at this machine.

    MODEL is a folder, a GGUF file or a hub name. ORG/REPO:Q4_K_M picks one GGUF model of several.
    """


@atom.command()
@_json
def doctor(as_json: bool) -> None:
    """Check this machine and its installs. Exits with 1 on a problem."""
    from atom_core.cli import doctor

    _show(report := doctor.examine(), as_json, doctor.describe)
    sys.exit(bool(report["problems"]))


@atom.command()
@_json
def models(as_json: bool) -> None:
    """List the architectures, their capabilities and their hosts."""
    from atom_core.cli import models

    _show(models.rows(), as_json, models.describe)


@atom.command()
@click.argument("model")
@_json
def inspect(model: str, as_json: bool) -> None:
    """Say whether MODEL loads and what it needs, from its headers."""
    from atom_core.cli import inspect, serve

    report = inspect.examine(model)
    _show(report | {"command": serve.host_command(model, report)}, as_json, inspect.describe)


@atom.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("model")
@click.argument("flags", nargs=-1, type=click.UNPROCESSED)
def serve(model: str, flags: tuple[str, ...]) -> None:
    """Start the installed host on MODEL, with defaults that suit it. FLAGS go to the host, and win."""
    if model.startswith("-"):
        raise click.UsageError("Give MODEL first, and the host's flags after it.")
    quick_start.defer_collections()
    os.environ.setdefault("DO_NOT_TRACK", "1")  # the hub's library reads it when it is imported
    from atom_core.cli import serve

    raise _HandOverError(serve.prepare(model, flags))


@atom.command()
@click.argument("model")
@click.option("--tokens", default=64, type=click.IntRange(1, 2048), show_default=True, help="Length of the prompt.")
@click.option("--dtype", type=_DTYPES, help="Of the second run, on the kernels that serve. By default a host's.")
@_json
def verify(model: str, tokens: int, dtype: str | None, as_json: bool) -> None:
    """Check MODEL against transformers, and the kernels that serve it. Exits with 1 on a difference."""
    from atom_core.cli import verify
    from atom_core.verification.verify import compare

    _show(report := compare(model, tokens, dtype, TerminalProgress()), as_json, verify.describe)
    sys.exit(not report["matches"])


@atom.command()
@click.argument("model")
@click.argument("prompt")
@click.option("--max-tokens", default=256, type=click.IntRange(1), show_default=True, help="The most to generate.")
@_dtype
@click.option("--raw", is_flag=True, help="Continue PROMPT as it is, without the model's chat template.")
def generate(model: str, prompt: str, max_tokens: int, dtype: str | None, raw: bool) -> None:
    """Stream MODEL's greedy answer to PROMPT."""
    from atom_core.cli import generate

    generate.stream(model, prompt, max_tokens, dtype, raw)


@atom.command()
@click.argument("model")
@click.option("--threads", multiple=True, type=click.IntRange(1, 1024), help="A count to try. May be repeated.")
@click.option("--tokens", default=512, type=click.IntRange(1), show_default=True, help="Length of the prompt.")
@_dtype
@click.option("--profile", is_flag=True, help="Account for one token of decode after the prompt, phase by phase.")
@_json
def bench(model: str, threads: tuple[int, ...], tokens: int, dtype: str | None, profile: bool, as_json: bool) -> None:
    """Time MODEL's prefill and decode, beside this machine's limits."""
    from atom_core import benchmark
    from atom_core.cli import bench

    if not profile:
        _show(benchmark.measure(model, threads, tokens, dtype, TerminalProgress()), as_json, bench.describe)
        return
    if len(threads) > 1:
        raise click.UsageError("--profile takes one count of --threads.")
    report = benchmark.profile(model, threads[0] if threads else None, tokens, dtype, TerminalProgress())
    _show(report, as_json, bench.describe_profile)


@atom.command()
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--bits", required=True, type=click.Choice([4, 8]), help="Of each weight.")
@click.option(
    "--calibration",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A text file. Rounding then keeps the model's answers on such text as close as it can.",
)
@click.option(
    "--tokens",
    type=click.IntRange(min=FEWEST_TOKENS),
    help=f"The most to take from that text, by default {DEFAULT_TOKENS}.",
)
@click.option("--keep-stacks", is_flag=True, help="Leave experts that are stacked in one tensor as they are.")
@_json
def quantize(
    model: str, out: Path, bits: int, calibration: Path | None, tokens: int | None, keep_stacks: bool, as_json: bool
) -> None:
    """Write MODEL to the new folder OUT as a compressed-tensors checkpoint, or a GGUF file to the new file OUT."""
    from atom_core.cli import quantize
    from atom_core.quantization.writer import write

    if tokens and not calibration:
        raise click.UsageError("--tokens needs --calibration.")
    text = quantize.calibration_text(model, calibration, tokens or DEFAULT_TOKENS) if calibration else None
    _show(write(model, out, bits, TerminalProgress(), text, keep_stacks), as_json, quantize.describe)
