import os
import sys
from pathlib import Path

import pytest

from tests.support import servers

os.environ["VLLM_CACHE_ROOT"] = str(Path(sys.prefix, "vllm-cache"))


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """pipeline(name) is the folder of a tiny random pipeline."""
    from tests.support.omni import pipelines

    root = tmp_path_factory.mktemp("pipelines")

    def folder(name):
        if not (root / name).exists():
            pipelines.save(name, root / name)
        return root / name

    return folder


def pytest_collection_modifyitems(items):
    """Ranks fork from this process, so they go before the tests that start a worker inside it."""
    items.sort(key=lambda item: item.path.name not in ("test_ascend.py", "test_moe.py"))


@pytest.fixture(autouse=True)
def rendezvous_port(monkeypatch):
    """Omni would choose an ephemeral port long before it binds that, and any connection might take it meanwhile."""
    monkeypatch.setenv("MASTER_PORT", str(servers.free_port()))
