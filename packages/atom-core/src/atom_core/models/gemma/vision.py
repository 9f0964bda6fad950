"""Gemma 3's vision encoder."""

from torch import Tensor
from torch.nn import functional

from atom_core.checkpoint.config import Config
from atom_core.checkpoint.sharding import Materializer, ShardedModule, shard_parameter
from atom_core.kernels.matrix import Matrix
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.norm import OffsetRMSNorm
from atom_core.layers.vision.siglip import SiglipEncoder


class AveragingEncoder(SiglipEncoder, ShardedModule):
    """SigLIP with a projector that averages patches."""

    def __init__(self, config: Config, context: Context, merge: int, out_features: int) -> None:
        super().__init__(config, context, merge)
        self.projector_norm = OffsetRMSNorm(context, self.shape.hidden_size, self.shape.merger_epsilon)
        self.projector = declare_weight(self.shape.hidden_size, out_features)

    def shard(self, materializer: Materializer) -> None:
        shard_parameter(self, "positions", materializer)
        self._projector = Matrix(materializer.tensor(self.projector).T.contiguous())
        del self.projector

    def project(self, x: Tensor) -> Tensor:
        grid = x.T.unflatten(1, (self.side, self.side))
        pooled = functional.avg_pool2d(grid.float(), self.shape.merge).flatten(1).T.contiguous()
        self.projector_norm.in_place(pooled)
        out = x.new_empty(len(pooled), len(self._projector.weight))
        self.context.kernels.linear(out, pooled, [self._projector])
        return out
