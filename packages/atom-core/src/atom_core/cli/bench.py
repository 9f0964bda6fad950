"""The report of `atom bench`, for a person."""

from typing import Any

from atom_core.cli import text


def describe(report: dict[str, Any]) -> str:
    """The report, for a person."""
    heading = ["Threads", f"Prefill {report['prompt_tokens']}", "Its limit", "Single decode", "Its limit"]
    heading += [f"Batch {report['batch_size']}", "GB/s", "GFLOPS"]
    rows = [
        [
            row["threads"],
            *(f"{row[key]:.1f}" for key in ("prefill", "prefill_limit", "decode", "decode_limit", "batch")),
            f"{row['bytes_per_second'] / 1e9:.1f}",
            f"{row['flops_per_second'] / 1e9:.0f}",
        ]
        for row in report["rows"]
    ]
    return (
        f"Tokens per second on the {report['isa']} kernels, in {report['dtype']}:\n\n{text.table(heading, rows)}\n\n"
        "Decode's limit is the memory's bandwidth. Prefill's is float32 arithmetic, which 8-bit and bfloat16 "
        "instructions can pass."
    )
