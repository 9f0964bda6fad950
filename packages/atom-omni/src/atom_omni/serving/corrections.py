"""Where omni's own pipelines depart from their checkpoints, this makes them compute what diffusers does."""

import functools
import math
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from vllm_omni.diffusion.config import get_current_diffusion_config_or_none
from vllm_omni.diffusion.data import uses_diffusers_adapter
from vllm_omni.diffusion.utils.tf_utils import get_transformer_config_kwargs

from atom_core.hosting import patching
from atom_omni.log import logger
from atom_omni.serving import pipelines

_Z_IMAGE_TRANSFORMER = "vllm_omni.diffusion.models.z_image.z_image_transformer:ZImageTransformer2DModel"
_Z_IMAGE_TOKEN_MULTIPLE = 32


class Corrections:
    """Those of one pipeline. A subclass changes the pipeline once as it is made, and again before each batch."""

    def __init__(self, pipeline: Any, od_config: Any) -> None:
        self.pipeline = pipeline
        self.od_config = od_config

    def prepare(self, request: Any) -> None:
        """`request` is the first of a batch, whose others have the same settings."""


class _OwnScheduler(Corrections):
    """Omni reads the scheduler's config into a class of its choice, or does not read it at all."""

    def __init__(self, pipeline: Any, od_config: Any) -> None:
        super().__init__(pipeline, od_config)
        self.index = pipelines.read_index(od_config)
        _, name = self.index["scheduler"]
        if not hasattr(diffusers, name):
            logger.warning("diffusers has no %s, so omni's %s runs instead.", name, type(pipeline.scheduler).__name__)
        elif name != type(pipeline.scheduler).__name__:
            load = getattr(diffusers, name).from_pretrained
            pipeline.scheduler = load(od_config.model, subfolder="scheduler", revision=od_config.revision)


class _Klein(_OwnScheduler):
    def __init__(self, pipeline: Any, od_config: Any) -> None:
        super().__init__(pipeline, od_config)
        pipeline.is_distilled = bool(self.index.get("is_distilled"))


class _ZImage(_OwnScheduler):
    def __init__(self, pipeline: Any, od_config: Any) -> None:
        super().__init__(pipeline, od_config)
        pipeline.default_sample_size = 1024 // pipeline.vae_scale_factor  # the size that its code falls back to
        pipeline.transformer.forward = functools.partial(self._without_padding, pipeline.transformer.forward)

    @staticmethod
    def _without_padding(forward: Callable[..., Any], x: list[Any], t: torch.Tensor, cap_feats: list[Any]) -> Any:
        """Omni's attention masks no padding and gives a batch its first member's positions, so unequals run apart."""
        if len({math.ceil(len(caption) / _Z_IMAGE_TOKEN_MULTIPLE) for caption in cap_feats}) == 1:
            return forward(x, t, cap_feats)
        members = zip(x, t.split(1), cap_feats, strict=True)
        return [forward([latents], time, [caption])[0][0] for latents, time, caption in members], {}

    def prepare(self, request: Any) -> None:
        """Omni's last sigma is 0, so its last step runs the transformer and changes nothing."""
        params = request.sampling_params
        if params.sigmas is None and (steps := params.num_inference_steps):
            params.sigmas = torch.linspace(1, 1 / steps, steps).tolist()


class _StableDiffusion3(_OwnScheduler):
    def __init__(self, pipeline: Any, od_config: Any) -> None:
        super().__init__(pipeline, od_config)
        pipeline.default_sample_size = pipeline.transformer.sample_size
        self._prepare_timesteps = pipeline.prepare_timesteps

    def prepare(self, request: Any) -> None:
        """Omni shifts the schedule by the count of latent channels, where that of the tokens belongs."""
        params = request.sampling_params
        default = self.pipeline.default_sample_size * self.pipeline.vae_scale_factor
        span = self.pipeline.vae_scale_factor * self.pipeline.transformer.patch_size
        tokens = ((params.height or default) // span) * ((params.width or default) // span)
        self.pipeline.prepare_timesteps = lambda steps, sigmas, _: self._prepare_timesteps(steps, sigmas, tokens)


class _HiDream(_OwnScheduler):
    def __init__(self, pipeline: Any, od_config: Any) -> None:
        super().__init__(pipeline, od_config)
        pipeline.prepare_timesteps = self._prepare_timesteps

    def _prepare_timesteps(self, steps: int, sigmas: list[float] | None, tokens: int) -> tuple[torch.Tensor, int]:
        """Omni would use Flux's sigmas, which UniPC does not take."""
        from diffusers.pipelines.hidream_image.pipeline_hidream_image import calculate_shift, retrieve_timesteps

        scheduler = self.pipeline.scheduler
        if isinstance(scheduler, diffusers.UniPCMultistepScheduler):
            scheduler.set_timesteps(steps)
        else:
            retrieve_timesteps(scheduler, steps, sigmas=sigmas, mu=calculate_shift(self.pipeline.transformer.max_seq))
        return scheduler.timesteps, len(scheduler.timesteps)


class _Wan(_OwnScheduler):
    def __init__(self, pipeline: Any, od_config: Any) -> None:
        omnis = pipeline.scheduler
        super().__init__(pipeline, od_config)
        self._stored = None if pipeline.scheduler is omnis else pipeline.scheduler

    def prepare(self, request: Any) -> None:
        """The checkpoint's scheduler runs, unless the request names one of omni's solvers."""
        from vllm_omni.diffusion.models.wan2_2 import pipeline_wan2_2 as omni

        if self._stored is None:
            return
        extra = request.sampling_params.extra_args
        # Omni builds a scheduler of its own whenever these two differ from the request's.
        solver = self.pipeline._sample_solver = omni.resolve_wan_sample_solver(request)
        shift = self.pipeline._flow_shift = omni.resolve_wan_flow_shift(request, self.pipeline.od_config)
        if "sample_solver" in extra:
            self.pipeline.scheduler = omni.build_wan_scheduler(solver, shift)
            return
        config = dict(self._stored.config)
        if extra.get("flow_shift") is not None or self.od_config.flow_shift is not None:
            config["flow_shift" if "flow_shift" in config else "shift"] = shift
            config.pop("_use_default_values", None)  # diffusers would drop a value that is listed there
        scheduler = self.pipeline.scheduler = type(self._stored).from_config(config)
        scheduler.set_timesteps = functools.partial(self._set_timesteps, scheduler)

    @staticmethod
    def _set_timesteps(scheduler: Any, steps: int, device: torch.device, shift: float) -> None:
        """As omni calls it. The shift is in the scheduler's config already."""
        type(scheduler).set_timesteps(scheduler, steps, device=device)
        scheduler.set_begin_index(0)


_BY_PIPELINE: dict[str, type[Corrections]] = {
    "Flux2KleinPipeline": _Klein,
    "FluxPipeline": _OwnScheduler,
    "HiDreamImagePipeline": _HiDream,
    "QwenImagePipeline": _OwnScheduler,
    "StableDiffusion3Pipeline": _StableDiffusion3,
    "WanImageToVideoPipeline": _Wan,
    "WanPipeline": _Wan,
    "WanVACEPipeline": _Wan,
    "ZImagePipeline": _ZImage,
}


def before_loading(od_config: Any) -> None:
    """Patches the models that omni is about to build. Importing them for another pipeline would slow its start."""
    if od_config.model_class_name == "ZImagePipeline":
        patching.wrap(f"{_Z_IMAGE_TRANSFORMER}.__init__", _read_z_image_config)


def _read_z_image_config(initialize: Callable[..., None], transformer: Any, *args: Any, **kwargs: Any) -> None:
    """Omni would build the released size whatever config.json says."""
    od_config = get_current_diffusion_config_or_none()
    if od_config and od_config.model_class_name == "ZImagePipeline":
        kwargs = get_transformer_config_kwargs(od_config.tf_model_config, type(transformer)) | kwargs
    initialize(transformer, *args, **kwargs)


def apply(pipeline: Any, od_config: Any) -> Corrections:
    """To a pipeline that has been loaded."""
    kind = _BY_PIPELINE.get(od_config.model_class_name)
    if kind and not uses_diffusers_adapter(od_config) and pipelines.diffusers_class(od_config):
        return kind(pipeline, od_config)
    return Corrections(pipeline, od_config)
