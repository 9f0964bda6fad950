"""Checks a request in the front process. In the engine, an error would end every other request too."""

import functools
import hashlib
import threading
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import msgspec
import torch
from vllm import envs
from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder

from atom_core.hosting.audio import features_in
from atom_core.hosting.images import grids_in
from atom_core.hosting.refusals import SEND_TOKENS
from atom_core.runtime.audio import NO_AUDIO, AudioWindow
from atom_core.runtime.images import ImageGeometry
from atom_vllm import compat
from atom_vllm.connectors import handoff
from atom_vllm.connectors.config import NIXL, connector_of
from atom_vllm.guards import limits, lora
from atom_vllm.translation import checkpoint

# The sizes of the model runner's tables. Of its 128 stop tokens, some are kept for the model's own.
LONGEST_LISTS = {"logit_bias": 1024, "allowed_token_ids": 1024, "stop_token_ids": 112}
_FLOAT32 = torch.finfo(torch.float32)
_NO_VIDEO = "ATOM does not support video. Send its frames as images."
# vLLM's own errors for these advise a flag that ATOM refuses.
_UNSUPPORTED_INPUTS = {
    "prompt_embeds": f"ATOM does not support prompt embeddings. {SEND_TOKENS}",
    "image_embeds": "ATOM does not support image embeddings. Send the image itself.",
    "audio_embeds": "ATOM does not support audio embeddings. Send the recording itself.",
    "video_embeds": _NO_VIDEO,
    "video": _NO_VIDEO,
}


def admit(
    process_inputs: Callable[..., Any],
    processor: Any,
    request_id: str,
    prompt: Any,
    params: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps the making of an engine's request."""
    config = processor.vllm_config
    if not checkpoint.is_served(config):
        return process_inputs(processor, request_id, prompt, params, *args, **kwargs)
    if getattr(params, "trace_decode_token_ids", None):
        raise refusal("trace_decode_token_ids", "does not support trace replay", "Use prompt_logprobs to score text.")
    if kwargs.get("lora_request") is not None:  # vLLM's own error names no flag
        lora.require_enabled(config)
    try:
        request = process_inputs(processor, request_id, prompt, params, *args, **kwargs)
    except (OverflowError, TypeError, ValueError) as error:  # which a server would report as its own fault
        raise _unreadable(error, params) from error
    if request.prompt_embeds is not None:
        raise unsupported_input("prompt_embeds")
    if request.resumable and not compat.bounds_streamed_input():
        raise refusal(
            "prompt", "supports streamed input only from vLLM 0.35", "Upgrade vLLM, or send the whole prompt."
        )
    if request.resumable and connector_of(config):
        raise refusal("prompt", "does not support streamed input with a KV connector", "Send the whole prompt.")
    _check_prompt(request.prompt_token_ids, config.model_config.get_vocab_size())
    request.prompt_token_ids = list(map(int, request.prompt_token_ids))
    _check_transport(request)
    if request.lora_request is not None:
        lora.stamp(request, config)
    if request.sampling_params is None:  # it embeds or classifies
        # A classifier reads the last token that is not padding.
        del request.prompt_token_ids[processor.renderer.pooling.unpadded_length(request.prompt_token_ids) :]
        limits.check_pooled_size(request.pooling_params, len(request.prompt_token_ids), config.model_config)
        return request
    _check_sampling(request.sampling_params, config)
    if window := checkpoint.audio_window(config):
        _check_audio(request.mm_features or (), window)
    else:
        for image in request.mm_features or ():
            _check_image(image, len(request.prompt_token_ids), checkpoint.image_geometry(config))
            _name_by_content(image)
    if connector_of(config) == NIXL:
        try:
            handoff.admit(request, config)
        except ValueError as error:
            remedy = "Start both servers alike, and pass on what the prefill server has returned."
            raise refusal(handoff.KEY, str(error), remedy) from None

    # The runner counts in 32 bits. No request outgrows the model's length, so this changes no answer.
    sampling = request.sampling_params
    sampling.max_tokens = min(sampling.max_tokens, config.model_config.max_model_len)
    sampling.min_tokens = min(sampling.min_tokens, sampling.max_tokens)
    limits.check_size(sampling, len(request.prompt_token_ids), config.model_config)
    return request


def admit_parser_options(assign_request_id: Callable[..., None], request: Any) -> None:
    """Wraps the last step before a request is sent. A server adds the chat template's options after `admit`."""
    if request.reasoning_parser_kwargs:
        _check_transport(request)
    assign_request_id(request)


def reword(
    initialize: Callable[..., None], error: Any, message: str, *, parameter: Any = None, value: Any = None
) -> None:
    """Wraps the making of a validation error, since vLLM raises these from a dozen places."""
    initialize(error, _UNSUPPORTED_INPUTS.get(parameter, message), parameter=parameter, value=value)


def unsupported_input(parameter: str) -> Exception:
    """The error for embeddings or video in a request."""
    error: Exception = VLLMValidationError(_UNSUPPORTED_INPUTS[parameter], parameter=parameter)
    return error


def refusal(parameter: str, cause: str, remedy: str) -> Exception:
    """The error for one field of a request. `cause` is worded to follow "ATOM"."""
    error: Exception = VLLMValidationError(f"ATOM {cause}. {remedy}", parameter=parameter)
    return error


def _check_transport(request: Any) -> None:
    """The engine stops reading requests for good after one that it cannot decode."""
    settings = msgspec.structs.replace(request, prompt_token_ids=None, mm_features=None)
    encoder, decoder = _codec(threading.get_ident())
    try:
        decoder.decode(encoder.encode(settings))
    except (msgspec.MsgspecError, OverflowError, TypeError, ValueError) as error:
        raise _unreadable(error, request.sampling_params, settings) from error


@functools.lru_cache(maxsize=16)
def _codec(thread: int) -> tuple[Any, Any]:
    """Making them costs more than using them, and threads cannot share them."""
    return MsgpackEncoder(), MsgpackDecoder(EngineCoreRequest)


def _unreadable(error: Exception, *structs: Any) -> Exception:
    names = (_first_unsendable(struct) for struct in structs if isinstance(struct, msgspec.Struct))
    name = next(filter(None, names), "this request")
    remedy = "Use the documented types, integers of at most 64 bits, and valid Unicode."
    return refusal(name, f"cannot pass {name} to the engine ({error})", remedy)


def _first_unsendable(struct: Any) -> str | None:
    for field in msgspec.structs.fields(struct):
        try:
            MsgpackDecoder(field.type).decode(MsgpackEncoder().encode(getattr(struct, field.name)))
        except (msgspec.MsgspecError, OverflowError, TypeError, ValueError):
            return field.name
    return None


def _check_prompt(token_ids: Any, vocab_size: int) -> None:
    for token in token_ids:  # int comes first, since an abstract class is slow to check
        if not (isinstance(token, (int, Integral)) and 0 <= int(token) < vocab_size):
            cause = f"finds the token id {token!r} out of vocabulary"
            raise refusal("prompt", cause, f"Use integers from 0 to {vocab_size - 1}.")


def _check_sampling(params: Any, vllm_config: Any) -> None:
    for name, longest in LONGEST_LISTS.items():
        if len(getattr(params, name) or ()) > longest and (name != "stop_token_ids" or params.min_tokens):
            raise refusal(name, f"takes at most {longest} entries in {name}", "Shorten the list.")
    for name in ("kv_transfer_params", "ec_transfer_params"):
        if not isinstance((params.extra_args or {}).get(name), dict | None):
            raise refusal(name, f"needs {name} to be an object", "Leave it out.")
    most_tokens = envs.VLLM_MAX_BAD_WORDS_TOTAL_TOKENS
    if sum(map(len, params.bad_words_token_ids or ())) > most_tokens:
        raise refusal("bad_words", f"takes at most {most_tokens} tokens in bad_words", "Shorten the list.")
    if params.seed is not None and not -(2**63) <= params.seed <= 2**63 - params.n:
        cause = "needs the seeds of all n samples, which count up from seed, to fit in 64 bits"
        raise refusal("seed", cause, "Use a seed nearer to 0.")
    if not _FLOAT32.tiny <= params.repetition_penalty <= _FLOAT32.max:
        raise refusal("repetition_penalty", "needs a repetition_penalty that fits float32", "Use one nearer to 1.")
    if not all(bias <= _FLOAT32.max for bias in (params.logit_bias or {}).values()):
        raise refusal("logit_bias", "cannot add a logit_bias of NaN or infinity", "Use allowed_token_ids to force one.")

    vocab_size = vllm_config.model_config.get_vocab_size()
    for name in ("logprobs", "prompt_logprobs"):
        if (getattr(params, name) or 0) > vocab_size:
            raise refusal(name, f"has only {vocab_size} tokens to report {name} for", "Ask for fewer.")


def _check_audio(recordings: Sequence[Any], window: AudioWindow) -> None:
    """A request can change how its features are made, or bring features of its own."""
    if len(recordings) != 1 or recordings[0].data is None or recordings[0].mm_position.length != window.length:
        raise VLLMValidationError(NO_AUDIO, parameter="audio")
    if cause := window.refusal(features_in(recordings[0].data.get_data())):
        raise VLLMValidationError(cause, parameter="audio")


def _check_image(image: Any, prompt_length: int, geometry: ImageGeometry | None) -> None:
    """A request can change how its images are cut into patches, or bring patches of its own."""
    if geometry is None or image.data is None or not _fits_vision_encoder(image, prompt_length, geometry):
        remedy = "Send the image itself, and leave the patch and merge sizes out of mm_processor_kwargs."
        raise refusal("image", "got an image whose patches do not fit the model's vision encoder", remedy)


def _fits_vision_encoder(image: Any, prompt_length: int, geometry: ImageGeometry) -> bool:
    tensors = image.data.get_data()
    pixels = tensors.get("pixel_values")
    grid = grids_in(tensors)
    if not (torch.is_tensor(pixels) and (grid is None or torch.is_tensor(grid))):
        return False
    place = image.mm_position
    is_inside = 0 <= place.offset <= prompt_length - place.length
    return bool(is_inside and place.get_num_embeds() == geometry.num_tokens(pixels, grid))


def _name_by_content(image: Any) -> None:
    """The caches go by this name. With a uuid that a client chose, one request would be shown another's image."""
    digest = hashlib.sha256()
    for _, tensor in sorted(image.data.get_data().items()):
        digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy())
    image.identifier = digest.hexdigest()
