"""How large a chat template's values are, and how large the result of a step would be before it is taken.

A step that Python takes in C cannot be interrupted. Most give a result of about the size of their operands, which are
bounded. These are the rules for the others.
"""

import math
import re
import string
from collections.abc import Callable, Iterable, Mapping, Sized
from itertools import permutations
from typing import Any

_ITEM = 8
"""What an item of a list or a dict counts for, in characters."""
_PERCENT_FIELD = re.compile(r"%(?:\([^%]*?\))?([-#+ .*\d]*)")
_SHORT_PATTERN = 256
_NONE_KNOWN: Mapping[int, int] = {}

_Rule = Callable[[Any, list[Any]], float]


def size_of(value: object, limit: float = math.inf, known: Mapping[int, int] = _NONE_KNOWN) -> int:
    """In characters, as if it were written out. The count ends soon after `limit`. `known` has sizes by `id`."""
    total = 0
    waiting = [value]
    while waiting and total <= limit:
        item = waiting.pop()
        if id(item) in known:
            total += known[id(item)]
        elif isinstance(item, str | bytes):
            total += len(item)
        elif isinstance(item, int):
            total += _size_of_integer(item.bit_length())
        elif isinstance(item, list | tuple | dict):
            total += _ITEM * len(item)
            waiting += item
            if isinstance(item, dict):
                waiting += item.values()
    return total


def size_after(name: str, subject: object, arguments: list[Any]) -> float:
    """Of the result of an operator, a filter or a method, to within a small factor. It is 0 where none is needed."""
    return _RULES[name](subject, arguments) if name in _RULES else 0


def _size_of_integer(bits: int) -> int:
    """Squared, as the cost of dividing or printing it is."""
    return (bits // 64) ** 2


def _length(value: object) -> int:
    return len(value) if isinstance(value, Sized) else 0


def _amount(arguments: list[Any]) -> int:
    """The greatest count, or the longest text."""
    return max((abs(one) if isinstance(one, int) else size_of(one) for one in arguments), default=0)


def _repeated(left: Any, arguments: list[Any]) -> float:
    (right,) = arguments
    count, repeated = (left, right) if isinstance(left, int) else (right, left)
    return count * size_of(repeated) if isinstance(count, int) and isinstance(repeated, Sized) else 0


def _power(base: Any, arguments: list[Any]) -> float:
    (exponent,) = arguments
    is_exact = isinstance(base, int) and isinstance(exponent, int)
    return _size_of_integer(base.bit_length() * max(0, exponent)) if is_exact else 0


def _rounded(number: Any, arguments: list[Any]) -> float:
    return _power(10, [_amount(arguments)])


def _padded(subject: Any, arguments: list[Any]) -> float:
    return _amount(arguments)


def _indented(subject: Any, arguments: list[Any]) -> float:
    return (size_of(subject) // _ITEM + 1) * _amount(arguments)


def _joined(subject: Any, arguments: list[Any]) -> float:
    """The separator is the subject of the method, and an argument of the filter."""
    return _length(subject) * max(map(_length, arguments), default=0)


def _replaced(subject: Any, arguments: list[Any]) -> float:
    """The filter takes any value for a text, and its keywords in either order."""
    text, *others = (one.decode("latin-1") if isinstance(one, bytes) else str(one) for one in (subject, *arguments))
    return max((text.count(old) * len(new) for old, new in permutations(others[:3], 2)), default=0) // _ITEM


def _searched(subject: Any, arguments: list[Any]) -> float:
    """The result is small, but these compare the whole pattern at each place."""
    return size_of(subject) * (size_of(arguments) // _SHORT_PATTERN)


def _summed(subject: Any, arguments: list[Any]) -> float:
    """A sum of lists copies them again for each item."""
    return _length(subject) * size_of(subject) // _SHORT_PATTERN if any(map(_is_sequence, arguments)) else 0


def _is_sequence(value: object) -> bool:
    return isinstance(value, list | tuple)


def _percent_formatted(pattern: Any, arguments: list[Any]) -> float:
    return _formatted(_PERCENT_FIELD.findall(str(pattern)), arguments)


def _brace_formatted(pattern: Any, arguments: list[Any]) -> float:
    fields = string.Formatter().parse(str(pattern))
    return _formatted((spec for _, _, spec, _ in fields if spec is not None), arguments)


def _formatted(specs: Iterable[str], arguments: list[Any]) -> float:
    """Each field may be as wide as it says, or repeat every argument."""
    size = size_of(arguments) // _ITEM
    total = 0.0
    for spec in specs:
        is_computed = "{" in spec or spec.endswith("*") or "*." in spec
        widths = [float(digits) for digits in re.findall(r"\d+", spec)]
        total += math.inf if is_computed else size + sum(widths)
    return total


_RULES: dict[str, _Rule] = {
    "*": _repeated,
    "**": _power,
    "%": _percent_formatted,
    "round": _rounded,
    "replace": _replaced,
    "sum": _summed,
    **dict.fromkeys(("format", "format_map"), _brace_formatted),
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "to_bytes", "batch", "slice"), _padded),
    **dict.fromkeys(("indent", "expandtabs", "tojson", "translate"), _indented),
    **dict.fromkeys(("join", "wordwrap"), _joined),
    **dict.fromkeys(("strip", "lstrip", "rstrip", "trim", "rfind", "rindex", "rsplit", "rpartition"), _searched),
}
