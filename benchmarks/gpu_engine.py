"""One vLLM engine of the GPU report. It says which model it has, and then measures once for each line that it gets."""

import random
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from atom_core.kernels.interface import Kernels
from benchmarks.processes import answerer


class Job(NamedTuple):
    """Requests that arrive together."""

    num_requests: int
    prompt_tokens: int
    new_tokens: int


JOBS = {
    "Prefill of 256": Job(1, 256, 1),
    "Prefill of 4,096": Job(1, 4096, 1),
    "A prompt of 1,024 and 32 steps": Job(1, 1024, 33),
    "64 prompts of 64 and 32 steps": Job(64, 64, 33),
    "64 prompts of 1,024 and 64 steps": Job(64, 1024, 65),
}
_ROUNDS = 3
_SCORED_TOKENS = 200


def _wall_seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _gpu_seconds(action: Callable[[], object]) -> float:
    """The sum over its kernels, which a slow CPU does not lengthen."""
    if not torch.cuda.is_available():
        return torch.nan
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        action()
        torch.cuda.synchronize()
    return float(sum(event.self_device_time_total for event in profiler.key_averages())) / 1e6


def _measure(llm: Any, vocab_size: int) -> dict[str, Any]:
    """Both engines of a model get the same prompts."""
    from vllm import SamplingParams

    def runner(job: Job, **options: int) -> Callable[[], Any]:
        ids = random.Random(0)
        prompts = [ids.choices(range(vocab_size), k=job.prompt_tokens) for _ in range(job.num_requests)]
        sampling = SamplingParams(temperature=0, max_tokens=job.new_tokens, ignore_eos=True, **options)
        return lambda: llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], sampling, use_tqdm=False)

    seconds = {}
    for name, job in JOBS.items():
        run = runner(job)
        run()  # which may compile
        seconds[name] = {"wall": min(_wall_seconds(run) for _ in range(_ROUNDS)), "gpu": _gpu_seconds(run)}
    (output,) = runner(Job(1, _SCORED_TOKENS, 1), prompt_logprobs=0)()
    scored = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return {"seconds": seconds, "logprobs": [entries[token].logprob for token, entries in scored]}


def _describe(model: Any) -> dict[str, str]:
    core = getattr(model, "core", None)
    return {"module": type(model).__module__, "kernels": _kernels_in_use(core.kernels) if core else ""}


def _kernels_in_use(kernels: Kernels) -> str:
    """The back ends on offer, and the ops for which another than Triton was chosen."""
    chosen = getattr(kernels, "chosen", {})
    others = {
        f"{op} in {size} is {backend.name}'s"
        for (op, *_), choice in chosen.items()
        for size, backend in choice._asdict().items()
        if backend.name != "triton"
    }
    return "; ".join([kernels.describe(), *sorted(others)])


def main() -> None:
    """Takes the checkpoint's folder, and the gibibytes of its cache."""
    answer = answerer()
    from vllm import LLM

    folder, cache_gibibytes = sys.argv[1:]
    llm = LLM(
        folder,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=4352,
        max_num_seqs=64,
        max_num_batched_tokens=8192,
        kv_cache_memory_bytes=int(float(cache_gibibytes) * 2**30),
        gpu_memory_utilization=0.05,  # which vLLM demands to be free, though other engines run beside it
    )
    answer(llm.apply_model(_describe)[0])
    for _ in sys.stdin:
        answer(_measure(llm, llm.llm_engine.model_config.get_vocab_size()))


if __name__ == "__main__":
    main()
