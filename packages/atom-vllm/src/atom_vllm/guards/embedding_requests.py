"""Gives a request to an embedder or a classifier what its checkpoint asks for."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from vllm.exceptions import VLLMValidationError

from atom_core.checkpoint.sentence_transformers.pooling import Pooling, read_pooling
from atom_core.checkpoint.sentence_transformers.text_settings import TextSettings
from atom_core.hosting.patching import Patch
from atom_core.hosting.source import Source
from atom_core.hosting.texts import NO_CHATS, TextEncoder
from atom_vllm.translation import checkpoint

_POOLING = "vllm.entrypoints.pooling"
_SCORING = f"{_POOLING}.scoring.io_processor"
_TASKS = ("embed", "token_embed", "classify", "token_classify")
_SEQUENCE_POOLING = {"first": "CLS", "last": "LAST", "mean": "MEAN"}
# Among the parameters for rendering one input: the prompt that its request has chosen.
_CHOSEN_PROMPT = "atom_prompt"


class _Served:
    """The checkpoint's settings in the front process. Each is read when a request first needs it."""

    def __init__(self, vllm_config: Any) -> None:
        self._config = vllm_config
        self._source = checkpoint.source_of(vllm_config.model_config, vllm_config.load_config)

    @classmethod
    def of(cls, processor: Any) -> "_Served | None":
        """None if the model is vLLM's own."""
        if not hasattr(processor, "atom_served"):
            config = processor.vllm_config
            processor.atom_served = cls(config) if checkpoint.is_served(config) else None
        served: _Served | None = processor.atom_served
        return served

    @functools.cached_property
    def pooling(self) -> Pooling:
        return self._source.pooling(checkpoint.planned(self._config))

    @functools.cached_property
    def settings(self) -> TextSettings:
        return self._source.text_settings()

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        config = self._config.model_config
        return TextEncoder(
            self.settings,
            config.tokenizer,
            revision=config.tokenizer_revision,
            trust_remote_code=config.trust_remote_code,
            token=config.hf_token,
        )

    def tokenize(self, texts: Sequence[str], encode_kwargs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """A prompt of tokens. `encode_kwargs` are those that vLLM would give its tokenizer."""
        try:
            token_ids, token_types = self._encoder.encode(
                texts,
                max_length=encode_kwargs["max_length"] if encode_kwargs["truncation"] else None,
                add_special_tokens=encode_kwargs["add_special_tokens"],
                **options,
            )
        except ValueError as error:
            raise VLLMValidationError(str(error)) from error
        return {"prompt_token_ids": token_ids} | ({"token_type_ids": token_types} if token_types else {})


def _is_on_cpu() -> bool:
    """On a GPU, vLLM's own model embeds and classifies."""
    from vllm.platforms import current_platform

    return bool(current_platform.device_type == "cpu")


def _hide_text_settings(original: Callable[..., Any], config: Any) -> Any:
    """vLLM reads two of them, and only in their old form."""
    return None if _is_on_cpu() else original(config)


def _adopt_settings(original: Callable[..., Any], config: Any, *args: Any, **kwargs: Any) -> None:
    """The core's reading of the files takes the place of vLLM's. The user's flags outrank both."""
    given = {name: getattr(config.pooler_config, name, None) for name in ("seq_pooling_type", "use_activation")}
    original(config, *args, **kwargs)
    if config.runner_type != "pooling" or not _is_on_cpu():
        return
    source = Source(config.model, config.revision, token=config.hf_token)
    if pooling := read_pooling(source.folder(weights=False)):
        stored = {"seq_pooling_type": _SEQUENCE_POOLING[pooling.mode], "use_activation": pooling.normalize}
        for name, value in stored.items():
            if given[name] is None:
                setattr(config.pooler_config, name, value)
    max_length = source.text_settings().max_length
    if max_length and (config.original_max_model_len or 0) <= 0:
        config.max_model_len = min(config.max_model_len, max_length)


def _render(original: Callable[..., Any], processor: Any, render_params: Any) -> Any:
    """Wraps the tokenizing of one input, for `LLM` and for every route."""
    if not (served := _Served.of(processor)):
        return original(processor, render_params)
    # vLLM has no mask for padding, so the model would take it for text.
    tokenizing = dataclasses.replace(render_params["tok_params"], pad_prompt_tokens=None)
    render_params = {**render_params, "tok_params": tokenizing}
    if "conversations" in render_params and served.settings.changes_chats:
        raise VLLMValidationError(NO_CHATS)
    given = render_params.get("prompts")
    is_text = isinstance(given, dict) and isinstance(given.get("prompt"), str) and "prompt_token_ids" not in given
    prompt = render_params.get(_CHOSEN_PROMPT)
    if is_text and (served.settings.changes_text or prompt):
        given = tokenizing.apply_pre_tokenization(processor.renderer.tokenizer, dict(given))
        text = given.pop("prompt")
        render_params["prompts"] = given | served.tokenize([text], tokenizing.get_encode_kwargs(), prompt=prompt)
    return original(processor, render_params)


def _render_pair(
    original: Callable[..., Any],
    processor: Any,
    data_1: Any,
    data_2: Any,
    encode_kwargs: Mapping[str, Any],
    chat_template: str | None = None,
    max_tokens_per_query: int = 0,
    max_tokens_per_doc: int = 0,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Wraps the tokenizing of a query and a document. With a template of the user's own, that is left to vLLM."""
    from vllm.entrypoints.pooling.scoring.utils import truncate_text_to_tokens

    limits = (max_tokens_per_query, max_tokens_per_doc)
    served = _Served.of(processor)
    if served and chat_template_kwargs and chat_template is None and not served.settings.template:
        raise VLLMValidationError(
            "ATOM has no template to put an instruction or chat_template_kwargs in for this classifier. "
            "Put the instruction in the query."
        )
    if not served or not served.settings.changes_text or chat_template is not None:
        return original(
            processor, data_1, data_2, encode_kwargs, chat_template, *limits, chat_template_kwargs, *args, **kwargs
        )
    if not (isinstance(data_1, str) and isinstance(data_2, str)):
        raise VLLMValidationError(NO_CHATS)
    texts = [
        truncate_text_to_tokens(text, processor.tokenizer, limit) if limit > 0 else text
        for text, limit in zip((data_1, data_2), limits, strict=True)
    ]
    return "".join(texts), served.tokenize(texts, encode_kwargs, template_options=chat_template_kwargs)


def _choose_prompt(original: Callable[..., Any], processor: Any, ctx: Any) -> Any:
    """/v2/embed's input_type names a prompt. vLLM would put it in any chat template that the tokenizer has."""
    request = ctx.request
    served = _Served.of(processor)
    is_texts = request.texts and request.images is None and request.inputs is None
    if not (served and is_texts and request.input_type in served.settings.prompts):
        return original(processor, ctx)
    truncation = processor._resolve_cohere_truncation(request)
    inputs = processor._get_request_factory_cohere_text_completion(ctx, request.texts, *truncation)
    return [{**one, _CHOSEN_PROMPT: served.settings.prompts[request.input_type]} for one in inputs]


def _compare(original: Callable[..., Any], processor: Any, outputs: list[Any], n_queries: int) -> Any:
    """vLLM scores two embeddings by their cosine, whatever the model was trained for."""
    scored = original(processor, outputs, n_queries)
    if served := _Served.of(processor):
        for index, (result, document) in enumerate(zip(scored, outputs[n_queries:], strict=True)):
            query = outputs[index if n_queries > 1 else 0]
            if isinstance(result.outputs, Tensor):  # or else it is an error
                result.outputs = served.pooling.compare(query.outputs.data.float(), document.outputs.data.float())
    return scored


def _drop_padding(original: Callable[..., Any], processor: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the making of an engine's request."""
    request = original(processor, *args, **kwargs)
    if request.pooling_params is not None and request.prompt_token_ids and (served := _Served.of(processor)):
        request.prompt_token_ids = request.prompt_token_ids[: served.pooling.unpadded_length(request.prompt_token_ids)]
    return request


def _check_task(original: Callable[..., Any], llm: Any, *args: Any, pooling_task: Any = None, **kwargs: Any) -> Any:
    """vLLM's own error advises --convert, which ATOM refuses."""
    tasks = llm.supported_tasks
    is_pooling = llm.runner_type == "pooling" and checkpoint.is_served(llm.llm_engine.vllm_config)
    if is_pooling and pooling_task in _TASKS and pooling_task not in tasks:
        served = "classify" if "classify" in tasks else "embed"
        raise ValueError(f"ATOM cannot do the task {pooling_task} with this checkpoint. Call LLM.{served}.")
    return original(llm, *args, pooling_task=pooling_task, **kwargs)


_FORMATS_TEXTS = "gives a text the prompt, the template and the case that its checkpoint asks for"
PATCHES: tuple[Patch, ...] = (
    Patch("vllm.config.model:ModelConfig._get_encoder_config", _hide_text_settings, _FORMATS_TEXTS),
    Patch("vllm.config.model:ModelConfig.__post_init__", _adopt_settings, "pools as the checkpoint's files say"),
    Patch(f"{_POOLING}.base.io_processor:PoolingIOProcessor.render", _render, _FORMATS_TEXTS),
    Patch(f"{_SCORING}:CrossEncoderIOProcessor.render", _render, "keeps padding out of a pair of texts"),
    Patch(f"{_SCORING}:CrossEncoderIOProcessor.get_score_prompt", _render_pair, _FORMATS_TEXTS),
    Patch(
        f"{_POOLING}.embed.io_processor:EmbedIOProcessor._get_request_factory_cohere_online",
        _choose_prompt,
        "gives a text the prompt that its request names",
    ),
    Patch(f"{_SCORING}:BiEncoderIOProcessor._post_process", _compare, "scores by the checkpoint's own similarity"),
    Patch(
        "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
        _drop_padding,
        "makes a classifier read the last token that is not padding",
    ),
    Patch("vllm.entrypoints.llm:LLM.encode", _check_task, "names the call that a checkpoint serves", essential=False),
)
