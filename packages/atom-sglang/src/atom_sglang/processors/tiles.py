"""Prepares images for the architectures that see them as tiles."""

from typing import Any, ClassVar

from sglang.srt.multimodal.processors.base_processor import (
    BaseMultimodalProcessor,
    MultimodalProcessorOutput,
    MultimodalSpecialTokens,
)

from atom_core import registry
from atom_sglang.errors import RequestError
from atom_sglang.names import host_name


class TileProcessor(BaseMultimodalProcessor):
    """transformers' processor cuts an image and writes the text between its tiles. SGLang takes each for an image."""

    # SGLang reads only the names of these.
    models: ClassVar[list[type]] = [
        type(host_name(row), (), {}) for row in registry.architectures().values() if row.host_keys.has_tiles
    ]
    gpu_image_decode = False
    preserve_processor_input_ids = True  # SGLang's own expansion of a mark would leave out that text

    def __init__(self, hf_config: Any, server_args: Any, processor: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(hf_config, server_args, processor, *args, **kwargs)
        marks = MultimodalSpecialTokens(image_token=processor.image_token, image_token_id=processor.image_token_id)
        self.mm_tokens = marks.build(processor)

    def process_mm_data(self, *args: Any, **kwargs: Any) -> Any:
        processed = super().process_mm_data(*args, **kwargs)
        tiles = processed["pixel_values"] = processed["pixel_values"].flatten(0, 1)  # there is one prompt
        side = self.hf_config.vision_config.image_size
        if tiles.shape[-2:] != (side, side):
            raise RequestError(f"ATOM takes tiles of {side} pixels a side. Leave max_image_size as it was released.")
        return processed

    async def process_mm_data_async(self, image_data: Any, input_text: Any, *args: Any, **kwargs: Any) -> Any:
        loaded = await self.load_mm_data(prompt=input_text, image_data=image_data, multimodal_tokens=self.mm_tokens)
        items, input_ids, _ = await self.process_and_combine_mm_data_async(loaded, self.mm_tokens)
        return MultimodalProcessorOutput(
            input_ids=input_ids.tolist(), mm_items=items, im_token_id=self.mm_tokens.image_token_id
        )
