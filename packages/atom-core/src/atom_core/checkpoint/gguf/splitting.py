"""A GGUF file only names its way of splitting text. These are the patterns that the names stand for."""

from typing import NamedTuple

_CONTRACTIONS = "'s|'t|'re|'ve|'m|'ll|'d"
_BLANKS = r"\s+(?!\S)|\s+"
_GPT2_WORDS = rf"{_CONTRACTIONS}| ?\p{{L}}+| ?\p{{N}}+| ?[^\s\p{{L}}\p{{N}}]+|{_BLANKS}"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
# The cased letters of the Unicode version that DeepSeek's pattern lists.
_DEEPSEEK_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{a7ff}"
    r"\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1df2a}]]"
)


def _words(digits: str, letters: str = rf"(?i:{_CONTRACTIONS})|{_LEAD}\p{{L}}+", after_marks: str = "") -> str:
    return rf"{letters}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_marks}]*|\s*[\r\n]+|{_BLANKS}"


class Splitting(NamedTuple):
    """How text becomes the words that BPE merges within."""

    patterns: tuple[str, ...]
    """Each splits what the one before has left."""
    prefers_whole_words: bool = False
    adds_bos: bool = False
    composes: bool = False


_LLAMA3 = Splitting((_words(r"\p{N}{1,3}"),), prefers_whole_words=True, adds_bos=True)
QWEN = Splitting((_words(r"\p{N}"),), composes=True)
_TEKKEN_WORDS = _words(r"\p{N}", f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*", after_marks="/")
TEKKEN = _LLAMA3._replace(patterns=(_TEKKEN_WORDS,))
SPLITTINGS = {
    "gpt-2": Splitting((_GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), QWEN),
    **dict.fromkeys(("tekken", "pixtral"), TEKKEN),
    "deepseek-llm": Splitting(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
            r"\s+$",
            r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
            r"\p{N}",
        )
    ),
    "deepseek-coder": Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", r"\p{N}")
    ),
    "deepseek-v3": Splitting(
        (
            r"\p{N}{1,3}",
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|"
            + _BLANKS,
        )
    ),
}
