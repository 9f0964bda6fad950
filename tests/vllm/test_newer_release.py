"""On a release that ATOM is not tested with, it checks the host at start, and then warns once or refuses."""

import sys
from pathlib import Path

import pytest
import torch

from atom_core.errors import IncompatibleHostError
from atom_core.hosting import releases
from atom_vllm.log import logger
from tests.support import servers
from tests.support.models import checkpoints, pooling, reference
from tests.support.processes import with_newer_release
from tests.support.vllm.engines import SERVER_FLAGS, engine, generate, tokens_of

IDS = checkpoints.prompt(20)
WARNING = "vLLM 9.0.0 is newer than"
_RUNNER = "vllm.v1.worker.gpu"


@pytest.fixture
def warnings(monkeypatch):
    """Raises vLLM's number, and collects what ATOM warns of."""
    monkeypatch.setattr(releases, "version", lambda _: "9.0.0")
    messages = []
    monkeypatch.setattr(logger, "warning", lambda message, *values: messages.append(message % values))
    return messages


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"logprobs_mode": "processed_logits"}),
        ("qwen3-next", {"dtype": "bfloat16", "speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
        pytest.param("deepseek-v3", {"dtype": "bfloat16", "max_num_seqs": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3-moe", {"pipeline_parallel_size": 2}, marks=pytest.mark.slow),
        pytest.param("qwen3-moe", {"tensor_parallel_size": 2, "dtype": "bfloat16"}, marks=pytest.mark.slow),
        pytest.param("deepseek-v3", {"prefill_context_parallel_size": 2}, marks=pytest.mark.slow),
    ],
)
def test_it_serves_with_one_warning(tiny, warnings, name, options):
    with engine(tiny(name), skip_tokenizer_init=True, **options) as llm:
        (tokens,) = tokens_of(generate(llm, [IDS], temperature=0, max_tokens=8))
    (warning,) = warnings
    assert WARNING in warning
    if "dtype" not in options:
        assert [tokens] == reference.greedy(tiny(name), [IDS], 8)


def a_later_position(original, idx_mapping, query_start_loc, num_computed_tokens, pos, seq_lens):
    original(idx_mapping, query_start_loc, num_computed_tokens, pos, seq_lens)
    pos[pos >= 64] += 1


def a_warmer_draw(original, logits, expanded_idx_mapping, temperature):
    original(logits, expanded_idx_mapping, temperature * 1.15)


def a_milder_penalty(original, logits, mapping, token_ids, local_pos, repetition, frequency, *others):
    original(logits, mapping, token_ids, local_pos, repetition, frequency * 0.85, *others)


def an_earlier_target(original, *arguments):
    return original(*arguments).roll(1)


def no_count_of_tokens(original, num_sampled, *others, single_token=False):
    """What ignoring `single_token` does, where the uninitialized memory holds zeros."""
    return original(torch.zeros_like(num_sampled), *others)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float32", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("target", "fault", "finding"),
    [
        ("model_runner:prepare_pos_seq_lens", a_later_position, "logprobs are off"),
        ("sample.states:apply_temperature", a_warmer_draw, "it chose token"),
        ("sample.penalties:apply_penalties", a_milder_penalty, "frequency and presence penalties"),
        ("sample.prompt_logprob:get_prompt_logprobs_token_ids", an_earlier_target, "logprobs are off"),
        ("sample.sampler:get_num_sampled_and_rejected", no_count_of_tokens, "It raised"),
    ],
)
def test_a_replaced_function_that_is_subtly_wrong_stops_the_start(
    tiny, warnings, monkeypatch, target, fault, finding, dtype
):
    from vllm.distributed import cleanup_dist_env_and_memory

    import atom_vllm.worker  # noqa: F401

    module, name = f"{_RUNNER}.{target}".split(":")
    original = getattr(sys.modules[module], name)
    monkeypatch.setattr(sys.modules[module], name, lambda *args, **kwargs: fault(original, *args, **kwargs))
    refused = pytest.raises(IncompatibleHostError, match=rf"vLLM 9\.0\.0 failed the check at start.*{finding}")
    with refused, engine(tiny("llama"), skip_tokenizer_init=True, dtype=dtype):
        pass
    cleanup_dist_env_and_memory()
    assert not warnings


def test_a_refusal_in_the_engines_process_is_the_last_line_of_vllm_serve(tiny, tmp_path):
    newer = with_newer_release("vllm", tmp_path / "site")
    (tmp_path / "site/sitecustomize.py").write_text(
        "from atom_vllm.runner_ops import logprobs\n"
        "def rolled(num_tokens, query_start_loc, idx_mapping, num_computed_tokens, all_token_ids):\n"
        "    return right(num_tokens, query_start_loc, idx_mapping, num_computed_tokens, all_token_ids).roll(1)\n"
        "right = logprobs.next_prompt_tokens\n"
        "logprobs.next_prompt_tokens = rolled\n"
    )
    command = [Path(sys.executable).with_name("vllm"), "serve", tiny("llama"), *SERVER_FLAGS]
    command += ["--host", "127.0.0.1", "--port", servers.free_port()]
    with servers.process(command, tmp_path / "log", **newer) as server:
        assert server.wait(timeout=400) == 1
    log = (tmp_path / "log").read_text()
    assert "vLLM 9.0.0 failed the check at start. Its logprobs are off" in log.splitlines()[-1]
    assert "Traceback" not in log


@pytest.mark.parametrize("name", ["bert", pytest.param("bert-classifier", marks=pytest.mark.slow)])
def test_a_model_that_pools_is_checked_too(tmp_path, warnings, monkeypatch, name):
    from vllm.distributed import cleanup_dist_env_and_memory

    from atom_vllm.translation.pooling import PoolingState

    folder = pooling.save(name, tmp_path)
    with engine(folder, max_model_len=32):
        assert len(warnings) == 1

    def with_second_types(state, *arguments):
        inputs = prepare(state, *arguments)
        return inputs | {"token_type_ids": torch.ones(arguments[0].num_tokens_after_padding, dtype=torch.int32)}

    prepare = PoolingState.prepare_inputs
    monkeypatch.setattr(PoolingState, "prepare_inputs", with_second_types)
    refused = pytest.raises(IncompatibleHostError, match="Its results are off")
    with refused, engine(folder, max_model_len=32):
        pass
    cleanup_dist_env_and_memory()
