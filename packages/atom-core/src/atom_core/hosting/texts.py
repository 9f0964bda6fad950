"""Turns a text, or a pair of texts, into the tokens that sentence-transformers would give the model."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from atom_core.checkpoint.sentence_transformers.text_settings import TextSettings

NO_CHATS = "ATOM applies this checkpoint's prompt, template and case only to plain text. Send each input as a string."
_PAIR_ROLES = ("query", "document")
# They differ in their first character, in their last, and in length.
_PROBES = ("7", "a b c")


class Encoded(NamedTuple):
    """One input of a model."""

    token_ids: list[int]
    token_types: list[int] | None
    """Only a pair has them."""


class TextEncoder:
    """Has a tokenizer of its own, because hosts change what theirs add to a text. Bad input raises a ValueError."""

    def __init__(self, settings: TextSettings, tokenizer_name: str, **loading: Any) -> None:
        """`loading` is for transformers' `from_pretrained`."""
        from transformers import AutoTokenizer

        self.settings = settings
        self._tokenizer = AutoTokenizer.from_pretrained(tokenizer_name, **loading)
        self._usual_side = self._tokenizer.truncation_side
        # A call sets the tokenizer's truncation, and hosts call from several threads.
        self._lock = threading.Lock()
        if settings.lower_case:
            self._lower_the_case()
        self._add_missing_ends()

    def encode(
        self,
        texts: Sequence[str],
        *,
        prompt: str | None = None,
        max_length: int | None = None,
        side: str | None = None,
        add_special_tokens: bool = True,
        template_options: Mapping[str, Any] | None = None,
    ) -> Encoded:
        """One text or two. `prompt` takes the default's place. Above `max_length`, they are cut at that `side`."""
        prompt = self.settings.default_prompt if prompt is None else prompt
        cutting = {"truncation": max_length is not None, "max_length": max_length}
        with self._lock:
            self._tokenizer.truncation_side = side or self._usual_side
            if self.settings.template:
                options = {**self.settings.template.options, **(template_options or {})}
                return Encoded(self._encode_chat(texts, prompt, options, max_length), None)
            first, *second = texts
            encoding = self._tokenizer(prompt + first, *second, add_special_tokens=add_special_tokens, **cutting)
        return Encoded(encoding["input_ids"], encoding.get("token_type_ids") if second else None)

    def _encode_chat(
        self, texts: Sequence[str], prompt: str, options: Mapping[str, Any], max_length: int | None
    ) -> list[int]:
        assert self.settings.template
        has_parts = self._takes_parts(len(texts), options)

        def tokens_of(contents: Sequence[str]) -> list[int]:
            chat = self._render(contents, prompt, has_parts, options)
            token_ids: list[int] = self._tokenizer(chat, add_special_tokens=False, verbose=False)["input_ids"]
            return token_ids

        token_ids = tokens_of(texts)
        if max_length is None or len(token_ids) <= max_length:
            return token_ids
        if self._tokenizer.truncation_side == "left":
            return token_ids[len(token_ids) - max_length :]
        ending: list[int] = []
        if self.settings.template.keeps_ending:
            # The model reads its answer off the template's last tokens, which are those that any two chats share.
            ending = _shared_ending(*(tokens_of([probe] * len(texts)) for probe in _PROBES))[-max_length:]
        return token_ids[: max_length - len(ending)] + ending

    def _takes_parts(self, num_texts: int, options: Mapping[str, Any]) -> bool:
        """Whether a message's content is a list of parts. It raises if the template would drop a text."""
        assert self.settings.template
        candidates = {"flat": [False], "structured": [True], "auto": [False, True]}
        failure = ValueError(
            f"ATOM cannot use this model's chat template, which leaves out the {' or the '.join(_roles(num_texts))}'s "
            "text. Correct the template, or remove `message` from modality_config in sentence_bert_config.json."
        )
        usual, other = _PROBES
        # Each text in turn differs from the first chat's.
        chats = [[other if index == varied else usual for index in range(num_texts)] for varied in range(-1, num_texts)]
        for has_parts in candidates[self.settings.template.message_format]:
            try:
                first, *others = (self._render(texts, "", has_parts, options) for texts in chats)
            except ValueError as error:
                failure = error
                continue
            if first not in others:
                return has_parts
        raise failure

    def _render(self, texts: Sequence[str], prompt: str, has_parts: bool, options: Mapping[str, Any]) -> str:
        turns = [("system", prompt)] if prompt else []
        turns += zip(_roles(len(texts)), texts, strict=True)
        messages = [
            {"role": role, "content": [{"type": "text", "text": text}] if has_parts else text} for role, text in turns
        ]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:  # a template is a program, and may raise anything
            raise ValueError(
                f"ATOM cannot put this input into the model's chat template: {error!s:.300}. Correct the template."
            ) from error

    def _lower_the_case(self) -> None:
        """In the normalizer, so that special tokens in a text stay as they are."""
        from tokenizers import normalizers

        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None:
            raise ValueError("ATOM needs a tokenizer.json for do_lower_case. Save the tokenizer with transformers 5.")
        others = [] if backend.normalizer is None else [backend.normalizer]
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *others])

    def _add_missing_ends(self) -> None:
        """transformers 5 ignores add_bos_token and add_eos_token where there is a tokenizer.json."""
        tokenizer = self._tokenizer
        if not (self.settings.adds_bos or self.settings.adds_eos):
            return
        is_added = tokenizer("a", return_special_tokens_mask=True)["special_tokens_mask"]
        has_bos = is_added[:1] == [1]
        has_eos = is_added[-1:] == [1]
        lacks_bos = self.settings.adds_bos and not has_bos and tokenizer.bos_token_id is not None
        lacks_eos = self.settings.adds_eos and not has_eos and tokenizer.eos_token_id is not None
        if lacks_bos or lacks_eos:
            tokenizer.add_bos_token = has_bos or lacks_bos
            tokenizer.add_eos_token = has_eos or lacks_eos


def _shared_ending(first: list[int], second: list[int]) -> list[int]:
    shortest = min(len(first), len(second))
    length = next((count for count in range(shortest) if first[-1 - count] != second[-1 - count]), shortest)
    return first[len(first) - length :]


def _roles(num_texts: int) -> Sequence[str]:
    return _PAIR_ROLES if num_texts == 2 else ("user",)
