"""The tokenizer that a GGUF file describes. Each key under `tokenizer` is honoured or refused."""

import json
import math
import re
from collections.abc import Collection
from pathlib import Path

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from atom_core.checkpoint import limits
from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.splitting import QWEN, SPLITTINGS, TEKKEN, Splitting
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.checkpoint.json_files import too_large
from atom_core.errors import CheckpointError, cannot_load

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_STARTS_WITH_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")
_PREPEND_SCHEME_KEYS = ("ggml.metaspace.prepend_scheme", "ggml.metaspace_prepend_scheme")

# Roles that change neither how a text is encoded nor where generation stops.
_PASSIVE_ROLES = ("cls", "mask", "fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
_SWITCHED_OFF = (
    *("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents", "dna_auto_tags"),
    *(f"add_{role}_token" for role in ("unk", "unknown", "pad", "padding", "cls", "mask", "eot", "eom")),
)


def save_tokenizer(vocabulary: Vocabulary, folder: Path) -> None:
    """As tokenizer.json and tokenizer_config.json."""
    keys = vocabulary.keys
    _check_tokens(vocabulary)
    tokenizer, bos_by_default = _bare_tokenizer(vocabulary)
    adds_bos = keys.flag("ggml.add_bos_token", bos_by_default)
    templates = _templates(keys, adds_bos)
    endings = set(vocabulary.endings())
    tokenizer.add_tokens(_added_tokens(vocabulary, endings, templates.values()))
    tokenizer.post_processor = _framing(vocabulary, adds_bos)

    named = [{"name": name, "template": template} for name, template in templates.items()]
    has_bos = any("bos_token" in template for template in templates.values())
    config = {
        "bos_token": vocabulary.token_of("bos", even_if_ordinary=has_bos),
        "eos_token": vocabulary.token_of("eos", even_if_ordinary=True),
        "unk_token": vocabulary.token_of("unknown"),
        "pad_token": vocabulary.token_of("padding"),
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": keys.flag("ggml.clean_spaces", False),
        "chat_template": named[0]["template"] if len(named) == 1 else named or None,
    }
    _refuse_other_keys(keys)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _refusal(vocabulary: Vocabulary, cause: str) -> CheckpointError:
    return cannot_load(f"{vocabulary.path} {cause}", vocabulary.keys.remedy)


def _check_tokens(vocabulary: Vocabulary) -> None:
    lengths = list(map(len, vocabulary.tokens))
    if (longest := max(lengths, default=0)) > limits.GGUF_TOKEN_CHARACTERS:
        raise too_large(f"a token in {vocabulary.path}", longest, "characters", limits.GGUF_TOKEN_CHARACTERS)
    if (squared := sum(length * length for length in lengths)) > limits.GGUF_SQUARED_TOKEN_CHARACTERS:
        things = "as the sum of its tokens' squared lengths"
        raise too_large(str(vocabulary.path), squared, things, limits.GGUF_SQUARED_TOKEN_CHARACTERS)
    if len(vocabulary.ids) != len(vocabulary.tokens):
        raise _refusal(vocabulary, "has the same token twice")


def _refuse_other_keys(keys: Keys) -> None:
    keys.ignore(*(f"ggml.{role}_token_id" for role in _PASSIVE_ROLES))
    keys.ignore("chat_templates", "ggml.token_type_count")  # a list of the templates' names, and a size of BERT's
    for key in _SWITCHED_OFF:
        keys.require(f"ggml.{key}", False)
    keys.require("ggml.precompiled_charsmap", [])
    keys.require("ggml.bos_token_ids", [keys.integer("ggml.bos_token_id", -1)])
    keys.refuse_unread()


def _bare_tokenizer(vocabulary: Vocabulary) -> tuple[Tokenizer, bool]:
    """Without its added tokens and its framing, and whether one of its kind starts a text with BOS."""
    keys = vocabulary.keys
    kind = keys.text("ggml.model", "none")
    if kind not in ("gpt2", "llama"):
        raise _refusal(vocabulary, f"has a tokenizer of the kind {kind}, which ATOM does not know")
    splitting = _splitting(vocabulary) if kind == "gpt2" else None
    # For this architecture transformers puts its own splitting in place of any other.
    if keys.header.get("general.architecture", str) == "qwen2" and splitting != QWEN:
        raise _refusal(vocabulary, "is a Qwen2 with another model's tokenizer")
    tokenizer = _byte_level(vocabulary, splitting) if splitting else _sentencepiece(vocabulary)
    if keys.has("huggingface.json"):
        tokenizer = _embedded(vocabulary)
    return tokenizer, splitting.adds_bos if splitting else True


def _embedded(vocabulary: Vocabulary) -> Tokenizer:
    """The original tokenizer.json, which says more than the other keys can."""
    text = vocabulary.keys.text("huggingface.json", "")
    try:
        tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise _refusal(vocabulary, f"has a tokenizer.huggingface.json that is no tokenizer ({error})") from error
    if not tokenizer.get_vocab().items() <= vocabulary.ids.items():
        raise _refusal(vocabulary, "has other tokens in tokenizer.huggingface.json than in tokenizer.ggml.tokens")
    tokenizer.no_truncation()
    tokenizer.no_padding()
    return tokenizer


def _templates(keys: Keys, adds_bos: bool) -> dict[str, str]:
    """The chat templates, by name."""
    templates = {name: keys.text(f"chat_template.{name}", "") for name in keys.under("chat_template")}
    templates = {"default": keys.text("chat_template", "")} | templates
    return {name: _starting_with_bos(text) if adds_bos else text for name, text in templates.items() if text}


def _starting_with_bos(template: str) -> str:
    """Hosts add nothing to a rendered chat, where llama.cpp adds BOS. So the template must, unless it has already."""
    if _STARTS_WITH_BOS.match(template):
        return template
    # Jinja drops a template's last newline, and the first one after a tag. The + keeps the blanks before a tag.
    body = re.sub(r"\r?\n\Z", "", template)
    return (
        "{% set rendered_chat %}\n" + body + "{%+ endset %}"
        "{% if not rendered_chat.lstrip().startswith(bos_token) %}{{ bos_token }}{% endif %}{{ rendered_chat }}"
    )


def _added_tokens(vocabulary: Vocabulary, endings: Collection[int], templates: Collection[str]) -> list[AddedToken]:
    """The tokens that are matched whole, before a text is split. The special ones are left out of an answer."""
    added = []
    for index, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True)):
        # An ordinary token that merely spells an ending, as Qwen's </s> does, is split as the model learned it.
        ends = index in endings and (kind != TokenType.NORMAL or any(token in template for template in templates))
        is_special = ends or kind in (TokenType.CONTROL, TokenType.UNKNOWN)
        if is_special or kind == TokenType.USER_DEFINED:
            added.append(AddedToken(token, special=is_special, normalized=False))
    return added


def _framing(vocabulary: Vocabulary, adds_bos: bool) -> processors.TemplateProcessing:
    keys = vocabulary.keys
    adds_eos = keys.flag("ggml.add_eos_token", False)
    ids = {role: vocabulary.id_of(role) for role, is_added in (("bos", adds_bos), ("eos", adds_eos)) if is_added}
    if None in ids.values():
        raise corrupt(vocabulary.path, "it asks for a first or a last token that it does not name")
    separator = vocabulary.id_of("seperator")  # as the format spells it
    if keys.flag("ggml.add_sep_token", False) and separator is not None:
        ids["sep"] = separator

    def pieces(*wanted: str) -> list[str]:
        return [piece for piece in wanted if piece in ids or piece.startswith("$")]

    special = [{"id": role, "ids": [index], "tokens": [vocabulary.tokens[index or 0]]} for role, index in ids.items()]
    pair = pieces("bos", "$A", "eos", "sep", "bos", "$B", "eos")
    return processors.TemplateProcessing(pieces("bos", "$A", "eos"), pair, special)


def _splitting(vocabulary: Vocabulary) -> Splitting:
    keys = vocabulary.keys
    name = keys.text("ggml.pre", "none")
    if name not in SPLITTINGS:
        raise _refusal(vocabulary, f"names the pre-tokenizer {name}, which ATOM does not know")
    splitting = SPLITTINGS[name]
    # Some of Mistral's configs ask for a leading blank, which Tekken itself never adds.
    keys.require("ggml.add_space_prefix", False, splitting is TEKKEN)
    return splitting._replace(composes=keys.flag("ggml.normalizer.nfc", splitting.composes))


def _stored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    ids = vocabulary.ids
    merges = [merge.partition(" ")[::2] for merge in vocabulary.keys.items("ggml.merges", str)]
    if not all(left in ids and right in ids and left + right in ids for left, right in merges):
        raise corrupt(vocabulary.path, "it merges tokens that it does not have")
    return merges


def _byte_level(vocabulary: Vocabulary, splitting: Splitting) -> Tokenizer:
    vocabulary.keys.ignore("ggml.scores")  # some converters fill these in, but the merges give the order
    model = models.BPE(vocabulary.ids, _stored_merges(vocabulary), ignore_merges=splitting.prefers_whole_words)
    tokenizer = Tokenizer(model)
    if splitting.composes:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    keys = vocabulary.keys
    keys.ignore("ggml.pre")  # it splits nothing before it merges
    unk_token = vocabulary.token_of("unknown", even_if_ordinary=True)
    merges = _merges_by_score(vocabulary)
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unk_token, fuse_unk=True, byte_fallback=True))

    composing = [normalizers.NFC()] if keys.flag("ggml.normalizer.nfc", False) else []
    tokenizer.normalizer = normalizers.Sequence([*composing, normalizers.Replace(" ", _SPACE)])
    scheme = _prepend_scheme(vocabulary)
    adds_space = scheme != "never"
    if adds_space:
        # Metaspace prepends nothing to a piece that starts with its blank, but SentencePiece does at a text's start.
        # So the first step prepends a plain blank there, of which the normalizer has left none.
        at_start = pre_tokenizers.Metaspace(" ", prepend_scheme="first", split=False)
        after_special = pre_tokenizers.Metaspace(_SPACE, prepend_scheme=scheme, split=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([at_start, after_special])
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(adds_space))])
    return tokenizer


def _prepend_scheme(vocabulary: Vocabulary) -> str:
    """Whether a blank leads the "first" piece of a text, "always" a piece between special tokens too, or "never"."""
    keys = vocabulary.keys
    # The Mistrals that have this token write their own blanks in their templates.
    scheme = "first" if "[INST]" in vocabulary.ids else "always"
    for key in _PREPEND_SCHEME_KEYS:
        keys.require(key, "first", "always", "never")
        scheme = keys.text(key, scheme)
    return scheme if keys.flag("ggml.add_space_prefix", True) else "never"


def _merges_by_score(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """Of all neighbours, SentencePiece first joins those that make the token with the best score."""
    keys = vocabulary.keys
    tokens = vocabulary.tokens
    scores = keys.items("ggml.scores", float)
    if len(scores) != len(tokens) or any(map(math.isnan, scores)):
        raise corrupt(vocabulary.path, "it does not give each token a score")
    ordinary = [index for index, kind in enumerate(vocabulary.kinds) if kind == TokenType.NORMAL]
    keys.ignore("ggml.merges")
    # A file that was converted from tokenizer.json has one score for all, and may have the merges.
    if keys.has("ggml.merges") and len({scores[index] for index in ordinary}) == 1:
        return _stored_merges(vocabulary)
    # Among equal scores the ids give the order, but for runs of blanks, which come early and are joined last.
    ordinary.sort(key=lambda index: (-scores[index], not tokens[index].strip(_SPACE)))
    pieces = (tokens[index] for index in ordinary)
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in vocabulary.ids and right in vocabulary.ids]
