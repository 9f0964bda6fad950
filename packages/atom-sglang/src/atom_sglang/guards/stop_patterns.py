"""Bounds the cost of a stop pattern. The scheduler searches for it after every token, and all requests wait.

The `regex` library's timeout cannot do this. Each TP rank's scheduler searches for itself, so a clock could end a
request on only some ranks. Nor does that timeout cover compiling, where `a{1000000}` alone takes 260 MB.
"""

import math
import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any

_ASSUMED_TEXT_LENGTH = 4096
_MOST_ATTEMPTS = 2**20


def checked(pattern: str) -> str:
    """`pattern`, if it compiles and Python's matcher cannot get lost in it. Otherwise a ValueError."""
    try:
        re.compile(pattern)
        attempts = _attempts(_parser.parse(pattern))
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it must be a regular expression ({error})") from None
    if attempts > _MOST_ATTEMPTS:
        raise ValueError("it may backtrack for too long. Use one open-ended repeat at most, with no choice inside it")
    return pattern


def _attempts(node: Any) -> float:
    """An upper bound on the ways in which a part of a parsed pattern can try to match at one position."""
    match node:
        case (_parser.BRANCH, (_, alternatives)):
            return sum(map(_attempts, alternatives))
        case (_parser.MAX_REPEAT | _parser.MIN_REPEAT | _parser.POSSESSIVE_REPEAT, (min_count, max_count, body)):
            if max_count > 1 and _attempts(body) > 1:
                return math.inf
            return float(min(max_count - min_count + 1, _ASSUMED_TEXT_LENGTH) * _attempts(body))
        case tuple() | list() | _parser.SubPattern():
            return math.prod(map(_attempts, node))
    return 1
