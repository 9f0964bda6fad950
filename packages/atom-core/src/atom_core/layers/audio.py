"""What the two halves of every model that takes audio have."""

import hashlib
from collections import OrderedDict

import torch
from torch import Tensor, nn

from atom_core.layers.context import Context
from atom_core.layers.embedding import Embedding
from atom_core.runtime.audio import AudioWindow
from atom_core.runtime.budget import MIB

_KEPT_BYTES = 64 * MIB


class AudioEncoder(nn.Module):
    """Turns one window's features into the rows that a decoder attends to. It runs outside any step.

    Hosts send the same window again after detecting its language, and for each retry or beam. So it keeps its latest
    results.
    """

    def __init__(self, context: Context, window: AudioWindow) -> None:
        """`context` must be its own, with buffers for the `window`'s length."""
        super().__init__()
        self.context = context
        self.window = window
        self._latest: OrderedDict[bytes, Tensor] = OrderedDict()

    def forward(self, features: Tensor) -> Tensor:
        """[length, hidden_size], from features [num_bins, num_frames]."""
        if refusal := self.window.refusal(features):
            raise ValueError(refusal)
        features = features.to(self.context.dtype).contiguous()
        digest = hashlib.sha256(features.view(torch.uint8).numpy().data).digest()
        if digest not in self._latest:
            self._latest[digest] = self.encode(features).clone()
        self._latest.move_to_end(digest)
        encoding = self._latest[digest]
        if len(self._latest) * encoding.nbytes > _KEPT_BYTES:
            self._latest.popitem(last=False)
        return encoding

    def encode(self, features: Tensor) -> Tensor:
        """What a family defines. The result may be in one of the buffers."""
        raise NotImplementedError


class AudioDecoder(nn.Module):
    """A stack of layers that read the encoding through `CrossAttention`. It is called as a `Decoder` is."""

    embed_tokens: Embedding
    layers: nn.ModuleDict
    max_length: int
    update_scale = 1.0
