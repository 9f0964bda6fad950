"""The layers of UNets and VAEs. Inside them an image [batch, channels, height, width] has its channels innermost."""

from typing import Any

import torch
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from atom_core.kernels.interface import FLOAT_DTYPES
from atom_core.kernels.matrix import GROUP, Matrix
from atom_core.layers.vision import ops
from atom_omni import memory
from atom_omni.kernels import dense_rows, kernels_on, replace_forward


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


def _convolve(layer: Any, images: Tensor, addend: Tensor | None = None, upscale: int = 1) -> Tensor:
    window = ops.Window(layer.kernel_size[0], layer.stride[0], layer.padding[0], upscale)
    (filters,) = getattr(layer, "atom_matrices", None) or [Matrix(rows_of(layer.weight))]
    pixels = _pixels(images)
    out = memory.new_empty(layer.weight, (len(images), *map(window.output_side, images.shape[2:]), layer.out_channels))
    added = None if addend is None else _pixels(addend).expand_as(out)
    kernels = kernels_on(images.device)
    kernels.custom(ops.convolve, out, pixels, filters._replace(bias=layer.bias), window, added)
    for update in getattr(layer, "atom_updates", ()):
        narrow = out.new_empty(*out.shape[:-1], len(update.down))
        kernels.custom(ops.convolve, narrow, pixels, Matrix(update.down), window)
        kernels.custom(ops.convolve, out, narrow, Matrix(update.up.T.contiguous() * update.scale), ops.Window(1), out)
    # Some models view the result in ways that only torch's own choice of layout allows.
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
    out = memory.new_empty(x, pixels.shape)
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
    is_default = block.time_embedding_norm == "default" and block.output_scale_factor == 1 and not block.skip_time_act
    has_plain_layers = all(map(is_adoptable, (block.conv1, block.conv2))) and type(block.nonlinearity) is nn.SiLU
    return is_default and has_plain_layers and all(map(_is_group_norm, (block.norm1, block.norm2)))


def _resnet_forward(block: Any, input_tensor: Tensor, temb: Tensor | None) -> Tensor:
    """Each SiLU is part of its norm, and each sum part of its convolution."""
    if block.time_emb_proj is not None:
        temb = block.time_emb_proj(block.nonlinearity(temb))[:, :, None, None]
    hidden = _convolve(block.conv1, _normalize(block.norm1, input_tensor, silu=True), addend=temb)
    hidden = _normalize(block.norm2, hidden, silu=True)
    shortcut = input_tensor if block.conv_shortcut is None else block.conv_shortcut(input_tensor)
    return _convolve(block.conv2, hidden, addend=shortcut)


def _is_plain_upsampler(block: Any) -> bool:
    is_nearest = type(block) is Upsample2D and block.interpolate and block.norm is None
    return is_nearest and block.use_conv and is_adoptable(getattr(block, "conv", None))


def _upsampler_forward(block: Any, hidden_states: Tensor, output_size: Any = None) -> Any:
    """The enlarged image is never made."""
    if output_size is None:
        return _convolve(block.conv, hidden_states, upscale=2)
    return Upsample2D.forward(block, hidden_states, output_size)
