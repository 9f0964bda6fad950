"""How a long job tells its caller how far it has come."""

import contextlib
from collections.abc import Callable, Iterator


class Progress:
    """This one shows nothing. The `atom` command has one for a terminal."""

    def stage(self, message: str) -> None:
        """A part of the job begins."""

    @contextlib.contextmanager
    def bar(self, label: str, length: int) -> Iterator[Callable[[int], None]]:
        """Gives a function that advances by so many of `length` units."""
        yield lambda units: None


SILENT = Progress()
