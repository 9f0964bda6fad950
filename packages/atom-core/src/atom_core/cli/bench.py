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


def describe_profile(report: dict[str, Any]) -> str:
    """The account of one token, for a person."""
    limit = report["bytes_per_second"]
    phases = report["phases"]
    summed = ("count", "bytes", "seconds", "leader_seconds")
    total: dict[str, Any] = {key: sum(phase[key] for phase in phases) for key in summed}
    heading = ["Phase", "Times", "MB", "µs", "Of those, one thread", "GB/s", "Share of limit", "Lost µs"]
    rows = [
        [
            phase["name"],
            phase["count"],
            f"{phase['bytes'] / 1e6:.1f}",
            f"{phase['seconds'] * 1e6:.0f}",
            f"{phase['leader_seconds'] * 1e6:.0f}",
            f"{phase['bytes'] / phase['seconds'] / 1e9:.1f}",
            f"{phase['bytes'] / phase['seconds'] / limit:.0%}",
            f"{(phase['seconds'] - phase['bytes'] / limit) * 1e6:.0f}",
        ]
        for phase in (*phases, {"name": "whole token", **total})
    ]
    return (
        f"One token after {report['context']}, on {report['threads']} threads of the {report['isa']} kernels, "
        f"in {report['dtype']}:\n\n{text.table(heading, rows)}\n\n"
        f"The limit is the {limit / 1e9:.1f} GB/s of a plain read, measured between these tokens."
    )
