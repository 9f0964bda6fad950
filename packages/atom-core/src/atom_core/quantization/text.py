"""The text that rounding is calibrated on."""

import codecs
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_TOKENS = 16384
FEWEST_TOKENS = 256
_BYTES_PER_TOKEN = 256  # to read at most: a file of gigabytes would take long to tokenize, and little of it is used
# UTF-32's little-endian mark starts with UTF-16's.
_CODECS_BY_MARK = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class Text(NamedTuple):
    """Its tokens, of which at most `max_tokens` are used."""

    token_ids: Sequence[int]
    start: Sequence[int]
    """What the tokenizer puts before any text."""
    max_tokens: int

    @classmethod
    def encode(cls, content: str, tokenizer: Any, max_tokens: int = DEFAULT_TOKENS) -> "Text":
        start = [token for token in tokenizer.encode("text")[:1] if token == tokenizer.bos_token_id]
        return cls(tokenizer.encode(content, add_special_tokens=False, verbose=False), start, max_tokens)

    def windows(self, longest: int) -> list[list[int]]:
        """Sequences of one length, spread evenly over the text."""
        if len(self.token_ids) < FEWEST_TOKENS:
            raise ValueError(f"The calibration text has {len(self.token_ids)} tokens. Give at least {FEWEST_TOKENS}.")
        total = min(len(self.token_ids), self.max_tokens)
        count = math.ceil(total / longest)
        length = total // count - len(self.start)
        starts = (len(self.token_ids) * index // count for index in range(count))
        return [[*self.start, *self.token_ids[start : start + length]] for start in starts]


def read_text(file: Path, max_tokens: int = DEFAULT_TOKENS) -> str:
    """The start of a file or a pipe, in UTF-8 or as its byte order mark says, with any system's line ends."""
    most_bytes = max_tokens * _BYTES_PER_TOKEN
    with file.open("rb") as opened:
        data = opened.read(most_bytes)
    codec = next((codec for mark, codec in _CODECS_BY_MARK.items() if data.startswith(mark)), "utf-8-sig")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(codec)(), translate=True)
    refusal = ValueError(f"{file} is not text in UTF-8, or in UTF-16 with a byte order mark. Save it as UTF-8.")
    try:
        content = decoder.decode(data, final=len(data) < most_bytes)  # the cut may fall inside a character
    except UnicodeError:
        raise refusal from None
    if "\0" in content:
        raise refusal
    return content
