"""With ATOM_GPU=1: SGLang's own platform, pools and graph capture, around ATOM's model."""

import os
from dataclasses import replace
from typing import Any

import torch

from atom_core.checkpoint.config import Config
from atom_core.errors import CheckpointError, UnsupportedError
from atom_core.hosting.refusals import NO_LORA_ON_GPU
from atom_core.speculation import loading
from atom_sglang import installation
from atom_sglang.guards import refusals
from atom_sglang.log import logger
from atom_sglang.names import SERVING
from atom_sglang.translation import checkpoint, speculation


def resolve_arguments(resolve_once: Any, args: Any) -> Any:
    """Wraps SGLang's resolution of its arguments, which is the last moment to choose the model."""
    if not getattr(args, "_resolution_finished", False):
        take_over(args)
    return resolve_once(args)


def take_over(args: Any) -> None:
    """Before SGLang resolves its arguments. What ATOM does not implement stays with SGLang's own model."""
    try:
        refusals.check(args, on_gpu=True)
        if args.enable_lora or args.lora_paths:
            raise UnsupportedError(NO_LORA_ON_GPU)
        source = checkpoint.source_of(args)
        config = Config.read(source.folder(weights=False))
        options = speculation.options_of(args)
        backbone = replace(
            checkpoint.planning_backbone(args, source),
            images=not args.language_model_only,
            speculation=options.kind if options else None,
        )
        model = backbone.build(config, torch.bfloat16)
        source.check(model, on_gpu=True)
        if options:
            loading.check(options, backbone, model, on_gpu=True)
    except (CheckpointError, UnsupportedError) as reason:
        if SERVING in os.environ:  # an earlier engine of this process has patched SGLang
            raise
        logger.warning("ATOM is leaving %s to SGLang's own model: %s", args.model_path, reason)
        return
    os.environ[SERVING] = "1"
    installation.install(on_gpu=True)
    args.disable_prefill_cuda_graph = True
    if options:  # SGLang can capture only its own kinds of step that verify
        args.disable_cuda_graph = True
