"""Which parser reads a model's tool calls and its reasoning. The names are vLLM's, which has the most of them."""

from collections.abc import Sequence
from typing import NamedTuple

from atom_core.hosting.command import Service

LISTED_CALLS = "granite"
"""The parser of calls that are one list in JSON, after one of LIST_MARKERS."""
LIST_MARKERS = ("<|tool_call|>", "<tool_call>")
"""The template asks for the first, and the models also write the second."""


class _Rule(NamedTuple):
    """A parser suits the models whose type starts so, and whose chat template has the marker."""

    parser: str
    marker: str
    model_type: str = ""


# The first that suits is taken.
_TOOL_PARSERS = (
    _Rule("openai", "<|channel|>", "gpt_oss"),
    _Rule("gemma4", "<|tool_call>"),
    _Rule(LISTED_CALLS, LIST_MARKERS[0], "granite"),
    _Rule("granite4", "<tool_call>", "granite"),
    _Rule("kimi_k2", "<|tool_calls_section_begin|>"),
    _Rule("lfm2", "<|tool_call_start|>"),
    _Rule("minimax_m2", "<minimax:tool_call>"),
    _Rule("glm47", "</arg_key><arg_value>"),
    _Rule("glm45", "<arg_key>"),
    _Rule("qwen3_coder", "<parameter="),
    _Rule("mistral", "[TOOL_CALLS]"),
    _Rule("hermes", "<tool_call>"),
    _Rule("llama3_json", "ipython<|end_header_id|>"),
)
# A wrong one would take a whole answer for reasoning, so each needs the model's type too.
_REASONING_PARSERS = (
    _Rule("qwen3", "enable_thinking", "qwen3"),
    _Rule("qwen3", r"assistant\n<think>\n' }}", "qwen3"),
    _Rule("glm45", "enable_thinking", "glm"),
    _Rule("gemma4", "enable_thinking", "gemma4"),
    _Rule("minimax_m2", "<think>", "minimax_m2"),
    _Rule("nemotron_v3", "enable_thinking", "nemotron_h"),
)


def tool_parser(service: Service) -> str | None:
    """None if none is known."""
    return _choose(_TOOL_PARSERS, service)


def reasoning_parser(service: Service) -> str | None:
    """None if none is known."""
    return _choose(_REASONING_PARSERS, service)


def _choose(rules: Sequence[_Rule], service: Service) -> str | None:
    of_its_type = (rule for rule in rules if service.model_type.startswith(rule.model_type))
    return next((rule.parser for rule in of_its_type if rule.marker in service.chat_template), None)
