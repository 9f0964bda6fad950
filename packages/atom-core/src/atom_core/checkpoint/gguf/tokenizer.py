"""The tokenizer that a GGUF file describes. Each key under `tokenizer` is honoured or refused."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, processors

from atom_core.checkpoint import limits
from atom_core.checkpoint.gguf.header import corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.pooling import rerank_chat_template
from atom_core.checkpoint.gguf.tokenizer_kinds import bare_tokenizer
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.checkpoint.json_files import too_large

_STARTS_WITH_BOS = re.compile(r"\{\{-?\s*bos_token\s*-?\}\}")
# Phi-3's special tokens swallow the blanks after them, which no key records. Its files are known by a token.
_ONLY_IN_PHI3 = "<|placeholder1|>"
_KEEP_BLANKS_IN_PHI3 = ("<unk>", "<s>", "<|endoftext|>")

# Roles that change neither how a text is encoded nor where generation stops.
_PASSIVE_ROLES = ("cls", "mask", "fim_pre", "fim_suf", "fim_mid", "prefix", "suffix", "middle")
# What a kind of tokenizer does not read must have these values.
_SWITCHED_OFF = {
    "precompiled_charsmap": [],
    **dict.fromkeys(("remove_extra_whitespaces", "normalizer.lowercase", "normalizer.strip_accents"), False),
    **dict.fromkeys(("add_space_prefix", "dna_auto_tags"), False),
    **{f"add_{role}_token": False for role in ("unk", "unknown", "pad", "padding", "cls", "mask", "eot", "eom")},
}


def save_tokenizer(vocabulary: Vocabulary, folder: Path, named_tokens: Mapping[str, str] | None = None) -> None:
    """As tokenizer.json and tokenizer_config.json. `named_tokens` become attributes of the tokenizer."""
    keys = vocabulary.keys
    _check_tokens(vocabulary)
    tokenizer, bos_by_default = bare_tokenizer(vocabulary)
    adds_bos = keys.flag("ggml.add_bos_token", bos_by_default)
    templates = _templates(keys, adds_bos)
    endings = set(vocabulary.endings())
    tokenizer.add_tokens(_added_tokens(vocabulary, endings, templates.values()))
    is_encoder = vocabulary.architecture.endswith("bert")
    tokenizer.post_processor = _encoder_framing(vocabulary) if is_encoder else _framing(vocabulary, adds_bos)

    named = [{"name": name, "template": template} for name, template in templates.items()]
    has_bos = any("bos_token" in template for template in templates.values())
    config: dict[str, Any] = {
        "bos_token": vocabulary.token_of("bos", even_if_ordinary=has_bos),
        "eos_token": vocabulary.token_of("eos", even_if_ordinary=True),
        "unk_token": vocabulary.token_of("unknown"),
        "pad_token": vocabulary.token_of("padding"),
        "tokenizer_class": "PreTrainedTokenizerFast",
        "clean_up_tokenization_spaces": keys.flag("ggml.clean_spaces", False),
        "chat_template": named[0]["template"] if len(named) == 1 else named or None,
    }
    if vocabulary.kind == "bert":
        config["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
    if named_tokens:
        config["extra_special_tokens"] = dict(named_tokens)
    _refuse_other_keys(keys)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def _check_tokens(vocabulary: Vocabulary) -> None:
    lengths = list(map(len, vocabulary.tokens))
    if (longest := max(lengths, default=0)) > limits.GGUF_TOKEN_CHARACTERS:
        raise too_large(f"a token in {vocabulary.path}", longest, "characters", limits.GGUF_TOKEN_CHARACTERS)
    if (squared := sum(length * length for length in lengths)) > limits.GGUF_SQUARED_TOKEN_CHARACTERS:
        things = "as the sum of its tokens' squared lengths"
        raise too_large(str(vocabulary.path), squared, things, limits.GGUF_SQUARED_TOKEN_CHARACTERS)
    if len(vocabulary.ids) != len(vocabulary.tokens):
        raise vocabulary.refusal("has the same token twice")


def _refuse_other_keys(keys: Keys) -> None:
    keys.ignore(*(f"ggml.{role}_token_id" for role in _PASSIVE_ROLES))
    keys.ignore("chat_templates", "ggml.token_type_count")  # a list of the templates' names, and a size of BERT's
    for key, off in _SWITCHED_OFF.items():
        if keys.is_unread(f"ggml.{key}"):
            keys.require(f"ggml.{key}", off)
    keys.require("ggml.bos_token_ids", [keys.integer("ggml.bos_token_id", -1)])
    keys.refuse_unread()


def _templates(keys: Keys, adds_bos: bool) -> dict[str, str]:
    """The chat templates, by name."""
    templates = {name: keys.text(f"chat_template.{name}", "") for name in keys.under("chat_template")}
    templates = {"default": keys.text("chat_template", "")} | templates
    if for_pairs := rerank_chat_template(keys.header):
        templates = {"default": for_pairs}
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
    is_phi3 = vocabulary.kind == "llama" and _ONLY_IN_PHI3 in vocabulary.ids
    added = []
    for index, (token, kind) in enumerate(zip(vocabulary.tokens, vocabulary.kinds, strict=True)):
        # An ordinary token that merely spells an ending, as Qwen's </s> does, is split as the model learned it.
        ends = index in endings and (kind != TokenType.NORMAL or any(token in template for template in templates))
        is_special = ends or kind in (TokenType.CONTROL, TokenType.UNKNOWN)
        if is_special or kind == TokenType.USER_DEFINED:
            swallows_blanks = is_phi3 and token not in _KEEP_BLANKS_IN_PHI3
            added.append(AddedToken(token, special=is_special, rstrip=swallows_blanks, normalized=False))
    return added


def _framing(vocabulary: Vocabulary, adds_bos: bool) -> processors.TemplateProcessing:
    """A decoder's. A pair is two texts, each with its own frame."""
    keys = vocabulary.keys
    roles = {"bos": adds_bos, "eos": keys.flag("ggml.add_eos_token", False)}
    ids = {role: vocabulary.id_of(role) for role, is_added in roles.items() if is_added}
    separator = vocabulary.id_of("seperator")  # as the format spells it
    if keys.flag("ggml.add_sep_token", False) and separator is not None:
        ids["sep"] = separator

    def pieces(*wanted: str) -> list[str]:
        return [piece for piece in wanted if piece in ids or piece.startswith("$")]

    return _template(vocabulary, ids, pieces("bos", "$A", "eos"), pieces("bos", "$A", "eos", "sep", "bos", "$B", "eos"))


def _encoder_framing(vocabulary: Vocabulary) -> processors.TemplateProcessing:
    """BERT gives a pair's second text a type of its own. RoBERTa puts two separators before it, and ModernBERT one."""
    # An encoder always has its frame. Files differ in which roles they give the two tokens, and in these switches.
    vocabulary.keys.ignore("ggml.add_eos_token", "ggml.add_sep_token")
    ids = {"bos": vocabulary.id_of("cls", "bos"), "eos": vocabulary.id_of("seperator", "eos")}
    single = ["bos", "$A", "eos"]
    second = ["$B:1", "eos:1"] if vocabulary.kind == "bert" else ["eos", "$B", "eos"]
    if vocabulary.architecture == "modern-bert":
        second = ["$B", "eos"]
    return _template(vocabulary, ids, single, single + second)


def _template(
    vocabulary: Vocabulary, ids: Mapping[str, int | None], single: list[str], pair: list[str]
) -> processors.TemplateProcessing:
    if None in ids.values():
        raise corrupt(vocabulary.path, "it asks for a first or a last token that it does not name")
    special = [{"id": role, "ids": [index], "tokens": [vocabulary.tokens[index or 0]]} for role, index in ids.items()]
    return processors.TemplateProcessing(single, pair, special)
