"""Sends the core's probes through a new engine, on a release of vLLM that ATOM is not tested with."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from vllm import PoolingParams, SamplingParams
from vllm.multimodal.inputs import (
    MultiModalBatchedField,
    MultiModalFeatureSpec,
    MultiModalFieldElem,
    MultiModalKwargsItem,
    PlaceholderRange,
)
from vllm.v1.engine import EngineCoreRequest

from atom_core import registry
from atom_core.errors import RefusalError
from atom_core.hosting import host_check, releases
from atom_core.hosting.host_check import Answer, Probe
from atom_vllm.translation import checkpoint

_POOLING_MODES = {"CLS": "first", "MEAN": "mean", "LAST": "last"}


class _Piece(NamedTuple):
    """What one step gave one request."""

    output: Any
    logprobs: Any


def run(engine: Any) -> None:
    """Raises unless the engine answers as ATOM does alone. It leaves nothing behind in the prefix cache."""
    pools = engine.vllm_config.model_config.runner_type == "pooling"
    try:
        faults = _check_pooling(engine) if pools else _check_generation(engine)
        engine.reset_prefix_cache()
    except RefusalError:
        raise
    except Exception as error:
        raise releases.VLLM.failed_check(f"It raised {error!r}.") from error
    if fault := next(filter(None, faults), None):
        raise releases.VLLM.failed_check(fault)


def _check_generation(engine: Any) -> list[str | None]:
    model_config = engine.vllm_config.model_config
    probes = host_check.probes(model_config.get_vocab_size(), model_config.max_model_len)
    with _plain_logprobs(engine):
        outputs = _ask(engine, [(probe.prompt, _sampling_params(probe), None) for probe in probes])
    faults: list[str | None] = engine.collective_rpc("find_fault", args=(probes, list(map(_answer, outputs))))
    return faults


def _check_pooling(engine: Any) -> list[str | None]:
    model_config = engine.vllm_config.model_config
    inputs = host_check.pooled_inputs(model_config.get_vocab_size(), model_config.max_model_len)
    task = next(task for task in ("embed", "classify", "token_classify") if task in engine.get_supported_tasks())
    params = PoolingParams(task=task, use_activation=False)
    params.verify(model_config)
    params.step_tag_id = params.returned_token_ids = None  # so that every token's scores come back
    outputs = [
        pieces[-1].output.pooling_output.tolist() for pieces in _ask(engine, [(ids, None, params) for ids in inputs])
    ]
    mode = _POOLING_MODES[model_config.pooler_config.seq_pooling_type]
    faults: list[str | None] = engine.collective_rpc("find_pooled_fault", args=(inputs, outputs, mode))
    return faults


@contextlib.contextmanager
def _plain_logprobs(engine: Any) -> Iterator[None]:
    engine.collective_rpc("report_plain_logprobs", args=(True,))
    yield
    engine.collective_rpc("report_plain_logprobs", args=(False,))


def _sampling_params(probe: Probe) -> Any:
    return SamplingParams(
        max_tokens=host_check.NEW_TOKENS,
        ignore_eos=True,
        logprobs=0,
        prompt_logprobs=0,
        temperature=probe.temperature,
        seed=probe.seed,
        top_k=probe.top_k or 0,
        top_p=probe.top_p,
        min_p=probe.min_p,
        logit_bias=dict(probe.logit_bias) or None,
        frequency_penalty=probe.frequency_penalty,
        presence_penalty=probe.presence_penalty,
        repetition_penalty=probe.repetition_penalty,
    )


def _answer(pieces: Sequence[_Piece]) -> Answer:
    """In each row of logprobs, the first is that of the token itself."""
    tables = [piece.output.new_prompt_logprobs_tensors for piece in pieces] + [piece.logprobs for piece in pieces]
    return Answer(
        tokens=[token for piece in pieces for token in piece.output.new_token_ids],
        logprobs=[logprob for table in tables if table is not None for logprob in table.logprobs[:, 0].tolist()],
    )


def _ask(engine: Any, requests: Sequence[tuple[Sequence[int], Any, Any]]) -> list[list[_Piece]]:
    """The engine's outputs for each prompt, which comes with its sampling and its pooling parameters."""
    names = [f"atom-check-{index}" for index in range(len(requests))]
    for name, (prompt, sampling_params, pooling_params) in zip(names, requests, strict=True):
        request = EngineCoreRequest(
            request_id=name,
            prompt_token_ids=list(prompt),
            mm_features=_recording(engine.vllm_config),
            sampling_params=sampling_params,
            pooling_params=pooling_params,
            arrival_time=time.time(),
            lora_request=None,
            cache_salt=None,
            data_parallel_rank=None,
        )
        engine.scheduler.add_request(engine.preprocess_add_request(request)[0])
    pieces = defaultdict(list)
    for piece in _run_steps(engine, sum(len(prompt) + 2 * host_check.NEW_TOKENS for prompt, *_ in requests)):
        pieces[piece.output.request_id].append(piece)
    return [pieces[name] for name in names]


def _recording(vllm_config: Any) -> list[Any] | None:
    """What each probe brings to a model that takes audio."""
    window = checkpoint.audio_window(vllm_config)
    if window is None:
        return None
    key = registry.find(vllm_config.model_config.architectures).host_keys.audio_features
    features = MultiModalFieldElem(data=window.test_features(), field=MultiModalBatchedField())
    item = MultiModalKwargsItem({key: features})
    return [MultiModalFeatureSpec(item, "audio", "atom-check", PlaceholderRange(0, window.length))]


def _run_steps(engine: Any, most_steps: int) -> Iterator[_Piece]:
    """Steps until no request is left. The DP ranks of an MoE model must take every step together."""
    dp_group = getattr(engine, "dp_group", None)
    for _ in range(most_steps * engine.batch_queue_size):
        is_busy = engine.scheduler.has_unfinished_requests() or engine.scheduler.has_finished_requests()
        is_busy = is_busy or bool(engine.batch_queue)
        if dp_group is not None:
            is_busy = engine.vllm_config.parallel_config.has_unfinished_dp(dp_group, is_busy)
        if not is_busy:
            return
        by_client, executed = engine.step_fn()
        engine.post_step(executed)
        if dp_group is not None and not executed:
            engine.execute_dummy_batch()
        for outputs in (by_client or {}).values():
            packed = outputs.packed_logprobs
            for index, output in enumerate(outputs.outputs):
                yield _Piece(output, packed and packed.slice_request(index))
    raise TimeoutError("its requests do not end")
