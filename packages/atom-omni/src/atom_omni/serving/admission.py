"""Completes a request with diffusers' defaults, and refuses a size that the pipeline would round."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vllm_omni.diffusion.data import uses_diffusers_adapter
from vllm_omni.errors import OmniClientError

from atom_omni.log import logger
from atom_omni.serving import pipelines

# Omni's pipelines that follow diffusers' class of the same name. Others have defaults for each mode or recipe.
_PORTS = {
    "ErnieImagePipeline",
    "Flux2KleinPipeline",
    "Flux2Pipeline",
    "FluxKontextPipeline",
    "FluxPipeline",
    "HiDreamImagePipeline",
    "LongCatImageEditPipeline",
    "LongCatImagePipeline",
    "OvisImagePipeline",
    "QwenImagePipeline",
    "StableAudioPipeline",
    "StableDiffusion3Pipeline",
    "StableDiffusionXLPipeline",
    "WanImageToVideoPipeline",
    "WanPipeline",
    "WanVACEPipeline",
    "ZImagePipeline",
}
_SETTINGS = ("num_inference_steps", "num_frames", "guidance_scale", "max_sequence_length", "boundary_ratio")
_LOGGED = ("width", "height", "num_frames", "num_inference_steps", "guidance_scale")


@dataclass(frozen=True)
class Admission:
    """What the engine must know of the pipeline that a worker has loaded."""

    defaults: dict[str, Any] = field(default_factory=dict)
    """By the names of omni's sampling parameters."""
    default_size: dict[str, int] = field(default_factory=dict)
    """The width and height that the pipeline takes by itself, where they are known. They are only logged."""
    size_multiple: int = 1
    on_diffusers: bool = False

    def admit(self, request: Any) -> None:
        """Fills in the request's sampling parameters. Raises an error that omni sends as a 400."""
        params = request.sampling_params
        self._check_size(params)
        chosen = {name: value for name, value in self.defaults.items() if _is_unset(params, name)}
        if params.sigmas is not None or params.timesteps is not None:
            chosen.pop("num_inference_steps", None)
        for name, value in chosen.items():
            setattr(params, name, value)
        params.guidance_scale_provided |= "guidance_scale" in chosen
        if not params.guidance_scale_2_provided:
            # Omni has copied its stand-in for the first scale here, and would pass that on to diffusers.
            params.guidance_scale_2 = None if self.on_diffusers else params.guidance_scale
        params.num_frames = 1 if params.num_frames is None else params.num_frames

        if not _has_media(request.prompt):  # an input image gives its own size
            chosen |= {name: value for name, value in self.default_size.items() if _is_unset(params, name)}
        if settings := [f"{name}={chosen[name]}" for name in _LOGGED if name in chosen]:
            logger.info("Request %s takes the defaults %s.", request.request_id, ", ".join(settings))

    def _check_size(self, params: Any) -> None:
        for side in ("width", "height"):
            pixels = getattr(params, side)
            if pixels is None or getattr(params, f"{side}_not_provided"):
                continue
            if pixels <= 0 or pixels % self.size_multiple:
                nearest = max(round(pixels / self.size_multiple), 1) * self.size_multiple
                raise OmniClientError(
                    f"This pipeline cannot make a {side} of {pixels}. "
                    f"Give a positive multiple of {self.size_multiple}, such as {nearest}."
                )


def _is_unset(params: Any, name: str) -> bool:
    if name == "guidance_scale":  # omni has put 1.0 in its place
        return not params.guidance_scale_provided
    return getattr(params, name) is None


def _has_media(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and bool(prompt.get("multi_modal_data"))


def describe(loaded: Any, od_config: Any) -> Admission:
    """In a worker, from the pipeline that it has loaded."""
    pipeline = pipelines.unwrapped(loaded, od_config)
    on_diffusers = uses_diffusers_adapter(od_config)
    arguments: dict[str, Any] = {}
    if on_diffusers:
        arguments = _call_defaults(type(pipeline)) | od_config.diffusers_call_kwargs
    elif od_config.model_class_name in _PORTS and (original := pipelines.diffusers_class(od_config)):
        arguments = _call_defaults(original)
        arguments["boundary_ratio"] = pipelines.read_index(od_config).get("boundary_ratio")
        if getattr(pipeline, "is_distilled", False) and od_config.model_class_name == "Flux2KleinPipeline":
            arguments["guidance_scale"] = 1.0  # any scale is ignored, and a larger one with a warning

    defaults = {name: arguments[name] for name in _SETTINGS if arguments.get(name) is not None}
    if on_diffusers and "guidance_scale" in arguments:
        defaults["guidance_scale"] = arguments["guidance_scale"]  # None too must replace omni's 1.0
    resizes = arguments.get("use_resolution_binning")
    multiple = 1 if resizes else _size_multiple(pipeline, od_config)
    return Admission(defaults, _default_size(pipeline, arguments), multiple, on_diffusers)


def _call_defaults(pipeline_class: Any) -> dict[str, Any]:
    parameters = inspect.signature(pipeline_class.__call__).parameters.values()
    return {one.name: one.default for one in parameters if one.default is not inspect.Parameter.empty}


def _vae_scale(pipeline: Any) -> int:
    scale = getattr(pipeline, "vae_scale_factor_spatial", None) or getattr(pipeline, "vae_scale_factor", None)
    return scale if isinstance(scale, int) else 1


def _denoiser_setting(pipeline: Any, name: str) -> Any:
    """From the config of diffusers' transformer or UNet."""
    configs = (getattr(denoiser, "config", None) for denoiser in pipelines.denoisers(pipeline))
    return getattr(next(configs, None), name, None)


def _size_multiple(pipeline: Any, od_config: Any) -> int:
    """The pixels that one token of the denoiser spans."""
    if _vae_scale(pipeline) == 1:
        return 1
    patch = od_config.tf_model_config.get("patch_size") or _denoiser_setting(pipeline, "patch_size") or 1
    patch = patch if isinstance(patch, int) else patch[-1]
    if patch == 1 and hasattr(pipeline, "_pack_latents"):  # Flux and its relatives make 2 x 2 patches themselves
        patch = 2
    processor = getattr(getattr(pipeline, "image_processor", None), "config", None)
    return math.lcm(_vae_scale(pipeline) * patch, getattr(processor, "vae_scale_factor", 1))


def _default_size(pipeline: Any, arguments: dict[str, Any]) -> dict[str, int]:
    if "height" not in arguments:
        return {}
    if arguments["height"] and arguments.get("width"):
        return {"width": arguments["width"], "height": arguments["height"]}
    side = getattr(pipeline, "default_sample_size", None) or _denoiser_setting(pipeline, "sample_size")
    return dict.fromkeys(("width", "height"), side * _vae_scale(pipeline)) if isinstance(side, int) else {}
