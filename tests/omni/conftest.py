import os
import sys
from pathlib import Path

import pytest

os.environ["VLLM_CACHE_ROOT"] = str(Path(sys.prefix, "vllm-cache"))


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """pipeline(name) is the folder of a tiny random pipeline."""
    from tests.omni import pipelines

    root = tmp_path_factory.mktemp("pipelines")

    def folder(name):
        if not (root / name).exists():
            pipelines.save(name, root / name)
        return root / name

    return folder
