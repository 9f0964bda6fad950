"""A tiny Whisper, recordings, and what transformers makes of them."""

import copy
import functools

import torch
import transformers

END, START, LANGUAGE, TRANSCRIBE, NO_TIMESTAMPS = range(100, 105)
FIRST_TIMESTAMP = NO_TIMESTAMPS + 1
VOCABULARY = 160
HEADER = [START, LANGUAGE, TRANSCRIBE]
NUM_BINS = 12
ENCODING_LENGTH = 150  # several blocks of keys, the last of them short


def save_tiny(folder):
    """With no norm or bias at its default, and with halves that differ in every size."""
    ids = {"eos_token_id": END, "pad_token_id": END, "bos_token_id": END, "decoder_start_token_id": START}
    config = transformers.WhisperConfig(
        vocab_size=VOCABULARY,
        num_mel_bins=NUM_BINS,
        d_model=64,
        encoder_layers=3,
        encoder_attention_heads=4,
        encoder_ffn_dim=128,
        decoder_layers=2,
        decoder_attention_heads=2,
        decoder_ffn_dim=192,
        max_source_positions=ENCODING_LENGTH,
        max_target_positions=200,
        **ids,
    )
    torch.manual_seed(0)
    model = transformers.WhisperForConditionalGeneration(config)
    for name, parameter in model.named_parameters():
        is_gain = "layer_norm.weight" in name
        parameter.data.normal_(float(is_gain), 0.2 if parameter.ndim == 1 else 0.15)
    model.generation_config = transformers.GenerationConfig(
        no_timestamps_token_id=NO_TIMESTAMPS,
        suppress_tokens=[*range(0, END, 3), *HEADER],
        begin_suppress_tokens=[*range(1, END, 3), END],
        **ids,
    )
    model.save_pretrained(folder)
    return folder


def features(seed):
    return torch.randn(NUM_BINS, 2 * ENCODING_LENGTH, generator=torch.Generator().manual_seed(seed))


@functools.cache
def reference(name):
    return transformers.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32).eval()


@torch.inference_mode()
def logits(name, token_ids, audio):
    return reference(name)(audio[None], decoder_input_ids=torch.tensor([token_ids])).logits[0]


@functools.cache
def _processor(name):
    return transformers.WhisperProcessor.from_pretrained(name)


def real_features(name, samples):
    return _processor(name)(samples / 2**15, sampling_rate=16000, return_tensors="pt").input_features


def text(name, samples, **options):
    """Of a released model, from 16-bit samples."""
    tokens = reference(name).generate(real_features(name, samples), **options)
    return _processor(name).decode(tokens[0], skip_special_tokens=True).strip()


def segments(name, samples):
    """The start, the end and the text of each, in English. As in both hosts, the first starts at 0."""
    settings = copy.deepcopy(reference(name).generation_config)
    settings.max_initial_timestamp_index = 0
    options = {"language": "en", "return_timestamps": True, "return_segments": True, "generation_config": settings}
    (found,) = reference(name).generate(real_features(name, samples), **options)["segments"]
    decode = functools.partial(_processor(name).decode, skip_special_tokens=True)
    return [(float(one["start"]), float(one["end"]), decode(one["tokens"]).strip()) for one in found]
