"""llama.cpp and its fork ik_llama.cpp as peers, through their own benchmark programs."""

import json
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.workload import BATCH, CONTEXT_TOKENS, DECODE_TOKENS, PREFILL_TOKENS, Rates

_BATCH_RATE_COLUMN = 8  # of the table that llama-batched-bench prints


@dataclass(frozen=True)
class LlamaCpp:
    """A build of llama.cpp."""

    source: Path
    """Its source folder, with the programs in build/bin."""
    threads: int

    name = "llama.cpp"

    def run(self, program: str, *arguments: object) -> str:
        """What the program prints."""
        start = (
            [sys.executable, self.source / program]
            if program.endswith(".py")
            else [self.source / "build/bin" / program]
        )
        command = [str(word.absolute() if isinstance(word, Path) else word) for word in (*start, *arguments)]
        # ik_llama.cpp leaves a log wherever it runs.
        done = subprocess.run(command, capture_output=True, text=True, cwd=self.source)
        if done.returncode:
            raise RuntimeError(f"{program} failed:\n{done.stderr[-2000:]}")
        return done.stdout + "\n" + done.stderr

    def convert(self, checkpoint: Path, kind: str, folder: Path) -> Path:
        """A GGUF file of this kind in `folder`, made unless it is there."""
        gguf = folder / f"{kind}.gguf"
        if not gguf.exists():
            folder.mkdir(parents=True, exist_ok=True)
            unfinished = folder / f"unfinished-{kind}.gguf"
            if kind == "plain":
                self.run("convert_hf_to_gguf.py", checkpoint, "--outtype", "bf16", "--outfile", unfinished)
            else:
                self.run("llama-quantize", self.convert(checkpoint, "plain", folder), unfinished, kind)
            unfinished.rename(gguf)
        return gguf

    def measure(self, gguf: Path) -> Rates:
        """One round of the workload."""
        (prefill,) = self._single_rates(gguf, "-p", PREFILL_TOKENS, "-n", 0)
        (decode,) = self._single_rates(gguf, "-p", 0, "-n", DECODE_TOKENS, "-d", CONTEXT_TOKENS)
        return Rates(prefill, decode, self._batch_rate(gguf))

    def drafted_rate(self, target: Path, draft: Path, prompt: str, tokens: int, *options: object) -> float:
        """Greedy tokens in a second, with a draft model."""
        models = ("-m", target, "-md", draft, "--spec-type", "draft-simple", "-t", self.threads, "-td", self.threads)
        request = ("-p", prompt, "-n", tokens, "-c", 1024, "--temp", 0, "--ignore-eos")
        (rate,) = re.findall(
            r"decoded .* speed: +([\d.]+)", self.run("llama-speculative-simple", *models, *request, *options)
        )
        return float(rate)

    def _single_rates(self, gguf: Path, *options: object) -> list[float]:
        printed = self.run("llama-bench", "-m", gguf, "-t", self.threads, "-r", 1, "-o", "json", *options)
        results, _ = json.JSONDecoder().raw_decode(printed, printed.index("["))
        return [result["avg_ts"] for result in results]

    def _batch_rate(self, gguf: Path, *options: object) -> float:
        sizes = ("-c", 2 * BATCH * CONTEXT_TOKENS, "-npp", CONTEXT_TOKENS, "-ntg", DECODE_TOKENS, "-npl", BATCH)
        printed = self.run("llama-batched-bench", "-m", gguf, "-t", self.threads, *sizes, *options)
        row = next(line for line in printed.replace(" ", "").splitlines() if line.startswith(f"|{CONTEXT_TOKENS}|"))
        return float(row.split("|")[_BATCH_RATE_COLUMN])


class IkLlamaCpp(LlamaCpp):
    """A build of ik_llama.cpp, which is at its best when it repacks the weights on load."""

    name = "ik_llama.cpp"

    def measure(self, gguf: Path) -> Rates:
        sizes = ("-p", PREFILL_TOKENS, "-n", 0, "-gp", f"{CONTEXT_TOKENS},{DECODE_TOKENS}")
        prefill, decode = self._single_rates(gguf, *sizes, "-rtr", 1)
        return Rates(prefill, decode, self._batch_rate(gguf, "-rtr"))
