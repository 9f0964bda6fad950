"""Which slow tests a commit runs."""

import subprocess
import sys

SUITE = """
import pytest

def test_quick(): ...

@pytest.mark.slow
@pytest.mark.parametrize("case", range(30))
def test_slow(case): ...

@pytest.mark.slow
@pytest.mark.heavy
def test_heavy(): ...
"""


def test_each_commit_runs_the_quick_tests_and_its_own_slow_ones(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)

    def chosen(seed, count):
        command = [sys.executable, "-m", "pytest", "-p", "tests.support.slices", "--collect-only", "-q", tmp_path]
        options = ["--slow-sample", str(count), "--sample-seed", seed]
        lines = subprocess.check_output([*command, *options], env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, text=True)
        return {line.partition("::")[2] for line in lines.splitlines() if "::" in line}

    first = chosen("a", 3)
    assert len(first) == 4
    assert "test_quick" in first
    assert chosen("a", 3) == first != chosen("b", 3)
    assert chosen("a", 99) == {"test_quick", *(f"test_slow[{case}]" for case in range(30))}
