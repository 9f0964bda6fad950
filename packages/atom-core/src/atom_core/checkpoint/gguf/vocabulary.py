"""A GGUF file's tokens, and the roles of some."""

from typing import Any

from gguf import TokenType

from atom_core.checkpoint.gguf.header import Header, corrupt
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.errors import CheckpointError, cannot_load

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_REMEDY = "Give the host the original model's tokenizer, with --tokenizer in vLLM or --tokenizer-path in SGLang."

# A file often names only one of the tokens at which its model stops, and gives the others any type.
# So, as in llama.cpp, they are known by their text.
_ENDS_OF_TEXT = (
    "</s>",
    "<eos>",
    "[EOS]",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
)
_ENDS_OF_TURN = (
    *("<|im_end|>", "<|ifm|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<|end|>", "[EOT]", "[e~["),
    *("<end_of_turn>", "<end_of_utterance>", "<turn|>", "<|tool_response>"),
    *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>"),
)
_ENDS_OF_INFILL = (
    *("<EOT>", "_<EOT>", "\u2581<EOT>", "<|file_sep|>", "<|plamo:file_separator|>"),
    *("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    *("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
)
# Beside any of these tokens, the ending means something else: the end of a channel, or an HTML tag.
_NO_ENDING_BESIDE = {"<|end|>": ("<|call|>", "<|calls|>"), "</s>": ("<|tool_response>", "<|plamo:eos|>")}
_ENDING_ROLES = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")


class Vocabulary:
    """`keys` are those under `tokenizer`."""

    def __init__(self, header: Header) -> None:
        self.path = header.path
        self.keys = Keys(header, "tokenizer", _REMEDY)
        self.architecture: str = header.get("general.architecture", str)
        self.kind = self.keys.text("ggml.model", "none")
        self.tokens: list[str] = self.keys.items("ggml.tokens", str)
        self.kinds: list[int] = self.keys.items("ggml.token_type", int)
        if len(self.kinds) != len(self.tokens):
            raise corrupt(header.path, "it does not give each token a type")
        if self.kind == "bert":
            self.tokens = list(map(_as_wordpiece, self.tokens, self.kinds))
        self.ids = {token: index for index, token in enumerate(self.tokens)}
        self.keys.ignore("ggml.suppress_tokens")  # it is among the sampling defaults

    def refusal(self, cause: str) -> CheckpointError:
        """Of the tokenizer alone."""
        return cannot_load(f"{self.path} {cause}", _REMEDY)

    def token_ids(self) -> dict[str, Any]:
        """The keys for config.json and generation_config.json."""
        return {"bos_token_id": self.id_of("bos"), "eos_token_id": self.endings() or None}

    def endings(self) -> list[int]:
        """The tokens at which generation stops."""
        named = [self.id_of(role) for role in _ENDING_ROLES]
        listed = self.keys.items("ggml.eos_token_ids", int) if self.keys.has("ggml.eos_token_ids") else []
        spelled = [
            self.ids.get(token)
            for token in (*_ENDS_OF_TURN, *_ENDS_OF_TEXT, *_ENDS_OF_INFILL)
            if self.ids.keys().isdisjoint(_NO_ENDING_BESIDE.get(token, ()))
        ]
        every = dict.fromkeys(named + listed + spelled)
        return [index for index in every if index is not None and 0 <= index < len(self.tokens)]

    def id_of(self, *roles: str) -> int | None:
        """Of the first role that a token has. For any other, converters may write an id outside the vocabulary."""
        indices = [self.keys.integer(f"ggml.{role}_token_id", -1) for role in roles]
        return next((index for index in indices if 0 <= index < len(self.tokens)), None)

    def token_of(self, role: str, even_if_ordinary: bool = False) -> str | None:
        """transformers makes any token with a role special, and so would drop a "!" that a file pads with."""
        index = self.id_of(role)
        if index is None or (self.kinds[index] == TokenType.NORMAL and not even_if_ordinary):
            return None
        return self.tokens[index]


def _as_wordpiece(token: str, kind: int) -> str:
    """The converter marks the pieces that start a word, where BERT marks those that go on with one."""
    if token.startswith(SPACE):
        return token.removeprefix(SPACE)
    is_bracketed = token.startswith("[") and token.endswith("]")  # as [unused0], which older converters left alone
    return token if is_bracketed or kind == TokenType.CONTROL else f"##{token}"
