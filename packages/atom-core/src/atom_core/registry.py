"""Which architectures exist. Listing them imports neither torch nor a model."""

import difflib
import functools
import importlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from importlib.metadata import entry_points
from types import MappingProxyType
from typing import Any

from atom_core.errors import CheckpointError

ENTRY_POINT_GROUP = "atom.architectures"


class Capability(Flag):
    NONE = 0
    MOE = auto()
    MLA = auto()
    HYBRID = auto()
    MULTIMODAL = auto()
    DRAFT_HEAD = auto()
    COMPRESSED_CACHE = auto()


@dataclass(frozen=True)
class Architecture:
    name: str
    """As in `architectures` of config.json."""
    target: str
    """The model class, as "module:Class"."""
    capabilities: Capability = Capability.NONE
    alias: str | None = None
    """The name that hosts know it by, if that is another."""

    def load(self) -> Any:
        module, _, attribute = self.target.partition(":")
        return getattr(importlib.import_module(module), attribute)


_LATENT = Capability.MOE | Capability.MLA
_SEEING_HYBRID = Capability.HYBRID | Capability.MULTIMODAL
_KIMI = "KimiK25ForConditionalGeneration"
_BUILT_IN = (
    Architecture("LlamaForCausalLM", "atom_core.models.llama:Llama"),
    Architecture("MistralForCausalLM", "atom_core.models.mistral:Mistral"),
    Architecture("Qwen2ForCausalLM", "atom_core.models.qwen:Qwen2"),
    Architecture("Qwen3ForCausalLM", "atom_core.models.qwen:Qwen3"),
    Architecture("Qwen3MoeForCausalLM", "atom_core.models.qwen:Qwen3Moe", Capability.MOE),
    Architecture("MixtralForCausalLM", "atom_core.models.mixtral:Mixtral", Capability.MOE),
    Architecture("GraniteMoeForCausalLM", "atom_core.models.granite:GraniteMoe", Capability.MOE),
    Architecture("GptOssForCausalLM", "atom_core.models.gpt_oss:GptOss", Capability.MOE),
    Architecture("Glm4MoeForCausalLM", "atom_core.models.glm:Glm4Moe", Capability.MOE),
    Architecture("MiniMaxM2ForCausalLM", "atom_core.models.minimax:MiniMaxM2", Capability.MOE),
    Architecture("DeepseekV2ForCausalLM", "atom_core.models.deepseek:DeepseekV2", _LATENT),
    Architecture("DeepseekV3ForCausalLM", "atom_core.models.deepseek:DeepseekV3", _LATENT),
    Architecture("DeepseekV32ForCausalLM", "atom_core.models.deepseek:DeepseekV32", _LATENT),
    Architecture("GlmMoeDsaForCausalLM", "atom_core.models.glm:GlmMoeDsa", _LATENT),
    Architecture(
        "DeepseekV4ForCausalLM", "atom_core.models.deepseek_v4:DeepseekV4", Capability.MOE | Capability.COMPRESSED_CACHE
    ),
    Architecture("Qwen3NextForCausalLM", "atom_core.models.qwen_next:Qwen3Next", Capability.MOE | Capability.HYBRID),
    Architecture("Qwen3_5ForConditionalGeneration", "atom_core.models.qwen_next:Qwen35", _SEEING_HYBRID),
    Architecture(
        "Qwen3_5MoeForConditionalGeneration", "atom_core.models.qwen_next:Qwen35Moe", _SEEING_HYBRID | Capability.MOE
    ),
    Architecture(_KIMI, "atom_core.models.kimi:KimiK25", _LATENT | Capability.MULTIMODAL),
    Architecture(
        "Kimi_K25ForConditionalGeneration", "atom_core.models.kimi:KimiK25", _LATENT | Capability.MULTIMODAL, _KIMI
    ),
)


@functools.cache
def architectures() -> Mapping[str, Architecture]:
    """ATOM's own rows, and those of other installed packages."""
    rows = {row.name: row for row in _BUILT_IN}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        row = entry.load()
        if not isinstance(row, Architecture):
            raise TypeError(f"The {ENTRY_POINT_GROUP} entry point {entry.value} is not an Architecture.")
        if rows.setdefault(row.name, row) != row:
            raise ValueError(f"{row.name} is registered twice: as {rows[row.name].target} and as {row.target}.")
    return MappingProxyType(rows)


def find(names: Sequence[str]) -> Architecture:
    """The first of a checkpoint's architectures that has a row."""
    rows = architectures()
    for name in names:
        if name in rows:
            return rows[name]
    if not names:
        raise CheckpointError('config.json does not list its "architectures".')
    nearest = difflib.get_close_matches(names[0], rows, n=3, cutoff=0)
    raise CheckpointError(
        f"ATOM does not support the architecture {', '.join(names)}. The nearest supported are {', '.join(nearest)}."
    )
