"""Pipelines with random weights and the widths of small real models, for the diffusion benchmark."""

import string
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor, nn

_VAE: dict[str, Any] = {
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "block_out_channels": [128, 256, 512, 512],
    "layers_per_block": 2,
    "sample_size": 512,
}
_READ_LAYERS = (1, 2, 3)


class Model(NamedTuple):
    """`call` has what diffusers must be told."""

    description: str
    build: Callable[[], Any]
    call: dict[str, Any]


def _klein() -> Any:
    transformer = diffusers.Flux2Transformer2DModel(
        num_layers=1, num_single_layers=1, num_attention_heads=24, joint_attention_dim=7680, guidance_embeds=False
    )
    text: dict[str, Any] = {
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 4,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 151936 // 9,
        "tie_word_embeddings": True,
        "text_encoder_out_layers": _READ_LAYERS,
    }
    encoder = transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**text))
    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = transformers.Qwen2Tokenizer(
        vocab={word: i for i, word in enumerate(words)}, merges=[], chat_template="{{ messages[0]['content'] }}"
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    vae = diffusers.AutoencoderKLFlux2(**_VAE)
    return diffusers.Flux2KleinPipeline(scheduler, vae, encoder, tokenizer, transformer, is_distilled=True)


def _stable_diffusion() -> Any:
    unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
    text: dict[str, Any] = {"hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12}
    encoder = transformers.CLIPTextModel(transformers.CLIPTextConfig(**text))
    letters = [letter + end for end in ("", "</w>") for letter in string.ascii_lowercase]
    vocabulary = {word: i for i, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)
    with torch.device("cpu"):
        scheduler = diffusers.EulerDiscreteScheduler(steps_offset=1)
    parts = (diffusers.AutoencoderKL(**_VAE), encoder, tokenizer, unet, scheduler)
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


MODELS = {
    "klein": Model(
        "FLUX.2-klein-4B's widths, with 2 of its 25 blocks, and a ninth of its text layers and vocabulary",
        _klein,
        {"text_encoder_out_layers": _READ_LAYERS},
    ),
    "sd1.5": Model("Stable Diffusion 1.5, whole", _stable_diffusion, {}),
}


def save(name: str, folder: Path) -> None:
    """In bfloat16. The matrices share their random numbers, since drawing a billion would take longer than the rest."""
    with torch.device("meta"):
        pipeline = MODELS[name].build()
    networks = [part for part in pipeline.components.values() if isinstance(part, nn.Module)]
    for network in networks:
        nn.Module.to(network, torch.bfloat16).to_empty(device="cpu")
    tensors = [item for network in networks for item in network.state_dict().items()]
    numbers = torch.randn(max(tensor.numel() for _, tensor in tensors), generator=torch.manual_seed(0)).bfloat16()
    for key, tensor in tensors:
        if tensor.ndim > 1:
            torch.mul(numbers[: tensor.numel()].view_as(tensor), tensor[0].numel() ** -0.5, out=tensor)
        else:
            tensor.fill_(0 if key.endswith(("bias", "mean")) else 1)
    if hasattr(pipeline.text_encoder, "lm_head"):
        pipeline.text_encoder.tie_weights()
    pipeline.save_pretrained(folder)


def flux2_as_released(
    width: int, text_width: int, channels: int, head_dim: int, dtype: torch.dtype = torch.float32
) -> dict[str, Tensor]:
    """Random weights for a FLUX.2 with a block of each kind, under its authors' names and with their fused matrices."""
    shapes = {
        "img_in": (width, channels),
        "txt_in": (width, text_width),
        "time_in.in_layer": (width, 256),
        "time_in.out_layer": (width, width),
        "single_stream_modulation.lin": (3 * width, width),
        "single_blocks.0.linear1": (9 * width, width),
        "single_blocks.0.linear2": (width, 4 * width),
        "final_layer.linear": (channels, width),
        "final_layer.adaLN_modulation.1": (2 * width, width),
    }
    normed = ["single_blocks.0"]
    for stream in ("img", "txt"):
        block = f"double_blocks.0.{stream}"
        normed.append(f"{block}_attn")
        shapes |= {
            f"double_stream_modulation_{stream}.lin": (6 * width, width),
            f"{block}_attn.qkv": (3 * width, width),
            f"{block}_attn.proj": (width, width),
            f"{block}_mlp.0": (6 * width, width),
            f"{block}_mlp.2": (width, 3 * width),
        }
    torch.manual_seed(0)
    matrices = {f"{name}.weight": torch.randn(shape) * shape[1] ** -0.5 for name, shape in shapes.items()}
    norms = (f"{block}.norm.{kind}_norm.scale" for block in normed for kind in ("query", "key"))
    tensors = matrices | {name: torch.rand(head_dim) + 0.5 for name in norms}
    return {name: tensor.to(dtype) for name, tensor in tensors.items()}
