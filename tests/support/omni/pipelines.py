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


def _t5(family="T5", width=32):
    pieces = [(piece, -1.0) for piece in ["<pad>", "</s>", "<unk>", "\u2581", *string.ascii_lowercase]]
    config = getattr(transformers, f"{family}Config")(
        vocab_size=300, d_model=width, d_kv=8, d_ff=48, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    return getattr(transformers, f"{family}EncoderModel")(config), transformers.T5Tokenizer(
        vocab=pieces, extra_ids=0, model_max_length=512
    )


def byte_tokenizer():
    words = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return transformers.Qwen2Tokenizer(
        vocab={word: i for i, word in enumerate(words)},
        merges=[],
        model_max_length=1024,
        chat_template="{% for message in messages %}{{ message['content'] }}{% endfor %}",
    )


def _vae(model=diffusers.AutoencoderKL, **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    if model is diffusers.AutoencoderKL:
        options = {"shift_factor": 0.1, "scaling_factor": 1.5} | options
    return model(
        **blocks,
        block_out_channels=[4] * 4,
        norm_num_groups=1,
        mid_block_add_attention=False,
        **{"latent_channels": 4} | options,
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
    return diffusers.QwenImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae, encoder, byte_tokenizer(), transformer
    )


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
    words = byte_tokenizer()
    for part in (llama, words):
        part.save_pretrained(folder / "llama")
    clips = (*_clip(transformers.CLIPTextModelWithProjection), *_clip(transformers.CLIPTextModelWithProjection))
    return diffusers.HiDreamImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), _vae(), *clips, *_t5(), llama, words, transformer
    )


def _qwen3(layers):
    sizes = _TEXT | {"num_hidden_layers": layers, "num_key_value_heads": 2, "head_dim": 8}
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**sizes, tie_word_embeddings=True)), byte_tokenizer()


def _klein(folder, is_distilled=True):
    transformer = diffusers.Flux2Transformer2DModel(
        in_channels=16,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=96,
        axes_dims_rope=[4] * 4,
        guidance_embeds=False,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True)
    # It reads the states after the layers 9, 18 and 27.
    parts = (_vae(diffusers.AutoencoderKLFlux2), *_qwen3(28), transformer)
    return diffusers.Flux2KleinPipeline(scheduler, *parts, is_distilled=is_distilled)


def _sd35(folder):
    transformer = diffusers.SD3Transformer2DModel(
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=64,
        caption_projection_dim=32,
        pooled_projection_dim=64,
        pos_embed_max_size=16,
        dual_attention_layers=(0,),
        qk_norm="rms_norm",
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(
        use_dynamic_shifting=True, base_image_seq_len=4, max_image_seq_len=16
    )
    clips = (*_clip(transformers.CLIPTextModelWithProjection), *_clip(transformers.CLIPTextModelWithProjection))
    return diffusers.StableDiffusion3Pipeline(transformer, scheduler, _vae(), *clips, *_t5(width=64))


def _z_image(folder):
    transformer = diffusers.ZImageTransformer2DModel(
        dim=96, n_layers=1, n_refiner_layers=1, n_heads=3, n_kv_heads=3, cap_feat_dim=32, axes_dims=[8, 12, 12]
    )
    for unset in (transformer.x_pad_token, transformer.cap_pad_token):
        unset.data.normal_()
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    encoder, words = _qwen3(3)
    # Prompts are padded to multiples of 32 tokens. With this, the negative one comes to 32 and the other to 64.
    words.chat_template = "What the user said: " + words.chat_template
    return diffusers.ZImagePipeline(scheduler, _vae(latent_channels=16), encoder, words, transformer)


def _wan(folder):
    def transformer():
        return diffusers.WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=16, text_dim=32, ffn_dim=48, num_layers=1
        )

    encoder, words = _t5("UMT5")
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3)
    vae = diffusers.AutoencoderKLWan(base_dim=4, dim_mult=[1] * 4, num_res_blocks=1)
    return diffusers.WanPipeline(words, encoder, vae, scheduler, transformer(), transformer(), boundary_ratio=0.6)


def _stable_audio(folder):
    from diffusers.pipelines.stable_audio import StableAudioProjectionModel

    transformer = diffusers.StableAudioDiTModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=1,
        attention_head_dim=16,
        num_attention_heads=4,
        num_key_value_attention_heads=2,
        cross_attention_dim=32,
        time_proj_dim=8,
        global_states_input_dim=64,
        cross_attention_input_dim=32,
    )
    vae = diffusers.AutoencoderOobleck(
        encoder_hidden_size=8,
        downsampling_ratios=[2, 2],
        channel_multiples=[1, 2],
        decoder_channels=4,
        decoder_input_channels=4,
        sampling_rate=16,
    )
    encoder, words = _t5()
    projection = StableAudioProjectionModel(text_encoder_dim=32, conditioning_dim=32, min_value=0, max_value=8)
    scheduler = diffusers.CosineDPMSolverMultistepScheduler()
    return diffusers.StableAudioPipeline(vae, encoder, projection, words, transformer, scheduler)


def _unet(**options):
    return diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(32, 32),
        layers_per_block=1,
        attention_head_dim=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **options,
    )


def _sd15(folder):
    scheduler = diffusers.PNDMScheduler(steps_offset=1, skip_prk_steps=True)
    parts = (_vae(), *_clip(), _unet(cross_attention_dim=32), scheduler)
    return diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)


def _sdxl(folder):
    unet = _unet(
        cross_attention_dim=64,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=6 * 8 + 32,
    )
    encoders, tokenizers = zip(_clip(), _clip(transformers.CLIPTextModelWithProjection), strict=True)
    scheduler = diffusers.EulerAncestralDiscreteScheduler()
    return diffusers.StableDiffusionXLPipeline(_vae(), *encoders, *tokenizers, unet, scheduler)


_BUILDERS = {
    "flux": _flux,
    "qwen-image": _qwen_image,
    "hidream": _hidream,
    "klein": _klein,
    "klein-base": lambda folder: _klein(folder, is_distilled=False),
    "sd3.5": _sd35,
    "z-image": _z_image,
    "wan": _wan,
    "stable-audio": _stable_audio,
    "sd1.5": _sd15,
    "sdxl": _sdxl,
}


def save(name, folder):
    torch.manual_seed(0)
    _BUILDERS[name](folder).save_pretrained(folder)


def reference_image(folder, seed, **options):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    generator = torch.Generator().manual_seed(seed)
    return pipeline(PROMPT, height=64, width=64, num_inference_steps=3, generator=generator, **options).images[0]


def levels_apart(a, b):
    return np.abs(np.asarray(a, dtype=int) - np.asarray(b, dtype=int)).max()
