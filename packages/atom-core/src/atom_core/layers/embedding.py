from torch import Tensor

from atom_core.checkpoint.keeping import Keeper, Keeping, keep_parameter
from atom_core.layers.context import Context, declare_weight


class Embedding(Keeping):
    def __init__(self, context: Context, vocabulary: int, width: int) -> None:
        super().__init__()
        self.context = context
        self.vocabulary = vocabulary
        self.rows = context.groups.tp.uneven_share(vocabulary)
        self.weight = declare_weight(vocabulary, width)

    @property
    def share(self) -> float:
        return len(self.rows) / self.vocabulary

    def keep(self, keeper: Keeper) -> None:
        keep_parameter(self, "weight", keeper, self.rows)

    def forward(self, out: Tensor, token_ids: Tensor) -> None:
        if len(self.rows) == self.vocabulary:
            self.context.kernels.embed(out, self.weight, token_ids)
        else:
            self.context.kernels.call(lambda: self._across_ranks(out, token_ids))

    def _across_ranks(self, out: Tensor, token_ids: Tensor) -> None:
        elsewhere = (token_ids < self.rows.start) | (token_ids >= self.rows.stop)
        # An id outside the vocabulary stays outside each rank's part of it, so that the kernel refuses it.
        valid = (token_ids >= 0) & (token_ids < self.vocabulary)
        own_ids = (token_ids - self.rows.start).masked_fill(elsewhere, 0).where(valid, token_ids)
        self.context.kernels.embed(out, self.weight, own_ids)
        self.context.groups.tp.all_reduce(out.masked_fill_(elsewhere[:, None], 0))
