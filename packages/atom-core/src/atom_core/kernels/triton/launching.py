"""Where kernels run, and the scratch memory that they share."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from atom_core.errors import UnavailableError
from atom_core.kernels.triton.common import INTERPRETED, padded
from atom_core.kernels.triton.targets import TARGETS, Target, Tile


def target_of(device: torch.device) -> Target:
    """A device that is not listed borrows the settings of its maker's oldest."""
    if bool(INTERPRETED) != (device.type == "cpu"):
        raise UnavailableError("the Triton kernels run on a GPU, or on a CPU with TRITON_INTERPRET=1")
    if INTERPRETED:
        return TARGETS["interpreter"]
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    known = TARGETS.get(name, TARGETS["gfx942" if torch.version.hip else "sm_90"])
    return replace(known, name=name, units=gpu.multi_processor_count)


class Launcher:
    def __init__(self, device: torch.device, target: Target) -> None:
        self.device = device
        self.target = target
        self._scratch: dict[str, list[Tensor]] = {}

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], *arguments: object, tile: Tile | None = None, warps: int = 4
    ) -> None:
        if math.prod(grid):
            options = {"num_warps": tile.warps, "num_stages": tile.stages} if tile else {"num_warps": warps}
            self.launch(kernel, grid, arguments, options)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], arguments: tuple[object, ...], options: dict[str, int]
    ) -> None:
        kernel[grid](*arguments, **options)

    def tile(self, kind: str, dtype: torch.dtype) -> Tile:
        tile = self.target.tiles[kind]
        if dtype.itemsize == 2:
            return tile
        return tile._replace(columns=max(16, tile.columns // 2), depth=tile.depth // 2, stages=1)

    def scratch(self, role: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Valid until the next op. An outgrown buffer is never freed, since a captured graph may still use it."""
        size = math.prod(shape) * dtype.itemsize
        made = self._scratch.setdefault(role, [])
        if not made or len(made[-1]) < size:
            with torch.inference_mode(False):
                made.append(torch.empty(padded(size, 256), dtype=torch.uint8, device=self.device))
        return made[-1][:size].view(dtype).view(shape)
