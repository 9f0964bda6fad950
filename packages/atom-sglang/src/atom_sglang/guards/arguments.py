"""SGLang's arguments on ATOM's platform: defaults that suit a CPU, and the checks of the front process."""

import math
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution, record_foreign_defaults
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from atom_core.hosting import startup
from atom_core.hosting.loader import check_checkpoint
from atom_core.runtime.budget import logit_rows
from atom_sglang import compat
from atom_sglang.connectors import settings as connector_settings
from atom_sglang.guards import connectors, refusals
from atom_sglang.names import NAME
from atom_sglang.translation import checkpoint, long_context, ranks, speculation

Step = Callable[[Any], None]

# SGLang would take these from the size of the memory, as if it were a GPU's.
_CPU_DEFAULTS = {"chunked_prefill_size": 2048, "max_running_requests": 256}
# SGLang would choose this only after loading, and plans are sized for it before. Its largest graph has as many.
_GPU_DEFAULTS = {"max_running_requests": 512}
# Its own pages of one token would make page tables huge, and keep AITER's attention out.
_GPU_PAGE_SIZE = 16


def register_hooks(on_gpu: bool) -> None:
    """Hook into the steps by which SGLang resolves its arguments."""
    if on_gpu:
        register_resolution_hook("handle_platform_defaults")(_add_defaults)
    register_resolution_hook("handle_hardware_runtime_validation")(_refuse_first)
    register_resolution_hook("handle_model_specific_adjustments")(partial(_skip_model_adjustments, on_gpu=on_gpu))
    register_resolution_hook("handle_other_validations")(partial(_check_checkpoint, on_gpu=on_gpu))


def apply_defaults(args: Any, limits: Mapping[str, int] = _GPU_DEFAULTS) -> None:
    """For any device: ATOM's loader and attention back end, and limits that the user left out."""
    from atom_sglang.translation.loader import AtomLoader

    for name, value in limits.items():
        if getattr(args, name) is None:
            setattr(args, name, value)
    args.attention_backend = NAME
    args.load_format = AtomLoader
    os.environ["SGLANG_MAMBA_CONV_DTYPE"] = os.environ["SGLANG_MAMBA_SSM_DTYPE"] = "float32"


def apply_cpu_defaults(args: Any) -> None:
    """As `apply_defaults`, with ATOM's sampler and what a CPU needs."""
    apply_defaults(args, _CPU_DEFAULTS)
    args.sampling_backend = NAME
    # No device works while the scheduler does, and a burst must know each request's newest token.
    args.disable_overlap_schedule = True
    # An idle scheduler would otherwise spin on a core.
    args.sleep_on_idle = True
    # SGLang only counts these entries: without them it allows one rank for each NUMA node.
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(["0"] * args.tp_size * args.dp_size)


def _add_defaults(server_args: Any, step: Step) -> None:
    """As a platform's would be, so that the record keeps what the user gave."""
    step(server_args)
    record_foreign_defaults(server_args, NAME, apply_defaults)


def _refuse_first(server_args: Any, step: Step) -> None:
    """Before the steps that would fail on the same options, in words that name no cause."""
    refusals.check(server_args)
    if for_connectors := connector_settings.resolutions(server_args):
        declare_resolution(server_args, NAME, **for_connectors)
    if options := speculation.options_of(server_args):
        declare_resolution(server_args, NAME, **speculation.resolutions(options))
    step(server_args)


def _skip_model_adjustments(server_args: Any, step: Step, on_gpu: bool) -> None:
    """They pick and demand GPU kernels for SGLang's own models, none of which runs."""
    declare_resolution(server_args, NAME, uses_mamba_radix_cache=False)
    model_config = model_config_of(server_args)
    connectors.check_model(server_args, model_config)
    long_context.resolve_arguments(server_args, model_config.atom_length_rule)
    if not model_config.is_generation:
        declare_resolution(server_args, NAME, is_embedding=True)
    elif not on_gpu and server_args.max_running_requests is None:
        # SGLang makes the logits of a step's prompts at once, and one request's samples can fill a step.
        rows = logit_rows(model_config.vocab_size) * compat.attention_dp_size(server_args)
        declare_resolution(server_args, NAME, max_running_requests=min(_CPU_DEFAULTS["max_running_requests"], rows))
    if model_config.atom_needs_whole_inputs:
        declare_resolution(server_args, NAME, disable_radix_cache=True, chunked_prefill_size=-1)
    if model_config.atom_audio_window:  # its request would have no recording
        declare_resolution(server_args, NAME, skip_server_warmup=True)
    min_page_size = _GPU_PAGE_SIZE if on_gpu and not model_config.atom_has_state else 1
    page_size = math.lcm(min_page_size, model_config.atom_page_unit)
    if page_size > 1 and server_args.page_size is None:
        declare_resolution(server_args, NAME, page_size=page_size)
    if model_config.atom_needs_whole_images:
        declare_resolution(server_args, NAME, chunked_prefill_size=-1)
    if model_config.atom_has_state:
        # The other strategy would need snapshots of the state from inside a step.
        radix = not resolving_view(server_args).disable_radix_cache
        declare_resolution(
            server_args,
            NAME,
            uses_mamba_radix_cache=radix,
            mamba_radix_cache_strategy="no_buffer",
            disable_overlap_schedule=True,
        )


def _check_checkpoint(server_args: Any, step: Step, on_gpu: bool) -> None:
    step(server_args)
    args = resolving_view(server_args)
    model_config = model_config_of(server_args)
    refusals.check_model(args, model_config)
    backbone = checkpoint.backbone_of(args, model_config, ranks.planned(args), planning=True)
    model = checkpoint.build(backbone, model_config)
    stored_bytes = check_checkpoint(
        checkpoint.source_of(server_args),
        model,
        backbone,
        model_config.atom_speculation,
        host_name="SGLang",
        host_has_axes=model_config.model_is_mrope,
    )
    if not on_gpu:
        startup.check_cache(
            model,
            stored_bytes=stored_bytes,
            longest=model_config.context_len,
            page_size=args.page_size,
            exact=args.max_total_tokens and args.max_total_tokens * startup.bytes_per_token(model),
            # As the user gave it: the resolved default is meant for a GPU.
            fraction=server_args.mem_fraction_static,
            length_flag="--context-length",
            ranks_here=args.tp_size // args.nnodes,
        )
