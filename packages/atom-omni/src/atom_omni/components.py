"""The networks of a pipeline, be it omni's own or one of diffusers behind omni's adapter."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from vllm_omni.diffusion.models.diffusers_adapter.pipeline_diffusers_adapter import DiffusersAdapterPipeline
from vllm_omni.diffusion.offloader.module_collector import ModuleDiscovery

_TEXT_ENCODERS = ("text_encoder", "mllm")
_DENOISERS = ("transformer", "unet")


@dataclass(frozen=True)
class Components:
    """Each kind by name. `roots` hold every module, of these kinds or of others."""

    pipeline: Any
    roots: dict[str, nn.Module]
    denoisers: dict[str, nn.Module]
    text_encoders: dict[str, nn.Module]
    vaes: dict[str, nn.Module]

    @classmethod
    def of(cls, pipeline: Any) -> "Components":
        if isinstance(pipeline, DiffusersAdapterPipeline):
            pipeline = pipeline._pipeline
        if isinstance(pipeline, nn.Module):
            found = ModuleDiscovery.discover(pipeline)
            encoders = dict(zip(found.encoder_names, found.encoders, strict=True))
            denoisers = dict(zip(found.dit_names, found.dits, strict=True))
            vaes = dict(zip(found.vae_names, found.vaes, strict=True))
            return cls(pipeline, {"": pipeline}, denoisers, _starting(encoders, _TEXT_ENCODERS), vaes)
        roots = {name: part for name, part in pipeline.components.items() if isinstance(part, nn.Module)}
        kinds = (_DENOISERS, _TEXT_ENCODERS, ("vae",))
        return cls(pipeline, roots, *(_starting(roots, prefixes) for prefixes in kinds))

    def named_modules(self) -> dict[str, nn.Module]:
        """By their paths from the pipeline."""
        return {path: module for name, root in self.roots.items() for path, module in root.named_modules(prefix=name)}


def _starting(modules: dict[str, nn.Module], prefixes: tuple[str, ...]) -> dict[str, nn.Module]:
    return {name: module for name, module in modules.items() if name.startswith(prefixes)}
