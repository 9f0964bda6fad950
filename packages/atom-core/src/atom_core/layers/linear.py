"""Linear layers, in any weight format and sharded along either axis."""

from collections.abc import Callable, Sequence
from itertools import accumulate, islice, pairwise

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.lazy import LazyMatrix
from atom_core.checkpoint.matrices import claim_matrix, is_quantized
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer
from atom_core.kernels.arguments import LowRank
from atom_core.kernels.matrix import Matrix
from atom_core.layers.buffers import Buffer
from atom_core.layers.context import Context, declare_weight
from atom_core.layers.lora import low_rank_updates, replacements


class Linear(SelfLoading):
    """A weight of [out_features, in_features], declared whole. It is computed by `project`.

    A rank keeps its `rows` (column parallel, in Megatron's terms) or its `columns`, whose outputs are partial sums.
    Quantizing on load leaves it at least `min_bits`. An op that reads it transposed needs it to `keep_rows`.
    """

    matrix: Matrix
    """This rank's shard, once the weights are bound."""
    is_adaptable = True
    """False where the layer that computes it would leave out a LoRA."""
    encoder_dtype: torch.dtype | None = None
    """The dtype of its inputs, if `prepare_for_encoding` has found it in an encoder."""
    narrows = False
    """Whether to look if float16 holds its float32 weight exactly, so that decode reads half as many bytes."""
    _is_sharded = False

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = False,
        *,
        rows: range | None = None,
        columns: range | None = None,
        min_bits: int = 4,
        keep_rows: bool = False,
    ) -> None:
        super().__init__()
        self.in_features = in_features
        self.out_features = out_features
        self.rows = range(out_features) if rows is None else rows
        self.row_ranges: Sequence[range] = [self.rows]
        self.columns = range(in_features) if columns is None else columns
        self.local_out_features = len(self.rows)
        self.min_bits = min_bits
        self.keep_rows = keep_rows
        self.has_bias = bias
        self.weight = declare_weight(out_features, in_features)
        self.bias = declare_weight(out_features) if bias else None
        self._stored: LazyMatrix | None = None

    @property
    def matrices(self) -> list[Matrix]:
        return [self.matrix]

    @property
    def local_fraction(self) -> float:
        """Of the stored bytes."""
        return self.local_out_features * len(self.columns) / self.weight.numel()

    def claim(self, claims: Claims, path: str) -> Binder | None:
        if not is_quantized(claims, f"{path}.weight"):
            return None
        bias = None if self.bias is None else f"{path}.bias"
        stored = claim_matrix(claims, f"{path}.weight", tuple(self.weight.shape), bias)
        claims.shard_checks[path] = stored.check_shard

        def bind(fetch: Fetch) -> None:
            (self._stored,) = stored.bind(fetch)

        return bind

    def shard(self, materializer: Materializer) -> None:
        if self._is_sharded:
            return
        if self.narrows and self._stored is None:
            self.weight = nn.Parameter(materializer.narrowed(self.weight), requires_grad=False)
        self.keep(
            [
                materializer.read(part, self.columns, self.min_bits, self.keep_rows, self.encoder_dtype)
                for part in self.stored_parts()
            ]
        )

    def stored_parts(self) -> list[LazyMatrix]:
        """One for each of `row_ranges`, with all columns."""
        whole = self._stored or LazyMatrix.of(Matrix(self.weight, self.bias))
        return [whole.rows(rows.start, rows.stop) for rows in self.row_ranges]

    def keep(self, matrices: list[Matrix]) -> None:
        """This rank's shard of each of those replaces the whole weight."""
        self._take(matrices)
        self._is_sharded = True
        del self.weight, self.bias, self._stored

    def _take(self, matrices: list[Matrix]) -> None:
        (self.matrix,) = matrices


class MergedLinear(Linear):
    """Several projections stored as one weight, so that a rank keeps several ranges of its rows."""

    def __init__(self, in_features: int, out_features: int, row_ranges: Sequence[range], bias: bool = False) -> None:
        super().__init__(in_features, out_features, bias)
        self.row_ranges = row_ranges
        self.local_out_features = sum(map(len, row_ranges))

    @property
    def matrices(self) -> list[Matrix]:
        return self._matrices

    def _take(self, matrices: list[Matrix]) -> None:
        self._matrices = matrices


def shard_together(context: Context, materializer: Materializer, *linears: Linear) -> None:
    """Offers the back end to join the matrices that `project` gets together. Call it before their `shard`."""
    parts = [part for linear in linears for part in linear.stored_parts()]
    min_bits = max(linear.min_bits for linear in linears)
    heights = [len(rows) for linear in linears for rows in linear.row_ranges]
    joined = materializer.read_joined(parts, heights, linears[0].columns, min_bits)
    if joined is None:
        return
    context.joined[linears] = joined
    views = (joined.rows(start, stop) for start, stop in pairwise(accumulate(heights, initial=0)))
    by_linear = {linear: list(islice(views, len(linear.row_ranges))) for linear in linears}
    for linear, matrices in by_linear.items():
        linear.keep(matrices)


def prepare_for_encoding(context: Context, layers: nn.Module) -> None:
    """Arithmetic bounds the speed of layers that never decode, so their unquantized weights may be repacked."""
    for module in layers.modules():
        if isinstance(module, Linear):
            module.encoder_dtype = context.dtype


def channels(heads: range, head_dim: int) -> range:
    """The channels that belong to these heads."""
    return range(heads.start * head_dim, heads.stop * head_dim)


def shifted(rows: range, offset: int) -> range:
    """The same rows of a projection that starts at `offset` in a merged weight."""
    return range(offset + rows.start, offset + rows.stop)


def project(context: Context, buffer: Buffer, x: Tensor, *linears: Linear) -> Tensor:
    """The outputs of all `linears` side by side in `buffer`, from one op."""
    out = buffer(x.shape[0], sum([linear.local_out_features for linear in linears]))
    joined = context.joined.get(linears)
    context.kernels.linear(out, x, [joined] if joined else [matrix for one in linears for matrix in one.matrices])
    if context.loras:
        apply_loras(context, out, x, linears)
    return out


def apply_loras(
    context: Context, out: Tensor, x: Tensor, linears: Sequence[Linear], scratch: Callable[..., Tensor] | None = None
) -> None:
    """Changes the outputs of `project` for the tokens that have a LoRA. `scratch` gives memory of a layer's width."""
    kernels = context.kernels
    token_loras = context.buffers.token_loras(len(x))
    scratch = scratch or context.buffers.named("lora_result", out.dtype)
    outputs = out.split_with_sizes([linear.local_out_features for linear in linears], dim=1)
    for linear, own in zip(linears, outputs, strict=True):
        for lora, replacement in replacements(context, linear):
            result = scratch(*own.shape)[:, : len(replacement.weight)]
            kernels.linear(result, x, [Matrix(replacement.weight, replacement.bias)])
            kernels.replace_rows(own, result, token_loras, lora, columns=replacement.outputs)
    if updates := updates_side_by_side(context, linears):
        kernels.add_low_rank(out, x, token_loras, updates)


def updates_side_by_side(context: Context, linears: Sequence[Linear]) -> list[LowRank]:
    """What the step's LoRAs add to the outputs of these layers."""
    starts = accumulate((linear.local_out_features for linear in linears), initial=0)
    return [
        one for linear, start in zip(linears, starts, strict=False) for one in low_rank_updates(context, linear, start)
    ]
