"""Wraps omni's two loaders: that of its own pipelines, and that of its diffusers back end."""

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.models.modeling_utils import no_init_weights
from huggingface_hub import try_to_load_from_cache
from torch import Tensor
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm_omni.diffusion.lora.manager import LoRABackend
from vllm_omni.diffusion.offloader.config import OffloadStrategy, resolve_offload

from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.names import CONFIG
from atom_core.errors import cannot_load
from atom_omni.weights import files
from atom_omni.weights.binding import Binding

Weights = Iterator[tuple[str, Tensor]]
_DENOISERS = ("transformer", "transformer_2", "unet")


def is_offloaded(od_config: Any) -> bool:
    """Whether something else moves the weights about, so that they must stay tensors of the model's own."""
    return resolve_offload(od_config).strategy is not OffloadStrategy.NONE or od_config.parallel_config.use_hsdp


def take_declared_format(od_config: Any) -> None:
    """Omni would build layers for it that need a GPU."""
    if files.declared_format(od_config.tf_model_config.params):
        od_config.quantization_config = None


def load_weights(load: Callable[..., None], loader: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps the filling of one of omni's own pipelines."""
    od_config = loader.od_config
    merges_lora = od_config.lora_path and od_config.lora_backend in (LoRABackend.DISTILL, "distill")
    loader.atom_binding = Binding(model, od_config.dtype, binds=not (is_offloaded(od_config) or merges_lora))
    loader.atom_folders = set()
    with loader.atom_binding:
        load(loader, model, *args, **kwargs)
    loader.atom_binding.finish()
    vars(model)["atom_placements"] = loader.atom_binding.placements
    loader.atom_binding = None
    _refuse_dropped_scales(od_config, loader.atom_folders)


def read_source(read: Callable[..., Weights], loader: Any, source: Any, *args: Any, **kwargs: Any) -> Weights:
    """Wraps the reading of one network's files."""
    binding = getattr(loader, "atom_binding", None)
    if binding is None:
        return read(loader, source, *args, **kwargs)
    loader.atom_folders.add(source.subfolder)
    quantized = None if loader.quant_config else _read_quantized_source(loader, source)
    if quantized is None:
        weights = read(loader, source, *args, **kwargs)
    else:
        loader.counter_before_loading_weights = loader.counter_before_loading_weights or time.perf_counter()
        weights = ((source.prefix + name, tensor) for name, tensor in quantized)
    watched: Weights = binding.watch(weights)
    return watched


def _read_quantized_source(loader: Any, source: Any) -> Weights | None:
    if gguf := files.find_gguf(Path(source.model_or_path, source.subfolder or "")):
        return files.read_gguf(gguf)
    _, paths, is_safetensors = loader._prepare_weights(
        source.model_or_path, source.subfolder, source.revision, source.fall_back_to_pt, source.allow_patterns_overrides
    )
    return _read_if_scaled([*map(Path, paths)]) if is_safetensors else None


def _read_if_scaled(paths: list[Path]) -> Weights | None:
    return files.read_scaled(paths) if files.first_scale(paths) else None


def load_diffusers(load: Callable[..., Any], adapter: Any, model_id: str, load_kwargs: dict[str, Any]) -> Any:
    """Wraps `from_pretrained`, and hands it the denoisers that it could not read."""
    networks = {}
    for name in _DENOISERS if "quantization_config" not in load_kwargs else ():
        folder = Path(model_id, name)
        gguf = files.find_gguf(folder)
        weights = files.read_gguf(gguf) if gguf else _read_if_scaled(files.safetensors_in(folder))
        if weights and name not in load_kwargs:
            networks[name] = _build(folder, weights, adapter.od_config.dtype)
    pipeline = load(adapter, model_id, load_kwargs | networks)
    _refuse_dropped_scales(adapter.od_config, {*networks, *load_kwargs})
    return pipeline


def _build(folder: Path, weights: Weights, dtype: torch.dtype) -> Any:
    config = read_json(folder / CONFIG)
    config.pop("quantization_config", None)
    with no_init_weights(), set_default_torch_dtype(dtype):
        network = getattr(diffusers, config["_class_name"]).from_config(config)
    binding = Binding(network, dtype, binds=True)
    with binding:
        missing, _ = network.load_state_dict(dict(weights), strict=False)
    if missing:
        raise cannot_load(f"the weights in {folder} lack {missing[0]}")
    binding.finish()
    return network.eval()


def _folder_of(od_config: Any) -> Path:
    """Of a pipeline that has been loaded, and so is in the hub's cache unless it is local."""
    with contextlib.suppress(ValueError):  # not a name of the hub's
        index = try_to_load_from_cache(od_config.model, "model_index.json", revision=od_config.revision)
        if isinstance(index, str) and not Path(od_config.model).is_dir():
            return Path(index).parent
    return Path(od_config.model)


def _refuse_dropped_scales(od_config: Any, read_here: set[str]) -> None:
    """transformers and diffusers load a weight without its scale, unless the config beside it declares a format."""
    for config in sorted(_folder_of(od_config).glob(f"*/{CONFIG}")) if od_config.model else ():
        folder = config.parent
        if folder.name in read_here or "quantization_config" in read_json(config):
            continue
        if scale := files.first_scale(files.safetensors_in(folder)):
            raise cannot_load(
                f"{scale.file} has scales, such as {scale.name}, which its library would drop",
                f"Use the unquantized {folder.name}, and set ATOM_QUANTIZE=int8 if it is too large.",
            )
