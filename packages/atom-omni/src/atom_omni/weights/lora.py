"""A LoRA as diffusers saves or converts it. Omni's own manager keeps PEFT's folders."""

import collections
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.utils import convert_unet_state_dict_to_peft
from torch import Tensor, nn
from vllm.lora.utils import get_adapter_absolute_path

from atom_core.checkpoint.names import LORA_CONFIG
from atom_core.checkpoint.safetensors import read_header
from atom_core.errors import CheckpointError
from atom_core.kernels.arguments import LowRank
from atom_omni import linear
from atom_omni.components import Components
from atom_omni.layers import convolution, text_encoders
from atom_omni.weights.binding import Placement

Updates = dict[Any, list[LowRank]]
_DEFAULT_FILE = "pytorch_lora_weights.safetensors"
_FACTOR = re.compile(r"(?P<module>.+)\.(lora_(?P<half>[AB])|lora_linear_layer\.(?P<way>down|up))\.weight")


def activate(omnis_own: Callable[..., None], manager: Any, lora_request: Any, lora_scale: float = 1.0) -> None:
    """Wraps the choice of a request's LoRA. The latest one stays loaded for as long as its file is the same."""
    is_omnis = lora_request is None or lora_request.lora_int_id in manager.list_adapters()
    file = None if is_omnis else _find_file(Path(get_adapter_absolute_path(lora_request.lora_path)))
    wanted = (file, file.stat().st_mtime_ns) if file else None
    loaded, updates = getattr(manager, "atom_lora", (None, {}))
    if wanted or updates:
        components = Components.of(manager.pipeline)
        _set(components, updates, 0.0)
        if file and wanted != loaded:
            updates = _read(file, components, manager.dtype)
            manager.atom_lora = (wanted, updates)
        if file:
            _set(components, updates, lora_scale)
    omnis_own(manager, None if file else lora_request, lora_scale)


def _find_file(path: Path) -> Path | None:
    if path.is_file():
        return path if path.suffix == ".safetensors" and not (path.parent / LORA_CONFIG).exists() else None
    files = sorted(path.glob("*.safetensors"))
    if (path / LORA_CONFIG).exists() or not files:
        return None
    if len(files) > 1 and path / _DEFAULT_FILE not in files:
        raise _refusal(path, f"it holds {len(files)} safetensors files", "Give the path of one of them.")
    return path / _DEFAULT_FILE if len(files) > 1 else files[0]


def _set(components: Components, updates: Updates, scale: float) -> None:
    for layer, own in updates.items():
        layer.atom_updates = [update._replace(scale=update.scale * scale) for update in own] if scale else []
    for encoder in components.text_encoders.values():
        if not updates.keys().isdisjoint(encoder.modules()):
            text_encoders.forget_prompts(encoder)


def _read(file: Path, components: Components, dtype: torch.dtype) -> Updates:
    if any("dora_scale" in name for name in read_header(file)):  # which diffusers would drop
        raise _refusal(file, "it is a DoRA")
    reader = getattr(diffusers, type(components.pipeline).__name__, None) or _declared_class(components)
    if not hasattr(reader, "lora_state_dict"):
        raise _refusal(file, "diffusers reads no LoRA for this pipeline")
    unet_config = getattr(components.denoisers.get("unet"), "config", None)
    tensors, *alphas, metadata = reader.lora_state_dict(
        str(file.parent), weight_name=file.name, unet_config=unet_config, return_alphas=True, return_lora_metadata=True
    )
    factors = _by_module(file, convert_unet_state_dict_to_peft(tensors))
    alpha_of = _alphas_by_module(alphas[0] or {} if alphas else {})
    if unmatched := sorted(alpha_of.keys() - factors.keys()):
        raise _refusal(file, f"it has an alpha for {unmatched[0]}, but no weights")

    placements_of = functools.partial(_placements, components.pipeline, components.named_modules())
    updates: Updates = collections.defaultdict(list)
    for module, halves in factors.items():
        down = convolution.rows_of(halves["A"]) if halves["A"].ndim == 4 else halves["A"]
        up = halves["B"].flatten(1)
        scale = alpha_of[module] / len(down) if module in alpha_of else _declared_scale(module, len(down), metadata)
        placements = placements_of(module)
        if not placements or not all(getattr(one.layer, "atom_takes_lora", True) for one in placements):
            raise _refusal(file, f"it changes {module}, which this pipeline lacks or ATOM does not compute")
        for layer, first_output, shape, rows, columns in placements:
            if (len(up), down.shape[1]) != shape or up.shape[1] != len(down):
                raise _refusal(file, f"its {module} is {len(up)} x {down.shape[1]}, and the model's is {shape}")
            own_down = down[:, columns.start : columns.stop].to(dtype).clone()
            own_up = up[rows.start : rows.stop].T.to(dtype).clone(memory_format=torch.contiguous_format)
            updates[layer].append(LowRank(own_down, own_up, scale, 0, first_output))
    return dict(updates)


def _declared_class(components: Components) -> Any:
    """Omni's name for a pipeline is not always diffusers'."""
    index = diffusers.DiffusionPipeline.load_config(components.pipeline.od_config.model)
    return getattr(diffusers, index["_class_name"], None)


def _by_module(file: Path, tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    factors: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
    for name, tensor in tensors.items():
        if not (factor := _FACTOR.fullmatch(name)):
            raise _refusal(file, f"{name} is not one of a plain LoRA's two factors")
        factors[factor["module"]][factor["half"] or {"down": "A", "up": "B"}[factor["way"]]] = tensor
    if not factors or any(len(halves) != 2 for halves in factors.values()):
        raise _refusal(file, "it lacks factors")
    return factors


def _alphas_by_module(alphas: dict[str, Any]) -> dict[str, float]:
    renamed = convert_unet_state_dict_to_peft(alphas)
    return {re.sub(r"(\.lora_(A|linear_layer).*)?\.alpha$", "", name): float(one) for name, one in renamed.items()}


def _declared_scale(module: str, rank: int, metadata: dict[str, Any] | None) -> float:
    """From PEFT's settings for the module's network, which diffusers may keep in the file's header."""
    network, _, path = module.partition(".")
    settings = {key.removeprefix(f"{network}."): value for key, value in (metadata or {}).items()}
    if "lora_alpha" not in settings:
        return 1.0
    patterns = settings.get("alpha_pattern") or {}
    matching = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", path))
    alpha: float = next(matching, settings["lora_alpha"])
    return alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def _placements(pipeline: Any, modules: dict[str, nn.Module], module: str) -> list[Placement]:
    """As the loader placed the module's weight. Networks that other libraries loaded keep the stored names."""
    noted: dict[str, list[Placement]] = vars(pipeline).get("atom_placements", {})
    if f"{module}.weight" in noted:
        return noted[f"{module}.weight"]
    layer: Any = modules.get(module) or modules.get(module.replace(".text_model.", "."))
    if (type(layer) is nn.Linear and linear.is_linear(layer)) or convolution.is_adoptable(layer):
        shape = (len(layer.weight), layer.weight[0].numel())
        return [Placement(layer, 0, shape, *map(range, shape))]
    return []


def _refusal(file: Path, cause: str, remedy: str = "Fuse it into the model with diffusers' fuse_lora.") -> Exception:
    return CheckpointError(f"ATOM cannot apply the LoRA {file}: {cause}. {remedy}")
