"""A streaming client of the OpenAI API. It shares the server's cores, so it parses nothing until a stream has ended."""

import json
import math
import time
from base64 import b64decode
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import httpx
import numpy as np
from tokenizers import Tokenizer

from atom_core.checkpoint.files import locate

Request = Mapping[str, Any]
"""The body of a chat if it has `messages`, or else of a completion."""

_STREAMING = {"stream": True, "stream_options": {"include_usage": True}}
_TIMEOUT_SECONDS = 1800


def load_tokenizer(model: str | Path) -> Tokenizer:
    """That of a GGUF file, a folder or a hub name."""
    return Tokenizer.from_file(str(locate(model, weights=False, tokenizer=True) / "tokenizer.json"))


@dataclass(frozen=True)
class Answer:
    """The timing of one stream. Moments are those of `time.perf_counter`."""

    sent: float
    arrivals: Sequence[float]
    """Of the chunks, from the first that has text."""
    prompt_tokens: int
    completion_tokens: int
    first_chunk_tokens: int

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / (self.arrivals[0] - self.sent)

    @property
    def decode_rate(self) -> float:
        """The tokens after the first chunk, over the time after it. NaN if there are none."""
        tokens = self.completion_tokens - self.first_chunk_tokens
        seconds = self.arrivals[-1] - self.arrivals[0]
        return tokens / seconds if tokens > 0 and seconds > 0 else math.nan

    @property
    def longest_gap(self) -> float:
        return max((later - earlier for earlier, later in pairwise(self.arrivals)), default=math.nan)


class Client:
    """Of a server on loopback."""

    def __init__(self, port: int, tokenizer: Tokenizer, embeds: bool = False) -> None:
        self._tokenizer = tokenizer
        self._embeds = embeds
        self._http = httpx.Client(
            base_url=f"http://127.0.0.1:{port}/v1",
            timeout=_TIMEOUT_SECONDS,
            trust_env=False,
            # A server that is resumed closes its idle connections, just as the next request would use one.
            limits=httpx.Limits(max_keepalive_connections=0),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def answers(self) -> bool:
        """Whether the server has started, and gives a token or an embedding."""
        try:
            if self._embeds:
                response = self._http.post("embeddings", json={"input": "Hello"})
            else:
                response = self._http.post("completions", json={"prompt": "Hello", "max_tokens": 1})
        except httpx.ConnectError:
            return False
        if response.status_code == httpx.codes.SERVICE_UNAVAILABLE:
            return False
        _require_success(response)
        return True

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """In one request. It asks for base64, as OpenAI's client does."""
        response = self._http.post("embeddings", json={"input": texts, "encoding_format": "base64"})
        _require_success(response)
        return np.stack([np.frombuffer(b64decode(one["embedding"]), np.float32) for one in response.json()["data"]])

    def complete(self, request: Request) -> Any:
        """The body of a completion that is not streamed."""
        response = self._http.post("completions", json=request)
        _require_success(response)
        return response.json()

    def stream(self, request: Request) -> Answer:
        route = "chat/completions" if "messages" in request else "completions"
        sent = time.perf_counter()
        with self._http.stream("POST", route, json={**request, **_STREAMING}) as response:
            _require_success(response)
            lines = [(time.perf_counter(), line) for line in response.iter_lines() if line]
        return self._parse(sent, lines)

    def stream_together(self, requests: Sequence[Request]) -> list[Answer]:
        with ThreadPoolExecutor(len(requests)) as pool:
            return list(pool.map(self.stream, requests))

    def _parse(self, sent: float, lines: Sequence[tuple[float, str]]) -> Answer:
        events = [
            (moment, json.loads(line.removeprefix("data:"))) for moment, line in lines if line.startswith("data: {")
        ]
        if not events or any("error" in event for _, event in events) or not events[-1][1].get("usage"):
            raise RuntimeError(f"A stream failed, or gave no usage. It ended with {[line for _, line in lines[-3:]]}")
        usage = events[-1][1]["usage"]
        chunks = [(moment, _text(event["choices"][0])) for moment, event in events if event["choices"]]
        first = next((index for index, (_, text) in enumerate(chunks) if text), len(chunks) - 1)
        _, first_text = chunks[first]
        return Answer(
            sent=sent,
            arrivals=[moment for moment, _ in chunks[first:]],
            prompt_tokens=usage["prompt_tokens"],
            completion_tokens=usage["completion_tokens"],
            first_chunk_tokens=len(self._tokenizer.encode(first_text, add_special_tokens=False)),
        )


def _text(choice: Mapping[str, Any]) -> str:
    delta = choice.get("delta", {})
    return choice.get("text") or delta.get("content") or delta.get("reasoning_content") or ""


def _require_success(response: httpx.Response) -> None:
    if response.is_error:
        raise RuntimeError(f"{response.url} gave status {response.status_code}: {response.read().decode()}")
