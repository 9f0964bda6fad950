"""The tokenizer that a GGUF file describes. The file names its way of splitting text, and this knows the patterns."""

from pathlib import Path
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from atom_core.checkpoint.gguf.header import Header, corrupt
from atom_core.errors import cannot_load

_REMEDY = "Give the host the original model's tokenizer, with --tokenizer in vLLM or --tokenizer-path in SGLang."
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# A file often names only one of the tokens at which its model stops.
_ENDINGS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<|end_of_text|>")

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


class _Splitting(NamedTuple):
    patterns: tuple[str, ...]
    """Each splits what the one before has left."""
    prefers_whole_words: bool = False
    adds_bos: bool = False
    composes: bool = False


_LLAMA3 = _Splitting((_words(r"\p{N}{1,3}"),), prefers_whole_words=True, adds_bos=True)
_QWEN = _Splitting((_words(r"\p{N}"),), composes=True)
_TEKKEN_WORDS = _words(r"\p{N}", f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*", after_marks="/")
_SPLITTINGS = {
    "gpt-2": _Splitting((_GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), _Splitting((r"\p{N}", _GPT2_WORDS))),
    **dict.fromkeys(("llama3", "llama-v3", "llama-bpe", "falcon3"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), _Splitting(_LLAMA3.patterns)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), _QWEN),
    **dict.fromkeys(("tekken", "pixtral"), _LLAMA3._replace(patterns=(_TEKKEN_WORDS,))),
    "deepseek-llm": _Splitting(
        (
            r"[\r\n]",
            rf"\s?{_DEEPSEEK_LETTERS}+",
            r"\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+",
            r"\s+$",
            r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+",
            r"\p{N}",
        )
    ),
    "deepseek-coder": _Splitting(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", r"[\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+", r"\p{N}")
    ),
    "deepseek-v3": _Splitting(
        (
            r"\p{N}{1,3}",
            r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
            r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|"
            + _BLANKS,
        )
    ),
}


class Vocabulary:
    """A file's tokens, and the roles of some."""

    def __init__(self, header: Header) -> None:
        self._header = header
        self._tokens: list[str] = header.get_list("tokenizer.ggml.tokens", str)
        self._kinds: list[int] = header.get_list("tokenizer.ggml.token_type", int)
        if len(self._kinds) != len(self._tokens):
            raise corrupt(header.path, "it does not give each token a type")
        self._ids = {token: index for index, token in enumerate(self._tokens)}

    def token_ids(self) -> dict[str, Any]:
        """The keys for config.json and generation_config.json."""
        named = [self._id_of(role) for role in ("eos", "eot", "eom")]
        spelled = [self._ids[token] for token in _ENDINGS if token in self._ids]
        endings = named + [index for index in spelled if self._kinds[index] == TokenType.CONTROL]
        stops = [index for index in dict.fromkeys(endings) if index is not None]
        return {"bos_token_id": self._id_of("bos"), "eos_token_id": stops or None}

    def save_tokenizer(self, path: Path) -> None:
        """As tokenizer.json."""
        header = self._header
        if len(self._ids) != len(self._tokens):
            raise cannot_load(f"{header.path} has the same token twice", _REMEDY)
        kind = header.get("tokenizer.ggml.model", str)
        # For this architecture transformers puts its own splitting in place of any other.
        if header.get("general.architecture", str) == "qwen2" and (kind != "gpt2" or self._splitting() is not _QWEN):
            raise cannot_load(f"{header.path} is a Qwen2 with another model's tokenizer", _REMEDY)
        match kind:
            case "gpt2":
                splitting = self._splitting()
                tokenizer = self._byte_level(splitting)
                adds_bos = splitting.adds_bos
            case "llama":
                tokenizer = self._sentencepiece()
                adds_bos = True
            case _:
                raise cannot_load(
                    f"{header.path} has a tokenizer of the kind {kind}, which ATOM does not know", _REMEDY
                )
        tokenizer.add_tokens(self._added_tokens())
        tokenizer.post_processor = self._framing(adds_bos)
        tokenizer.save(str(path), pretty=False)

    def tokenizer_config(self) -> dict[str, Any]:
        """For tokenizer_config.json."""
        prefix = "tokenizer.chat_template"
        keys = (key for key in self._header.metadata if key == prefix or key.startswith(f"{prefix}."))
        templates = [
            {"name": key.removeprefix(prefix).lstrip(".") or "default", "template": self._header.get(key, str)}
            for key in keys
        ]
        is_in_a_template = any("bos_token" in template["template"] for template in templates)
        return {
            "bos_token": self._token_of("bos", even_if_ordinary=is_in_a_template),
            "eos_token": self._token_of("eos", even_if_ordinary=True),
            "unk_token": self._token_of("unknown"),
            "pad_token": self._token_of("padding"),
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "chat_template": templates[0]["template"] if len(templates) == 1 else templates or None,
        }

    def _id_of(self, role: str) -> int | None:
        index = self._header.get(f"tokenizer.ggml.{role}_token_id", int, -1)
        return index if 0 <= index < len(self._tokens) else None

    def _token_of(self, role: str, even_if_ordinary: bool = False) -> str | None:
        """transformers makes any token with a role special, and so would drop a "!" that a file pads with."""
        index = self._id_of(role)
        if index is None or (self._kinds[index] == TokenType.NORMAL and not even_if_ordinary):
            return None
        return self._tokens[index]

    def _added_tokens(self) -> list[AddedToken]:
        special = (TokenType.CONTROL, TokenType.UNKNOWN)
        return [
            AddedToken(token, special=kind in special, normalized=False)
            for token, kind in zip(self._tokens, self._kinds, strict=True)
            if kind in special or kind == TokenType.USER_DEFINED
        ]

    def _framing(self, adds_bos: bool) -> processors.TemplateProcessing:
        ids = {}
        for role, default in (("bos", adds_bos), ("eos", False)):
            if self._header.get(f"tokenizer.ggml.add_{role}_token", bool, default):
                ids[role] = self._id_of(role)
        if None in ids.values():
            raise corrupt(self._header.path, "it asks for a first or a last token that it does not name")

        def framed(text: str) -> list[str]:
            return [piece for piece in ("bos", text, "eos") if piece in (text, *ids)]

        special = [{"id": role, "ids": [index], "tokens": [self._tokens[index or 0]]} for role, index in ids.items()]
        return processors.TemplateProcessing(framed("$A"), framed("$A") + framed("$B"), special)

    def _splitting(self) -> _Splitting:
        name = self._header.get("tokenizer.ggml.pre", str, "none")
        if name not in _SPLITTINGS:
            raise cannot_load(f"{self._header.path} names the pre-tokenizer {name}, which ATOM does not know", _REMEDY)
        return _SPLITTINGS[name]

    def _byte_level(self, splitting: _Splitting) -> Tokenizer:
        merges = [merge.partition(" ")[::2] for merge in self._header.get_list("tokenizer.ggml.merges", str)]
        if not all(left in self._ids and right in self._ids and left + right in self._ids for left, right in merges):
            raise corrupt(self._header.path, "it merges tokens that it does not have")
        tokenizer = Tokenizer(models.BPE(self._ids, merges, ignore_merges=splitting.prefers_whole_words))
        if splitting.composes:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        """It has scores in place of merges: of all neighbours, those that make the best token are joined first."""
        scores = self._header.get_list("tokenizer.ggml.scores", float)
        if len(scores) != len(self._tokens):
            raise corrupt(self._header.path, "it does not give each token a score")
        best_first = sorted(range(len(scores)), key=lambda index: -scores[index])
        pieces = (self._tokens[index] for index in best_first if self._kinds[index] == TokenType.NORMAL)
        cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
        merges = [(left, right) for left, right in cuts if left in self._ids and right in self._ids]
        unknown = self._id_of("unknown")
        unk_token = None if unknown is None else self._tokens[unknown]
        tokenizer = Tokenizer(models.BPE(self._ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True))

        adds_space = self._header.get("tokenizer.ggml.add_space_prefix", bool, True)
        prefix = [normalizers.Prepend(_SPACE)] if adds_space else []
        tokenizer.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", _SPACE)])
        steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
        return tokenizer
