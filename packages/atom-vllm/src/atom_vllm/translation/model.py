"""The model classes that vLLM sees. They differ by capability, never by architecture.

vLLM caches what it learns from these classes on disk until this file changes, so their interfaces must be decided here.
"""

import importlib
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.exceptions import VLLMValidationError
from vllm.forward_context import get_forward_context
from vllm.model_executor.models.interfaces import SupportsLoRA, SupportsMultiModal, SupportsTranscription
from vllm.model_executor.models.registry import _VLLM_MODELS
from vllm.sequence import IntermediateTensors

from atom_core import backbone, registry
from atom_core.hosting.images import grids_in
from atom_core.layers.vision.encoder import token_positions
from atom_core.runtime.step import Step
from atom_core.speculation.speculator import Speculator
from atom_core.standalone.rehearsal import rehearse
from atom_vllm.translation import checkpoint, host_kernels, ranks
from atom_vllm.translation.attention import CacheLayer, StateLayer

_RESIDUAL = "residual"


class AtomModel(nn.Module, SupportsLoRA):
    """Holds the core's model. On a GPU, it also turns vLLM's forward context into a `Step`."""

    supports_pp = True
    speculator: Speculator | None = None
    """The loader sets it."""
    deepstack: Tensor | None = None
    """Of the next step, if it has images."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__()
        limits = checkpoint.backbone_of(vllm_config, ranks.running(vllm_config))
        selected = backbone.select(replace(limits, lent_attention=host_kernels.attention()))
        self.core = checkpoint.build(selected, vllm_config)
        self.caches = {
            name: (StateLayer if spec.kind == "state" else CacheLayer)(self.core, name)
            for name, spec in self.core.cache_specs.items()
        }
        vllm_config.compilation_config.static_forward_context.update(self.caches)

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.core.embed(input_ids)

    def make_empty_intermediate_tensors(self, batch_size: int, dtype: torch.dtype, device: torch.device) -> Any:
        return IntermediateTensors(
            {_RESIDUAL: torch.zeros(batch_size, self.core.hidden_size, dtype=dtype, device=device)}
        )

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: Tensor | None = None,
    ) -> Any:
        context = get_forward_context()
        embeddings = inputs_embeds if intermediate_tensors is None else intermediate_tensors[_RESIDUAL]
        across_dp = context.dp_metadata and context.dp_metadata.num_tokens_across_dp_cpu.tolist()
        # Given embeddings, vLLM leaves the ids out, and the core only counts them.
        ids = torch.atleast_2d(positions)[0] if input_ids is None else input_ids
        step = Step(ids, positions, context.attn_metadata, embeddings, across_dp, deepstack=self.deepstack)
        self.deepstack = None
        is_planned = self.caches.keys() <= (context.attn_metadata or {}).keys()
        hidden = self.core(step) if is_planned else self._without_plans(len(ids))
        return hidden if self.core.context.groups.is_last_stage else IntermediateTensors({_RESIDUAL: hidden})

    def _without_plans(self, num_tokens: int) -> Tensor:
        """A dummy step. Before any cache exists, vLLM is measuring what a GPU needs besides."""
        if not self.core.has_caches_bound:
            rehearse(self.core, backbone.current().max_requests)
        return self.core.context.buffers.residual(num_tokens, self.core.hidden_size).zero_()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """A row with any value that is not finite becomes all NaN, so that no mask can hide it from `failures`."""
        logits = self.core.logits(hidden_states)
        return logits.add_(logits.sum(dim=1, keepdim=True).mul_(0))


class PoolingModel(AtomModel):
    """A model that embeds or classifies, through vLLM's own poolers."""

    is_pooling_model = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        from atom_vllm.translation.pooling import build_pooler

        super().__init__(vllm_config=vllm_config, prefix=prefix)
        self.pooler = build_pooler(vllm_config, self.core)


class EncoderModel(PoolingModel):
    """One that attends in both directions."""

    default_seq_pooling_type = "CLS"


class Classifier(PoolingModel):
    """A decoder with a score for each label, which also ranks pairs of texts."""

    score_type = "cross-encoder"


class EncoderClassifier(EncoderModel, Classifier):
    """The same on an encoder."""


class ProcessRewardModel(PoolingModel):
    """A decoder whose scores count only at the tokens that end a step."""

    default_tok_pooling_type = "STEP"


class HybridModel(AtomModel):
    """A model with recurrent layers, whose state vLLM sizes before it builds the model."""

    is_hybrid = True

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: Any) -> list[tuple[int]]:
        core = checkpoint.planned(vllm_config)
        return [(width,) for width in next(spec for spec in core.cache_specs.values() if spec.kind == "state").widths]

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: Any) -> tuple[torch.dtype, ...]:
        return (torch.float32,) * len(cls.get_mamba_state_shape_from_config(vllm_config))

    @staticmethod
    def get_model_state_cls() -> Any:
        """Not vLLM's for hybrids, which copies state from block to block. The core reads one and writes the next."""
        from vllm.v1.worker.gpu.model_states.default import DefaultModelState

        return DefaultModelState


class VisionModel(AtomModel, SupportsMultiModal):
    """A model that takes images."""

    supports_mrope = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)
        # Not from the vision encoder, which only the first stage has. Multi-axis positions merge squares of patches.
        geometry = checkpoint.image_geometry(vllm_config)
        self._merge_size = max(geometry.merge) if geometry else 1

    def get_language_model(self) -> Any:
        return self

    def embed_multimodal(self, pixel_values: Tensor, **inputs: Tensor) -> list[Tensor]:
        assert self.core.vision_encoder
        embeddings: list[Tensor] = self.core.vision_encoder(pixel_values, grids_in(inputs))
        return embeddings

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Any = None
    ) -> Tensor:
        self.deepstack = None
        if multimodal_embeddings is None or not len(multimodal_embeddings):
            return self.core.embed(input_ids)
        is_multimodal = is_multimodal.to(input_ids.device, non_blocking=True)  # vLLM makes it on the CPU
        embeddings = self.core.embed(input_ids.masked_fill(is_multimodal, 0))
        embeddings[is_multimodal], deepstack = self.core.split_embeddings(torch.cat(list(multimodal_embeddings)))
        if deepstack is not None:
            self.deepstack = deepstack.new_zeros(len(input_ids), *deepstack.shape[1:])
            self.deepstack[is_multimodal] = deepstack
        return embeddings

    def get_mrope_input_positions(self, input_tokens: list[int], mm_features: list[Any]) -> tuple[Tensor, int]:
        images = [(image.mm_position.offset, grids_in(image.data).data.tolist()) for image in mm_features]
        positions = token_positions(len(input_tokens), images, self._merge_size)
        return positions, int(positions.max()) + 1 - len(input_tokens)


class SpeechModel(AtomModel, SupportsMultiModal):
    """A model that transcribes. The core encodes each request's audio itself."""

    def get_language_model(self) -> Any:
        return self


def __getattr__(name: str) -> type:
    """The class for an architecture that takes images or audio. vLLM's own of that name lends it its processor."""
    row = registry.architectures().get(name)
    if row is None:
        raise AttributeError(name)
    module, class_name = _VLLM_MODELS[row.alias or name]
    own = getattr(
        importlib.import_module(module if module.startswith("vllm.") else f"vllm.model_executor.models.{module}"),
        class_name,
    )

    def placeholder(modality: str, index: int) -> Any:
        # A model that counts images and video as one kind escapes the limit of no video.
        if modality == "video":
            raise VLLMValidationError("ATOM does not support video. Send its frames as images.", parameter=modality)
        if modality == "audio":
            raise VLLMValidationError("ATOM takes no audio with this model. Send a transcript.", parameter=modality)
        return own.get_placeholder_str(modality, index)

    lent = {"_processor_factory": own._processor_factory, "get_placeholder_str": staticmethod(placeholder)}
    bases: tuple[type, ...] = (
        (VisionModel, HybridModel) if registry.Capability.HYBRID in row.capabilities else (VisionModel,)
    )
    if registry.Capability.AUDIO in row.capabilities:  # and its prompts, its languages and the length of its windows
        lent |= {
            key: getattr(own, key) for key in (*dir(SupportsTranscription), "supported_languages") if key[0] != "_"
        }
        bases = (SpeechModel,)
    made = globals()[name] = type(name, bases, {"__module__": __name__, **lent})
    return made
