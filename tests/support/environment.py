"""What a host's process needs before the first test."""

import os
import sys
from pathlib import Path

from tests.support.models import outside


def prepare_for(host):
    if str(outside.SITE) not in sys.path:
        sys.path.append(str(outside.SITE))
    if host == "vllm":
        # vLLM's cache of model info is not keyed by its version, so each environment gets its own.
        os.environ["VLLM_CACHE_ROOT"] = str(Path(sys.prefix, "vllm-cache"))
