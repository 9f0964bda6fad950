"""The memory of a step's activations. Addresses never change, which is what lets a step be replayed or captured."""

import torch
from torch import Tensor


class Buffer:
    """Memory for one kind of activation, which every layer reuses. It is allocated at its first use in each shape."""

    def __init__(self, max_tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self._max_tokens = max_tokens
        self._dtype = dtype
        self._device = device
        self._whole: dict[tuple[int, ...], Tensor] = {}
        self._latest_view: dict[tuple[int, ...], Tensor] = {}

    def __call__(self, num_tokens: int, *shape: int) -> Tensor:
        """[num_tokens, *shape], with whatever was last written there."""
        view = self._latest_view.get(shape)
        if view is not None and view.shape[0] == num_tokens:
            return view
        if num_tokens > self._max_tokens:
            raise ValueError(f"A step has {num_tokens} tokens, but the model was built for at most {self._max_tokens}.")
        if shape not in self._whole:
            with torch.inference_mode(False):
                self._whole[shape] = torch.empty(self._max_tokens, *shape, dtype=self._dtype, device=self._device)
        view = self._latest_view[shape] = self._whole[shape][:num_tokens]
        return view


class ImageBuffers:
    """The activations of a vision encoder, which its layers reuse since fresh pages are slow.

    An image may be larger than a step, so they grow as needed and are given back after it.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype = dtype
        self._device = device
        self._named: dict[str, Tensor] = {}

    def __call__(self, name: str, num_patches: int, width: int) -> Tensor:
        """[num_patches, width], in place of whatever last had this name."""
        size = num_patches * width
        if name not in self._named or len(self._named[name]) < size:
            self._named[name] = torch.empty(size, dtype=self._dtype, device=self._device)
        return self._named[name][:size].view(num_patches, width)

    def release(self) -> None:
        self._named.clear()


class Buffers:
    """The buffers that the layers of a model share. Unless another is given, its dtype is the model's."""

    def __init__(self, max_tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self._max_tokens = max_tokens
        self._dtype = dtype
        self._device = device
        self._named: dict[tuple[str, torch.dtype], Buffer] = {}

        # A step's inputs.
        self.token_ids = self.new(torch.int64)
        self.positions = self.new(torch.int64)
        self.rope_lengths = self.new(torch.int64)
        self.prior_hidden = self.new()
        self.deepstack = self.new()
        self.token_types = self.new(torch.int64)
        self.token_loras = self.new(torch.int64)
        self.sequence_ends = self.new(torch.int64)
        self.wanted = self.new(torch.int64)

        # The residual, its norm, and what attention or an MLP is about to add to it.
        self.residual = self.new()
        self.normalized = self.new()
        self.update = self.new()

        # Attention.
        self.qkv = self.new()
        self.queries = self.new()
        self.attention_out = self.new()
        self.gathered_for_cache = (self.new(), self.new())
        """Under PCP, the new rows of all ranks for each tensor of a cache."""

        # Sparse attention.
        self.index_queries = self.new()
        self.index_weights = self.new(torch.float32)
        self.topk_indices = self.new(torch.int32)

        # Recurrent layers.
        self.delta_projected = self.new()
        self.delta_out = self.new()

        # MLPs. Router scores that were rounded to 16 bits would tie, and choose other experts.
        self.gate_up = self.new()
        self.router_logits = self.new(torch.float32)
        self.topk_ids = self.new(torch.int32)
        self.topk_weights = self.new(torch.float32)
        self.shared_expert_gate = self.new()
        self.moe_out = self.new()

        # The draft head.
        self.taps = self.new()
        self.draft_input = self.new()

        self.image = ImageBuffers(dtype, device)

    def new(self, dtype: torch.dtype | None = None) -> Buffer:
        """A buffer for one module's own use."""
        return Buffer(self._max_tokens, dtype or self._dtype, self._device)

    def named(self, name: str, dtype: torch.dtype | None = None) -> Buffer:
        """A buffer of one family's own. All the layers that ask for this name and dtype get the same one."""
        key = (name, dtype or self._dtype)
        if key not in self._named:
            self._named[key] = self.new(dtype)
        return self._named[key]
