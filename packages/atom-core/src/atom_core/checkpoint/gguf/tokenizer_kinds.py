"""The kinds of tokenizer that GGUF has: how each normalizes, splits and joins a text, without its special tokens."""

import math
from collections.abc import Callable
from typing import NamedTuple

from gguf import TokenType
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.splitting import FORCED, SPLITTINGS, TEKKEN, Splitting, recognize
from atom_core.checkpoint.gguf.vocabulary import SPACE, Vocabulary

_PREPEND_SCHEME_KEYS = ("ggml.metaspace.prepend_scheme", "ggml.metaspace_prepend_scheme")
_LEAST_TRIE_BYTES = 1024  # a unit of 4 bytes for each first byte


class Bare(NamedTuple):
    """A tokenizer without its added tokens and its framing."""

    tokenizer: Tokenizer
    adds_bos: bool = True
    """Whether one of its kind starts a text with BOS, where the file does not say."""


def bare_tokenizer(vocabulary: Vocabulary) -> Bare:
    """Raises CheckpointError for a kind, or a way of splitting, that ATOM does not know."""
    if vocabulary.kind not in _KINDS:
        raise vocabulary.refusal(f"has a tokenizer of the kind {vocabulary.kind}, which ATOM does not know")
    splitting = _splitting(vocabulary) if vocabulary.kind == "gpt2" else None
    if vocabulary.architecture in FORCED and splitting not in FORCED[vocabulary.architecture]:
        raise vocabulary.refusal(f"is a {vocabulary.architecture} with another model's tokenizer")
    vocabulary.keys.ignore("ggml.pre")  # each of the other kinds has only one way of splitting
    bare = _KINDS[vocabulary.kind](vocabulary)
    return bare._replace(tokenizer=_embedded(vocabulary)) if vocabulary.keys.has("huggingface.json") else bare


def _embedded(vocabulary: Vocabulary) -> Tokenizer:
    """The original tokenizer.json, which says more than the other keys can."""
    text = vocabulary.keys.text("huggingface.json", "")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise vocabulary.refusal(f"has a tokenizer.huggingface.json that is no tokenizer ({error})") from error
    if not tokenizer.get_vocab().items() <= vocabulary.ids.items():
        raise vocabulary.refusal("has other tokens in tokenizer.huggingface.json than in tokenizer.ggml.tokens")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _splitting(vocabulary: Vocabulary) -> Splitting:
    keys = vocabulary.keys
    name = keys.text("ggml.pre", "default")
    splitting = recognize(vocabulary.ids) if name == "default" else SPLITTINGS.get(name)
    if splitting is None and name == "default":
        raise vocabulary.refusal("names no pre-tokenizer in tokenizer.ggml.pre, and ATOM does not know its vocabulary")
    if splitting is None:
        raise vocabulary.refusal(f"names the pre-tokenizer {name}, which ATOM does not know")
    # Some of Mistral's configs ask for a leading blank, which Tekken itself never adds.
    keys.require("ggml.add_space_prefix", False, splitting is TEKKEN)
    return splitting._replace(composes=keys.flag("ggml.normalizer.nfc", splitting.composes))


def _stored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    ids = vocabulary.ids
    merges = [merge.partition(" ")[::2] for merge in vocabulary.keys.items("ggml.merges", str)]
    if not all(left in ids and right in ids and left + right in ids for left, right in merges):
        raise corrupt(vocabulary.path, "it merges tokens that it does not have")
    return merges


def _scores(vocabulary: Vocabulary) -> list[float]:
    scores = vocabulary.keys.items("ggml.scores", float)
    if len(scores) != len(vocabulary.tokens) or any(map(math.isnan, scores)):
        raise corrupt(vocabulary.path, "it does not give each token a score")
    return scores


def _unknown_token(vocabulary: Vocabulary) -> str:
    token = vocabulary.token_of("unknown", even_if_ordinary=True)
    if token is None:
        raise corrupt(vocabulary.path, "it names no token for unknown text")
    return token


def _byte_level(vocabulary: Vocabulary) -> Bare:
    splitting = _splitting(vocabulary)
    vocabulary.keys.ignore("ggml.scores")  # some converters fill these in, but the merges give the order
    model = models.BPE(vocabulary.ids, _stored_merges(vocabulary), ignore_merges=splitting.prefers_whole_words)
    tokenizer = Tokenizer(model)
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return Bare(tokenizer, splitting.adds_bos)


def _sentencepiece(vocabulary: Vocabulary) -> Bare:
    keys = vocabulary.keys
    unk_token = vocabulary.token_of("unknown", even_if_ordinary=True)
    keys.ignore("ggml.scores")
    merges = _stored_merges(vocabulary) if vocabulary.kind == "gemma4" else _merges_by_score(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True))

    composing = [normalizers.NFC()] if keys.flag("ggml.normalizer.nfc", False) else []
    tokenizer.normalizer = normalizers.Sequence([*composing, normalizers.Replace(" ", SPACE)])
    scheme = _prepend_scheme(vocabulary)
    adds_space = scheme != "never"
    if adds_space:
        # Metaspace prepends nothing to a piece that starts with its blank, but SentencePiece does at a text's start.
        # So the first step prepends a plain blank there, of which the normalizer has left none.
        at_start = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        after_special = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme, split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([at_start, after_special])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    return Bare(tokenizer)


def _prepend_scheme(vocabulary: Vocabulary) -> str:
    """Whether a blank leads the "first" piece of a text, "always" a piece between special tokens too, or "never"."""
    keys = vocabulary.keys
    # The Mistrals that have this token write their own blanks in their templates.
    scheme = "first" if "[INST]" in vocabulary.ids else "always"
    for key in _PREPEND_SCHEME_KEYS:
        keys.require(key, "first", "always", "never")
        scheme = keys.text(key, scheme)
    return scheme if keys.flag("ggml.add_space_prefix", vocabulary.kind != "gemma4") else "never"


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Of all neighbours, SentencePiece first joins those that make the token with the best score."""
    keys = vocabulary.keys
    tokens = vocabulary.tokens
    scores = _scores(vocabulary)
    ordinary = [index for index, kind in enumerate(vocabulary.kinds) if kind == TokenType.NORMAL]
    keys.ignore("ggml.merges")
    # A file that was converted from tokenizer.json has one score for all, and may have the merges.
    if keys.has("ggml.merges") and len({scores[index] for index in ordinary}) == 1:
        return _stored_merges(vocabulary)
    # Among equal scores the ids give the order, but for runs of blanks, which come early and are joined last.
    ordinary.sort(key=lambda index: (-scores[index], not tokens[index].strip(SPACE)))
    pieces = (tokens[index] for index in ordinary)
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in vocabulary.ids and right in vocabulary.ids]


def _wordpiece(vocabulary: Vocabulary) -> Bare:
    """BERT's."""
    keys = vocabulary.keys
    # Older files do not say whether the model is cased, but only a cased one has capitals.
    lowercase = keys.flag("ggml.normalizer.lowercase", "A" not in vocabulary.ids)
    strip_accents = keys.flag("ggml.normalizer.strip_accents", lowercase)
    tokenizer = Tokenizer(models.WordPiece(vocabulary.ids, unk_token=_unknown_token(vocabulary)))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    return Bare(tokenizer)


def _unigram(vocabulary: Vocabulary) -> Bare:
    """XLM-RoBERTa's."""
    keys = vocabulary.keys
    # It always collapses blanks. From a tokenizer.json, the converter fills this key with an unrelated setting.
    keys.ignore("ggml.remove_extra_whitespaces")
    pieces = list(zip(vocabulary.tokens, _scores(vocabulary), strict=True))
    tokenizer = Tokenizer(models.Unigram(pieces, vocabulary.ids[_unknown_token(vocabulary)]))
    if keys.has("ggml.precompiled_charsmap"):
        tokenizer.normalizer = _character_map(vocabulary)
    scheme = _prepend_scheme(vocabulary)
    marking = pre_tokenizers.Metaspace(SPACE, prepend_scheme=scheme)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), marking])
    tokenizer.decoder = decoders.Metaspace(SPACE, prepend_scheme=scheme)
    return Bare(tokenizer)


def _character_map(vocabulary: Vocabulary) -> normalizers.Normalizer:
    """SentencePiece's table of replacements: the size of a trie, the trie, and the texts that it points to."""
    table = bytes(byte % 256 for byte in vocabulary.keys.items("ggml.precompiled_charsmap", int))  # they may be signed
    damaged = corrupt(vocabulary.path, "tokenizer.ggml.precompiled_charsmap is no table of replacements")
    if not _LEAST_TRIE_BYTES <= int.from_bytes(table[:4], "little") < len(table):
        raise damaged
    try:
        return normalizers.Precompiled(table)
    except Exception as error:  # the library raises nothing narrower
        raise damaged from error


_KINDS: dict[str, Callable[[Vocabulary], Bare]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _sentencepiece,
    "bert": _wordpiece,
    "t5": _unigram,
}
