"""The Python that a GPU's step costs where no graph has captured it. It needs no GPU: launches are left out.

Run it with TRITON_INTERPRET=1. The widths are tiny, so that torch's own matmuls cost next to nothing.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import bind_random
from atom_core.decoding.batches import Chunk
from atom_core.kernels import choice
from atom_core.kernels.arguments import Capacity
from atom_core.kernels.checked.backend import CheckedKernels
from atom_core.kernels.checked.tuner import Tuner
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.launching import Launcher
from atom_core.standalone.pages import PagePool

_CPU = torch.device("cpu")
_LAYERS = (4, 36)
_LENGTHS = range(17, 57)
_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "vocab_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = {"kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8, "n_shared_experts": 1}
_MODELS: dict[str, dict[str, Any]] = {
    "Dense": {"architectures": ["LlamaForCausalLM"]},
    "MoE": {"architectures": ["Qwen3MoeForCausalLM"], **_MOE},
    "MLA and MoE": {"architectures": ["DeepseekV2ForCausalLM"], **_MOE, **_LATENT, "first_k_dense_replace": 0},
}


def _stub(*arguments: object) -> bool:
    """A mock would keep a record of each call, at more cost than the call."""
    return True


def _seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


@torch.inference_mode()
def _step_seconds(values: dict[str, Any], num_layers: int) -> tuple[float, float, float]:
    """The best for a size that comes the first time, for one that recurs, and for the plan."""
    kernels = CheckedKernels([TritonKernels(_CPU, Capacity(64, 1, 64))], _CPU, torch.float32)  # type: ignore[abstract]
    with mock.patch.object(choice, "choose_kernels", return_value=kernels):
        config = Config({**_SIZES, **values, "num_hidden_layers": num_layers, "rms_norm_eps": 1e-6})
        model = Backbone(max_tokens=64).build(config, torch.float32)
    bind_random(model, _CPU, torch.float32)
    pool = PagePool(model, 1, 64)
    firsts = []
    recurring = []
    plans = []
    for length in _LENGTHS:
        step, batch = pool.describe([Chunk([0] * length, 0, [0])])
        plans.append(_seconds(partial(pool.plan, batch)))
        first, _, third = (_seconds(partial(model, step)) for _ in range(3))
        firsts.append(first)
        recurring.append(third)
    return min(firsts), min(recurring), min(plans)


def main() -> None:
    """Prints a table."""
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    print("| Model | A layer, µs | At a size that recurs | The plan |\n|---|--:|--:|--:|")
    with (
        mock.patch.object(Launcher, "launch", _stub),
        mock.patch.object(Tuner, "_is_right", _stub),
    ):
        for name, values in _MODELS.items():
            few, many = (_step_seconds(values, num_layers) for num_layers in _LAYERS)
            first, recurring, _ = (
                1e6 * (more - fewer) / (_LAYERS[1] - _LAYERS[0]) for fewer, more in zip(few, many, strict=True)
            )
            print(f"| {name} | {first:.0f} | {recurring:.0f} | {1e6 * few[2]:.0f} |")


if __name__ == "__main__":
    main()
