"""Omni, diffusers and transformers all drop a weight's scale unless a config declares its format."""

from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open

from atom_core.checkpoint.hub import is_repository_name
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import CONFIG, PIPELINE_INDEX
from atom_core.errors import cannot_load

_SCALES = (".weight_scale", ".weight_scale_inv", ".scale_weight")


def refuse_dropped(od_config: Any) -> None:
    """Raises CheckpointError if a network of the pipeline, which has been loaded, has such scales."""
    if od_config.quantization_config or not (folder := _folder_of(od_config)):
        return
    for config in sorted(folder.glob(f"*/{CONFIG}")):
        if "quantization_config" in read_json(config):
            continue
        for file in sorted(config.parent.glob("*.safetensors")):
            if scale := _first_scale(file):
                raise cannot_load(
                    f"{file} has scales, such as {scale}, which would be dropped",
                    "Use the unquantized weights of this network.",
                )


def _folder_of(od_config: Any) -> Path | None:
    if not od_config.model:
        return None
    if Path(od_config.model).is_dir():
        return Path(od_config.model)
    if not is_repository_name(od_config.model):
        return None
    index = try_to_load_from_cache(od_config.model, PIPELINE_INDEX, revision=od_config.revision)
    return Path(index).parent if isinstance(index, str) else None


def _first_scale(file: Path) -> str | None:
    with safe_open(file, "pt") as tensors:
        names: list[str] = tensors.keys()
    return next((name for name in names if name.endswith(_SCALES)), None)
