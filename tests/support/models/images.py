"""The tiny vision models with a tokenizer and a processor, and what transformers answers about images."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, models

from tests.support.models import checkpoints, reference
from tests.support.models.checkpoints import GEMMA_IMAGE_TOKENS, IMAGE, IMAGE_END, IMAGE_START, VOCABULARY, prompt

_QWEN_MARKS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_KIMI_MARKS = ["<|media_pad|>", "<|video_pad|>", "<|media_begin|>", "<|media_end|>"]
_GEMMA_MARKS = ["<image_soft_token>", "<unused>", "<start_of_image>", "<end_of_image>"]
# Gemma puts a blank line on each side of an image, and vLLM looks for the tokens that those merge into.
_BLANK_LINES = ["\n", "\n\n\n", "\n\n\n\n", "\n\n"]
_HALF = [0.5] * 3
_QWEN_SIZES = {
    "patch_size": 4,
    "merge_size": 2,
    "image_mean": _HALF,
    "image_std": _HALF,
    "size": {"shortest_edge": 64, "longest_edge": 4096},
}
# By the start of a tiny model's name: its four marks, and the tokens that replace its last words.
_OTHER_MARKS = {
    "smolvlm": (
        ["<image>", "<end_of_utterance>", "<fake_token_around_image>", "<global-img>"],
        ["\n", "<row_1_col_1>", "<row_1_col_2>", "<row_2_col_1>", "<row_2_col_2>"],
    ),
    "mistral3": (["[IMG]", "<pad>", "[IMG_BREAK]", "[IMG_END]"], []),
    "gemma4": (["<|image|>", "<|video|>", "<|image>", "<image|>"], ["<pad>", "<|audio|>", "<|audio>", "<audio|>"]),
}


def picture(height, width):
    return Image.fromarray(np.random.default_rng(height).integers(256, size=(height, width, 3), dtype=np.uint8))


PICTURES = [picture(16, 24), picture(32, 8)]


def url(image):
    image.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


CORRUPT = url(PICTURES[0])[:122]
VIDEO = f"data:video/jpeg;base64,{url(PICTURES[0]).partition(',')[2]}"


def _word(token):
    return f"[{token}]"


def words_marks_and_template(name):
    """The ordinary tokens of a tiny model, those that mark an image, and its chat template."""
    gemma = "gemma3" in name
    marks = _GEMMA_MARKS if gemma else _KIMI_MARKS if "kimi" in name else _QWEN_MARKS
    words = list(map(_word, range(VOCABULARY)))
    if gemma:
        words[-len(_BLANK_LINES) :] = _BLANK_LINES
    image = marks[2] if gemma else f"{marks[2]}{marks[0]}{marks[3]}"
    if (start := name.partition("-")[0]) in _OTHER_MARKS:
        marks, last_words = _OTHER_MARKS[start]
        words[VOCABULARY - len(last_words) :] = last_words
        image = marks[0]
    template = (
        "{% for message in messages %}{% for part in message['content'] %}"
        "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}" + image + "{% endif %}{% endfor %}{% endfor %}"
    )
    return words, marks, template


def save(tiny_folder, tmp_path):
    """A copy that hosts can prepare images for."""
    folder = checkpoints.copy(tiny_folder, tmp_path)
    if tiny_folder.name in checkpoints.WITH_PROCESSOR:
        processor(tiny_folder.name).save_pretrained(folder)
        return folder
    kimi = "kimi" in tiny_folder.name
    gemma = "gemma" in tiny_folder.name
    ordinary, marks, template = words_marks_and_template(tiny_folder.name)
    words = _words(ordinary, marks)
    named_marks = {"image_token": marks[0], "boi_token": marks[2], "eoi_token": marks[3]}
    special = (
        {"extra_special_tokens": named_marks, "pad_token": marks[1]} if gemma else {"additional_special_tokens": marks}
    )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special)
    if gemma:
        parts = _gemma_crops(), tokenizer
        transformers.Gemma3Processor(
            *parts, chat_template=template, image_seq_length=GEMMA_IMAGE_TOKENS
        ).save_pretrained(folder)
        return folder
    if kimi:
        tokenizer.save_pretrained(folder)
        _add_remote_processor(folder)
        return folder
    parts = (
        transformers.Qwen2VLImageProcessor(**_QWEN_SIZES),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**_QWEN_SIZES),
    )
    transformers.Qwen3VLProcessor(*parts, chat_template=template).save_pretrained(folder)
    return folder


def _words(ordinary, marks):
    """As added tokens, which survive whatever class a host rebuilds the tokenizer with."""
    words = Tokenizer(models.BPE({word: i for i, word in enumerate(ordinary + marks)}, []))
    words.add_tokens(ordinary)
    return words


def processor(name):
    """That of a model in `checkpoints.WITH_PROCESSOR`."""
    ordinary, marks, template = words_marks_and_template(name)
    special = {"additional_special_tokens": marks, "pad_token": marks[1]}
    if "gemma4" in name:
        roles = ("audio", "boa", "eoa", "image", "video", "boi", "eoi")
        named = {f"{role}_token": token for role, token in zip(roles, ordinary[-3:] + marks, strict=True)}
        special = {"extra_special_tokens": named, "pad_token": "<pad>"}
    words = _words(ordinary, marks)
    parts = {
        "tokenizer": transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template, **special),
        "chat_template": template,
    }
    if name == "smolvlm":
        tiles = transformers.Idefics3ImageProcessor(size={"longest_edge": 110}, max_image_size={"longest_edge": 55})
        return transformers.Idefics3Processor(tiles, image_seq_len=9, **parts)
    if "mistral3" in name:
        sizes = {"patch_size": 4, "size": {"longest_edge": 32}, "image_mean": _HALF, "image_std": _HALF}
        scaled = transformers.PixtralImageProcessor(**sizes)
        return transformers.PixtralProcessor(scaled, patch_size=4, spatial_merge_size=2, **parts)
    if "gemma4" in name:
        return transformers.Gemma4Processor(
            feature_extractor=transformers.Gemma4AudioFeatureExtractor(),
            image_processor=transformers.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70),
            video_processor=transformers.Gemma4VideoProcessor(patch_size=4),
            **parts,
        )
    kind = transformers.Qwen2VLProcessor if name == "qwen2-vl" else transformers.Qwen2_5_VLProcessor
    video = transformers.Qwen2VLVideoProcessor(**_QWEN_SIZES)
    return kind(transformers.Qwen2VLImageProcessor(**_QWEN_SIZES), video_processor=video, **parts)


def processed(own_processor, pictures):
    """What a model in transformers takes for `messages` with these pictures."""
    text = own_processor.tokenizer.apply_chat_template(messages(["unread"] * len(pictures)), tokenize=False)
    return dict(own_processor(text=[text], images=[pictures], return_tensors="pt"))


@torch.inference_mode()
def embeddings_of(vision_encoder):
    """Those of one random image, in the form that this encoder takes."""
    geometry = vision_encoder.geometry
    cells = torch.arange(6 * 12)
    shape, grid = {
        "patches": ((72, *vision_encoder.shape.patch), torch.tensor([[1, 6, 12]])),
        "crops": ((1, *geometry.piece), None),
        "whole": ((1, 3, 16, 24), None),
        "padded": ((1, 72, geometry.patch_values), torch.stack([cells % 12, cells // 12], dim=1)[None]),
    }[geometry.form]
    (embeddings,) = vision_encoder(torch.randn(shape, generator=torch.manual_seed(0)), grid)
    return embeddings


def _gemma_crops():
    return transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})


def _add_remote_processor(folder):
    """Kimi's processor is code that its checkpoint brings, and hosts read the released config."""
    shutil.copy(Path(__file__).with_name("outside") / "patch_processor.py", folder)
    limits = {
        "in_patch_limit": 256,
        "patch_limit_on_one_side": 64,
        "fixed_output_tokens": None,
        "temporal_merge_kernel_size": 4,
        "in_patch_limit_each_frame": 256,
        "in_patch_limit_video": None,
    }
    config = {
        "auto_map": {"AutoImageProcessor": "patch_processor.Patches", "AutoProcessor": "patch_processor.Processor"},
        "media_proc_cfg": {"patch_size": 4, "merge_kernel_size": 2, "image_mean": _HALF, "image_std": _HALF, **limits},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    checkpoints.edit_config(folder, media_placeholder_token_id=IMAGE, use_unified_vision_chunk=True)


def messages(urls):
    parts = [{"type": "text", "text": "".join(map(_word, prompt(5)))}]
    for address in urls:
        parts += [{"type": "image_url", "image_url": {"url": address}}, {"type": "text", "text": "[7][8]"}]
    return [{"role": "user", "content": parts}]


@torch.inference_mode()
def greedy(tiny_folder, pictures, max_tokens):
    """The prompt that `messages` must become, and the answer to it."""
    if tiny_folder.name in checkpoints.WITH_PROCESSOR:
        inputs = processed(processor(tiny_folder.name), pictures)
        ids = inputs["input_ids"][0].tolist()
        output = reference.load(tiny_folder).generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return ids, output[0, len(ids) :].tolist()
    ids = prompt(5)
    kimi = "kimi" in tiny_folder.name
    gemma = "gemma" in tiny_folder.name
    margin = [VOCABULARY - 1] if gemma else []
    for image in pictures:
        num_tokens = GEMMA_IMAGE_TOKENS if gemma else image.height * image.width // 64
        ids += [*margin, IMAGE_START, *[IMAGE] * num_tokens, IMAGE_END, *margin, 7, 8]
    sizes = {"patch_size": 4, "merge_size": 2, "image_mean": _HALF, "image_std": _HALF, "do_resize": False}
    if kimi:
        from tests.support.models.outside.patch_processor import patches

        inputs = dict(zip(("pixel_values", "image_grid_thw"), patches(pictures), strict=True))
    elif gemma:
        pixels = _gemma_crops()(pictures, return_tensors="pt").pixel_values
        inputs = {"pixel_values": pixels, "token_type_ids": (torch.tensor([ids]) == IMAGE).long()}
    else:
        inputs = dict(transformers.Qwen2VLImageProcessor(**sizes)(pictures, return_tensors="pt"))
        inputs["mm_token_type_ids"] = (torch.tensor([ids]) == IMAGE).long()
    tokens = torch.tensor([ids])
    output = reference.load(tiny_folder).generate(
        tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=max_tokens, do_sample=False, **inputs
    )
    return ids, output[0, len(ids) :].tolist()
