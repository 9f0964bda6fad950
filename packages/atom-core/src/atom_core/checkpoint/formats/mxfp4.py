"""The `mxfp4` format of GPT-OSS's experts: FP4 in `..._blocks`, with E8M0 scales in `..._scales`."""

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.config_keys import COMMON_KEYS, KnownKeys
from atom_core.checkpoint.formats.ignore_lists import transformers_ignore_list
from atom_core.checkpoint.formats.weight_format import MXFP4, WeightFormat

KEYS = KnownKeys(COMMON_KEYS)


def read_config(section: Config) -> WeightFormat:
    """It has one scheme."""
    return WeightFormat([MXFP4], transformers_ignore_list(section))
