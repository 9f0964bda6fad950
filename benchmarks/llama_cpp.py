"""Times llama.cpp with its own benchmark programs."""

import json
import subprocess
from pathlib import Path
from typing import Any

from benchmarks.workload import BATCH, CONTEXT_TOKENS, DECODE_TOKENS, PREFILL_TOKENS, Rates


def measure(programs: Path, gguf: Path, threads: int) -> Rates:
    def run(program: str, **options: object) -> Any:
        arguments = [part for name, value in options.items() for part in (f"-{name.replace('_', '-')}", str(value))]
        done = subprocess.run(
            [programs / program, "-m", gguf, "-t", str(threads), *arguments], capture_output=True, text=True
        )
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr[-2000:]}")
        return next(json.loads(line) for line in done.stdout.splitlines() if line.startswith("{"))

    prefill = run("llama-bench", p=PREFILL_TOKENS, n=0, r=1, o="jsonl")
    decode = run("llama-bench", p=0, n=DECODE_TOKENS, d=CONTEXT_TOKENS, r=1, o="jsonl")
    context = BATCH * 2 * CONTEXT_TOKENS
    batch = run(
        "llama-batched-bench", c=context, npp=CONTEXT_TOKENS, ntg=DECODE_TOKENS, npl=BATCH, _output_format="jsonl"
    )
    return Rates(prefill["avg_ts"], decode["avg_ts"], batch["speed_tg"])
