import os
import sys
from pathlib import Path

from tests.support.models import outside

sys.path.append(str(outside.SITE))
# vLLM's cache of model info is not keyed by its version, so each environment gets its own.
os.environ["VLLM_CACHE_ROOT"] = str(Path(sys.prefix, "vllm-cache"))
