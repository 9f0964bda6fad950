"""A GGUF file only names its way of splitting text. These are the patterns that the names stand for."""

from collections.abc import Mapping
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


def _cased_words(upper: str = _UPPER, lower: str = _LOWER, ending: str = f"(?i:{_CONTRACTIONS})?") -> str:
    """A capital after a small letter starts a new word."""
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


class Splitting(NamedTuple):
    """How text becomes the words that BPE merges within."""

    patterns: tuple[str, ...]
    """Each splits what the one before has left."""
    prefers_whole_words: bool = False
    adds_bos: bool = False
    composes: bool = False


_LLAMA3 = Splitting((_words(r"\p{N}{1,3}"),), prefers_whole_words=True, adds_bos=True)
_QWEN = Splitting((_words(r"\p{N}"),), composes=True)
# Combining marks stay with their letters.
_QWEN35_WORDS = (
    rf"(?i:{_CONTRACTIONS})|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|\s*[\r\n]+|{_BLANKS}"
)
_QWEN35 = Splitting((_QWEN35_WORDS,), composes=True)
TEKKEN = _LLAMA3._replace(patterns=(_words(r"\p{N}", _cased_words(ending=""), after_marks="/"),))
_GPT4O_WORDS = _words(r"\p{N}{1,3}", _cased_words(), after_marks="/")
_KIMI_LETTERS = r"\p{Han}+|" + _cased_words(rf"[{_UPPER}&&\P{{Han}}]", rf"[{_LOWER}&&\P{{Han}}]")
SPLITTINGS = {
    **dict.fromkeys(("gpt-2", "phi-2", "roberta-bpe", "granite-docling"), Splitting((_GPT2_WORDS,))),
    **dict.fromkeys(("olmo", "mpt", "modern-bert"), Splitting((_GPT2_WORDS,), composes=True)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), Splitting((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "lfm2"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN),
    "qwen35": _QWEN35,
    **dict.fromkeys(("glm4", "glm5", "chatglm-bpe"), _LLAMA3._replace(adds_bos=False)),
    **dict.fromkeys(("gpt-4o", "llama4"), Splitting((_GPT4O_WORDS,), prefers_whole_words=True)),
    "minimax-m2": Splitting((_GPT4O_WORDS,), composes=True),
    "kimi-k2": Splitting((_words(r"\p{N}{1,3}", _KIMI_LETTERS),), prefers_whole_words=True),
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

FORCED = {"qwen2": (_QWEN,), **dict.fromkeys(("qwen35", "qwen35moe"), (_QWEN35, _QWEN))}
"""For these architectures transformers puts its own splitting in place of any other. A file must name one like it."""

# The vocabularies that were converted before files named their splitting, each with a token and its id.
_DEEPSEEK_BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
_LANDMARKS = {
    "llama-bpe": ("<|begin_of_text|>", 128000),
    "qwen2": ("<|endoftext|>", 151643),
    "deepseek-llm": (_DEEPSEEK_BOS, 100000),
    "deepseek-coder": (_DEEPSEEK_BOS, 32013),
    "starcoder": ("<fim_prefix>", 1),
    "gpt-2": ("<|endoftext|>", 50256),
    "olmo": ("<|padding|>", 1),
}


def recognize(ids: Mapping[str, int]) -> Splitting | None:
    """The splitting that a released vocabulary was trained with. llama.cpp has a stand-in, which fits none of them."""
    return next((SPLITTINGS[name] for name, (token, index) in _LANDMARKS.items() if ids.get(token) == index), None)
