"""Tiny random pipelines, written by diffusers. Their VAEs shrink by 8, as real ones do."""

import string

import diffusers
import numpy as np
import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel

PROMPT = "a red fox in the snow"
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 300,
}


def _clip(model=transformers.CLIPTextModel):
    words = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocabulary = {word: i for i, word in enumerate(["<|startoftext|>", "<|endoftext|>", *words])}
    config = transformers.CLIPTextConfig(
        **_TEXT, projection_dim=32, bos_token_id=0, eos_token_id=1, pad_token_id=1, max_position_embeddings=128
    )
    return model(config), transformers.CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=77)


def _t5():
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase]]
    config = transformers.T5Config(
        vocab_size=300, d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    return transformers.T5EncoderModel(config), transformers.T5Tokenizer(
        vocab=pieces, extra_ids=0, model_max_length=512
    )


def _bytes():
    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return transformers.Qwen2Tokenizer(
        vocab={word: i for i, word in enumerate(words)}, merges=[], model_max_length=1024
    )


def _vae():
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    return diffusers.AutoencoderKL(
        **blocks,
        block_out_channels=[4] * 4,
        latent_channels=4,
        norm_num_groups=1,
        shift_factor=0.1,
        scaling_factor=1.5,
        mid_block_add_attention=False,
    )


def _flux(folder):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
        guidance_embeds=True,
    )
    return diffusers.FluxPipeline(diffusers.FlowMatchEulerDiscreteScheduler(), _vae(), *_clip(), *_t5(), transformer)


def _qwen_image(folder):
    text = {
        **_TEXT,
        "num_key_value_heads": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]},
    }
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=4, z_dim=4, dim_mult=[1] * 4, num_res_blocks=1, latents_mean=[0.0] * 4, latents_std=[1.0] * 4
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        axes_dims_rope=(8, 4, 4),
    )
    return diffusers.QwenImagePipeline(diffusers.FlowMatchEulerDiscreteScheduler(), vae, encoder, _bytes(), transformer)


def _hidream(folder):
    transformer = diffusers.HiDreamImageTransformer2DModel(
        patch_size=2,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=8,
        num_attention_heads=4,
        caption_channels=[32, 32],
        text_emb_dim=64,
        axes_dims_rope=(4, 2, 2),
        max_resolution=(32, 32),
        llama_layers=(0, 1),
    )
    for name, weight in transformer.named_parameters():
        # They start at zero, which would shut every block's output off.
        if "adaLN" in name or "final_layer" in name:
            weight.data.normal_(0, 0.3)
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(**_TEXT))
    words = _bytes()
    for part in (llama, words):
        part.save_pretrained(folder / "llama")
    clips = (*_clip(transformers.CLIPTextModelWithProjection), *_clip(transformers.CLIPTextModelWithProjection))
    return diffusers.HiDreamImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), _vae(), *clips, *_t5(), llama, words, transformer
    )


def save(name, folder):
    torch.manual_seed(0)
    {"flux": _flux, "qwen-image": _qwen_image, "hidream": _hidream}[name](folder).save_pretrained(folder)


def reference_image(folder, seed, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    generator = torch.Generator().manual_seed(seed)
    return pipeline(PROMPT, height=64, width=64, num_inference_steps=3, generator=generator, **options).images[0]


def levels_apart(a, b):
    return np.abs(np.asarray(a, dtype=int) - np.asarray(b, dtype=int)).max()
