"""The plugin's logger."""

import logging

# Under SGLang's own logger, so that its level and format apply.
logger = logging.getLogger("sglang.atom")
