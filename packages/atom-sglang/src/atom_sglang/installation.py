"""Puts ATOM's parts into SGLang's registries, and applies the patches. Importing this imports none of them."""

import functools
import os

from atom_sglang.names import NAME, SERVING


def offer_models() -> None:
    """Read once, when SGLang's registry is imported. It also spares importing SGLang's own models."""
    os.environ["SGLANG_EXTERNAL_MODEL_PACKAGE"] = "atom_sglang.models"
    os.environ.setdefault("SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE", "atom_sglang.processors")


@functools.cache
def install(on_gpu: bool = False) -> None:
    """Once in each process in which ATOM serves."""
    from sglang.srt.configs.model_config import register_model_config_factory
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.layers.sampler import Sampler, register_sampler_backend
    from sglang.srt.server_args import ServerArgs, add_attention_backend_choices

    from atom_sglang import patches
    from atom_sglang.guards import arguments
    from atom_sglang.translation import checkpoint, listed_calls, speculation
    from atom_sglang.translation.attention import AtomBackend

    offer_models()
    patches.apply(on_gpu)
    register_model_config_factory(ServerArgs, checkpoint.model_config)
    add_attention_backend_choices([NAME])
    register_attention_backend(NAME)(AtomBackend)
    register_sampler_backend(NAME, Sampler)  # under this name it never draws: the core does
    listed_calls.register()
    speculation.register(_draft_worker)
    arguments.register_hooks(on_gpu)


def _draft_worker(server_args: object) -> type:
    from atom_sglang.translation.draft_loop import DraftWorker
    from atom_sglang.translation.gpu_drafts import GpuDraftWorker

    return GpuDraftWorker if SERVING in os.environ else DraftWorker
