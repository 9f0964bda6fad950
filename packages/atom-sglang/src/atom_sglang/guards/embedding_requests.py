"""Gives a request to an embedder or a classifier what its checkpoint asks for.

SGLang has one kind of request for both, and each of its routes reads the numbers that come back as its own kind of
answer. So a route that the model cannot serve is refused here.
"""

import contextlib
import functools
from collections.abc import AsyncIterator
from typing import Any

import torch
from sglang.srt.managers.io_struct import EmbeddingReqInput

from atom_core.checkpoint.sentence_transformers.pooling import Pooling
from atom_core.hosting import patching, releases
from atom_core.hosting.patching import Patch
from atom_core.hosting.texts import NO_CHATS, Encoded, TextEncoder
from atom_sglang.errors import RequestError
from atom_sglang.guards import limits

_FRONT = "sglang.srt.managers.tokenizer_manager:TokenizerManager"
_OPENAI = "sglang.srt.entrypoints.openai"
_CLASSIFY = f"{_OPENAI}.serving_classify:OpenAIServingClassify"
_COHERE = "sglang.srt.entrypoints.cohere.serving_embedding:CohereServingEmbedding"
_WARM_UP_TEXT = "The capital city of France is"


def _pooling(manager: Any) -> Pooling | None:
    """None on a server that generates, where `admission` refuses all pooling."""
    pooling: Pooling | None = manager.model_config.atom_pooling
    return pooling


def _encoder(manager: Any) -> TextEncoder:
    if not hasattr(manager, "atom_encoder"):
        source = manager.model_config.atom_source
        manager.atom_encoder = TextEncoder(
            source.text_settings(),
            manager.tokenizer.name_or_path,
            revision=source.revision,
            trust_remote_code=manager.server_args.trust_remote_code,
        )
    encoder: TextEncoder = manager.atom_encoder
    return encoder


def _require_embedder(manager: Any) -> None:
    if (pooling := _pooling(manager)) and pooling.num_labels:
        raise RequestError("ATOM is serving a classifier, which gives no embeddings. Ask /classify for its scores.")


def _require_classifier(manager: Any, of_whole_inputs: bool = True) -> None:
    pooling = _pooling(manager)
    if pooling and pooling.per_token and of_whole_inputs:
        raise RequestError("ATOM is serving a classifier of tokens. Ask /classify for the scores of each token.")
    if pooling and not pooling.num_labels:
        raise RequestError(
            "ATOM is serving an embedder, which has no classifier to score, rank or classify with. "
            "Ask /v1/embeddings, and compare the embeddings."
        )


async def _generate(
    original: Any, manager: Any, obj: Any, request: Any = None, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """Wraps the way in of every route and of `Engine`."""
    pooling = _pooling(manager) if isinstance(obj, EmbeddingReqInput) else None
    if pooling:
        path = request.url.path if hasattr(request, "url") else ""
        if obj.is_cross_encoder_request or path.endswith("/classify"):
            _require_classifier(manager, of_whole_inputs=path.endswith("/v1/classify"))
        if obj.dimensions is not None:
            _require_embedder(manager)
    async with contextlib.aclosing(original(manager, obj, request, *args, **kwargs)) as outputs:
        async for output in outputs:
            # Not in the scheduler, which cannot tell a request without a size from one that asks for the whole.
            if pooling and pooling.dimensions and obj.dimensions is None:
                for one in output if isinstance(output, list) else [output]:
                    one["embedding"] = one["embedding"][: pooling.dimensions]
            yield output


async def _tokenize(original: Any, manager: Any, obj: Any) -> Any:
    """Wraps the tokenizing of one input. SGLang's tokenizer may lose the last token, or gain a first one."""
    if not (pooling := _pooling(manager)):
        return await original(manager, obj)
    if texts := _texts_of(manager, obj):
        token_ids, token_types = _encode(manager, obj, texts)
        manager._validate_one_request(obj, token_ids)
        tokenized = manager._create_tokenized_object(obj, obj.text, token_ids, None, None, token_types)
    else:
        tokenized = await original(manager, obj)
    tokenized.input_ids = tokenized.input_ids[: pooling.unpadded_length(tokenized.input_ids)]
    return tokenized


async def _tokenize_batch(original: Any, manager: Any, batch_size: int, obj: Any) -> Any:
    if not _pooling(manager):
        return await original(manager, batch_size, obj)
    return [await manager._tokenize_one_request(obj[index]) for index in range(batch_size)]


def _texts_of(manager: Any, obj: Any) -> list[str]:
    """The input's text, or its two. It has none if SGLang is to tokenize it."""
    if obj.text is None or manager.tokenizer is None:
        return []
    if getattr(obj, "embedding_add_special_tokens", None) is False:  # it has been through a chat template
        if _encoder(manager).settings.changes_chats:
            raise RequestError(NO_CHATS)
        return []
    match obj.text:
        case str(text):
            # The server would not start if its warm-up were refused by a template that takes only pairs.
            is_warm_up = text == _WARM_UP_TEXT and "temperature" in obj.sampling_params
            return [] if is_warm_up and manager.model_config.atom_pooling.num_labels else [text]
        case [[str(query), str(document)]] if obj.is_cross_encoder_request:
            return [query, document]
    raise RequestError(f"ATOM cannot take {obj.text!r:.80} as one input. Send a text, or two texts to rerank.")


def _encode(manager: Any, obj: Any, texts: list[str], prompt: str | None = None) -> Encoded:
    """An input that is too long is refused, unless the user or the request has it cut."""
    cut = getattr(obj, "embedding_truncate", None) or ("END" if limits.cuts_inputs(manager) else "NONE")
    longest = manager.model_config.atom_longest_input
    max_length = min(longest, getattr(obj, "embedding_max_tokens", None) or longest)
    try:
        encoded = _encoder(manager).encode(
            texts,
            prompt=prompt,
            max_length=None if cut == "NONE" else max_length,
            side="left" if cut == "START" else None,
        )
    except ValueError as error:
        raise RequestError(str(error)) from error
    if (length := len(encoded.token_ids)) > max_length:
        remedy = "send another truncate" if getattr(obj, "embedding_truncate", None) else "set ATOM_TRUNCATE=1"
        raise RequestError(f"ATOM takes {max_length} tokens here, and got {length}. Shorten the input, or {remedy}.")
    return encoded


def _embed(original: Any, route: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """/v1/embeddings. SGLang would put an input of the form {"text": ...} in a chat template of its own choice."""
    manager = route.tokenizer_manager
    _require_embedder(manager)
    items = request.input if isinstance(request.input, list) else []
    if all(getattr(item, "text", None) and item.image is None and item.video is None for item in items):
        request.input = [item.text for item in items] or request.input
    return original(route, request, *args, **kwargs)


def _embed_with_prompt(original: Any, route: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """/v2/embed's input_type names a prompt. SGLang would put it in any chat template that the tokenizer has."""
    manager = route.tokenizer_manager
    _require_embedder(manager)
    adapted, request = original(route, request, *args, **kwargs)
    prompt = _encoder(manager).settings.prompts.get(request.input_type)
    if request.texts and prompt is not None:
        adapted.input_ids = [_encode(manager, adapted, [text], prompt).token_ids for text in request.texts]
        adapted.text = None
    return adapted, request


def _rerank(original: Any, route: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
    """/v1/rerank takes the first number that comes back for the score."""
    from sglang.srt.entrypoints.openai.serving_rerank import _is_qwen3_reranker_template

    manager = route.tokenizer_manager
    _require_classifier(manager)
    if not (pooling := _pooling(manager)):
        template = getattr(manager.tokenizer, "chat_template", None)
        if not (isinstance(template, str) and _is_qwen3_reranker_template(template)):
            raise RequestError(
                "ATOM is serving a model that generates, and its chat template does not ask whether a document is "
                "relevant. Serve a reranker, or give --chat-template the template that this one was trained with."
            )
    elif pooling.num_labels > 1:
        raise RequestError(
            f"ATOM ranks only with a classifier of one label, and this one has {pooling.num_labels}. "
            "Send the pairs to /classify as text, with is_cross_encoder_request."
        )
    elif getattr(request, "instruct", None):
        raise RequestError("ATOM has no place for instruct in this classifier's input. Put it in the query.")
    contents = (content for content in (request.query, *request.documents) if not isinstance(content, str))
    if not manager.model_config.is_multimodal and any(part.type != "text" for parts in contents for part in parts):
        raise RequestError("ATOM is serving this model without images. Send only text, or serve a model that sees.")
    return original(route, request, *args, **kwargs)


def _classify(original: Any, route: Any, ret: list[dict[str, Any]]) -> Any:
    """/v1/classify takes a softmax, even of one label, and of scores that are probabilities already."""
    manager = route.tokenizer_manager
    _require_classifier(manager)
    pooling = _pooling(manager)
    assert pooling
    problem = manager.model_config.hf_config.problem_type
    if pooling.num_labels == 1 or problem == "regression":
        raise RequestError(
            "ATOM is serving a model that gives scores, and no choice of labels. Ask /classify for them."
        )
    response = original(route, ret)
    for answer, result in zip(response.data, ret, strict=True):
        if pooling.activation in ("Sigmoid", "Softmax"):
            answer.probs = result["embedding"]
        elif problem == "multi_label_classification":
            answer.probs = torch.tensor(result["embedding"]).sigmoid().tolist()
    return response


async def _score(
    original: Any,
    manager: Any,
    query: Any = None,
    items: Any = None,
    label_token_ids: Any = None,
    apply_softmax: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """/v1/score and `Engine.score`, which join the query and each item into one text."""
    _require_classifier(manager)
    if pooling := _pooling(manager):
        if label_token_ids:
            raise RequestError("ATOM is serving a classifier, whose labels are not tokens. Leave out label_token_ids.")
        if pooling.num_labels == 1 and apply_softmax:
            raise RequestError("ATOM is serving a model of one label, whose softmax is 1. Leave out apply_softmax.")
        if pooling.num_labels == 1 and manager.model_config.atom_needs_whole_inputs:
            raise RequestError("ATOM is serving a reranker, which needs the two texts apart. Ask /v1/rerank.")
    return await original(manager, query, items, label_token_ids, apply_softmax, *args, **kwargs)


def _wrap_if_present(target: str, wrapper: Any) -> None:
    """For a route that older releases lack."""
    if releases.SGLANG.expects(target.rpartition(".")[0]):
        patching.wrap(target, wrapper)


_FORMATS_TEXTS = "gives a text the tokens that its checkpoint asks for"
_route = functools.partial(Patch, reason="refuses a route that the model cannot serve")
PATCHES: tuple[Patch, ...] = (
    Patch(f"{_FRONT}._tokenize_one_request", _tokenize, _FORMATS_TEXTS),
    Patch(f"{_FRONT}._batch_tokenize_and_process", _tokenize_batch, _FORMATS_TEXTS),
    _route(f"{_FRONT}.generate_request", _generate),
    _route(f"{_FRONT}.score_request", _score),
    _route(f"{_OPENAI}.serving_embedding:OpenAIServingEmbedding._convert_to_internal_request", _embed),
    _route(f"{_OPENAI}.serving_rerank:OpenAIServingRerank._convert_to_internal_request", _rerank),
    _route(f"{_CLASSIFY}._build_classify_response", _classify),
    _route(f"{_COHERE}._convert_to_internal_request", _embed_with_prompt, install=_wrap_if_present),
)
