"""llama.cpp as a peer, through its own converter and benchmark programs."""

import json
import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.workload import BATCH, CONTEXT_TOKENS, DECODE_TOKENS, PREFILL_TOKENS, Rates


@dataclass(frozen=True)
class LlamaCpp:
    """A build of llama.cpp."""

    source: Path
    """Its source folder, with the programs in build/bin."""
    threads: int

    def run(self, program: str, *arguments: object) -> str:
        start = (
            [sys.executable, self.source / program]
            if program.endswith(".py")
            else [self.source / "build/bin" / program]
        )
        done = subprocess.run([*map(str, start), *map(str, arguments)], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout

    def convert(self, checkpoint: Path, kind: str, folder: Path) -> Path:
        """A GGUF file of this kind in `folder`, made unless it is there."""
        gguf = folder / f"{kind}.gguf"
        if not gguf.exists():
            folder.mkdir(parents=True, exist_ok=True)
            unfinished = folder / f"unfinished-{kind}.gguf"
            if kind == "plain":
                self.run("convert_hf_to_gguf.py", checkpoint, "--outtype", "bf16", "--outfile", unfinished)
            else:
                # llama.cpp tells an MLA model with no query rank by its count of layers, unless the file says so.
                rank = "--override-kv", "deepseek2.attention.q_lora_rank=int:0"
                self.run("llama-quantize", *rank, self.convert(checkpoint, "plain", folder), unfinished, kind)
            unfinished.rename(gguf)
        return gguf

    def measure(self, gguf: Path, decode_only: bool) -> Rates:
        def result(program: str, *arguments: object) -> Any:
            lines = self.run(program, "-m", gguf, "-t", self.threads, *arguments).splitlines()
            return next(json.loads(line) for line in lines if line.startswith("{"))

        def single(*arguments: object) -> float:
            return float(result("llama-bench", "-r", 1, "-o", "jsonl", *arguments)["avg_ts"])

        decode = single("-p", 0, "-n", DECODE_TOKENS, "-d", CONTEXT_TOKENS)
        if decode_only:
            return Rates(math.nan, decode, math.nan)
        sizes = ("-c", 2 * BATCH * CONTEXT_TOKENS, "-npp", CONTEXT_TOKENS, "-ntg", DECODE_TOKENS, "-npl", BATCH)
        batch = result("llama-batched-bench", *sizes, "--output-format", "jsonl")["speed_tg"]
        return Rates(single("-p", PREFILL_TOKENS, "-n", 0), decode, batch)
