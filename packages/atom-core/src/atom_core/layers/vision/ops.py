"""The custom ops of convolutional networks. Images are [num_images, height, width, channels]."""

from typing import NamedTuple

from torch import Tensor
from torch.nn import functional

from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.dequantize import dequantize


class Window(NamedTuple):
    """How a square filter moves over an image."""

    size: int
    stride: int = 1
    padding: int = 0
    upscale: int = 1
    """How many times each pixel is first repeated, down and across."""

    def output_side(self, side: int) -> int:
        return (side * self.upscale + 2 * self.padding - self.size) // self.stride + 1


def convolve(out: Tensor, x: Tensor, filters: Matrix, window: Window, addend: Tensor | None = None) -> None:
    """A row of `filters` is [size, size, channels]. `addend` has the shape of `out`, and may be `out` or expanded."""
    images = functional.interpolate(x.permute(0, 3, 1, 2).float(), scale_factor=window.upscale)
    weight = dequantize(filters).unflatten(1, (window.size, window.size, -1)).permute(0, 3, 1, 2)
    bias = None if filters.bias is None else filters.bias.float()
    result = functional.conv2d(images, weight, bias, window.stride, window.padding).permute(0, 2, 3, 1)
    out.copy_(result if addend is None else result + addend)


def group_norm(
    out: Tensor, x: Tensor, weight: Tensor, bias: Tensor, num_groups: int, epsilon: float, silu: bool = False
) -> None:
    """GroupNorm of x [num_images, num_pixels, channels], and then any SiLU."""
    groups = x.double().unflatten(-1, (num_groups, -1))
    centred = groups - groups.mean((1, 3), keepdim=True)
    normalized = centred * (centred.square().mean((1, 3), keepdim=True) + epsilon).rsqrt()
    result = normalized.flatten(-2) * weight + bias
    out.copy_(functional.silu(result) if silu else result)
