import faulthandler
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

os.environ.update(
    VLLM_NO_USAGE_STATS="1",
    DO_NOT_TRACK="1",
    VLLM_HOST_IP="127.0.0.1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    ATOM_FIXED_DRAFTS="1",  # drafts seldom pay in a tiny model, and would be dropped
)

pytest.register_assert_rewrite(*(f"tests.support.{name}" for name in ("core", "gpu", "hosts", "kernels", "models")))

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--threads", type=int, default=3, help="for the tests of the CPU kernels")


@pytest.hookimpl(tryfirst=True)
def pytest_unconfigure():
    """An engine that failed to start can block the exit on its open sockets, where no test's timeout applies."""
    sys.stdout.flush()
    faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    """Keeps the folders that stand for a test's GGUF files out of the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("atom_core.machine.cache_folder", lambda: folder)


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """An empty hub on loopback, and an empty cache, in place of the real ones."""
    from tests.support import hub

    root = tmp_path_factory.mktemp("hub")
    with hub.running(root / "repositories") as server:
        hub.point_at(server, root / "cache", monkeypatch)
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny(name) is the folder of a checkpoint from `checkpoints.TINY`. Copy it before changing it."""
    from tests.support.models import checkpoints

    root = tmp_path_factory.mktemp("tiny")

    def folder(name):
        if not (root / name).exists():
            checkpoints.save(name, root / name)
        return root / name

    return folder


@pytest.fixture(scope="session")
def convert():
    """convert(folder, file, *flags) runs llama.cpp's own converter. Without its source the test is skipped."""
    from tests.support.models import llama_cpp

    if not llama_cpp.SOURCE:
        pytest.skip("LLAMA_CPP_SOURCE is not set")
    converter = llama_cpp.Converter()
    yield converter
    converter.close()


@pytest.fixture(scope="session")
def striding(tmp_path_factory):
    """The folders of a target that has learned to count in strides, and of its trained EAGLE3 head."""
    from tests.support.models import eagle

    return eagle.WithEagle().learn_to_stride().save(tmp_path_factory.mktemp("striding"))
