"""Extreme values for every field of SGLang's requests, in any supported version."""

import json
import math

from tests.support.fuzzing import FLAGS, FLOATS, INTEGERS, TEXTS, TOKEN_LISTS, WRONG_TYPES, Route
from tests.support.models import images

SESSION = "odd"
"""The test opens it."""
IMAGE = images.url(images.PICTURES[0])
_INTEGERS = (*INTEGERS, 2, 5, None, [], [1], [1, 2], *WRONG_TYPES)
_FLOATS = (*FLOATS, None, *WRONG_TYPES)
_FLAGS = (*FLAGS, [True], [], "text")
_TEXTS = (*TEXTS, None, ["a"], ["a", "b"], [], 1.5)
_OBJECTS = ({}, {"a": 1}, {"a": "b"}, {"a": {"b": {}}}, {"a": "\ud800"}, None, [], "text")
_TOKENS = (*TOKEN_LISTS, [None], [[3]], [[3], []], [[3], [4, 5]], [True], None, *WRONG_TYPES)
_PROMPTS = (*TEXTS, [], [""], ["Hello", ""], ["a", "b"], "word " * 300, None)
_MEDIA = (IMAGE, [IMAGE], images.CORRUPT, [], [[]], {"format": "precomputed_embedding", "feature": [1]})
_DEEP_SCHEMA = '{"type": "array", "items": ' * 600 + "{}" + "}" * 600
_SCHEMAS = (*TEXTS, "{}", "false", "[]", '{"enum": []}', '{"$ref": "#"}', '{"type": "integer"}', _DEEP_SCHEMA, 1.5)
_PATTERNS = (*TEXTS, "(", "a{2}", "(?<=a+)b", "a{99999999999}", "[^\\s\\S]", "(" * 5000 + ")" * 5000, "a|", 1.5)
_GRAMMARS = (*TEXTS, "root ::= root", 'root ::= "a"', 'root ::= ""', "root ::= " + "(" * 5000 + ")" * 5000, 1.5)
_BIASES = (
    *({"3": value} for value in (*FLOATS, -1e30, 1e30, None, "text")),
    *({key: 1} for key in ("-1", "1000000", "a", "", "3.0")),
    *WRONG_TYPES,
)
_SESSIONS = (
    {"id": "unknown"},
    {"id": SESSION},
    {"id": SESSION, "replace": True},
    {"id": SESSION, "rid": "unknown"},
    {"id": SESSION, "offset": -(10**30)},
    {"id": SESSION, "offset": "text", "drop_previous_output": 2},
    {"id": []},
    *_OBJECTS,
)


def _each(values, names):
    return dict.fromkeys(names.split(), values)


# As all three routes name them.
_SAMPLING = {
    **_each(_FLOATS, "temperature top_p min_p frequency_penalty presence_penalty repetition_penalty"),
    **_each(_INTEGERS, "top_k n"),
    **_each(_FLAGS, "ignore_eos no_stop_trim skip_special_tokens"),
    **_each(_OBJECTS, "custom_params watermark"),
    "stop": (*_TEXTS, [""], [None], ["a"] * 100),
    "stop_regex": (*_PATTERNS, [""], [None]),
    "stop_token_ids": _TOKENS,
    "logit_bias": _BIASES,
    "regex": _PATTERNS,
    "ebnf": _GRAMMARS,
}
_NATIVE_SAMPLING = {
    **_SAMPLING,
    **_each(_INTEGERS, "max_new_tokens min_new_tokens sampling_seed beam_width stream_interval"),
    **_each(_INTEGERS, "stop_str_max_len stop_regex_max_len"),
    **_each(_FLAGS, "spaces_between_special_tokens is_normalized ebnf_full_assistant"),
    **_each(_TEXTS, "stop_strs stop_regex_strs"),
    "json_schema": _SCHEMAS,
    "structural_tag": (*_SCHEMAS, json.dumps({"structures": [], "triggers": [""]})),
}
_EVERYWHERE = {
    **_each(_TEXTS, "session_id extra_key cache_salt lora_path custom_logit_processor"),
    **_each(_INTEGERS, "priority routed_dp_rank data_parallel_rank disagg_prefill_dp_rank"),
    **_each(_INTEGERS, "routed_experts_start_len bootstrap_room"),
    **_each(_FLAGS, "stream return_routed_experts"),
    **_each(_OBJECTS, "images_config mm_processor_kwargs"),
    "rid": (*_TEXTS, "a", "HEALTH_CHECK"),
    "return_hidden_states": (*_FLAGS, "last"),
    "session_params": _SESSIONS,
    # These name an address, so they get only values that point nowhere.
    "bootstrap_host": ("", [], [None], 1.5),
    "bootstrap_port": (-1, 2**31, []),
}
_MEDIA_OPTIONS = {
    **_each(_INTEGERS, "max_dynamic_patch min_dynamic_patch"),
    "use_audio_in_video": _FLAGS,
    "video_config": _OBJECTS,
}
_OUTPUT_OPTIONS = {
    **_each(_FLAGS, "return_prompt_token_ids return_sampling_mask return_flat_raw_output_top_logprobs"),
    **_each(_FLAGS, "return_flat_raw_top_logprobs_b64 return_flat_raw_sampling_mask return_flat_raw_sampling_mask_b64"),
    "sampling_logprobs_mode": ("support", "text", None),
}
_OPENAI = {
    **_SAMPLING,
    **_EVERYWHERE,
    **_each(_INTEGERS, "max_tokens min_tokens seed"),
    **_each(_FLAGS, "return_cached_tokens_details return_spec_tokens_details return_token_ids"),
    "model": (*TEXTS, "model:adapter"),
    "user": _TEXTS,
    "stream_options": (*_OBJECTS, {"include_usage": True, "continuous_usage_stats": True}),
    "response_format": (
        *({"type": kind} for kind in ("text", "json_object", "json_schema", "structural_tag")),
        {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "nothing"}}},
        {"type": "structural_tag", "structures": [], "triggers": []},
        *_OBJECTS,
    ),
}

GENERATE = Route(
    "/generate",
    {"text": "One two three", "return_logprob": True, "sampling_params": {"max_new_tokens": 3}},
    {
        **{f"sampling_params.{name}": values for name, values in _NATIVE_SAMPLING.items()},
        **_EVERYWHERE,
        **_MEDIA_OPTIONS,
        **_OUTPUT_OPTIONS,
        **_each(_MEDIA, "image_data video_data audio_data"),
        **_each(_TOKENS, "input_ids token_ids_logprob token_ids_logprob_rows decision_layout"),
        **_each(_TOKENS, "multi_item_delimiter_indices token_indices_to_pool"),
        **_each(_INTEGERS, "logprob_start_len top_logprobs_num max_thinking_tokens bidir_prefix_len decode_tp_size"),
        **_each(_INTEGERS, "image_max_dynamic_patch video_max_dynamic_patch"),
        **_each(_FLAGS, "return_logprob return_text_in_logprobs return_flat_raw_top_logprobs return_indexer_topk"),
        **_each(_FLAGS, "log_metrics background require_reasoning no_logs return_bytes return_entropy"),
        **_each(_TEXTS, "lora_id bootstrap_pair_key routing_key conversation_id modalities"),
        **_each(_TEXTS, "mm_hashes mm_content_hashes mm_routing_labels"),
        **_each(_OBJECTS, "watermark positional_embed_overrides custom_labels external_trace_header kv_hints"),
        **_each(_OBJECTS, "num_items_assigned encoder_handoff"),
        "text": _PROMPTS,
        "input_embeds": ([[0.0]], [[math.nan] * 72], [], [[]]),
        "sampling_params": (*_OBJECTS, [{}], [{}, {}], [None]),
        "received_time": _FLOATS,
        "need_wait_for_mm_inputs": _FLAGS,
        "http_worker_ipc": ("", 1.5),
        "encoder_urls": ([], [""]),
    },
)
# Token ids count only when there is no text, and a batch takes other paths than one prompt.
GENERATE_BATCH = Route(
    "/generate",
    {"input_ids": [[3, 4, 5], [6]], "sampling_params": {"max_new_tokens": 2}, "return_logprob": True},
    {
        name: GENERATE.fields[name]
        for name in (
            *("input_ids", "rid", "logprob_start_len", "top_logprobs_num", "token_ids_logprob", "return_logprob"),
            *("sampling_params", "sampling_params.n", "sampling_params.max_new_tokens", "session_params", "stream"),
        )
    },
)
COMPLETIONS = Route(
    "/v1/completions",
    {"model": "tiny", "prompt": "One two three", "max_tokens": 3, "logprobs": 2},
    {
        **_OPENAI,
        **_each(_INTEGERS, "best_of logprobs"),
        "prompt": (*_PROMPTS, *_TOKENS),
        "echo": _FLAGS,
        "suffix": _TEXTS,
        "json_schema": _SCHEMAS,
        "custom_labels": _OBJECTS,
    },
)
_TOOL = {"type": "function", "function": {"name": "a", "parameters": {"type": "object"}}}
CHAT = Route(
    "/v1/chat/completions",
    {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "logprobs": True},
    {
        **_OPENAI,
        **_MEDIA_OPTIONS,
        **_OUTPUT_OPTIONS,
        **_each(_INTEGERS, "max_completion_tokens top_logprobs"),
        **_each(_FLAGS, "logprobs parallel_tool_calls continue_final_message separate_reasoning stream_reasoning"),
        **_each(_FLAGS, "return_meta_info return_input_ids_in_sglext return_output_ids_in_sglext"),
        **_each(_OBJECTS, "thinking chat_template_kwargs doc_split_options"),
        **_each((*_TEXTS, "none", "high"), "reasoning_effort task"),
        "messages": (
            *([{"role": "user", "content": content}] for content in (*TEXTS, None, [])),
            [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": IMAGE}}]}],
            [{"role": "assistant", "content": ""}],
            [{"role": "tool", "content": "a"}],
            [],
        ),
        "input_ids": _TOKENS,
        "tools": ([], [_TOOL], [_TOOL, _TOOL], [{}]),
        "tool_choice": ("required", "none", _TOOL, "text"),
    },
)
SCORE = Route(
    "/v1/score",
    {"model": "tiny", "query": "One", "items": ["two", "three"], "label_token_ids": [3, 4]},
    {"query": (*_PROMPTS, *_TOKENS), "items": (*_PROMPTS, *_TOKENS), "label_token_ids": _TOKENS},
)
RESPONSES = Route(
    "/v1/responses",
    {"model": "tiny", "input": "Hi", "max_output_tokens": 3},
    {
        **_each(_FLOATS, "temperature top_p repetition_penalty"),
        **_each(_INTEGERS, "top_k priority top_logprobs"),
        **_each(_TEXTS, "instructions request_id previous_response_id stop"),
        "input": (*_PROMPTS, [{}]),
        "stream": _FLAGS,
    },
)
MESSAGES = Route(
    "/v1/messages",
    {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3},
    {
        **_each(_FLOATS, "temperature top_p"),
        **_each(_INTEGERS, "top_k max_tokens"),
        **_each(_TEXTS, "system stop_sequences"),
        "messages": CHAT.fields["messages"],
    },
)
OLLAMA = Route(
    "/api/generate",
    {"model": "tiny", "prompt": "Hi", "stream": False, "options": {"num_predict": 3}},
    {"prompt": _PROMPTS, "options.temperature": _FLOATS, **_each(_INTEGERS, "options.top_k options.seed")},
)
TOKENIZE = Route("/v1/tokenize", {"model": "tiny", "prompt": "Hi"}, {"prompt": _PROMPTS})
DETOKENIZE = Route("/v1/detokenize", {"model": "tiny", "tokens": [3]}, {"tokens": _TOKENS})
ROUTES = (GENERATE, GENERATE_BATCH, COMPLETIONS, CHAT, SCORE, RESPONSES, MESSAGES, OLLAMA, TOKENIZE, DETOKENIZE)
