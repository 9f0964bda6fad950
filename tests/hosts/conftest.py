"""One suite, which runs once in each host's environment. Marks that end in `_on` hold for only one host."""

import pytest

from tests.support import environment
from tests.support.hosts import HOST

environment.prepare_for(HOST)

_MARKS = ("slow", "every_version")


def pytest_configure(config):
    config.addinivalue_line("markers", "only_on(host): a host's own feature, on an engine that both hosts' tests share")
    for name in _MARKS:
        config.addinivalue_line("markers", f"{name}_on(host): `{name}`, for that host alone")


def _hosts(item, mark):
    hosts = {host for found in item.iter_markers(mark) for host in found.args}
    assert hosts <= {"vllm", "sglang"}, item.nodeid
    return hosts


@pytest.hookimpl(tryfirst=True)  # before -m
def pytest_collection_modifyitems(config, items):
    of_the_other = {item for item in items if _hosts(item, "only_on") - {HOST}}
    config.hook.pytest_deselected(items=list(of_the_other))
    items[:] = [item for item in items if item not in of_the_other]
    for item in items:
        for name in _MARKS:
            if HOST in _hosts(item, f"{name}_on"):
                item.add_marker(name)
