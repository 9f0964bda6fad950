"""The report of `atom quantize`, for a person."""

from typing import Any

from atom_core.kernels.matrix import GROUP
from atom_core.machine import format_bytes


def describe(report: dict[str, Any]) -> str:
    """The report, as text."""
    sizes = f"{format_bytes(report['bytes_after'])} of weights, from {format_bytes(report['bytes_before'])}"
    lines = [f"Wrote {report['folder']}: {sizes}."]
    if report["bytes_left_out"]:
        lines.append(
            f"{format_bytes(report['bytes_left_out'])} stay unquantized, since the format takes no stacks of experts "
            f"and only multiples of {GROUP} inputs. ATOM_QUANTIZE rounds those as they load."
        )
    return "\n".join(lines)
