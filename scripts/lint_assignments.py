"""Finds assignments that pack several values into one statement, such as `a, b = x, y`. Unpacking one value is fine."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path


def packed_assignments(source: str) -> Iterator[int]:
    """The line of each."""
    for node in ast.walk(ast.parse(source)):
        if not isinstance(node, ast.Assign) or not isinstance(node.value, ast.Tuple | ast.List):
            continue
        if any(isinstance(target, ast.Tuple | ast.List) for target in node.targets):
            yield node.lineno


def main(folders: list[str]) -> int:
    """Prints each finding. The exit status is 1 if there is any."""
    paths = sorted(path for folder in folders for path in Path(folder).rglob("*.py"))
    findings = [f"{path}:{line}" for path in paths for line in packed_assignments(path.read_text())]
    for finding in findings:
        print(f"{finding}: give each value a statement of its own")
    return 1 if findings else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
