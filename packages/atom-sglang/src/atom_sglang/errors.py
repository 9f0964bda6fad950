"""The error of one request."""

from http import HTTPStatus
from typing import Any

from fastapi import HTTPException
from pydantic import ValidationError

READING_ERRORS = (TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RuntimeError)
"""What SGLang raises, besides ValueError, over a field or an image that it did not expect."""
GENERATES_NO_TEXT = "ATOM generates no text with a model that embeds or classifies. Ask for one of those."


class RequestError(HTTPException, ValueError):
    """Some of SGLang's routes catch a ValueError. The others leave an HTTPException to FastAPI."""

    def __init__(self, message: str, status: int = HTTPStatus.BAD_REQUEST) -> None:
        # A message may quote a lone surrogate, which no response can hold.
        super().__init__(status, message.encode(errors="backslashreplace").decode())

    def __str__(self) -> str:
        return str(self.detail)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.detail, self.status_code)


def invalid(error: ValidationError) -> RequestError:
    """Names a bad field, and what it must be."""
    # Of the errors for a field that may take several forms, that of a validator says the most.
    first = min(error.errors(), key=lambda problem: problem["type"] != "value_error")
    return RequestError(f"ATOM cannot take {first['input']!r:.80} for {first['loc'][0]}. {first['msg']}.")


def unreadable(error: Exception) -> RequestError:
    """For whatever else SGLang raised over one request's contents."""
    return RequestError(
        f"ATOM cannot serve this request, because SGLang failed to read it: {error!r:.300}. Check its fields."
    )
