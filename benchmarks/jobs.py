"""What the servers are asked to do. Each round has prompts of its own, so that no prefix cache knows them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tokenizers import Tokenizer

from benchmarks.client import Answer, Request

MAX_ROUNDS = 10
"""There are prompts for these, and for round 0, which warms up."""
USERS = 8
DOCUMENT_TOKENS = 3000
_SYSTEM_TOKENS = 500
_REWRITE_TOKENS = 128

_TOPICS = (
    "The tides", "Sourdough bread", "The printing press", "Vaccines", "Compound interest", "Volcanoes", "Chess",
    "The Roman roads", "Honey bees", "Solar panels", "Jazz", "Public libraries", "Glaciers", "Bicycles", "Coffee",
    "Suspension bridges", "Sleep", "Lighthouses", "Coral reefs", "Railways", "Telescopes", "Paper money",
)  # fmt: skip
_TASKS = (
    "explain this subject to a beginner, in several paragraphs.",
    "write a long essay on the history of this subject.",
    "describe five common mistakes that people make about this subject.",
    "plan a lesson on this subject, step by step.",
)
_QUESTIONS = [f"{topic}: {task}" for task in _TASKS for topic in _TOPICS]

_FACT = {
    "type": "object",
    "properties": {"title": {"type": "string"}, "year": {"type": "integer"}, "summary": {"type": "string"}},
    "required": ["title", "year", "summary"],
    "additionalProperties": False,
}
_FACTS = {"type": "array", "items": _FACT, "minItems": 32}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "facts", "schema": _FACTS}}
"""A `response_format` that takes hundreds of tokens to satisfy."""


class Passages:
    """This repository's docs, cut into passages."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        pages = sorted(Path(__file__).parent.with_name("docs").glob("*.md"))
        text = "\n".join(page.read_text() for page in pages)
        prose = "\n\n".join(paragraph for paragraph in text.split("\n\n") if paragraph[:1].isalpha())
        self._tokenizer = tokenizer
        self._text = tokenizer.encode(text, add_special_tokens=False).ids
        self._prose = tokenizer.encode(prose, add_special_tokens=False).ids

    def document(self, index: int, length: int) -> str:
        """With its tables and code."""
        return self._tokenizer.decode(_passage(self._text, index, length))

    def prose(self, index: int, length: int) -> str:
        return self._tokenizer.decode(self.prose_ids(index, length))

    def prose_ids(self, index: int, length: int) -> list[int]:
        return _passage(self._prose, index, length)


def _passage(token_ids: list[int], index: int, length: int) -> list[int]:
    passage = token_ids[index * length : (index + 1) * length]
    if len(passage) < length:
        raise ValueError(f"The docs hold only {index} passages of {length} tokens. Ask for fewer rounds.")
    return passage


def _chat(question: str, system: str = "You are a helpful assistant.", **options: object) -> Request:
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": messages, "temperature": 0, **options}


def _greedy(_: Passages, index: int) -> list[Request]:
    return [_chat(_QUESTIONS[index])]


def _sampled(_: Passages, index: int) -> list[Request]:
    return [_chat(_QUESTIONS[-1 - index], temperature=0.8, top_p=0.9, seed=index)]


def _rewrite(passages: Passages, index: int) -> list[Request]:
    text = passages.prose(index, _REWRITE_TOKENS)
    return [_chat(f"Rewrite this text with correct spelling, and change nothing else.\n\n{text}")]


def _json(_: Passages, index: int) -> list[Request]:
    question = f"{_TOPICS[index]}: list facts on this subject in JSON, each with a title, a year and a summary."
    return [_chat(question, response_format=JSON_FORMAT)]


def _document(passages: Passages, index: int) -> list[Request]:
    text = passages.document(index, DOCUMENT_TOKENS)
    return [_chat(f"{text}\n\nSummarize the document above in several paragraphs.")]


def _users(passages: Passages, index: int) -> list[Request]:
    system = f"You are a helpful assistant. These notes may be of use.\n\n{passages.prose(0, _SYSTEM_TOKENS)}"
    return [_chat(question, system) for question in _QUESTIONS[index * USERS : (index + 1) * USERS]]


def _prefill_rate(answers: Sequence[Answer]) -> float:
    return answers[0].prefill_rate


def _decode_rate(answers: Sequence[Answer]) -> float:
    return answers[0].decode_rate


def _throughput(answers: Sequence[Answer]) -> float:
    """All the new tokens, over the time from the first request to the last token."""
    start = min(answer.sent for answer in answers)
    end = max(answer.arrivals[-1] for answer in answers)
    return sum(answer.completion_tokens for answer in answers) / (end - start)


@dataclass(frozen=True)
class Job:
    """Requests that are sent at once, and the rows of the table that their answers give."""

    requests: Callable[[Passages, int], list[Request]]
    """For the round with this index."""
    rows: Mapping[str, Callable[[Sequence[Answer]], float]]
    users: int = 1
    warm_up: bool = True


JOBS = {
    "greedy": Job(_greedy, {"Chat, greedy": _decode_rate}),
    "sampled": Job(_sampled, {"Chat, sampled": _decode_rate}),
    "rewrite": Job(_rewrite, {"Rewriting a text": _decode_rate}),
    "json": Job(_json, {"JSON by a schema": _decode_rate}),
    "document": Job(
        _document, {f"Prefill of {DOCUMENT_TOKENS:,}": _prefill_rate, "Decode after it": _decode_rate}, warm_up=False
    ),
    "users": Job(_users, {"Eight users, one system prompt": _throughput}, users=USERS),
}
