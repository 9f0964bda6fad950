"""Git's clean filter for uv.lock: keeps the pinned versions and drops every address, so any mirror serves it."""

import re
import sys


def clean(lock: str) -> str:
    """The lock, without any index or download address."""
    lock = re.sub(r'registry = "[^"]*"', 'registry = "default"', lock)
    lock = re.sub(r"^sdist = .*\n", "", lock, flags=re.MULTILINE)
    lock = re.sub(r"^wheels = \[\n(?: .*\n)*\]\n", "", lock, flags=re.MULTILINE)
    return re.sub(r"\n\[package\.metadata[^\]]*\]\n(?:.+\n)*", "", lock)


if __name__ == "__main__":
    sys.stdout.write(clean(sys.stdin.read()))
