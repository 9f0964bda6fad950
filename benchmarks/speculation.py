"""What verifying drafts costs, and what n-gram speculation gains through vLLM."""

import argparse
import time
from pathlib import Path
from typing import Any

import torch

from atom_core import Runner
from atom_core.decoding.batches import Chunk
from atom_core.standalone.pages import PagePool
from benchmarks.models import MODELS, checkpoint
from benchmarks.workload import CONTEXT_TOKENS, TEXT

_VERIFIED = 4
_NEW_TOKENS = 128
_ROUNDS = 3
_NGRAM = {"method": "ngram", "num_speculative_tokens": _VERIFIED, "prompt_lookup_min": 3, "prompt_lookup_max": 5}
_FILE = Path(__file__).with_name("workload.py").read_text()
_PROMPTS = {
    "Copy and edit": f"Repeat this file exactly, but rename `BATCH` to `REQUESTS`.\n\n```python\n{_FILE}```",
    "Nothing to copy": "Write a short story about a lighthouse keeper.",
}


@torch.inference_mode()
def step_seconds(folder: Path) -> list[float]:
    """The best of 20 turns at a step of one token and a step of several, each with its logits, on real text."""
    from transformers import AutoTokenizer

    model = Runner(folder).model
    ids = AutoTokenizer.from_pretrained(folder).encode(TEXT[:4000])
    pool = PagePool(model, 4, 64)
    pages = range(4)
    pool.run([Chunk(ids[:CONTEXT_TOKENS], 0, pages)])

    def seconds(first: int, tokens: int) -> float:
        start = time.perf_counter()
        model.logits(*pool.run([Chunk(ids[first : first + tokens], first, pages)]))
        return time.perf_counter() - start

    turns = [[seconds(CONTEXT_TOKENS + _VERIFIED * turn, tokens) for tokens in (1, _VERIFIED)] for turn in range(20)]
    return list(map(min, *turns))


def decode_rate(llm: Any, text: str) -> float:
    """The prompt is in the prefix cache, and what remains of its cost is taken off."""
    from vllm import SamplingParams

    def seconds(tokens: int) -> float:
        sampling = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
        start = time.perf_counter()
        llm.chat([{"role": "user", "content": text}], sampling, use_tqdm=False)
        return time.perf_counter() - start

    seconds(1)
    return _NEW_TOKENS / (seconds(1 + _NEW_TOKENS) - seconds(1))


def main() -> None:
    """Prints both tables."""
    from vllm import LLM

    argparse.ArgumentParser(description=__doc__).parse_args()
    options = {"max_model_len": 1024, "kv_cache_memory_bytes": 1 << 28, "dtype": "bfloat16"}
    engines = [LLM(MODELS["SmolLM2-360M"], speculative_config=config, **options) for config in (None, _NGRAM)]
    lines = ["| Prompt | Plain, tokens/s | With n-grams | Ratio |\n|---|--:|--:|--:|"]
    for name, text in _PROMPTS.items():
        plain, drafted = map(max, *([decode_rate(llm, text) for llm in engines] for _ in range(_ROUNDS)))
        lines.append(f"| {name} | {plain:.1f} | {drafted:.1f} | {drafted / plain:.2f} |")
    lines.append(f"\n| Model | One token, ms | {_VERIFIED} tokens | Ratio |\n|---|--:|--:|--:|")
    for name in ("SmolLM2-360M", "Granite 1B", "MLA"):
        one, several = step_seconds(checkpoint(name))
        lines.append(f"| {name} | {one * 1e3:.1f} | {several * 1e3:.1f} | {several / one:.2f} |")
    print(*lines, sep="\n")


if __name__ == "__main__":
    main()
