"""The custom op of Kimi-K3's attention residuals, defined in torch."""

from torch import Tensor
from torch.nn import functional


def mix_residuals(out: Tensor, residuals: Tensor, query: Tensor, epsilon: float) -> None:
    """out [num_tokens, dim] = residuals [num_tokens, count, dim], weighted by a softmax of their scores.

    A score is the dot product of query [dim] with the residual's RMS norm.
    """
    residuals = residuals.float()
    scores = functional.rms_norm(residuals, query.shape, eps=epsilon) @ query.float()
    out.copy_((scores.softmax(1)[..., None] * residuals).sum(1))
