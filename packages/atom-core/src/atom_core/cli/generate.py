"""A greedy answer to one prompt."""

import functools
from typing import Any

import torch
from transformers import TextStreamer

from atom_core.cli import text
from atom_core.cli.tokenizer import tokenizer_of
from atom_core.standalone.runner import Runner


def stream(name: str, prompt: str, max_tokens: int, dtype: str | None, raw: bool) -> None:
    """Prints the answer as it comes."""
    text.TerminalProgress().stage(f"Loading {name}")
    load = functools.partial(Runner, name, getattr(torch, dtype) if dtype else None)
    runner = load()  # first, since its refusals say more than a tokenizer's
    tokenizer, ids = _encode(name, prompt, raw)
    length = len(ids) + max_tokens
    if length > (runner.model.max_length or length):
        del runner
        runner = load(context_length=length)
    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    for token in runner.stream(ids, max_tokens):
        printer.put(torch.tensor([token]))
    printer.end()


def _encode(name: str, prompt: str, raw: bool) -> tuple[Any, list[int]]:
    """The model's tokenizer, and the prompt's tokens."""
    with tokenizer_of(name) as tokenizer:
        if raw or not tokenizer.chat_template:
            return tokenizer, tokenizer.encode(prompt)
        messages = [{"role": "user", "content": prompt}]
        return tokenizer, tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
