"""SmolVLM (Marafioti et al., 2025) and Idefics3 (Laurençon et al., 2024), which share an architecture."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from atom_core.checkpoint.config import Config
from atom_core.kernels.features import Feature
from atom_core.layers.context import Context
from atom_core.layers.vision.encoder import block_order
from atom_core.layers.vision.siglip import SIGLIP_DEFAULTS, SIGLIP_RENAMES, SiglipEncoder, patches_a_side
from atom_core.layers.vision.vit import Dense
from atom_core.models.llama import Llama

_VISION_DEFAULTS = {**SIGLIP_DEFAULTS, "hidden_size": 1152, "num_attention_heads": 16, "patch_size": 32}


class PixelShuffleEncoder(SiglipEncoder):
    """SigLIP with a projector that takes a square of patches side by side."""

    def __init__(self, config: Config, context: Context, merge: int, out_features: int) -> None:
        super().__init__(config, context, merge)
        context.require(Feature.VISION_VARIANTS, "SmolVLM's vision encoder")
        self.projector = Dense(context, out_features, self.shape.hidden_size * merge**2, bias=False)

    def position_embeddings(self) -> Tensor:
        """A patch takes the cell that its corner falls into, as a fraction of the side in float32.

        Unless the side is a power of two, rounding puts some corners into the cell before their own.
        """
        step = 1 / self.side
        corners = torch.arange(self.side) * torch.tensor(float(self.side)).reciprocal()
        cells = torch.bucketize(corners, torch.arange(step, 1.0, step), right=True)
        return self.positions[(cells[:, None] * self.side + cells).flatten()]

    def project(self, x: Tensor) -> Tensor:
        squares = x[block_order(self.side, self.side, self.shape.merge)].view(self.geometry.tokens_per_crop, -1)
        out: Tensor = self.projector(squares)
        return out


class SmolVLM(Llama):
    """Llama with SigLIP, which sees an image as tiles and once more as a whole."""

    defaults: ClassVar[Mapping[str, Any]] = {**Llama.defaults, "num_attention_heads": 32}
    fixed: ClassVar[Mapping[str, Sequence[Any]]] = {"model_type": ["llama"]}
    renames: ClassVar[Mapping[str, str]] = {
        f"^{stem}{stored}.": f"{own}."
        for stem in ("model.", "")
        for stored, own in (
            ("text_model", "model"),
            ("vision_model", "vision_encoder"),
            ("connector.modality_projection.proj", "vision_encoder.projector"),
        )
    }
    vision_renames: ClassVar[Mapping[str, str]] = SIGLIP_RENAMES

    def build_vision_encoder(self, whole: Config, context: Context) -> SiglipEncoder | None:
        if not whole.has("vision_config"):
            return None
        vision = whole.section("vision_config").with_defaults(_VISION_DEFAULTS)
        merge = whole.integer("scale_factor", 2)
        if (side := patches_a_side(vision)) % merge:
            raise whole.invalid("scale_factor", f"must divide the {side} patches of a tile's side")
        return PixelShuffleEncoder(vision, context, merge, self.hidden_size)
