"""Puts a loaded pipeline on the core's kernels, and quantizes it if the user asks for that."""

import collections
import re
from typing import Any

import torch
from torch import Tensor, nn

from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.matrix import Matrix
from atom_core.settings import Settings
from atom_omni import linear, memory, row_scales
from atom_omni.components import Components
from atom_omni.kernels import dense_rows, kernels_on
from atom_omni.layers import convolution, functions, fused, text_encoders, vae

_CPU = torch.device("cpu")
# These take images in either layout.
_ANY_LAYOUT = ("UNet2DModel", "UNet2DConditionModel", "AutoencoderKL", "AutoencoderKLFlux2")
_NEVER_QUANTIZED = ("gate", "lm_head")  # a router, and what is seldom run
# By the file of a network's class, the layers whose weights omni reads without calling them.
_READ_DIRECTLY = {
    "minimax_h3.encoder": r"\.(qkv|gate_up)_proj$",
    "longcat_video.longcat_video_avatar_transformer": r"adaLN_modulation|t_embedder|final_layer",
}


def accelerate(components: Components, dtype: torch.dtype, *, is_offloaded: bool = False, num_ranks: int = 1) -> int:
    """Returns how many linear layers and convolutions it took. Weights that are offloaded stay as they are."""
    if not is_offloaded:
        text_encoders.trim(components.pipeline)
    layers: list[Any] = []
    convolutions: list[Any] = []
    for root in components.roots.values():
        layers += linear.adopt(root)
        convolutions += convolution.adopt(root)
        fused.adopt(root)
        functions.adopt(root)
    for network in (*components.denoisers.values(), *components.vaes.values()):
        if _is_diffusers_2d(network):
            convolution.keep_channels_last(network)
    for one in components.vaes.values():
        vae.decode_in_tiles_when_large(one)
    if num_ranks == 1:  # or a rank that has a prompt would leave the others waiting in a collective
        for encoder in components.text_encoders.values():
            text_encoders.cache_prompts(encoder)
    upsamplers = [] if is_offloaded else convolution.fold_upsamplers(components.named_modules().values())
    if Settings.from_environment().quantize:
        _quantize(components, upsamplers, dtype)
    for layer in set(convolutions) - {block.conv for block in upsamplers}:
        if not is_offloaded and not hasattr(layer, "atom_matrices"):
            convolution.put_channels_last(layer)
    return len(layers) + len(convolutions)


def _is_diffusers_2d(network: nn.Module) -> bool:
    return any(cls.__name__ in _ANY_LAYOUT for cls in type(network).__mro__)


def _read_directly(modules: dict[str, nn.Module]) -> set[nn.Module]:
    return {
        layer
        for file, pattern in _READ_DIRECTLY.items()
        for owner in modules.values()
        if type(owner).__module__.endswith(file)
        for path, layer in owner.named_modules()
        if re.search(pattern, path)
    }


def _quantize(components: Components, upsamplers: list[Any], dtype: torch.dtype) -> None:
    """A tensor at a time. Only a denoiser's linear layers go below 8 bits."""
    kernels = kernels_on(_CPU, dtype)
    materializer = Materializer(lambda weight: weight, kernels)
    modules = components.named_modules()
    users = collections.Counter(weight.data_ptr() for one in modules.values() for weight in one.parameters(False))
    denoising = {module for network in components.denoisers.values() for module in network.modules()}
    encoding = {module for network in components.text_encoders.values() for module in network.modules()}
    # Omni may rebuild the layers of a video's VAE from their weights.
    decoding = {
        module for network in filter(_is_diffusers_2d, components.vaes.values()) for module in network.modules()
    }
    kept = {block.conv for block in upsamplers} | _read_directly(modules)

    def is_wanted(path: str, layer: Any) -> bool:
        if convolution.is_adoptable(layer):
            return convolution.is_wide(layer) and (layer in denoising or layer in decoding)
        is_eligible = linear.is_linear(layer) and path.rpartition(".")[2] not in _NEVER_QUANTIZED
        return is_eligible and (layer in denoising or layer in encoding)

    chosen: list[Any] = [module for path, module in modules.items() if module not in kept and is_wanted(path, module)]
    chosen = [one for one in chosen if not hasattr(one, "atom_matrices") and users[one.weight.data_ptr()] == 1]

    def quantized(rows: Tensor, min_bits: int, by_rows: bool) -> Matrix:
        has_8_bits = min_bits == 8 or Settings.from_environment().quantize == "int8"
        matrix = row_scales.quantize(rows) if by_rows and has_8_bits else None
        return matrix or materializer.matrix(Matrix(dense_rows(rows)), min_bits)

    with kernels.holding_threads():
        # Copies go first, which makes room for the rest.
        for layer in sorted(chosen, key=lambda layer: memory.is_borrowed(layer.weight.data)):
            if isinstance(layer, nn.Conv2d):  # 1 x 1 filters meet the residual stream, with no norm before them
                matrix = quantized(convolution.rows_of(layer.weight.data), min_bits=8, by_rows=layer.kernel_size[0] > 1)
            else:  # a language model's activations have outliers, which need small groups
                matrix = quantized(layer.weight.data, 4 if layer in denoising else 8, by_rows=layer in denoising)
            linear.replace_weight(layer, matrix)
        for block in upsamplers:
            if convolution.is_wide(block.conv):
                block.atom_phases = quantized(block.atom_phases.weight, min_bits=8, by_rows=True)
        for module in modules.values():
            if hasattr(module, "atom_quantize"):
                module.atom_quantize(materializer)  # type: ignore[operator]
    materializer.tidy()
