"""Where kernels run, and the scratch memory that they share."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from atom_core.errors import UnavailableError
from atom_core.kernels.recorder import Recorder
from atom_core.kernels.triton.common import INTERPRETED, MIN_DOT_SIZE, next_power_of_2
from atom_core.kernels.triton.targets import TARGETS, Target, Tile, TileKind


def target_of(device: torch.device) -> Target:
    """The device's settings. One that is not listed takes those of its maker's oldest."""
    if bool(INTERPRETED) != (device.type == "cpu"):
        raise UnavailableError("the Triton kernels run on a GPU, or on a CPU with TRITON_INTERPRET=1")
    if INTERPRETED:
        return TARGETS["interpreter"]
    gpu = torch.cuda.get_device_properties(device)
    name = gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    oldest = TARGETS["gfx942" if torch.version.hip else "sm_80"]
    return replace(TARGETS.get(name, oldest), name=name, num_sms=gpu.multi_processor_count)


class Launcher:
    """Every launch goes through here, so that a test can trace it, or compile it for a device that is absent."""

    def __init__(self, device: torch.device, target: Target, rounds_activations: bool = False) -> None:
        self.device = device
        self.target = target
        self.rounds_activations = rounds_activations
        """Whether FP8 weights may meet inputs that are rounded to FP8."""
        self.recorder: Recorder | None = None
        """If set, it gets each launch too."""
        self._scratch: dict[str, list[Tensor]] = {}
        self._latest_views: dict[str, Tensor] = {}

    def variants(self) -> list["Launcher"]:
        """One for each of the target's other sets of tiles. They share this one's scratch memory."""
        launchers = [copy.copy(self) for _ in self.target.other_tiles]
        for launcher, tiles in zip(launchers, self.target.other_tiles, strict=True):
            launcher.target = replace(self.target, tiles={**self.target.tiles, **tiles}, other_tiles=())
        return launchers

    def __call__(
        self, kernel: Any, grid: tuple[int, ...], *, tile: Tile | None = None, num_warps: int = 4, **arguments: object
    ) -> None:
        """Launch `kernel`, unless the grid is empty. A `tile` sets the counts of warps and stages."""
        if math.prod(grid):
            options = {"num_warps": tile.num_warps, "num_stages": tile.num_stages} if tile else {"num_warps": num_warps}
            self.in_python(lambda: self.launch(kernel, grid, arguments, options))

    def in_python(self, function: Callable[..., object], *args: object, **kwargs: object) -> None:
        """Whatever an op must do in every step, so that a recording has it too."""
        if self.recorder:
            self.recorder.call(partial(function, *args, **kwargs))
        else:
            function(*args, **kwargs)

    def launch(
        self, kernel: Any, grid: tuple[int, ...], arguments: Mapping[str, object], options: Mapping[str, int]
    ) -> None:
        """The launch itself."""
        kernel[grid](**arguments, **options)

    def tile(self, kind: TileKind, dtype: torch.dtype) -> Tile:
        """The target's tiles are for 16 bits. Those for float32 are smaller, to fit the same memory."""
        tile = self.target.tiles[kind]
        if dtype.itemsize == 2:
            return tile
        return tile._replace(block_n=max(MIN_DOT_SIZE, tile.block_n // 2), block_k=tile.block_k // 2, num_stages=1)

    def scratch(self, role: str, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Valid until the next op. An outgrown buffer is never freed, since a captured graph may still use it."""
        latest = self._latest_views.get(role)
        if latest is not None and latest.shape == shape and latest.dtype == dtype:
            return latest
        num_bytes = math.prod(shape) * dtype.itemsize
        buffers = self._scratch.setdefault(role, [])
        if not buffers or len(buffers[-1]) < num_bytes:
            with torch.inference_mode(False):
                buffers.append(torch.empty(next_power_of_2(num_bytes, 256), dtype=torch.uint8, device=self.device))
        latest = self._latest_views[role] = buffers[-1][:num_bytes].view(dtype).view(shape)
        return latest
