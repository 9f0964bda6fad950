"""The lists of modules that a quantizer says it has left alone."""

from collections.abc import Callable
from fnmatch import fnmatchcase

from atom_core.checkpoint import limits
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.json_files import too_large


def few_patterns(patterns: list[str]) -> list[str]:
    """Patterns are compiled one by one, and each is tried on every module."""
    if (length := sum(map(len, patterns))) > limits.PATTERN_CHARACTERS:
        raise too_large("the weight format's ignore list", length, "characters of patterns", limits.PATTERN_CHARACTERS)
    return patterns


def transformers_ignore_list(section: Config) -> Callable[[str], bool]:
    """An entry is some consecutive components of a module's name, so `gate` does not match `gate_proj`."""
    entries = section.texts("modules_to_not_convert", []) + section.texts("ignored_layers", [])
    whole_parts = set(entries)
    globs = few_patterns([f"*.{entry}.*" for entry in entries if "*" in entry])

    def ignores(module: str) -> bool:
        parts = module.split(".")
        within = (".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end))
        return not whole_parts.isdisjoint(within) or any(fnmatchcase(f".{module}.", glob) for glob in globs)

    return ignores
