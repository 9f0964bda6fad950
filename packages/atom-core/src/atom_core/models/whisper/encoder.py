"""Whisper's encoder: two convolutions over a log-mel spectrogram, and then attention in both directions."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule
from atom_core.kernels.matrix import Matrix
from atom_core.layers.audio import AudioEncoder
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.linear import Linear, prepare_for_encoding
from atom_core.models.whisper.stack import Stack, half_of
from atom_core.runtime.audio import AudioWindow
from atom_core.runtime.step import Step

_FILTER_FRAMES = 3
_STRIDE = 2


class _Convolution(ShardedModule):
    """Over time, and then GELU. Neighbouring frames lie side by side in memory, so a window is a row of a matmul."""

    def __init__(self, context: Context, in_channels: int, out_channels: int, stride: int, min_bits: int) -> None:
        super().__init__()
        self.context = context
        self.stride = stride
        self.min_bits = min_bits
        self.weight = declare_weight(out_channels, in_channels, _FILTER_FRAMES)
        self.bias = declare_weight(out_channels)

    def shard(self, materializer: Materializer) -> None:
        self.filters = materializer.matrix(Matrix(self.weight.mT.flatten(1), self.bias), self.min_bits)
        del self.weight, self.bias

    def forward(self, out: Tensor, frames: Tensor) -> Tensor:
        """`frames` are [frames, in_channels], and `out` is [frames / stride, out_channels]."""
        in_channels = frames.shape[1]
        padded = functional.pad(frames, (0, 0, 1, 1)).flatten()
        windows = padded.unfold(0, _FILTER_FRAMES * in_channels, self.stride * in_channels)
        self.context.kernels.linear(out, windows, [self.filters])
        self.context.kernels.gelu(out)
        return out


class WhisperEncoder(AudioEncoder):
    """TP ranks divide its layers, and each has the whole convolutions."""

    def __init__(self, config: Config, context: Context) -> None:
        config = half_of(config, "encoder")
        length = config.integer("max_position_embeddings")
        window = AudioWindow(config.integer("num_mel_bins"), _STRIDE * length, length)
        super().__init__(replace(context, max_tokens=length), window)
        self.hidden_size = config.integer("hidden_size")
        self.conv1 = _Convolution(self.context, window.num_bins, self.hidden_size, stride=1, min_bits=16)
        self.conv2 = _Convolution(self.context, self.hidden_size, self.hidden_size, _STRIDE, min_bits=8)
        self.stack = Stack(config, self.context)
        prepare_for_encoding(self.context, self.stack)
        for module in self.stack.modules():
            if isinstance(module, Linear):
                module.min_bits = 8  # arithmetic bounds its speed, so fewer bits would only lose words

    def encode(self, features: Tensor) -> Tensor:
        buffers = self.context.buffers
        _, num_frames, length = self.window
        frames = self.conv1(features.new_empty(num_frames, self.hidden_size), features.T)
        residual = self.conv2(buffers.residual(length, self.hidden_size), frames)
        positions = torch.arange(length)
        step = Step(positions, positions, {}, sequence_ends=buffers.sequence_ends(1).fill_(length))
        encoding: Tensor = self.stack(residual, positions, step)
        return encoding
