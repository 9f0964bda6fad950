"""A patch takes only a target whose signature it fits."""

import logging
import sys
import types

import pytest

from atom_core.errors import IncompatibleHostError
from atom_core.hosting import patching
from atom_core.hosting.patching import MovedError, Patch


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
    with pytest.raises(MovedError, match=r"some_host:Manager\.send takes"):
        patching.wrap("some_host:Manager.send", wrapper)


def add_one(send, manager, request, *args, **kwargs):
    return send(manager, request + 1, *args, **kwargs)


def double(send, manager, request, *args, **kwargs):
    return send(manager, request * 2, *args, **kwargs)


def test_two_patches_of_one_target_are_each_applied_once(host):
    for _ in range(2):
        patching.apply([Patch("some_host:Manager.send", one, "counts") for one in (add_one, double)], logging.root)
    assert host.Manager().send(5, 0)[0] == 11


def test_missing_essential_patches_stop_the_start_by_name(host):
    patches = [
        Patch("some_host:Manager.post", add_one, "checks each request"),
        Patch("some_host:LIMIT", 5, "bounds memory", install=patching.assign),
    ]
    named = r"cannot run in this host.*Manager\.post is gone.*checks each request.*LIMIT is gone.*bounds memory"
    with pytest.raises(IncompatibleHostError, match=named):
        patching.apply(patches, logging.root)


def test_a_missing_courtesy_warns_and_the_rest_apply(host, caplog):
    courtesy = Patch("no_such_module:post", add_one, "paces prompts", essential=False)
    patching.apply([courtesy, Patch("some_host:Manager.send", add_one, "counts")], logging.root)
    (warning,) = caplog.messages
    assert "without the patch that paces prompts" in warning
    assert host.Manager().send(1, 0)[0] == 2
