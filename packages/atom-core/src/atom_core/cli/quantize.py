"""The calibration text of `atom quantize`, and its report for a person."""

from pathlib import Path
from typing import Any

from atom_core.cli.tokenizer import tokenizer_of
from atom_core.kernels.matrix import GROUP
from atom_core.machine import format_bytes
from atom_core.quantization.text import Text, read_text


def calibration_text(name: str, file: Path, max_tokens: int) -> Text:
    """The file in the model's tokens."""
    content = read_text(file, max_tokens)
    with tokenizer_of(name) as tokenizer:
        return Text.encode(content, tokenizer, max_tokens)


def describe(report: dict[str, Any]) -> str:
    """The report, as text."""
    sizes = f"{format_bytes(report['bytes_after'])} of weights, from {format_bytes(report['bytes_before'])}"
    lines = [f"Wrote {report['folder']}: {sizes}."]
    if tokens := report["calibration_tokens"]:
        share = f"{report['calibrated_matrices']:,} of {report['matrices']:,}"
        lines.append(f"{share} matrices are calibrated, on {tokens:,} tokens.")
    if report["bytes_left_out"]:
        lines.append(
            f"{format_bytes(report['bytes_left_out'])} stay unquantized: layers whose inputs do not come in groups "
            f"of {GROUP}, or stacks of experts that were kept. ATOM_QUANTIZE rounds those as they load."
        )
    return "\n".join(lines + report["warnings"])
