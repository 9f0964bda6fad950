"""Which architectures exist. Listing them imports neither torch nor a model."""

import difflib
import functools
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from importlib.metadata import entry_points
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from atom_core.errors import CheckpointError, cannot_load

ENTRY_POINT_GROUP = "atom.architectures"
LISTED_REMEDY = "Use a model whose architecture `atom models` lists by name."
# High, because most names share their ending.
_LIKENESS = 0.9


class Capability(Flag):
    """What a host must know of an architecture before it is built."""

    NONE = 0
    MOE = auto()
    MLA = auto()
    HYBRID = auto()
    MULTIMODAL = auto()
    DRAFT_HEAD = auto()
    COMPRESSED_CACHE = auto()
    ENCODER = auto()
    CLASSIFIER = auto()
    TOKEN_CLASSIFIER = auto()
    """It scores each token. If it is a CLASSIFIER too, its last token's scores are also those of the whole input."""
    PROCESS_REWARD = auto()
    """Only the scores of the tokens that end a step count."""
    AUDIO = auto()
    """Its decoder attends to a recording, which every request brings."""
    GENERAL = auto()
    """It runs on the Transformers back end."""


class HostKeys(NamedTuple):
    """The names under which hosts, and their image processors, keep an architecture's traits."""

    image_grid: str | tuple[str, ...] = "image_grid_thw"
    """The processor's output that is an image's grid, as `ImageGeometry` has it. Hosts may differ in its name."""
    audio_features: str = "input_features"
    """The processor's output that holds a recording's spectrogram."""
    indexer: str = "index_topk"
    """The config key from which a host infers sparse attention."""
    has_tiles: bool = False
    """Whether transformers' processor gives crops with text between them, which is all that a host needs."""


_USUAL_KEYS = HostKeys()


class Gguf(NamedTuple):
    """An architecture of llama.cpp's that ATOM reads."""

    name: str
    """As in a file's `general.architecture`."""
    target: str
    """Its `GgufMapping`, as "module:NAME"."""

    def load(self) -> Any:
        return _load(self.target)

    def source(self) -> bytes:
        """The code of the mapping's module, which is not imported for this."""
        spec = importlib.util.find_spec(self.target.partition(":")[0])
        return Path(spec.origin).read_bytes() if spec and spec.origin else b""


@dataclass(frozen=True)
class Architecture:
    """A row of the registry."""

    name: str
    """As in `architectures` of config.json."""
    target: str
    """The model class, as "module:Class"."""
    capabilities: Capability = Capability.NONE
    alias: str | None = None
    """The name that hosts know it by, if that is another."""
    text_alias: str | None = None
    """The name that hosts know a checkpoint by that has no vision encoder, or no processor of images."""
    head_name: str | None = None
    """The name that hosts know its draft head by."""
    host_keys: HostKeys = _USUAL_KEYS
    gguf: Gguf | None = None
    """Of the rows that llama.cpp gives one name, only one has it. The mapping tells them apart."""
    more_gguf: tuple[Gguf, ...] = ()
    """If llama.cpp has several names for it."""

    @property
    def hosts(self) -> list[str]:
        """Those that serve it."""
        return ["vllm", "sglang"]

    @property
    def only_pools(self) -> bool:
        """Whether it has no output layer to generate with."""
        return bool(self.capabilities & (Capability.ENCODER | Capability.CLASSIFIER | Capability.TOKEN_CLASSIFIER))

    def load(self) -> Any:
        return _load(self.target)


def _load(target: str) -> Any:
    module, _, attribute = target.partition(":")
    return getattr(importlib.import_module(module), attribute)


def _gguf(name: str, target: str) -> Gguf:
    return Gguf(name, f"atom_core.models.{target}")


def _row(name: str, target: str, capabilities: Capability = Capability.NONE, **names: Any) -> Architecture:
    if "head_name" in names:
        capabilities |= Capability.DRAFT_HEAD
    return Architecture(name, f"atom_core.models.{target}", capabilities, **names)


def _encoder_rows(family: str, target: str, gguf: Gguf | None = None) -> list[Architecture]:
    """One for each of transformers' heads. Hosts know them all by BERT's names."""
    rows = []
    for head, capabilities in _ENCODER_HEADS.items():
        alias = "BertModel" if head == "ForMaskedLM" else f"Bert{head}"
        name = family + head
        of_row = {"alias": None if alias == name else alias, "gguf": gguf if head == "Model" else None}
        rows.append(_row(name, target, Capability.ENCODER | capabilities, **of_row))
    return rows


_ENCODER_HEADS = {
    "Model": Capability.NONE,
    "ForMaskedLM": Capability.NONE,
    "ForSequenceClassification": Capability.CLASSIFIER,
    "ForTokenClassification": Capability.TOKEN_CLASSIFIER,
}
_MOE = Capability.MOE
_HYBRID = Capability.HYBRID
_IMAGES = Capability.MULTIMODAL
_LATENT = _MOE | Capability.MLA
_COMPRESSED = _MOE | Capability.COMPRESSED_CACHE
_CLASSIFIER = Capability.CLASSIFIER
_BY_TOKEN = Capability.TOKEN_CLASSIFIER
_M3 = "MiniMaxM3ForCausalLM"
_KIMI = "KimiK25ForConditionalGeneration"
_KIMI_KEYS = HostKeys(image_grid="grid_thws")
_GEMMA4_KEYS = HostKeys(image_grid=("image_position_ids", "pixel_position_ids"))
_TILE_KEYS = HostKeys(image_grid="num_patches", has_tiles=True)
TRANSFORMERS_BACKEND = Architecture(
    "AnyOtherForCausalLM", "atom_core.transformers_backend.model:TransformersModel", Capability.GENERAL
)
"""The row of every decoder that transformers defines and ATOM has no model for."""
TRANSFORMERS_ENCODERS = {
    head: Architecture(
        f"AnyOtherEncoder{head}",
        "atom_core.transformers_backend.encoder:TransformersEncoderModel",
        Capability.ENCODER | _ENCODER_HEADS[head] | Capability.GENERAL,
        alias=f"Bert{head}",
    )
    for head in ("Model", "ForSequenceClassification", "ForTokenClassification")
}
"""The same for encoders, by how the name of the class ends."""
_BUILT_IN = (
    _row("LlamaForCausalLM", "llama:Llama", gguf=_gguf("llama", "llama:GGUF")),
    _row("MistralForCausalLM", "mistral:Mistral"),
    _row("MinistralForCausalLM", "mistral:Mistral"),
    _row("Ministral3ForCausalLM", "mistral:Ministral3", gguf=_gguf("mistral3", "mistral:GGUF")),
    _row(
        "Mistral3ForConditionalGeneration",
        "mistral:Mistral3",
        _IMAGES,
        text_alias="Ministral3ForCausalLM",
        host_keys=HostKeys("image_sizes"),
    ),
    _row("Qwen2ForCausalLM", "qwen:Qwen2", gguf=_gguf("qwen2", "qwen:QWEN2_GGUF")),
    _row("Qwen3ForCausalLM", "qwen:Qwen3", gguf=_gguf("qwen3", "qwen:QWEN3_GGUF")),
    _row("GraniteForCausalLM", "granite:Granite", gguf=_gguf("granite", "granite:GGUF")),
    _row("SmolLM3ForCausalLM", "smollm:SmolLM3", gguf=_gguf("smollm3", "smollm:GGUF")),
    _row("Phi3ForCausalLM", "phi:Phi3", gguf=_gguf("phi3", "phi:GGUF")),
    _row("Olmo2ForCausalLM", "olmo:Olmo2", gguf=_gguf("olmo2", "olmo:GGUF")),
    _row("Olmo3ForCausalLM", "olmo:Olmo3"),
    _row("Gemma2ForCausalLM", "gemma.model:Gemma2", gguf=_gguf("gemma2", "gemma.gguf:GEMMA2")),
    _row("Gemma3ForCausalLM", "gemma.model:Gemma3", gguf=_gguf("gemma3", "gemma.gguf:GEMMA3")),
    _row(
        "Gemma3ForConditionalGeneration",
        "gemma.model:Gemma3WithVision",
        _IMAGES,
        host_keys=HostKeys(image_grid="num_patches"),
    ),
    _row("Gemma4ForCausalLM", "gemma4.model:Gemma4", _MOE, gguf=_gguf("gemma4", "gemma4.gguf:GGUF")),
    _row(
        "Gemma4ForConditionalGeneration",
        "gemma4.model:Gemma4WithVision",
        _MOE | _IMAGES,
        text_alias="Gemma4ForCausalLM",
        host_keys=_GEMMA4_KEYS,
    ),
    _row("Gemma4UnifiedForCausalLM", "gemma4.model:Gemma4Unified", alias="Gemma4ForCausalLM"),
    _row("Gemma4UnifiedForConditionalGeneration", "gemma4.model:Gemma4UnifiedTextOnly", alias="Gemma4ForCausalLM"),
    _row("Idefics3ForConditionalGeneration", "smolvlm.model:SmolVLM", _IMAGES, host_keys=_TILE_KEYS),
    _row("SmolVLMForConditionalGeneration", "smolvlm.model:SmolVLM", _IMAGES, host_keys=_TILE_KEYS),
    _row(
        "Qwen2VLForConditionalGeneration",
        "qwen_vl.model:Qwen2VL",
        _IMAGES,
        gguf=_gguf("qwen2vl", "qwen_vl.gguf:QWEN2_GGUF"),
    ),
    _row("Qwen2_5_VLForConditionalGeneration", "qwen_vl.model:Qwen25VL", _IMAGES),
    _row(
        "Qwen3VLForConditionalGeneration", "qwen_vl.model:Qwen3VL", _IMAGES, gguf=_gguf("qwen3vl", "qwen_vl.gguf:GGUF")
    ),
    _row(
        "Qwen3VLMoeForConditionalGeneration",
        "qwen_vl.model:Qwen3VLMoe",
        _MOE | _IMAGES,
        gguf=_gguf("qwen3vlmoe", "qwen_vl.gguf:MOE_GGUF"),
    ),
    _row("Llama4ForCausalLM", "llama4.model:Llama4", _MOE, gguf=_gguf("llama4", "llama4.gguf:GGUF")),
    _row("Llama4ForConditionalGeneration", "llama4.model:Llama4TextOnly", _MOE, alias="Llama4ForCausalLM"),
    _row("Qwen2MoeForCausalLM", "qwen:Qwen2Moe", _MOE, gguf=_gguf("qwen2moe", "qwen:QWEN2_MOE_GGUF")),
    _row("Qwen3MoeForCausalLM", "qwen:Qwen3Moe", _MOE, gguf=_gguf("qwen3moe", "qwen:QWEN3_MOE_GGUF")),
    _row("MixtralForCausalLM", "mixtral:Mixtral", _MOE),
    _row("GraniteMoeForCausalLM", "granite:GraniteMoe", _MOE, gguf=_gguf("granitemoe", "granite:GGUF")),
    _row("GptOssForCausalLM", "gpt_oss:GptOss", _MOE, gguf=_gguf("gpt-oss", "gpt_oss:GGUF")),
    _row(
        "Glm4MoeForCausalLM",
        "glm:Glm4Moe",
        _MOE,
        head_name="Glm4MoeMTPModel",
        gguf=_gguf("glm4moe", "glm:GLM4_MOE_GGUF"),
    ),
    _row("MiniMaxM2ForCausalLM", "minimax.model:MiniMaxM2", _MOE, gguf=_gguf("minimax-m2", "minimax.gguf:M2")),
    _row(_M3, "minimax.model:MiniMaxM3", _MOE),
    _row(
        "MiniMaxM3VLForCausalLM",
        "minimax.model:MiniMaxM3",
        _MOE,
        alias=_M3,
        gguf=_gguf("minimax-m3", "minimax.gguf:M3"),
    ),
    _row("MiniMaxM3SparseForCausalLM", "minimax.model:MiniMaxM3", _MOE, alias=_M3),
    _row("MiniMaxM3SparseForConditionalGeneration", "minimax.model:MiniMaxM3", _MOE, alias=_M3),
    _row("DeepseekV2ForCausalLM", "deepseek:DeepseekV2", _LATENT, gguf=_gguf("deepseek2", "deepseek:V2_GGUF")),
    _row("DeepseekV3ForCausalLM", "deepseek:DeepseekV3", _LATENT, head_name="DeepSeekMTPModel"),
    _row(
        "DeepseekV32ForCausalLM",
        "deepseek:DeepseekV32",
        _LATENT,
        head_name="DeepseekV32MTPModel",
        gguf=_gguf("deepseek32", "deepseek:V32_GGUF"),
    ),
    _row("Glm4MoeLiteForCausalLM", "glm:Glm4MoeLite", _LATENT),
    _row(
        "GlmMoeDsaForCausalLM",
        "glm:GlmMoeDsa",
        _LATENT,
        head_name="DeepseekV32MTPModel",
        gguf=_gguf("glm-dsa", "glm:GLM_DSA_GGUF"),
    ),
    _row(
        "DeepseekV4ForCausalLM",
        "deepseek_v4.model:DeepseekV4",
        _COMPRESSED,
        head_name="DeepSeekV4MTPModel",
        gguf=_gguf("deepseek4", "deepseek_v4.gguf:GGUF"),
    ),
    _row(
        "Qwen3NextForCausalLM",
        "qwen_next.model:Qwen3Next",
        _MOE | _HYBRID,
        head_name="Qwen3NextMTP",
        gguf=_gguf("qwen3next", "qwen_next.gguf:QWEN3_NEXT"),
    ),
    _row("Qwen3_5ForConditionalGeneration", "qwen_next.model:Qwen35", _HYBRID | _IMAGES, head_name="Qwen3_5MTP"),
    _row(
        "Qwen3_5MoeForConditionalGeneration",
        "qwen_next.model:Qwen35Moe",
        _MOE | _HYBRID | _IMAGES,
        head_name="Qwen3_5MoeMTP",
    ),
    _row(
        "Qwen3_5ForCausalLM",
        "qwen_next.model:Qwen35",
        _HYBRID,
        head_name="Qwen3_5MTP",
        gguf=_gguf("qwen35", "qwen_next.gguf:QWEN35"),
    ),
    _row(
        "Qwen3_5MoeForCausalLM",
        "qwen_next.model:Qwen35Moe",
        _MOE | _HYBRID,
        head_name="Qwen3_5MoeMTP",
        gguf=_gguf("qwen35moe", "qwen_next.gguf:QWEN35_MOE"),
    ),
    _row(_KIMI, "kimi:KimiK25", _LATENT | _IMAGES, host_keys=_KIMI_KEYS),
    _row("Kimi_K25ForConditionalGeneration", "kimi:KimiK25", _LATENT | _IMAGES, alias=_KIMI, host_keys=_KIMI_KEYS),
    _row(
        "KimiLinearForCausalLM",
        "kimi_linear.model:KimiLinear",
        _LATENT | _HYBRID,
        gguf=_gguf("kimi-linear", "kimi_linear.gguf:KIMI_LINEAR"),
    ),
    _row(
        "KimiK3ForConditionalGeneration",
        "kimi_linear.model:KimiK3",
        _LATENT | _HYBRID,
        alias="KimiLinearForCausalLM",
        gguf=_gguf("kimi-k3", "kimi_linear.gguf:KIMI_K3"),
    ),
    _row("WhisperForConditionalGeneration", "whisper.model:Whisper", Capability.AUDIO),
    _row("Mamba2ForCausalLM", "mamba2:Mamba2", _HYBRID, gguf=_gguf("mamba2", "mamba2:GGUF")),
    _row(
        "GraniteMoeHybridForCausalLM",
        "granite_hybrid:GraniteHybrid",
        _MOE | _HYBRID,
        gguf=_gguf("granitehybrid", "granite_hybrid:GGUF"),
    ),
    _row("FalconH1ForCausalLM", "falcon_h1:FalconH1", _HYBRID, gguf=_gguf("falcon-h1", "falcon_h1:GGUF")),
    _row("Lfm2ForCausalLM", "lfm2:Lfm2", _HYBRID, gguf=_gguf("lfm2", "lfm2:GGUF")),
    _row("Lfm2MoeForCausalLM", "lfm2:Lfm2Moe", _MOE | _HYBRID, gguf=_gguf("lfm2moe", "lfm2:MOE_GGUF")),
    _row(
        "NemotronHForCausalLM",
        "nemotron_h:NemotronH",
        _MOE | _HYBRID,
        head_name="NemotronHMTPModel",
        gguf=_gguf("nemotron_h", "nemotron_h:GGUF"),
        more_gguf=(_gguf("nemotron_h_moe", "nemotron_h:MOE_GGUF"),),
    ),
    _row("DeciLMForCausalLM", "llama_nemotron:LlamaNemotron", gguf=_gguf("deci", "llama_nemotron:GGUF")),
    _row("LlamaForSequenceClassification", "llama:Llama", _CLASSIFIER),
    _row("MistralForSequenceClassification", "mistral:Mistral", _CLASSIFIER),
    _row("Qwen2ForSequenceClassification", "qwen:Qwen2", _CLASSIFIER),
    _row("Qwen3ForSequenceClassification", "qwen:Qwen3", _CLASSIFIER),
    _row("Gemma2ForSequenceClassification", "gemma.model:Gemma2", _CLASSIFIER),
    _row("LlamaForTokenClassification", "llama:Llama", _BY_TOKEN),
    _row("Qwen2ForTokenClassification", "qwen:Qwen2", _BY_TOKEN),
    _row("Qwen3ForTokenClassification", "qwen:Qwen3", _BY_TOKEN),
    _row("Qwen2ForRewardModel", "qwen:Qwen2Reward", _CLASSIFIER | _BY_TOKEN),
    _row("Qwen2ForProcessRewardModel", "qwen:Qwen2ProcessReward", _BY_TOKEN | Capability.PROCESS_REWARD),
    _row(
        "Gemma3TextModel",
        "gemma.model:Gemma3",
        alias="Gemma3ForCausalLM",
        gguf=_gguf("gemma-embedding", "gemma.gguf:EMBEDDING"),
    ),
    *_encoder_rows("Bert", "bert:Bert", _gguf("bert", "bert:GGUF")),
    *_encoder_rows("Roberta", "bert:Roberta"),
    *_encoder_rows("XLMRoberta", "bert:Roberta"),
    *_encoder_rows("DistilBert", "bert:DistilBert"),
    *_encoder_rows("MPNet", "mpnet:MPNet"),
    *_encoder_rows("ModernBert", "modernbert:ModernBert", _gguf("modern-bert", "modernbert:GGUF")),
    *_encoder_rows("NomicBert", "nomic:NomicBert", _gguf("nomic-bert", "nomic:GGUF")),
    *_encoder_rows("Gte", "gte:Gte"),
    *_encoder_rows("New", "gte:Gte"),
    *TRANSFORMERS_ENCODERS.values(),
    TRANSFORMERS_BACKEND,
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


def gguf_architectures() -> Mapping[str, Gguf]:
    """Those that the rows bring, by llama.cpp's name."""
    found: dict[str, Gguf] = {}
    for row in architectures().values():
        for gguf in filter(None, (row.gguf, *row.more_gguf)):
            if found.setdefault(gguf.name, gguf) != gguf:
                targets = f"{found[gguf.name].target} and as {gguf.target}"
                raise ValueError(f"The GGUF architecture {gguf.name} is registered twice: as {targets}.")
    return found


def head_names() -> set[str]:
    """The architectures that hosts rename a config to, when they read it for its draft head."""
    return {row.head_name for row in architectures().values() if row.head_name}


def find(names: Sequence[str]) -> Architecture:
    """The first of a checkpoint's architectures that has a row, under its own name or that of its base model."""
    rows = architectures()
    for name in names:
        for spelling in (name, *_with_heads(name)):
            if spelling in rows:
                return rows[spelling]
    if not names:
        raise cannot_load('config.json does not list its "architectures"', "Add the one from `atom models` that it is.")
    message = f"ATOM does not support the architecture {', '.join(names):.200}."
    if nearest := difflib.get_close_matches(names[0][:200], rows, n=3, cutoff=_LIKENESS):
        message += f" The nearest supported are {', '.join(nearest)}."
    raise CheckpointError(f"{message} {LISTED_REMEDY}")


def _with_heads(base_model: str) -> list[str]:
    """What transformers calls a base model, such as LlamaModel, once it has an output layer."""
    if base_model.endswith("TextModel"):
        return [base_model.removesuffix("TextModel") + head for head in ("ForCausalLM", "ForConditionalGeneration")]
    if base_model.endswith("Model"):
        return [base_model.removesuffix("Model") + head for head in ("ForConditionalGeneration", "ForCausalLM")]
    return []
