"""vLLM's renderers and its loader of media, each with ATOM's checks in front, in vLLM's registries."""

import contextlib
import functools
from collections.abc import Iterator
from numbers import Number
from typing import Any, NoReturn

import numpy as np
from vllm.entrypoints.pooling.scoring.io_processor import ScoringIOProcessors
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector
from vllm.renderers.registry import RENDERER_REGISTRY, RendererRegistry

from atom_vllm import compat
from atom_vllm.guards import admission, embedding_requests
from atom_vllm.translation import checkpoint

_STOCK = RendererRegistry(dict(RENDERER_REGISTRY.renderers))


def register() -> None:
    """A renderer's class is made, and vLLM's own imported, only when an engine asks for its mode."""
    RENDERER_REGISTRY.renderers.update({mode: (__name__, mode) for mode in _STOCK.renderers})
    MEDIA_CONNECTOR_REGISTRY.register("http")(_Connector)
    for scorer in (embedding_requests.BiEncoder, embedding_requests.CrossEncoder):
        compat.require_methods(ScoringIOProcessors[scorer.name], scorer.relies_on)
        ScoringIOProcessors[scorer.name] = scorer


@functools.cache
def __getattr__(mode: str) -> type:
    if mode not in _STOCK.renderers:
        raise AttributeError(mode)
    stock = _STOCK.load_renderer_cls(mode)
    return type(stock.__name__, (_Renderer, stock), {})


@contextlib.contextmanager
def _reading_media() -> Iterator[None]:
    """A server would report these errors as its own fault."""
    try:
        yield
    except (ArithmeticError, AssertionError, LookupError, RuntimeError) as error:
        remedy = "Check the image and mm_processor_kwargs, and do not truncate its prompt."
        raise admission.refusal("image", f"cannot prepare this request's image ({error})", remedy) from error
    except ValueError as error:
        if "--enable-mm-embeds" in str(error):
            raise admission.unsupported_input("image_embeds") from error
        raise


def _check_duration(audio: Any, model_config: Any) -> None:
    """The audio routes split a long recording. In a prompt of the caller's own, vLLM would drop its end."""
    from vllm.model_executor.model_loader import get_model_cls

    limits = get_model_cls(model_config).get_speech_to_text_config(model_config, "transcribe")
    is_several = isinstance(audio, list) and not any(isinstance(one, Number) for one in audio[:1])
    for recording in audio if is_several else [audio]:
        samples, rate = recording if isinstance(recording, tuple) else (recording, None)
        seconds = max(np.shape(samples), default=0) / (rate or limits.sample_rate)
        if not seconds:
            raise admission.refusal("audio", "got a recording that has no samples", "Send one that is not empty.")
        if seconds > limits.max_audio_clip_s:
            cause = f"takes {limits.max_audio_clip_s} s of audio in a prompt, and got {seconds:.1f} s"
            raise admission.refusal("audio", cause, "Split it, or send it to /v1/audio/transcriptions.")


class _Renderer(embedding_requests.Renderer):
    def _process_embeds(self, prompt: Any) -> NoReturn:
        raise admission.unsupported_input("prompt_embeds")

    @_reading_media()
    def _process_multimodal(self, prompt: Any, mm_data: Any, *args: Any, **kwargs: Any) -> Any:
        if checkpoint.audio_window(self.config) and mm_data.get("audio") is not None:
            _check_duration(mm_data["audio"], self.model_config)
        return super()._process_multimodal(prompt, mm_data, *args, **kwargs)


class _Connector(MediaConnector):
    @_reading_media()
    def _load_data_url(self, *args: Any, **kwargs: Any) -> Any:
        return super()._load_data_url(*args, **kwargs)
