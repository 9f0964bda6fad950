"""Sends a real server extreme values in every request field, beside a steady neighbour. It knows no host.

A field that holds a URL, a host or a port gets only values that point nowhere, so never give it `TEXTS`.
"""

import json
import math
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import requests

INTEGERS = (0, 1, -1, -2, 2**31 - 1, 2**31, -(2**31) - 1, 2**63 - 1, 2**63, -(2**63) - 1, 10**30)
FLOATS = (0.0, -1.0, 1e-45, 1e-300, 1e-6, 1.0, 2.0, 3e38, 1e300, math.inf, -math.inf, math.nan)
FLAGS = (True, False, None)
TEXTS = ("", " ", "\0", "\ud800", "\N{SNOWMAN}" * 300)
TOKEN_LISTS = ([], [0], [3, 3], [-1], [10**6], [2**31], [2**63], [10**30], [5] * 2000)
WRONG_TYPES = ("text", 1.5, [[]], {"a": {}})

_SECONDS = 60
_CLIENTS = 4
_FIELDS_COMBINED = 4


@dataclass(frozen=True)
class Route:
    """A POST route, a body that it answers, and the extreme values of each field. A dotted name is a nested field."""

    path: str
    body: Mapping[str, Any]
    fields: Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Reply:
    """What came back for `changes` to a route's body. An error event in a stream gives the status its code."""

    route: Route
    changes: Mapping[str, Any]
    status: int | None
    text: str

    def __str__(self) -> str:
        return f"{self.route.path} {self.changes!a:.300} -> {self.status} {self.text!a:.300}"


def send(base_url: str, route: Route, changes: Mapping[str, Any]) -> Reply:
    """Post the route's body with `changes`. The status is None if no whole reply came."""
    body = json.loads(json.dumps(route.body))
    for dotted, value in changes.items():
        *parents, name = dotted.split(".")
        holder = body
        for parent in parents:
            inner = holder.get(parent)
            holder[parent] = dict(inner) if isinstance(inner, dict) else {}
            holder = holder[parent]
        holder[name] = value
    headers = {"Content-Type": "application/json"}
    try:
        # Not json=, which refuses NaN.
        response = requests.post(base_url + route.path, json.dumps(body), headers=headers, timeout=_SECONDS)
    except requests.RequestException as error:
        return Reply(route, changes, None, repr(error))
    for line in response.text.split("\n"):
        if line.startswith('data: {"error"'):
            error = json.loads(line.removeprefix("data: "))["error"]
            return Reply(route, changes, error.get("code", 500), line)
    return Reply(route, changes, response.status_code, response.text)


def assert_survives(
    base_url: str,
    routes: Sequence[Route],
    neighbour: Callable[[], object],
    *,
    values_per_field: int | None = None,
    combinations: int = 100,
    seed: int = 0,
) -> list[Reply]:
    """The server lives, each request gets an answer or a 4xx, and what `neighbour` returns never changes.

    Each field first gets its values alone: all, or a sample of `values_per_field`. Those that were answered are then
    combined, since one refused value would hide the others.
    """
    rng = random.Random(seed)
    expected = neighbour()
    for route in routes:
        plain = send(base_url, route, {})
        assert plain.status == 200, str(plain)

    finished = threading.Event()

    def keep_asking() -> None:
        while not finished.is_set():
            assert neighbour() == expected, "The neighbour's answer changed."

    with ThreadPoolExecutor(1) as beside, ThreadPoolExecutor(_CLIENTS) as clients:
        steady = beside.submit(keep_asking)
        try:
            singles = _singles(routes, values_per_field, rng)
            replies = list(clients.map(lambda request: send(base_url, *request), singles))
            mixed = [_combine(replies, rng) for _ in range(combinations)]
            replies += clients.map(lambda request: send(base_url, *request), mixed)
        finally:
            finished.set()

    failures = [str(reply) for reply in replies if not (reply.status == 200 or 400 <= (reply.status or 0) < 500)]
    assert not failures, f"{len(failures)} got neither an answer nor a 4xx. The first:\n" + "\n".join(failures[:40])
    steady.result()
    assert neighbour() == expected
    return replies


def _singles(routes: Sequence[Route], most: int | None, rng: random.Random) -> list[tuple[Route, dict[str, Any]]]:
    singles = [
        (route, {name: value})
        for route in routes
        for name, values in route.fields.items()
        for value in rng.sample(list(values), min(most or len(values), len(values)))
    ]
    rng.shuffle(singles)
    return singles


def _combine(replies: Sequence[Reply], rng: random.Random) -> tuple[Route, dict[str, Any]]:
    answered = [reply for reply in replies if reply.status == 200]
    route = rng.choice(answered).route
    parts = rng.choices([reply for reply in answered if reply.route is route], k=_FIELDS_COMBINED)
    return route, {name: value for part in parts for name, value in part.changes.items()}
