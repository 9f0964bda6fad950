"""Reads a network's quantized weights with the core's readers: a GGUF file, or safetensors with scales."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES
from torch import Tensor

from atom_core.checkpoint.claims import Claims
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.formats.quantization_config import read_weight_format
from atom_core.checkpoint.formats.weight_format import FP8_BY_CHANNEL, FP8_BY_TENSOR, Scheme, WeightFormat
from atom_core.checkpoint.gguf import header as gguf
from atom_core.checkpoint.gguf.tensors import stored_tensor
from atom_core.checkpoint.json_files import read_json
from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.matrices import claim_matrix
from atom_core.checkpoint.names import CONFIG
from atom_core.checkpoint.safetensors import BlockTensor, StoredTensor, read_header
from atom_core.errors import CheckpointError, cannot_load
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import FP8_BLOCK
from atom_omni.log import logger
from atom_omni.weights.quantized import QuantizedWeight

_UNDECLARED = WeightFormat([FP8_BY_TENSOR, FP8_BY_CHANNEL, Scheme(Encoding.FP8, FP8_BLOCK, FP8_BLOCK)], name="fp8")
_CODE_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.int8, torch.uint8)
_SCALES = ("weight_scale", "weight_scale_inv", "scale_weight")
# Activations are not rounded to FP8 here, so their scales have no use. The others only mark a format.
_UNUSED = ("input_scale", "scale_input", "comfy_quant", "scaled_fp8", "_amax")
_DEFAULT_VARIANT = re.compile(r"(diffusion_pytorch_)?model(-\d+-of-\d+)?\.safetensors")
_USE_ANOTHER = "Use the model's unquantized, FP8 (E4M3) or GGUF weights."


def declared_format(config: Mapping[str, Any]) -> WeightFormat | None:
    """None unless a network's config declares one whose matrices keep their shape, and that the core reads."""
    try:
        weight_format = read_weight_format(Config(config))
    except CheckpointError:
        return None
    is_bytes = any(scheme.encoding in (Encoding.FP8, Encoding.INT8) for scheme in weight_format.schemes)
    return weight_format if is_bytes and not weight_format.packing else None


def safetensors_in(folder: Path) -> list[Path]:
    """Without variants, such as model.fp16.safetensors, if there are others."""
    files = sorted(folder.glob("*.safetensors"))
    return [file for file in files if _DEFAULT_VARIANT.fullmatch(file.name)] or files


def find_gguf(folder: Path) -> Path | None:
    """The GGUF file that holds a network's weights, if that is all that its folder has."""
    files = sorted({gguf.parts_of(file)[0] for file in folder.glob("*.gguf")})
    if files and safetensors_in(folder):
        logger.warning("ATOM passes over %s, since its folder also has safetensors. Move those to use it.", files[0])
        return None
    if len(files) > 1:
        raise cannot_load(f"{folder} has {len(files)} GGUF files", "Leave only the one to serve there.")
    return files[0] if files else None


def first_scale(files: Iterable[Path]) -> StoredTensor | None:
    """A tensor of these that scales a quantized weight."""
    stored = _headers(files)
    scales = (tensor for name, tensor in stored.items() if name.rpartition(".")[2] in _SCALES)
    return next((scale for scale in scales if _weight_beside(scale.name) in stored), None)


def read_gguf(path: Path) -> Iterator[tuple[str, Tensor]]:
    """Nothing that it gives stays in the file."""
    stored = {name: stored_tensor(name, info) for name, info in gguf.read_header(path).tensors.items()}
    blocks = {name: tensor for name, tensor in stored.items() if isinstance(tensor, BlockTensor)}
    shapes = {name: (*tensor.shape[:-1], tensor.columns) for name, tensor in blocks.items()}
    for name, tensor in _read(path.parent, stored, WeightFormat(), shapes).items():
        yield name, tensor if isinstance(tensor, QuantizedWeight) else tensor.clone()


def read_scaled(files: list[Path]) -> Iterator[tuple[str, Tensor]]:
    """Every scale is applied, or the checkpoint is refused."""
    folder = files[0].parent
    renamed = {re.sub(r"\.scale_weight$", ".weight_scale", name): one for name, one in _headers(files).items()}
    stored = {name: tensor for name, tensor in renamed.items() if not name.endswith(_UNUSED)}
    shapes = {name: one.shape for name, one in stored.items() if name.endswith(".weight") and one.dtype in _CODE_DTYPES}
    yield from _read(folder, stored, declared_format(_config(folder)) or _UNDECLARED, shapes).items()


def _headers(files: Iterable[Path]) -> dict[str, StoredTensor]:
    return {name: tensor for file in files for name, tensor in read_header(file).items()}


def _config(folder: Path) -> dict[str, Any]:
    return read_json(folder / CONFIG) if (folder / CONFIG).exists() else {}


def _weight_beside(name: str) -> str:
    return f"{name.rpartition('.')[0]}.weight"


def _read(
    folder: Path, stored: dict[str, StoredTensor], weight_format: WeightFormat, shapes: dict[str, tuple[int, ...]]
) -> dict[str, Tensor]:
    """`shapes` are those of the quantized tensors."""
    claims = Claims(stored, weight_format)
    matrices = {name: claim_matrix(claims, name, _as_matrix(stored[name], shapes[name]), None) for name in shapes}
    others = [name for name in claims.stored if name not in claims.taken]
    for name in others:
        leaf = name.rpartition(".")[2]
        if leaf in _SCALES or (leaf != "bias" and _weight_beside(name) in shapes):
            claims.report("Tensors that would not be applied", name)
    if problems := claims.problems():
        raise cannot_load(f"{folder} is quantized in a way that ATOM does not read. {problems[:-1]}", _USE_ANOTHER)

    files = MappedFiles()
    tensors = {name: files.view(stored[name]) for name in others}
    for name, matrix in matrices.items():
        (lazy,) = matrix.bind(lambda claimed: files.view(stored[claimed]))
        tensors[name] = QuantizedWeight.of(lazy, matrix.shape).view(shapes[name])
    logger.info("ATOM reads %d quantized matrices from %s.", len(matrices), folder)
    return _in_diffusers_names(tensors, _config(folder))


def _as_matrix(stored: StoredTensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    if len(shape) != 2:
        raise cannot_load(f"{stored.name} in {stored.file} is quantized, but is not a matrix", _USE_ANOTHER)
    return shape


def _in_diffusers_names(tensors: dict[str, Tensor], config: dict[str, Any]) -> dict[str, Tensor]:
    """A single file usually keeps the names and the fused matrices of the model's authors."""
    class_name = config.get("_class_name", "")
    if class_name not in SINGLE_FILE_LOADABLE_CLASSES:
        return tensors
    with torch.device("meta"):
        expected = getattr(diffusers, class_name).from_config(config).state_dict()
    tensors = {name.removeprefix("model.diffusion_model."): tensor for name, tensor in tensors.items()}
    if expected.keys() <= tensors.keys():
        return tensors
    convert: Any = SINGLE_FILE_LOADABLE_CLASSES[class_name]["checkpoint_mapping_fn"]
    try:
        converted: dict[str, Tensor] = convert(checkpoint=dict(tensors), config=config)
    except (KeyError, ValueError, IndexError, RuntimeError) as error:
        raise _of_another_model(class_name, f"renaming them failed with {error!r}") from error
    if missing := sorted(expected.keys() - converted.keys()):
        raise _of_another_model(class_name, f"they lack {missing[0]}")
    return converted


def _of_another_model(class_name: str, cause: str) -> CheckpointError:
    return cannot_load(
        f"the quantized weights do not make the {class_name} of the config.json beside them: {cause}",
        "Check that both come from the same model.",
    )
