"""What a host must know of a model's images."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class ImageGeometry(NamedTuple):
    """What a vision encoder takes: patches with a grid of (1, height, width), or whole crops of one size."""

    patch_values: int
    """The numbers in one patch."""
    merge: tuple[int, int]
    """How many patches, down and across, make a token."""
    crop_shape: tuple[int, ...] = ()
    tokens_per_crop: int = 0

    def num_tokens(self, pixels: Tensor, grid: Tensor) -> int | None:
        """Of one image, or None if the vision encoder does not take it. With crops, `grid` is their number."""
        if grid.is_floating_point():
            return None
        if self.crop_shape:
            fits = grid.numel() == 1 and pixels.shape == (int(grid), *self.crop_shape)
            return len(pixels) * self.tokens_per_crop if fits and len(pixels) else None
        if grid.shape != (3,):
            return None
        frames, height, width = map(int, grid)
        merge_height, merge_width = self.merge
        fits = (
            frames == 1
            and min(height, width) > 0
            and height % merge_height == width % merge_width == 0
            and pixels.shape[:1] == (height * width,)
            and math.prod(pixels.shape[1:]) == self.patch_values
        )
        return height * width // (merge_height * merge_width) if fits else None


def image_spans(starts: Sequence[int], counts: Sequence[int], images: Sequence[Iterable[range]]) -> Tensor | None:
    """`PagedBatch.image_spans`, from each request's first position in the step, its tokens, and its images' positions.

    A step may start within an image, as after a prefix hit, but it must not end within one.
    """
    spans = []
    first_token = 0
    for start, count, ranges in zip(starts, counts, images, strict=True):
        shift = first_token - start
        for image in ranges:
            if image.start < start + count < image.stop:
                raise ValueError("A step ends within an image, all of whose tokens must see one another.")
            if start < image.stop <= start + count:
                spans.append((max(image.start, start) + shift, image.stop + shift))
        first_token += count
    return torch.tensor(sorted(spans)) if spans else None
