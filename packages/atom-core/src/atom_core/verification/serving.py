"""The second half of `atom verify`: the kernels that serve, against the float32 ones that the first half has proved."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.kernels.cpu.backend import CpuKernels
from atom_core.models.base.language_model import LanguageModel
from atom_core.standalone.runner import declared_dtype
from atom_core.verification.ops import OpWatch
from atom_core.verification.steps import in_steps, random_tokens, token_errors

OUTPUT_BOUND = 0.25
"""For the median token. Rounding adds up over layers and tips choices of experts, so only the ops' bounds are tight."""

_MIN_TOKENS = 64  # a median needs some


def default_dtype(folder: Path, pools: bool) -> torch.dtype:
    """The checkpoint's. Hosts serve a float32 one in 16 bits, and this follows vLLM's choice of which."""
    declared = declared_dtype(Config.read(folder))
    if declared != torch.float32:
        return declared
    return torch.float16 if pools else torch.bfloat16


def compare_serving(folder: Path, exact: LanguageModel, dtype: torch.dtype, tokens: int) -> dict[str, Any]:
    """The report's `serving`. `exact` is the same checkpoint in float32."""
    num_tokens = max(tokens, min(_MIN_TOKENS, exact.max_length or _MIN_TOKENS))
    ids = random_tokens(exact, num_tokens)
    output, cause = _as_served(folder, exact, dtype, ids)
    ops, unrecorded_output = _op_by_op(folder, exact, dtype, ids)
    output_error = float(token_errors(output, in_steps(exact, ids)).median())

    faults = [cause] if cause else []
    faults += [
        f"The op {op['op']} is off by {op[measure]:.2%} {where}, and its bound is {op['bounds'][measure]:.2%}."
        for op in ops
        for measure, where in (("median", "at the median token"), ("worst", "at the worst"), ("bias", "in its scale"))
        if op[measure] > op["bounds"][measure]
    ]
    if unrecorded_output is not None and not torch.equal(output, unrecorded_output):
        faults.append("A step that is replayed gives another result than one that is not.")
    if output_error > OUTPUT_BOUND:
        faults.append(f"Its output is off by {output_error:.1%} at the median token. The bound is {OUTPUT_BOUND:.0%}.")
    return {
        "dtype": str(dtype).removeprefix("torch."),
        "fault": faults[0] if faults else None,
        "output_error": output_error,
        "output_bound": OUTPUT_BOUND,
        "ops": ops,
    }


def _as_served(folder: Path, exact: LanguageModel, dtype: torch.dtype, ids: Tensor) -> tuple[Tensor, str | None]:
    """Also ATOM's own account of why the output is not finite, if it is not."""
    model = _build_like(exact, folder, dtype)
    plan_load(model, folder).bind(model.context.device)
    output = in_steps(model, ids)
    if output.isfinite().all():
        return output, None
    # The float32 run was finite, so the weights are.
    return output, model.explain_non_finite() if dtype == torch.float16 else "Their output is not finite."


def _op_by_op(
    folder: Path, exact: LanguageModel, dtype: torch.dtype, ids: Tensor
) -> tuple[list[dict[str, Any]], Tensor | None]:
    """Also the output of this run, which replays nothing. A GPU's kernels have their own check of each op, at start."""
    if not isinstance(exact.kernels, CpuKernels):
        return [], None
    model = _build_like(exact, folder, dtype)
    assert isinstance(model.kernels, CpuKernels)
    watch = OpWatch(model.kernels, dtype)
    plan_load(model, folder).bind(model.context.device)
    output = in_steps(model, ids)
    return watch.report(), output


def _build_like(exact: LanguageModel, folder: Path, dtype: torch.dtype) -> LanguageModel:
    context = exact.context
    backbone = Backbone(device=str(context.device), images=False, pools=context.task != "generate")
    return backbone.build(Config.read(folder), dtype)
