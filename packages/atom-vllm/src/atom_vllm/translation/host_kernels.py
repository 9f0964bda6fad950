"""The kernels of vLLM's that the core may use on NVIDIA's GPUs."""

from functools import partial
from typing import Any

import vllm
from torch import Tensor
from vllm.config.compilation import PassConfig

from atom_core.kernels.arguments import LentAttention
from atom_core.parallel.groups import Group


def attention() -> LentAttention | None:
    """FlashAttention 3, if it runs on this GPU."""
    from vllm.platforms import current_platform

    if not current_platform.is_cuda():
        return None
    from vllm.vllm_flash_attn import flash_attn_varlen_func, is_fa_version_supported

    if not is_fa_version_supported(3):
        return None
    return LentAttention(partial(flash_attn_varlen_func, fa_version=3), f"vLLM {vllm.__version__}")


def with_fused_norm(tp: Group) -> Group:
    """With FlashInfer's all-reduce that also normalizes, where vLLM itself would use that."""
    from vllm.platforms import current_platform

    if not (tp.has_peer_access and current_platform.is_cuda()):
        return tp
    from vllm.distributed.device_communicators import flashinfer_all_reduce

    most_mebibytes = PassConfig.default_fi_allreduce_fusion_max_size_mb().get(tp.size)
    if not (most_mebibytes and flashinfer_all_reduce.fi_ar_available):
        return tp
    return tp.with_fused_norm(partial(_sum_and_norm, flashinfer_all_reduce, tp, int(most_mebibytes * 2**20)))


def _sum_and_norm(
    module: Any, tp: Group, most_bytes: int, out: Tensor, x: Tensor, weight: Tensor, epsilon: float, residual: Tensor
) -> bool:
    num_tokens, width = x.shape
    most_tokens = most_bytes // (width * x.itemsize)
    if num_tokens > most_tokens:
        return False
    workspace = module.get_fi_ar_workspace(
        world_size=tp.size,
        rank=tp.rank,
        max_token_num=most_tokens,
        hidden_dim=width,
        dtype=x.dtype,
        group=tp.host_handle,
    )
    if workspace is None or not workspace.is_buffer_size_sufficient(tp.size, num_tokens, width, x.dtype):
        return False
    module.flashinfer_comm.allreduce_fusion(
        input=x,
        workspace=workspace,
        pattern=module.flashinfer_comm.AllReduceFusionPattern.kARResidualRMSNorm,
        residual_in=residual,
        residual_out=residual,
        norm_out=out,
        rms_gamma=weight,
        rms_eps=epsilon,
        fp32_acc=True,
    )
    return True
