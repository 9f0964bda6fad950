"""SmolLM2-1.7B drafted by SmolLM2-135M: against itself alone, and against llama.cpp's speculation on the same pair."""

import argparse
import json
import re
import statistics
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from atom_core.checkpoint.files import locate
from atom_core.machine import usable_cores
from benchmarks.llama_cpp import LlamaCpp
from benchmarks.models import FILES, checkpoint
from benchmarks.processes import answering
from benchmarks.workload import BATCH

_TARGET = "SmolLM2-1.7B"
_DRAFT = "HuggingFaceTB/SmolLM2-135M-Instruct"
_MAX_DRAFTS = 6
_QUESTIONS = [
    "Explain how vaccines train the immune system.",
    "Write an email to my landlord, asking to have the heating repaired.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "Write a short story about a lighthouse keeper.",
]
_CROWD = [f"{index}. {_QUESTIONS[index % len(_QUESTIONS)]}" for index in range(BATCH)]


class _Workload(NamedTuple):
    batches: list[list[str]]
    tokens: int
    temperature: float = 0


_CHAT = "Chat prompts, one at a time"
_WORKLOADS = {
    _CHAT: _Workload([[question] for question in _QUESTIONS], 96),
    "Nothing to accept (temperature 2)": _Workload([[question] for question in _QUESTIONS], 48, temperature=2),
    f"Batch {BATCH}": _Workload([_CROWD] * 2, 20),
}


def _drafting(host: str, draft: str) -> dict[str, Any]:
    if host == "vllm":
        return {"speculative_config": {"model": draft, "num_speculative_tokens": _MAX_DRAFTS}}
    return {
        "speculative_algorithm": "STANDALONE",
        "speculative_draft_model_path": draft,
        "speculative_num_steps": _MAX_DRAFTS,
    }


def _rates(engines: list[Callable[[str], Any]], workload: _Workload) -> list[float]:
    """Each engine's tokens in a second. They take short turns, since a shared machine's speed drifts."""
    jobs = (
        {"questions": batch, "tokens": workload.tokens, "temperature": workload.temperature}
        for batch in workload.batches
    )
    by_job = [[ask(json.dumps(job)) for ask in engines] for job in jobs]
    return [statistics.harmonic_mean(rates) for rates in zip(*by_job, strict=True)]


def _peer_rates(peer: LlamaCpp) -> dict[str, float]:
    """With its defaults, and with longer drafts that stop where they are unsure."""
    from transformers import AutoTokenizer

    target = peer.convert(checkpoint(_TARGET), "plain", FILES / _TARGET)
    draft = peer.convert(locate(_DRAFT, tokenizer=True), "plain", FILES / "SmolLM2-135M")
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS]
    prompts = AutoTokenizer.from_pretrained(_DRAFT).apply_chat_template(
        chats, add_generation_prompt=True, tokenize=False
    )
    settings = {
        "its defaults": (),
        "up to 6 drafts above 0.5": ("--spec-draft-n-max", _MAX_DRAFTS, "--spec-draft-p-min", 0.5),
    }
    tokens = _WORKLOADS[_CHAT].tokens
    return {
        name: statistics.harmonic_mean(peer.drafted_rate(target, draft, prompt, tokens, *flags) for prompt in prompts)
        for name, flags in settings.items()
    }


def main() -> None:
    """Prints a table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sglang", type=Path, help="its Python, to time SGLang in place of vLLM")
    parser.add_argument(
        "--llama-cpp", type=Path, help="its source folder, with llama-speculative-simple built in build/"
    )
    parser.add_argument("--draft", default=_DRAFT, help="for ATOM, such as a quantized copy")
    parser.add_argument("--only", default="", help="run the workloads whose name matches this pattern")
    arguments = parser.parse_args()
    host = "sglang" if arguments.sglang else "vllm"

    print("| Workload | Alone, tokens/s | With drafts | Ratio |\n|---|--:|--:|--:|", flush=True)
    with ExitStack() as stack:
        start = (arguments.sglang or sys.executable, "benchmarks.drafting_engine", host, checkpoint(_TARGET))
        engines = [
            stack.enter_context(answering(*start, json.dumps(options)))
            for options in ({}, _drafting(host, arguments.draft))
        ]
        _rates(engines, _Workload([["Say something about the sea."]], 32))
        for name, workload in _WORKLOADS.items():
            if re.search(arguments.only, name):
                alone, drafted = _rates(engines, workload)
                print(f"| {name} | {alone:.1f} | {drafted:.1f} | {drafted / alone:.2f} |", flush=True)
    if arguments.llama_cpp:
        for name, rate in _peer_rates(LlamaCpp(arguments.llama_cpp, usable_cores())).items():
            print(f"| llama.cpp on the chat prompts, {name} | | {rate:.1f} | |")


if __name__ == "__main__":
    main()
