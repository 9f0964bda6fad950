from torch import Tensor, nn

from atom_core.layers.context import Context, declare_weight


class Embedding(nn.Module):
    def __init__(self, context: Context, vocabulary: int, width: int) -> None:
        super().__init__()
        self.context = context
        self.weight = declare_weight(vocabulary, width)

    def forward(self, out: Tensor, token_ids: Tensor) -> None:
        self.context.kernels.embed(out, self.weight, token_ids)
