"""Extreme values for every field of vLLM's requests. A version ignores the fields that it lacks."""

import math

from tests.support.fuzzing import FLAGS, FLOATS, INTEGERS, TEXTS, TOKEN_LISTS, WRONG_TYPES
from tests.support.models import images

_MAPPINGS = ({}, {"a": 10**30}, {"a": "\ud800"}, {"a": math.nan}, {"a": [1, "b"]}, "text")
_SCHEMAS = (
    {},
    {"type": "nothing"},
    {"enum": []},
    {"$ref": "#"},
    {"type": "integer", "multipleOf": 3},
    {"const": 10**30},
)
_STRUCTURED = (
    {},
    *({"json": schema} for schema in (*_SCHEMAS, "{", "false")),
    *({"regex": pattern} for pattern in ("", "(", "a{3}", "[^\\s\\S]", "(?=a)b", "\ud800", "\0")),
    *({"choice": words} for words in ([], [""], ["a", "a"], ["\0"], ["\ud800"])),
    *({"grammar": grammar} for grammar in ("", "root ::= root", 'root ::= "a"', "start: /a/", "\0")),
    *({"structural_tag": tag} for tag in ("", "{}", "[]", '{"structures": [], "triggers": []}')),
    {"json_object": False},
    {"json_object": True, "whitespace_pattern": "(", "disable_any_whitespace": True},
    {"regex": "a", "_backend": "outlines"},
)
_REPETITIONS = (
    {},
    {"max_pattern_size": 1, "min_count": 2},
    {"max_pattern_size": 2**62, "min_count": 2},
    {"max_pattern_size": 10**30, "min_count": 10**30},
    {"max_pattern_size": -1},
)


def _each(names, values):
    return dict.fromkeys(names.split(), values)


# What SamplingParams and both routes have in common.
_SAMPLING = {
    **_each("max_tokens min_tokens top_k seed prompt_logprobs thinking_token_budget", (*INTEGERS, 1.5, "text")),
    **_each("stream_interval routed_experts_prompt_start", INTEGERS),
    **_each("temperature top_p min_p presence_penalty frequency_penalty repetition_penalty", (*FLOATS, "text")),
    **_each("ignore_eos include_stop_str_in_output watermarking", (*FLAGS, "text")),
    **_each("skip_special_tokens spaces_between_special_tokens", FLAGS),
    **_each("stop_token_ids allowed_token_ids logprob_token_ids", (*TOKEN_LISTS, [1.5], list(range(190)))),
    "n": (0, -1, 2, 5, 2**31, 10**30, None, 1.5),
    "stop": (*TEXTS, [], ["a"] * 500, [""], [1]),
    "bad_words": (*([text] for text in TEXTS), ["a"], ["ab" * 400], list(map(str, range(200))), [1]),
    "logit_bias": ({}, {"a": 1}, {-1: 1}, {2**63: 1}, *({3: bias} for bias in FLOATS)),
    "structured_outputs": _STRUCTURED,
    "repetition_detection": _REPETITIONS,
}

SAMPLING_PARAMS = {
    **_SAMPLING,
    **_each("logprobs prompt_logprob_start output_text_buffer_length", (*INTEGERS, 1.5)),
    **_each("flat_logprobs detokenize skip_clone skip_reading_prefix_cache", (*FLAGS, "text")),
    "output_kind": (0, 7, "text"),
    "prompt_logprob_token_ids": ([], [[1]] * 4, [[-1]] * 4, [[10**6]] * 4, [[1.5]] * 4, [[1], [], [2, 3], [4]]),
    "trace_decode_token_ids": TOKEN_LISTS,
    "extra_args": (*_MAPPINGS, {"kv_transfer_params": 1}, {"ec_transfer_params": "a"}, {1: object()}),
}

_HTTP = {
    **_SAMPLING,
    **_each("priority truncate_prompt_tokens", INTEGERS),
    **_each("stream echo use_beam_search add_special_tokens return_tokens_as_token_ids return_token_ids", FLAGS),
    **_each("return_weight_versions return_token_offsets return_mm_kwargs", FLAGS),
    **_each("model user request_id session_id cache_salt", (*TEXTS, 1)),
    **_each("kv_transfer_params ec_transfer_params", (*_MAPPINGS, {"do_remote_prefill": True})),
    "vllm_xargs": (*_MAPPINGS, {"kv_transfer_params": 1}, {"ec_transfer_params": "a"}),
    "length_penalty": FLOATS,
    "truncation_side": ("left", "right", "text"),
    "mm_payload": WRONG_TYPES,
    "stream_options": ({}, {"include_usage": True, "continuous_usage_stats": True}, "text"),
    "response_format": (
        *({"type": kind} for kind in ("text", "json_object", "json_schema", "structural_tag", "other")),
        *({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}} for schema in _SCHEMAS),
    ),
}

COMPLETION = {
    **_HTTP,
    "prompt": (*TEXTS, *TOKEN_LISTS, [[]], [[1], []], ["a", ""], [[1], [2]], [1, "a"], None, [5] * 255, [5] * 256),
    "logprobs": INTEGERS,
    "suffix": TEXTS,
    "prompt_embeds": ("", "AAAA", [], ["AAAA"]),
}


def _saying(*parts):
    return [{"role": "user", "content": list(parts)}]


def _image(url, **extra):
    return {"type": "image_url", "image_url": {"url": url}, **extra}


_TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
_PICTURES = [images.url(picture) for picture in (*images.PICTURES, images.picture(1, 1), images.picture(1, 300))]

CHAT = {
    **_HTTP,
    **_each("top_logprobs max_completion_tokens", INTEGERS),
    **_each("logprobs include_reasoning parallel_tool_calls add_generation_prompt continue_final_message", FLAGS),
    **_each("return_prompt_text return_assistant_tokens_mask", FLAGS),
    "messages": (
        [],
        [{}],
        [{"role": "other", "content": None}],
        [{"role": "assistant", "tool_calls": [{"id": "a", "type": "function", "function": {"name": "f"}}]}],
        *(_saying({"type": "text", "text": text}) for text in (*TEXTS, "<|image_pad|>", "<|video_pad|>")),
        *(_saying(_image(url)) for url in (*_PICTURES, images.CORRUPT, "data:,")),
        *(_saying(_image(url, uuid="same")) for url in _PICTURES[:2]),
        _saying({"type": "image_url", "image_url": None, "uuid": "unseen"}),
        _saying({"type": "text", "text": "<|vision_start|><|image_pad|><|vision_end|>"}, _image(_PICTURES[0])),
        _saying({"type": "video_url", "video_url": {"url": images.VIDEO}}),
        _saying({"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}),
        _saying({"type": "image_embeds", "image_embeds": "AAAA"}),
        _saying({"type": "prompt_embeds", "data": "AAAA"}),
    ),
    "tools": ([], [_TOOL], [{}], "text"),
    "tool_choice": ("none", "auto", "required", _TOOL, "text"),
    "reasoning_effort": ("none", "high", "text"),
    "documents": ([], [{}], [{"a": "\ud800"}]),
    "chat_template": ("", "{{", "a"),
    "chat_template_kwargs": (*_MAPPINGS, {"tokenize": True}, {"messages": 1}),
    "media_io_kwargs": ({}, {"image": {"image_mode": "L"}}, {"image": {"a": 1}}, "text"),
    "mm_processor_kwargs": (
        *_MAPPINGS,
        *({name: size} for name in ("patch_size", "merge_size", "temporal_patch_size") for size in (0, 1, 8)),
        *({"max_pixels": size} for size in (0, -1, 64)),
        {"do_resize": False},
        {"do_normalize": False, "do_rescale": False},
    ),
}
