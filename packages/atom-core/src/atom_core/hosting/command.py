"""What `atom serve` tells a plugin, and the command that the plugin makes of it."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

Options = Mapping[str, Sequence[object]]
"""Each flag, with its values."""


@dataclass(frozen=True)
class Service:
    """A model that is to be served."""

    model: str
    """As the user named it."""
    short_name: str
    model_type: str = ""
    chat_template: str = ""
    context_length: int | None = None
    """The longest that fits the memory, if the model's own does not."""
    is_pipeline: bool = False
    is_quiet: bool = True
    """Whether the host is to log only its warnings, since the user has said nothing about logging."""


@dataclass(frozen=True)
class Command:
    """A host's program, with the options and variables that it gets unless the user sets those."""

    start: Sequence[str]
    options: Options
    variables: Mapping[str, str] = field(default_factory=dict)

    def words(self, users_words: Sequence[str] = ()) -> list[str]:
        """The user's come last."""
        given = flags_in(users_words)
        kept = ([flag, *map(str, values)] for flag, values in self.options.items() if flag not in given)
        return [*self.start, *(word for option in kept for word in option), *users_words]

    def line(self, users_words: Sequence[str] = ()) -> str:
        """For a shell, with the value of any key hidden."""
        words = self.words(users_words)
        is_secret = False
        for index, word in enumerate(words):
            flag, equals, _ = word.partition("=")
            if word.startswith("--"):
                is_secret = flag.endswith(("key", "token", "password"))
                words[index] = f"{flag}=HIDDEN" if is_secret and equals else word
            elif is_secret:
                words[index] = "HIDDEN"
        return shlex.join([*(f"{name}={value}" for name, value in self.variables.items()), *words])


def flags_in(words: Sequence[str]) -> set[str]:
    """With hyphens, however they were spelled."""
    return {word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--")}
