"""The plugin's logger."""

from atom_core.hosting import progress

logger = progress.logger_in("vllm").getChild("omni")
