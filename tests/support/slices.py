"""A pytest plugin that picks tests by the commit's hash, so that over many commits CI runs all that it leaves out."""

import hashlib
import subprocess

import pytest


def pytest_addoption(parser):
    parser.addoption("--slow-sample", type=int, metavar="N", help="run the quick tests, and N of the slow ones")
    parser.addoption("--sample", type=int, metavar="N", help="run N of the selected tests")
    parser.addoption("--sample-seed", help="what picks them: by default the hash of the commit")


def pytest_report_header(config):
    if config.getoption("slow_sample") or config.getoption("sample"):
        return f"to repeat this choice of tests: --sample-seed {_seed(config)}"
    return None


def _seed(config):
    commit = subprocess.run(["git", "rev-parse", "HEAD"], cwd=config.rootpath, capture_output=True, text=True).stdout
    return config.getoption("sample_seed") or commit.strip() or "no-commit"


def _left_out(config, candidates, count):
    seed = _seed(config)
    light = [item for item in candidates if not item.get_closest_marker("heavy")]
    light.sort(key=lambda item: hashlib.sha256(f"{seed} {item.nodeid}".encode()).digest())
    return set(candidates) - set(light[:count])


@pytest.hookimpl(trylast=True)  # after -k and -m
def pytest_collection_modifyitems(config, items):
    left_out = set()
    if (count := config.getoption("slow_sample")) is not None:
        left_out |= _left_out(config, [item for item in items if item.get_closest_marker("slow")], count)
    if (count := config.getoption("sample")) is not None:
        left_out |= _left_out(config, [item for item in items if item not in left_out], count)
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]
