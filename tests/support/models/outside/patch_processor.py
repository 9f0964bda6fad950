"""What hosts ask of the processor that a Kimi checkpoint brings, for images that need no resizing."""

import numpy as np
import torch
from transformers import AutoTokenizer, BaseImageProcessor, BatchFeature, ProcessorMixin

SIDE = 4


def patches(images):
    pixels = [torch.from_numpy(np.array(image)) / 127.5 - 1 for image in images]
    cut = [one.unfold(0, SIDE, SIDE).unfold(1, SIDE, SIDE) for one in pixels]
    return torch.cat([one.flatten(0, 1) for one in cut]), torch.tensor([[1, *one.shape[:2]] for one in cut])


class Patches(BaseImageProcessor):
    def __init__(self, media_proc_cfg, **options):
        super().__init__(**options)
        self.media_proc_cfg = media_proc_cfg
        self.num_frames_per_chunk = 4

    def media_tokens_calculator(self, media):
        return media["image"].width * media["image"].height // (2 * SIDE) ** 2

    def preprocess(self, medias, return_tensors=None):
        pixels, grids = patches([media["image"] for media in medias])
        return BatchFeature({"pixel_values": pixels, "grid_thws": grids})


class Processor(ProcessorMixin):
    def __init__(self, image_processor, tokenizer):
        self.media_processor = self.image_processor = image_processor
        self.tokenizer = tokenizer
        self.chat_template = tokenizer.chat_template

    @classmethod
    def from_pretrained(cls, folder, **options):
        return cls(Patches.from_pretrained(folder), AutoTokenizer.from_pretrained(folder))

    def __call__(self, text, medias=(), **options):
        return BatchFeature(
            {**self.tokenizer(text, return_tensors="pt"), **(self.media_processor.preprocess(medias) if medias else {})}
        )
