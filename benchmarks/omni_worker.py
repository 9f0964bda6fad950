"""A real omni worker in this process, for tests."""

import contextlib
import socket
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def worker(
    rank: int = 0, load: bool = False, transformer: dict[str, Any] | None = None, **options: Any
) -> Iterator[Any]:
    """Inside the contexts that omni builds a model in. `transformer` stands for its config.json."""
    from vllm.config import set_current_vllm_config
    from vllm_omni.diffusion.config import set_current_diffusion_config
    from vllm_omni.diffusion.data import OmniDiffusionConfig, TransformerConfig
    from vllm_omni.diffusion.forward_context import set_forward_context
    from vllm_omni.diffusion.worker.diffusion_worker import DiffusionWorker
    from vllm_omni.plugins import load_omni_general_plugins

    load_omni_general_plugins()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    config = OmniDiffusionConfig(tf_model_config=TransformerConfig.from_dict(transformer or {}), **options)
    config.master_port = port
    started = DiffusionWorker(rank, rank, config, skip_load_model=not load)
    try:
        with (
            set_forward_context(vllm_config=started.vllm_config, omni_diffusion_config=config),
            set_current_vllm_config(started.vllm_config),
            set_current_diffusion_config(config),
        ):
            yield started
    finally:
        started.shutdown()
