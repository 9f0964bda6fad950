"""Gives a request to an embedder or a classifier what its checkpoint asks for. ATOM serves those only on a CPU."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor
from vllm.entrypoints.pooling.scoring.io_processor import BiEncoderIOProcessor, CrossEncoderIOProcessor
from vllm.entrypoints.pooling.scoring.utils import truncate_text_to_tokens
from vllm.exceptions import VLLMValidationError
from vllm.renderers.base import BaseRenderer

from atom_core.checkpoint.sentence_transformers.pooling import Pooling, read_pooling
from atom_core.checkpoint.sentence_transformers.text_settings import TextSettings
from atom_core.hosting.source import Source
from atom_core.hosting.texts import NO_CHATS, TextEncoder
from atom_core.settings import Settings
from atom_vllm.translation import checkpoint

# Beside the text of one input: the prompt that its request has chosen.
_CHOSEN_PROMPT = "atom_prompt"
# In place of the name of the parameter that truncates: the request has asked for an error instead.
_NEVER_CUT = "truncate=NONE"


def _adjusted(tok_params: Any, truncates: bool) -> Any:
    """With no padding, which the model would take for text, and with ATOM_TRUNCATE as the default of a request."""
    cut = tok_params.truncate_prompt_tokens
    if cut is None and truncates and tok_params.truncate_prompt_tokens_param != _NEVER_CUT:
        cut = -1
    if tok_params.pad_prompt_tokens is None and cut == tok_params.truncate_prompt_tokens:
        return tok_params
    return dataclasses.replace(tok_params, pad_prompt_tokens=None, truncate_prompt_tokens=cut)


@contextlib.contextmanager
def _advising_to_truncate() -> Iterator[None]:
    try:
        yield
    except VLLMValidationError as error:
        if error.parameter not in ("input_text", "input_tokens") or Settings.from_environment().truncate:
            raise
        message = f"{error.args[0]} To have long inputs cut, start the server with ATOM_TRUNCATE=1."
        raise VLLMValidationError(message, parameter=error.parameter, value=error.value) from error


class Renderer(BaseRenderer):
    """Goes in front of any of vLLM's renderers, through which `LLM` and every route tokenize an input to pool."""

    @functools.cached_property
    def pooling(self) -> Pooling:
        return checkpoint.source_of(self.model_config, self.config.load_config).pooling(checkpoint.planned(self.config))

    @functools.cached_property
    def settings(self) -> TextSettings:
        return checkpoint.source_of(self.model_config, self.config.load_config).text_settings()

    @functools.cached_property
    def truncates(self) -> bool:
        return Settings.from_environment().truncate

    @functools.cached_property
    def _text_encoder(self) -> TextEncoder:
        config = self.model_config
        return TextEncoder(
            self.settings,
            config.tokenizer,
            revision=config.tokenizer_revision,
            trust_remote_code=config.trust_remote_code,
            token=config.hf_token,
        )

    def encode_texts(self, texts: Sequence[str], encode_kwargs: Mapping[str, Any], **options: Any) -> dict[str, Any]:
        """A prompt of tokens. `encode_kwargs` are those that vLLM would give its tokenizer."""
        try:
            token_ids, token_types = self._text_encoder.encode(
                texts,
                max_length=encode_kwargs["max_length"] if encode_kwargs["truncation"] else None,
                add_special_tokens=encode_kwargs["add_special_tokens"],
                **options,
            )
        except ValueError as error:
            raise VLLMValidationError(str(error)) from error
        return {"prompt_token_ids": token_ids} | ({"token_type_ids": token_types} if token_types else {})

    def render_cmpl(self, prompts: Sequence[Any], tok_params: Any = None, **options: Any) -> Any:
        if self.model_config.runner_type != "pooling":
            return super().render_cmpl(prompts, tok_params, **options)
        tok_params = _adjusted(tok_params or self.default_cmpl_tok_params, self.truncates)
        with _advising_to_truncate():
            prompts = [self._formatted(given, tok_params) for given in prompts]
            return super().render_cmpl(prompts, tok_params, **options)

    def render_chat(self, conversations: Any, chat_params: Any, tok_params: Any = None, **options: Any) -> Any:
        if self.model_config.runner_type == "pooling" and tok_params is not None:  # only a warm-up has none
            if self.settings.changes_chats:
                raise VLLMValidationError(NO_CHATS)
            tok_params = _adjusted(tok_params, self.truncates)
        return super().render_chat(conversations, chat_params, tok_params, **options)

    def _formatted(self, given: Any, tok_params: Any) -> Any:
        is_text = isinstance(given, dict) and isinstance(given.get("prompt"), str) and "prompt_token_ids" not in given
        if not (is_text and (self.settings.changes_text or given.get(_CHOSEN_PROMPT))):
            return given
        given = tok_params.apply_pre_tokenization(self.tokenizer, dict(given))
        text = given.pop("prompt")
        prompt = given.pop(_CHOSEN_PROMPT, None)
        return given | self.encode_texts([text], tok_params.get_encode_kwargs(), prompt=prompt)


class CrossEncoder(CrossEncoderIOProcessor):
    """Tokenizes a query and a document. With a template of the user's own, that is left to vLLM."""

    relies_on = ("render", "get_score_prompt")

    def render(self, render_params: Any) -> Any:
        tok_params = _adjusted(render_params["tok_params"], self.renderer.truncates)
        with _advising_to_truncate():
            return super().render({**render_params, "tok_params": tok_params})

    def get_score_prompt(self, data_1: Any, data_2: Any, encode_kwargs: Mapping[str, Any], **options: Any) -> Any:
        has_own_template = options["chat_template"] is not None
        template_options = options["chat_template_kwargs"]
        if template_options and not has_own_template and not self.renderer.settings.template:
            raise VLLMValidationError(
                "ATOM has no template to put an instruction or chat_template_kwargs in for this classifier. "
                "Put the instruction in the query."
            )
        if has_own_template or not self.renderer.settings.changes_text:
            return super().get_score_prompt(data_1, data_2, encode_kwargs, **options)
        if not (isinstance(data_1, str) and isinstance(data_2, str)):
            raise VLLMValidationError(NO_CHATS)
        limited = ((data_1, options["max_tokens_per_query"]), (data_2, options["max_tokens_per_doc"]))
        texts = [truncate_text_to_tokens(text, self.tokenizer, limit) if limit > 0 else text for text, limit in limited]
        return "".join(texts), self.renderer.encode_texts(texts, encode_kwargs, template_options=template_options)


class BiEncoder(BiEncoderIOProcessor):
    """vLLM scores two embeddings by their cosine, whatever the model was trained for."""

    relies_on = ("_post_process",)

    def _post_process(self, outputs: list[Any], n_queries: int) -> Any:
        scored = super()._post_process(outputs, n_queries)
        compare = self.renderer.pooling.compare
        for index, (result, document) in enumerate(zip(scored, outputs[n_queries:], strict=True)):
            query = outputs[index if n_queries > 1 else 0]
            if isinstance(result.outputs, Tensor):  # or else it is an error
                result.outputs = compare(query.outputs.data.float(), document.outputs.data.float())
        return scored


def adopt_settings(derive_length: Callable[..., int], config: Any, max_model_len: int | None) -> int:
    """The core's reading of the files takes the place of vLLM's, done by now. The user's flags outrank both."""
    config.encoder_config = None  # two of the settings for texts, which vLLM reads only in their old form
    length = derive_length(config, max_model_len)
    if config.runner_type != "pooling":
        return length
    source = Source(config.model, config.revision, token=config.hf_token)
    if pooling := read_pooling(source.folder(weights=False)):
        stored = {"seq_pooling_type": checkpoint.SEQUENCE_POOLING[pooling.mode], "use_activation": pooling.normalize}
        for name, value in stored.items():
            if config._pooler_config_sources.get(name) != "user":
                setattr(config.pooler_config, name, value)
    max_length = source.text_settings().max_length
    return min(length, max_length) if max_length and (max_model_len or 0) <= 0 else length


def adjust_cohere_inputs(original: Callable[..., Any], processor: Any, ctx: Any) -> Any:
    """The inputs of a request to /v2/embed, whose `truncate` outranks ATOM_TRUNCATE."""
    inputs = _with_prompt(original, processor, ctx)
    if ctx.request.truncate != "NONE":
        return inputs
    never_cut = functools.partial(dataclasses.replace, truncate_prompt_tokens_param=_NEVER_CUT)
    return [one | {"tok_params": never_cut(one["tok_params"])} for one in inputs]


def _with_prompt(original: Callable[..., Any], processor: Any, ctx: Any) -> Any:
    """/v2/embed's input_type names a prompt. vLLM would put it in any chat template that the tokenizer has."""
    request = ctx.request
    prompts = processor.renderer.settings.prompts
    is_texts = request.texts and request.images is None and request.inputs is None
    if not (is_texts and request.input_type in prompts):
        return original(processor, ctx)
    truncation = processor._resolve_cohere_truncation(request)
    inputs = processor._get_request_factory_cohere_text_completion(ctx, request.texts, *truncation)
    return [one | {"prompts": one["prompts"] | {_CHOSEN_PROMPT: prompts[request.input_type]}} for one in inputs]
