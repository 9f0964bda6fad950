"""Checks the requests of a model that transcribes."""

import asyncio
from typing import Any

from atom_core.runtime.audio import NO_AUDIO
from atom_sglang.errors import RequestError

NOT_AUDIO = "ATOM cannot read this file as audio, or it is empty. Send a WAV, FLAC, Ogg or MP3 file."
PROCESSOR_OPTIONS = ("language", "timestamp_granularities", "_detect_language")
"""They travel among the sampling parameters, until SGLang's audio processor takes them out."""
_REFUSED_FIELDS = ("image_data", "return_logprob", "return_hidden_states", "session_params")


async def check_request(request: Any, model_config: Any) -> None:
    """SGLang would cut off a recording that is longer than a window, unless its route has split it."""
    from sglang.srt.entrypoints.openai.serving_transcription import OpenAIServingTranscription
    from sglang.srt.entrypoints.openai.transcription_adapters import resolve_adapter

    if not isinstance(request.audio_data, bytes):
        raise RequestError(f"{NO_AUDIO} With an Engine, give one file's bytes as audio_data.")
    for name in _REFUSED_FIELDS:
        if getattr(request, name):
            raise RequestError(f"ATOM does not support {name} beside a recording. Leave it out.")
    seconds = await asyncio.to_thread(OpenAIServingTranscription._get_audio_duration, request.audio_data)
    if not seconds:
        raise RequestError(NOT_AUDIO)
    longest = resolve_adapter(model_config.hf_config.architectures).max_audio_clip_s
    if longest and seconds > longest:
        raise RequestError(
            f"ATOM takes {longest:g} s of audio at a time, and got {seconds:.1f} s. "
            "Send it to /v1/audio/transcriptions, which splits it."
        )


def limit_length(sampling_params: dict[str, Any], num_prompt_tokens: int, model_config: Any) -> None:
    """SGLang's context also counts the recording's slots, and its route asks for more tokens than have positions."""
    room = model_config.atom_longest_text - num_prompt_tokens
    if room <= 0:
        raise RequestError("ATOM has no room for a transcript. Start the server with a larger --context-length.")
    asked = sampling_params.get("max_new_tokens")
    sampling_params["max_new_tokens"] = room if asked is None else min(asked, room)


def check_features(
    original: Any,
    manager: Any,
    obj: Any,
    input_text: Any,
    input_ids: Any,
    input_embeds: Any = None,
    mm_inputs: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps the making of a tokenized request. In the scheduler, an error would end the server."""
    window = manager.model_config.atom_audio_window
    if window and mm_inputs and (cause := window.refusal(mm_inputs.mm_items[0].feature)):
        raise RequestError(cause)
    return original(manager, obj, input_text, input_ids, input_embeds, mm_inputs, *args, **kwargs)


def parse_segments(parse: Any, output_ids: list[int], tokenizer: Any, *args: Any, **kwargs: Any) -> Any:
    """SGLang counts time from the first timestamp of large-v3's vocabulary, which other models have at another id."""
    from sglang.srt.entrypoints.openai.transcription_adapters.whisper import WhisperAdapter

    first = tokenizer.convert_tokens_to_ids("<|notimestamps|>") + 1
    shift = WhisperAdapter.TIMESTAMP_BASE_TOKEN_ID - first
    return parse([token + shift if token >= first else token for token in output_ids], tokenizer, *args, **kwargs)
