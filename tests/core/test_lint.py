"""The lint that keeps to one idea in a statement."""

import pytest

from scripts.lint_assignments import packed_assignments


@pytest.mark.parametrize("statement", ["a, b = x, y", "(a, b), c = x.shape, y", "[a, b] = [x, y]", "a, b = b, a"])
def test_packing_is_found(statement):
    assert list(packed_assignments(f"def f():\n    {statement}")) == [2]


@pytest.mark.parametrize("statement", ["a, b = x.shape", "shape = x, y", "a, b = divmod(x, y)"])
def test_one_value_passes(statement):
    assert not list(packed_assignments(statement))
