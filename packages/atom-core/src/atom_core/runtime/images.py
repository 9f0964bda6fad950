"""What a host must know of a model's images."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor


class ImageGeometry(NamedTuple):
    """What a vision encoder takes of one image: its pixels, and a second tensor that is called its grid.

    | form    | pixels                                  | grid                      |
    | patches | [patches, ...]                          | (1, height, width)        |
    | crops   | [crops, *piece]                         | their number              |
    | whole   | [channels, height, width], in `piece`s  | none                      |
    | padded  | [patches and then padding, ...]         | as `padded_grid` takes it |
    """

    patch_values: int
    """The numbers in one patch."""
    merge: tuple[int, int]
    """How many patches, down and across, make a token."""
    form: Literal["patches", "crops", "whole", "padded"] = "patches"
    piece: tuple[int, ...] = ()
    """The channels, height and width of a crop, or of a whole image's patch."""
    tokens_per_crop: int = 0
    longest_side: int | None = None
    """In patches, if the learned positions end."""

    def num_tokens(self, pixels: Tensor, grid: Tensor | None) -> int | None:
        """Of one image, or None if the vision encoder does not take it."""
        if self.form == "whole":
            return self._of_whole(pixels) if grid is None else None
        if grid is None or grid.is_floating_point():
            return None
        if self.form == "crops":
            fits = grid.numel() == 1 and pixels.shape == (int(grid), *self.piece)
            return len(pixels) * self.tokens_per_crop if fits and len(pixels) else None
        if math.prod(pixels.shape[1:]) != self.patch_values:
            return None
        if self.form == "padded":
            sides = padded_grid(grid)
            return self._of_grid(*sides) if sides and pixels.shape[:1] == grid.shape[:1] else None
        if grid.shape != (3,):
            return None
        frames, height, width = map(int, grid)
        return self._of_grid(height, width) if frames == 1 and pixels.shape[:1] == (height * width,) else None

    def _of_whole(self, pixels: Tensor) -> int | None:
        num_channels, patch_height, patch_width = self.piece
        if pixels.ndim != 3 or len(pixels) != num_channels:
            return None
        return self._of_grid(pixels.shape[1] // patch_height, pixels.shape[2] // patch_width)

    def _of_grid(self, height: int, width: int) -> int | None:
        merge_height, merge_width = self.merge
        is_in_range = min(height, width) > 0 and max(height, width) <= (self.longest_side or math.inf)
        fits = is_in_range and height % merge_height == width % merge_width == 0
        return height * width // (merge_height * merge_width) if fits else None


def padded_grid(places: Tensor) -> tuple[int, int] | None:
    """The height and the width of an image, or None unless its patches are in the order of its rows.

    `places` [patches, 2] has each one's column and row, and -1 for the padding after them.
    """
    if places.shape[1:] != (2,) or not len(places):
        return None
    width, height = (int(last) + 1 for last in places.amax(0))
    if min(height, width) < 1 or height * width > len(places):
        return None
    cells = torch.arange(height * width)
    in_order = (places[: len(cells)] == torch.stack([cells % width, cells // width], dim=1)).all()
    return (height, width) if in_order and (places[len(cells) :] == -1).all() else None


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
