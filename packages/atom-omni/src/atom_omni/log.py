"""The plugin's logger."""

import logging

# Under vLLM's logger, which omni's also lives under.
logger = logging.getLogger("vllm.atom.omni")
