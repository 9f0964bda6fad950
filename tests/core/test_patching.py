"""A patch takes only a target whose signature it fits."""

import sys
import types

import pytest

from atom_core.hosting import patching


@pytest.fixture
def host(monkeypatch):
    class Manager:
        def send(self, request, ids, *, urgent=False):
            return request, ids, urgent

    module = types.ModuleType("some_host")
    module.Manager = Manager
    monkeypatch.setitem(sys.modules, "some_host", module)
    return module


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda send, manager, request, ids, *, urgent=False: send(manager, request + 1, ids, urgent=urgent),
        lambda send, manager, request, *args, **kwargs: send(manager, request + 1, *args, **kwargs),
    ],
)
def test_a_wrapper_that_fits_is_applied_once(host, wrapper):
    for _ in range(2):
        patching.wrap("some_host:Manager.send", wrapper)
    assert host.Manager().send(request=1, ids=5, urgent=True) == (2, 5, True)


@pytest.mark.parametrize(
    "wrapper",
    [
        lambda send, manager, request, ids: None,
        lambda send, manager, ids, request, *args, **kwargs: None,
        lambda send, manager, request, ids, timeout, *args, **kwargs: None,
        lambda send, manager, *args: None,
        lambda send, manager, *args, hurry=False, **kwargs: None,
    ],
    ids=["a new keyword", "reordered", "a dropped parameter", "no keywords", "a renamed keyword"],
)
def test_a_signature_that_has_moved(host, wrapper):
    with pytest.raises(RuntimeError, match=r"ATOM cannot run in this host: some_host:Manager\.send takes"):
        patching.wrap("some_host:Manager.send", wrapper)


def test_a_target_that_has_moved(host):
    with pytest.raises(RuntimeError, match=r"lacks some_host:Manager\.post"):
        patching.wrap("some_host:Manager.post", lambda post, *args, **kwargs: None)
