"""The driver of whichever host this environment has. The hosts pin different versions of torch, so it has only one.

`interface.py` says what a driver offers.
"""

import importlib
import importlib.util

_INSTALLED = [name for name in ("vllm", "sglang") if importlib.util.find_spec(name)]
if len(_INSTALLED) != 1:
    raise RuntimeError(f"tests/hosts needs an environment with either vLLM or SGLang, and this one has {_INSTALLED}.")
HOST = _INSTALLED[0]
host = importlib.import_module(f"{__name__}.{HOST}")


def per_host(*, vllm, sglang):
    """This host's value, where the two truly differ."""
    return vllm if HOST == "vllm" else sglang
