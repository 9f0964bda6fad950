"""The lint that keeps to one idea in a statement, and the rule that no test module imports another."""

import ast
from pathlib import Path

import pytest

from scripts.lint_assignments import packed_assignments


@pytest.mark.parametrize("statement", ["a, b = x, y", "(a, b), c = x.shape, y", "[a, b] = [x, y]", "a, b = b, a"])
def test_packing_is_found(statement):
    assert list(packed_assignments(f"def f():\n    {statement}")) == [2]


@pytest.mark.parametrize("statement", ["a, b = x.shape", "shape = x, y", "a, b = divmod(x, y)"])
def test_one_value_passes(statement):
    assert not list(packed_assignments(statement))


def imported_test_modules(source):
    """Whatever the source imports from the tests, other than from `tests.support`."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            package = "tests" if node.level else node.module
            names += [f"{package}.{alias.name}" for alias in node.names]
    return [name for name in names if name.startswith("tests.") and name.split(".")[1] != "support"]


@pytest.mark.parametrize(
    "statement",
    [
        "import tests.core.test_cli",
        "from tests.core import test_cli",
        "from tests.gpu.test_a import b",
        "from . import a",
    ],
)
def test_an_import_of_a_test_module_is_found(statement):
    assert imported_test_modules(f"def f():\n    {statement}")


def test_tests_share_code_only_through_support():
    paths = Path(__file__).parents[1].rglob("*.py")
    assert {path: names for path in paths if (names := imported_test_modules(path.read_text()))} == {}
