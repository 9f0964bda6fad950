"""A greedy answer to one prompt."""

import logging

import torch
from transformers import AutoTokenizer, TextStreamer

from atom_core.checkpoint.files import locate
from atom_core.cli import text
from atom_core.errors import CheckpointError
from atom_core.hosting import chat_templates, patching
from atom_core.standalone.runner import Runner


def stream(name: str, prompt: str, max_tokens: int, dtype: str | None, raw: bool) -> None:
    """Prints the answer as it comes."""
    text.progress(f"Loading {name}")
    runner = Runner(name, getattr(torch, dtype) if dtype else None)
    folder = locate(name, weights=False, tokenizer=True)
    patching.apply(chat_templates.PATCHES, logging.getLogger(__name__))
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # With no files, transformers makes a tokenizer of special tokens alone.
        if not tokenizer.encode("text", add_special_tokens=False) or len(tokenizer) <= len(
            tokenizer.added_tokens_decoder
        ):
            raise ValueError("it has no vocabulary")
        if raw or not tokenizer.chat_template:
            ids = tokenizer.encode(prompt)
        else:
            ids = tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}], add_generation_prompt=True, return_dict=False
            )
    except Exception as error:
        raise CheckpointError(f"Cannot use the tokenizer of {name}: {' '.join(str(error).split())}") from error
    printer = TextStreamer(tokenizer, skip_special_tokens=True)
    for token in runner.stream(ids, max_tokens):
        printer.put(torch.tensor([token]))
    printer.end()
