"""The check at start on a release of SGLang that is newer than the tested one.

The front process sends the core's probes as ordinary requests. Every scheduler then compares the answers with its own.
"""

import asyncio
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import Any

from sglang.srt.managers.io_struct import EmbeddingReqInput, GenerateReqInput, RpcReqInput, RpcReqOutput
from sglang.srt.runtime_context import get_schedule

from atom_core.hosting import host_check, releases
from atom_core.hosting.host_check import Answer, Probe
from atom_sglang.log import logger

_METHOD = "atom_compare"


def run(manager: Any) -> None:
    """In the front process, before it serves. Raises if SGLang's answers are not ATOM's."""
    # The caller's thread may be running an event loop already.
    with ThreadPoolExecutor(1) as thread:
        try:
            fault = thread.submit(asyncio.run, _find_fault(manager)).result()
        except Exception as error:
            fault = f"The check ended with {error!r}."
    # The manager's tasks have ended with that loop. It makes new ones on the loop of its next request.
    manager.event_loop = None
    manager.asyncio_tasks.clear()
    if fault:
        raise releases.SGLANG.failed_check(fault)
    releases.SGLANG.warn_of_newer(logger)


def compare(original: Any, scheduler: Any, recv_req: Any) -> Any:
    """Wraps a scheduler's handling of remote calls, which reach all ranks at once."""
    if recv_req.method != _METHOD:
        return original(scheduler, recv_req)
    runner = scheduler.tp_worker.model_runner
    asked, answers = json.loads(recv_req.parameters["results"])
    core = runner.model.core
    if pooling := runner.model_config.atom_pooling:
        fault = host_check.find_pooled_fault(core, asked, answers, pooling)
    else:
        scheduler.tp_worker.atom_steps.start_loop(is_checking=False)
        probes = [_probe(fields) for fields in asked]
        fault = host_check.find_fault(core, probes, [Answer(**fields) for fields in answers], penalizes_prompt=False)
    return RpcReqOutput(success=fault is None, message=fault or "")


def _probe(fields: dict[str, Any]) -> Probe:
    """JSON has made the tokens of its bias text."""
    probe = Probe(**fields)
    return replace(probe, logit_bias={int(token): bias for token, bias in probe.logit_bias.items()})


async def _find_fault(manager: Any) -> str | None:
    results = await (_generate if manager.model_config.is_generation else _pool)(manager)
    verdict = await manager.collective_rpc(RpcReqInput(method=_METHOD, parameters={"results": json.dumps(results)}))
    return None if verdict.success else str(verdict.message)


async def _generate(manager: Any) -> tuple[list[Any], list[Any]]:
    probes = host_check.probes(manager.model_config.vocab_size, manager.max_req_input_len)
    outputs = await _send(manager, list(map(_request, probes)))
    return list(map(asdict, probes)), [asdict(_answer(output)) for output in outputs]


async def _pool(manager: Any) -> tuple[list[Any], list[Any]]:
    inputs = host_check.pooled_inputs(manager.model_config.vocab_size, manager.model_config.atom_longest_input)
    outputs = await _send(manager, [EmbeddingReqInput(input_ids=list(ids), log_metrics=False) for ids in inputs])
    vectors = (output["embedding"] for output in outputs)
    return inputs, [vector if isinstance(vector, list) else [vector] for vector in vectors]


async def _send(manager: Any, requests: Sequence[Any]) -> list[Any]:
    places = asyncio.Semaphore(get_schedule().max_queued_requests or len(requests))

    async def send(request: Any) -> Any:
        async with places:
            (output,) = [output async for output in manager.generate_request(request, None)]
        return output

    return await asyncio.gather(*map(send, requests))


def _request(probe: Probe) -> Any:
    sampling = {
        "max_new_tokens": host_check.NEW_TOKENS,
        "ignore_eos": True,
        "temperature": probe.temperature,
        "sampling_seed": probe.seed,
        "top_k": probe.top_k or -1,
        "top_p": probe.top_p,
        "min_p": probe.min_p,
        "logit_bias": dict(probe.logit_bias) or None,
        "frequency_penalty": probe.frequency_penalty,
        "presence_penalty": probe.presence_penalty,
        "repetition_penalty": probe.repetition_penalty,
        # In case --preferred-sampling-params has them.
        **dict.fromkeys(("stop", "stop_regex", "json_schema", "regex", "ebnf")),
    }
    return GenerateReqInput(
        input_ids=list(probe.prompt),
        sampling_params=sampling,
        return_logprob=True,
        logprob_start_len=0,
        log_metrics=False,
    )


def _answer(output: dict[str, Any]) -> Answer:
    entries = [*output["meta_info"]["input_token_logprobs"][1:], *output["meta_info"]["output_token_logprobs"]]
    return Answer(list(output["output_ids"]), [entry[0] for entry in entries])
