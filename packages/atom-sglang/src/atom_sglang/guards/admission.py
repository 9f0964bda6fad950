"""Checks each request in SGLang's front process, where an error reaches its sender and nobody else."""

import contextlib
import hashlib
import itertools
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

from sglang.srt.constants import HEALTH_CHECK_RID_PREFIX
from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput
from sglang.srt.runtime_context import get_serving

from atom_core.hosting import releases
from atom_core.hosting.refusals import SEND_TOKENS, HostFeature
from atom_sglang import errors
from atom_sglang.errors import RequestError
from atom_sglang.guards import audio, fields, handover, limits, lora
from atom_sglang.guards.options import LEAVE_OUT
from atom_sglang.log import logger

_WATERMARKING = HostFeature("watermarking", LEAVE_OUT, ("watermark",))
_FEATURES = (
    HostFeature("embeddings as input", SEND_TOKENS, ("input_embeds", "positional_embed_overrides")),
    HostFeature("video or audio for this model", "Send text and images.", ("video_data", "audio_data")),
    HostFeature("a client's hashes of images, which decide what others find in the cache", LEAVE_OUT, ("mm_hashes",)),
    _WATERMARKING,
    HostFeature("attention to later tokens", LEAVE_OUT, ("bidir_prefix_len", "decision_layout")),
    HostFeature(
        "scores at chosen positions",
        "Ask for the prompt's logprobs with logprob_start_len.",
        ("multi_item_delimiter_indices", "token_indices_to_pool"),
    ),
    HostFeature(
        "auxiliary outputs", LEAVE_OUT, ("return_sampling_mask", "return_routed_experts", "return_indexer_topk")
    ),
    HostFeature("disaggregation on this server", "Start it with --disaggregation-mode.", handover.ADDRESS),
    HostFeature(
        "this kind of disaggregation",
        LEAVE_OUT,
        (
            "bootstrap_pair_key",
            "decode_tp_size",
            "disagg_prefill_dp_rank",
            "kv_hints",
            "encoder_urls",
            "encoder_handoff",
            "need_wait_for_mm_inputs",
            "num_items_assigned",
        ),
    ),
    HostFeature("setting SGLang's internal fields", LEAVE_OUT, ("http_worker_ipc", "lora_id")),
)
_OF_EMBEDDINGS = (
    HostFeature("embeddings as input", SEND_TOKENS, ("embed_overrides", "embed_override_token_id")),
    HostFeature("auxiliary outputs", LEAVE_OUT, ("return_pooled_hidden_states",)),
)
_BEAM_SEARCH = HostFeature("beam search", "Sample several answers with n.", ())
_NOT_IN_EVERY_RELEASE = ("bidir_prefix_len", "decision_layout", "encoder_handoff")


def refused_fields() -> Iterator[tuple[str, HostFeature]]:
    """Each field that SGLang must have for a refusal to hold, as "module:attribute"."""
    for kind, features in ((GenerateReqInput, _FEATURES), (EmbeddingReqInput, _OF_EMBEDDINGS)):
        for feature in features:
            for name in feature.names:
                if name not in _NOT_IN_EVERY_RELEASE or releases.SGLANG.is_newer:
                    yield f"{kind.__module__}:{kind.__name__}.{name}", feature


async def generate(original: Any, manager: Any, obj: Any, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
    """Wraps the way in of every route and of `Engine`, before SGLang splits a request into its prompts."""
    try:
        _check_kind(obj, manager.model_config)
        takes_audio = manager.model_config.atom_audio_window is not None
        if takes_audio and not _is_health_check(obj):
            await audio.check_request(obj, manager.model_config)
        _check_request(obj, manager.model_config.vocab_size, takes_audio)
        limits.begin(obj)
        if isinstance(obj, GenerateReqInput):
            obj.extra_key = _private_key(obj.extra_key)
        if manager.mm_processor is None and _is_set(obj.image_data):
            raise RequestError(
                "ATOM is serving this model without images. Send only text, or serve a model that sees. "
                "Some see only with --enable-multimodal."
            )
        async with contextlib.aclosing(original(manager, obj, *args, **kwargs)) as outputs:
            async for output in outputs:
                yield output
    except errors.READING_ERRORS as error:
        logger.exception("SGLang failed to read a request.")
        raise errors.unreadable(error) from error


def check_prompt(original: Any, manager: Any, obj: Any, input_ids: Any, *args: Any, **kwargs: Any) -> None:
    """Wraps SGLang's own checks of one tokenized prompt."""
    vocab_size = manager.model_config.vocab_size
    is_pooled = isinstance(obj, EmbeddingReqInput)
    vars(obj).update(fields.parse(fields.PooledInput if is_pooled else fields.Prompt, obj, vocab_size))
    if obj.rid.startswith(HEALTH_CHECK_RID_PREFIX) and obj.log_metrics:
        raise RequestError(f"ATOM keeps ids that start with {HEALTH_CHECK_RID_PREFIX} for SGLang. Choose another rid.")
    if is_pooled:
        _check_tokens(input_ids, vocab_size)
        longest = manager.model_config.atom_longest_input
        if limits.cuts_inputs(manager):
            del input_ids[longest:]  # in place, as SGLang does it. A text has been cut already.
        if len(input_ids) > longest:
            raise RequestError(
                f"ATOM takes {longest} tokens for this model, and got {len(input_ids)}. "
                "Shorten the input, or set ATOM_TRUNCATE=1."
            )
        original(manager, obj, input_ids, *args, **kwargs)
        return
    if manager.model_config.atom_audio_window:
        audio.limit_length(obj.sampling_params, len(input_ids), manager.model_config)
    elif obj.contains_mm_input():
        _check_image_marks(obj, input_ids, manager)
    if manager.enable_metrics and (unknown := set(obj.custom_labels or ()) - set(manager.metrics_collector.labels)):
        raise RequestError(
            f"ATOM has no metric label {min(unknown)!r}. Add it to --tokenizer-metrics-allowed-custom-labels."
        )
    # A session's history may stand in for the prompt. The scheduler checks that it does.
    if input_ids or not (obj.session_params or {}).get("id"):
        _check_tokens(input_ids, vocab_size)
    _check_outputs(obj, vocab_size)
    if handover.is_expected() and not _is_health_check(obj):
        handover.check_prompt(obj)
    limits.add_prompt(obj, len(input_ids), manager)
    original(manager, obj, input_ids, *args, **kwargs)


def _is_health_check(request: Any) -> bool:
    """It asks for one token, which nobody reads."""
    is_brief = isinstance(request.sampling_params, dict) and request.sampling_params.get("max_new_tokens") == 1
    return is_brief and request.audio_data is None and str(request.rid).startswith(HEALTH_CHECK_RID_PREFIX)


def _is_set(value: Any) -> bool:
    """A batch has a list of its prompts' values."""
    if isinstance(value, list):
        return any(map(_is_set, value))
    return value is not None and value is not False


def _private_key(extra_key: Any) -> Any:
    """SGLang appends a LoRA id to a client's key for the radix cache. No id can pass for a part of a digest."""
    if isinstance(extra_key, list):
        return list(map(_private_key, extra_key))
    if extra_key and isinstance(extra_key, str):
        return f"client:{hashlib.sha256(extra_key.encode()).hexdigest()}:"
    return extra_key


def _check_kind(request: Any, model_config: Any) -> None:
    if model_config.is_generation and not isinstance(request, GenerateReqInput):
        raise RequestError("ATOM does not support pooling on a server that generates. Start it with --is-embedding.")
    if not model_config.is_generation and not isinstance(request, EmbeddingReqInput):
        raise RequestError(errors.GENERATES_NO_TEXT)


def _check_request(request: Any, vocab_size: int, takes_audio: bool) -> None:
    kind = type(request)
    for feature in (*_FEATURES, *_OF_EMBEDDINGS):
        for name in (name for name in feature.names if hasattr(kind, name)):
            if (takes_audio and name == "audio_data") or (name in handover.ADDRESS and handover.is_expected()):
                continue
            if _is_set(getattr(request, name)):
                raise RequestError(feature.refusal(name))
            # SGLang takes an empty list or False for a value in some places.
            setattr(request, name, getattr(kind, name))
    if _is_set(request.lora_path):
        lora.require_enabled()
    else:
        request.lora_path = None
    if request.text == []:
        raise RequestError("ATOM got an empty list of prompts. Send at least one.")
    _check_images(request.image_data)
    if takes_audio and isinstance(values := request.sampling_params, dict):
        options = {name: values[name] for name in audio.PROCESSOR_OPTIONS if name in values}
        others = {name: value for name, value in values.items() if name not in options}
        request.sampling_params = _checked_sampling(others, vocab_size) | options
    elif isinstance(request.sampling_params, list):
        request.sampling_params = [_checked_sampling(values, vocab_size) for values in request.sampling_params]
    elif request.sampling_params is not None:
        request.sampling_params = _checked_sampling(request.sampling_params, vocab_size)


def _check_images(images: Any) -> None:
    if isinstance(images, list):
        for image in images:
            _check_images(image)
    elif isinstance(images, dict) and "format" in images:
        raise RequestError("ATOM does not take an image's features or embeddings (image_data). Send the image itself.")


def _check_image_marks(request: Any, prompt: Sequence[int], manager: Any) -> None:
    """SGLang would answer without the images that have no place in the prompt."""
    images = request.image_data
    tokens = manager.mm_processor.mm_tokens
    marks = sum(token == tokens.image_token_id for token, _ in itertools.groupby(prompt))
    if marks > 1:  # an image may have become several runs, one for each tile or row
        marks = len(tokens.image_token_regex.findall(request.text or manager.tokenizer.decode(request.input_ids)))
    if marks < len(images):
        raise RequestError(
            f"ATOM got {len(images)} images for {marks} places in the prompt. Mark each as the chat template does."
        )


def _checked_sampling(values: Any, vocab_size: int) -> dict[str, Any]:
    if not isinstance(values, dict):
        raise RequestError(f"ATOM cannot take {values!r:.80} for sampling_params. Give a dictionary.")
    sampling = fields.parse(fields.Sampling, values, vocab_size)
    if sampling.beam_width not in (None, 1):
        raise RequestError(_BEAM_SEARCH.refusal("beam_width"))
    if _is_set(sampling.watermark):
        raise RequestError(_WATERMARKING.refusal("watermark"))
    return {name: value for name, value in sampling if name in sampling.model_fields_set}


def _check_tokens(prompt: Sequence[int], vocab_size: int) -> None:
    if not prompt:
        raise RequestError("ATOM cannot take an empty prompt. Send at least one token.")
    for token in (min(prompt), max(prompt)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"ATOM's vocabulary for this model has no token {token}. Use 0 to {vocab_size - 1}.")


def _check_outputs(request: Any, vocab_size: int) -> None:
    """Refuses logprobs and hidden states that SGLang would leave out of its answer."""
    if (top := request.top_logprobs_num or 0) > vocab_size:
        raise RequestError(f"ATOM cannot rank {top} tokens of a vocabulary of {vocab_size}. Lower top_logprobs_num.")
    in_session = bool((request.session_params or {}).get("id"))
    if request.return_hidden_states is True:
        if in_session:
            raise RequestError('ATOM cannot return the hidden states of a session\'s history. Ask for the "last".')
        if request.sampling_params.get("max_new_tokens") == 0:
            raise RequestError("ATOM returns a prompt's hidden states with its first token. Give max_new_tokens=1.")
    wants_prompt_logprobs = request.return_logprob and request.logprob_start_len not in (None, -1)
    if wants_prompt_logprobs and in_session and get_serving().enable_streaming_session:
        raise RequestError(
            "ATOM cannot return a prompt's logprobs in a session under --enable-streaming-session. "
            "Send the whole text outside the session."
        )
