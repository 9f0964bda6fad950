"""Which ways of storing weights ATOM reads."""

from atom_core.checkpoint.config import Config
from atom_core.errors import CheckpointError


def check_weight_format(config: Config) -> None:
    for key in ("quantization_config", "compression_config", "quantization"):
        section = config.section(key)
        if section.values:
            raise CheckpointError(
                f"ATOM does not support the weight format {section.text('quant_method', 'in ' + key)}. "
                "Use a float32, bfloat16 or float16 checkpoint."
            )
