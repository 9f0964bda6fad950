"""The layers of UNets and VAEs. Inside them an image [batch, channels, height, width] has its channels innermost."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import GROUP, Matrix
from atom_core.layers.vision import ops
from atom_omni import activations, memory
from atom_omni.kernels import dense_rows, kernels_on, replace_forward

# By an output's parity, the taps of its window that fall on the first of its two inputs, and on the second.
_TAPS = ((slice(0, 1), slice(1, 3)), (slice(0, 2), slice(2, 3)))


def adopt(root: nn.Module) -> list[Any]:
    """Returns the convolutions that it took."""
    layers = []
    for module in root.modules():
        if is_adoptable(module):
            replace_forward(module, _convolution_forward)
            layers.append(module)
        elif _is_group_norm(module):
            replace_forward(module, _group_norm_forward)
        elif _is_plain_resnet(module):
            replace_forward(module, _resnet_forward)
        elif _is_plain_upsampler(module):
            replace_forward(module, _upsampler_forward)
    return layers


def keep_channels_last(network: nn.Module) -> None:
    """For one of diffusers' UNets or VAEs, which take images in either layout."""
    for module in network.modules():
        if is_adoptable(module):
            vars(module)["atom_keeps_channels_last"] = True
        if type(activation := getattr(module, "conv_act", None)) is nn.SiLU:
            activation.inplace = True  # it follows a norm, whose result nothing else reads


def is_adoptable(module: Any) -> bool:
    """Whether it is a square, dense convolution of images."""
    if type(module) is not nn.Conv2d or isinstance(module.padding, str) or module.weight.dtype not in FLOAT_DTYPES:
        return False
    is_square = all(down == across for down, across in (module.kernel_size, module.stride, module.padding))
    is_dense = module.groups == 1 and module.dilation == (1, 1)
    return is_square and is_dense and module.padding_mode == "zeros"


def is_wide(layer: nn.Conv2d) -> bool:
    """Those that are not meet pixels or latents. They cost little, and their errors would show most."""
    return layer.in_channels % GROUP == 0 and layer.out_channels > GROUP


def rows_of(filters: Tensor) -> Tensor:
    """Filters [outputs, channels, size, size] as the core's matrix. It is a view if their channels are innermost."""
    return dense_rows(filters.permute(0, 2, 3, 1).flatten(1))


def put_channels_last(layer: nn.Conv2d) -> None:
    """So that `rows_of` need not copy the weight at each call."""
    stored = layer.weight.data
    layer.weight.data = stored.contiguous(memory_format=torch.channels_last)
    if layer.weight.data_ptr() != stored.data_ptr():
        memory.give_back(stored)


def _pixels(images: Tensor) -> Tensor:
    return dense_rows(images.permute(0, 2, 3, 1))


def _window_of(layer: Any, upscale: int = 1) -> ops.Window:
    return ops.Window(layer.kernel_size[0], layer.stride[0], layer.padding[0], upscale)


def _convolve(layer: Any, images: Tensor, addend: Tensor | None = None, upscale: int = 1) -> Tensor:
    window = _window_of(layer, upscale)
    (filters,) = getattr(layer, "atom_matrices", None) or [Matrix(rows_of(layer.weight))]
    pixels = _pixels(images)
    out = activations.new_empty(
        layer.weight, (len(images), *map(window.output_side, images.shape[2:]), layer.out_channels)
    )
    added = None if addend is None else _pixels(addend).expand_as(out)
    kernels = kernels_on(images.device)
    kernels.custom(ops.convolve, out, pixels, filters._replace(bias=layer.bias), window, added)
    for update in getattr(layer, "atom_updates", ()):
        narrow = out.new_empty(*out.shape[:-1], len(update.down))
        kernels.custom(ops.convolve, narrow, pixels, Matrix(update.down), window)
        kernels.custom(ops.convolve, out, narrow, Matrix(update.up.T.contiguous() * update.scale), ops.Window(1), out)
    return _as_images(layer, out, images)


def _as_images(layer: Any, out: Tensor, images: Tensor) -> Tensor:
    """Some models view the result in ways that only torch's own choice of layout allows."""
    is_last = getattr(layer, "atom_keeps_channels_last", False) or images.stride(1) == 1
    result = out.permute(0, 3, 1, 2)
    return result if is_last and layer.out_channels > GROUP else result.contiguous()


def _convolution_forward(layer: nn.Conv2d, input: Tensor) -> Tensor:
    return _convolve(layer, input[None])[0] if input.ndim == 3 else _convolve(layer, input)


def _is_group_norm(module: Any) -> bool:
    return type(module) is nn.GroupNorm and module.affine


def _normalize(norm: nn.GroupNorm, x: Tensor, silu: bool) -> Tensor:
    channels_last = x.movedim(1, -1)
    pixels = dense_rows(channels_last.flatten(1, -2))
    out = activations.new_empty(x, pixels.shape)
    kernels_on(x.device).custom(ops.group_norm, out, pixels, norm.weight, norm.bias, norm.num_groups, norm.eps, silu)
    return out.view(channels_last.shape).movedim(-1, 1)


def _group_norm_forward(norm: nn.GroupNorm, input: Tensor) -> Tensor:
    if input.ndim > 2 and input.stride(1) == 1:
        return _normalize(norm, input, silu=False)
    if input.dtype != norm.weight.dtype:  # under autocast, which reconciles them only on a GPU
        return _normalize(norm, input, silu=False).contiguous()
    return nn.GroupNorm.forward(norm, input)


def _is_plain_resnet(block: Any) -> bool:
    if type(block) is not ResnetBlock2D or block.upsample is not None or block.downsample is not None:
        return False
    adds_any_time = block.time_embedding_norm in ("default", "group")
    is_default = adds_any_time and block.output_scale_factor == 1 and not block.skip_time_act
    has_plain_layers = all(map(is_adoptable, (block.conv1, block.conv2))) and type(block.nonlinearity) is nn.SiLU
    return is_default and has_plain_layers and all(map(_is_group_norm, (block.norm1, block.norm2)))


def _resnet_forward(block: Any, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
    """Each SiLU is part of its norm, and each sum part of its convolution."""
    if block.time_embedding_norm == "group":
        temb = None
    elif block.time_emb_proj is not None:
        temb = block.time_emb_proj(block.nonlinearity(temb))[:, :, None, None]
    hidden = _convolve(block.conv1, _normalize(block.norm1, input_tensor, silu=True), addend=temb)
    hidden = _normalize(block.norm2, hidden, silu=True)
    shortcut = input_tensor if block.conv_shortcut is None else block.conv_shortcut(input_tensor)
    return _convolve(block.conv2, hidden, addend=shortcut)


def _is_plain_upsampler(block: Any) -> bool:
    is_nearest = type(block) is Upsample2D and block.interpolate and block.norm is None
    return is_nearest and block.use_conv and is_adoptable(getattr(block, "conv", None))


def fold_upsamplers(modules: Iterable[Any]) -> list[Any]:
    """Returns those that it took. Their own filters stay in their file, for a size that is not twice the input's.

    A 3 x 3 window of a doubled image covers only 2 x 2 of the input's pixels, in one of four phases.
    """
    blocks = [
        block for block in modules if _is_plain_upsampler(block) and _window_of(block.conv) == ops.Window(3, 1, 1)
    ]
    for block in blocks:
        stored = block.conv.weight.data
        phases = stored.new_empty(2, 2, len(stored), 2, 2, stored.shape[1])
        for down, across, y, x in itertools.product(range(2), repeat=4):
            taps = stored[:, :, _TAPS[down][y], _TAPS[across][x]]
            phases[down, across, :, y, x] = taps.sum((2, 3), dtype=torch.float32)
        block.atom_phases = Matrix(phases.view(4 * len(stored), -1))
        memory.give_back(stored)
    return blocks


def _convolve_phases(block: Any, images: Tensor) -> Tensor:
    num_images, _, height, width = images.shape
    layer = block.conv
    filters = block.atom_phases._replace(bias=None if layer.bias is None else layer.bias.repeat(4))
    phases = activations.new_empty(layer.weight, (num_images, height + 1, width + 1, 2, 2, layer.out_channels))
    kernels_on(images.device).custom(ops.convolve, phases.flatten(3), _pixels(images), filters, ops.Window(2, 1, 1))
    out = activations.new_empty(phases, (num_images, 2 * height, 2 * width, layer.out_channels))
    for down, across in itertools.product(range(2), repeat=2):
        out[:, down::2, across::2] = phases[:, down : down + height, across : across + width, down, across]
    return _as_images(layer, out, images)


def _upsampler_forward(block: Any, hidden_states: Tensor, output_size: Any = None) -> Any:
    """The enlarged image is never made."""
    if output_size is not None:
        return Upsample2D.forward(block, hidden_states, output_size)
    if hasattr(block, "atom_phases") and not getattr(block.conv, "atom_updates", None):
        return _convolve_phases(block, hidden_states)
    return _convolve(block.conv, hidden_states, upscale=2)
