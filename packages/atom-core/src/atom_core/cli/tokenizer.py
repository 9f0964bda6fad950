"""A model's tokenizer, for the commands that take text."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

from transformers import AutoTokenizer

from atom_core.checkpoint.files import locate
from atom_core.errors import CheckpointError
from atom_core.hosting import chat_templates, patching


@contextlib.contextmanager
def tokenizer_of(name: str) -> Iterator[Any]:
    """Any error in loading it, or in using it inside this, becomes a CheckpointError."""
    folder = locate(name, weights=False, tokenizer=True)
    patching.apply(chat_templates.PATCHES, logging.getLogger(__name__))
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # With no files, transformers makes a tokenizer of special tokens alone.
        has_only_special = len(tokenizer) <= len(tokenizer.added_tokens_decoder)
        if has_only_special or not tokenizer.encode("text", add_special_tokens=False):
            raise ValueError("it has no vocabulary")
        yield tokenizer
    except Exception as error:
        raise CheckpointError(f"Cannot use the tokenizer of {name}: {' '.join(str(error).split())}") from error
