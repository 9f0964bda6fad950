"""Requests that come, go, share prefixes and fight for pages get exactly the answers of an idle server."""

import random
import re
import string
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import httpx
import pytest
import torch

from tests.support.hosts import HOST, host, per_host
from tests.support.models import adapters, letters, reference

LETTERS = string.ascii_lowercase
"""Each is one token, whose id is its index."""
PENALTY = 0.5
MOST_CROWDS = 10


class Job(NamedTuple):
    prompt: str
    max_tokens: int
    has_lora: bool
    seed: int | None
    stop: str | None = None


class Answer(NamedTuple):
    text: str
    num_tokens: int
    logprobs: list[float]
    finish_reason: str
    longest_piece: int = 0


def random_jobs(chance):
    def text(length):
        return "".join(chance.choices(LETTERS, k=length))

    prefixes = [text(40), text(20), ""]
    return [
        Job(
            prompt=chance.choice(prefixes) + text(chance.randint(1, 12)),
            max_tokens=chance.choice([2, 17, 45, 70]),
            has_lora=chance.random() < 0.4,
            seed=chance.choice([None, chance.randrange(100)]),
        )
        for _ in range(20)
    ]


def ask(client, job, most_pieces=None):
    """None if the client hangs up first."""
    stream = client.completions.create(
        model=per_host(vllm="lora", sglang="model:lora") if job.has_lora else "model",
        prompt=job.prompt,
        max_tokens=job.max_tokens,
        temperature=0 if job.seed is None else 1,
        seed=job.seed,
        stop=job.stop,
        logit_bias=dict.fromkeys(map(str, range(len(LETTERS))), 50),
        frequency_penalty=PENALTY,
        logprobs=1,
        stream=True,
        stream_options={"include_usage": True},
    )
    pieces = []
    with stream:
        for chunk in stream:
            pieces += chunk.choices
            if len(pieces) == most_pieces:
                return None
    logprobs = [value for piece in pieces if piece.logprobs for value in piece.logprobs.token_logprobs]
    texts = [piece.text for piece in pieces]
    num_tokens = chunk.usage.completion_tokens
    return Answer("".join(texts), num_tokens, logprobs, pieces[-1].finish_reason, max(map(len, texts)))


def assert_greedy(model, job, text):
    ids = [LETTERS.index(letter) for letter in job.prompt + text]
    scores = reference.logits(model, ids)[len(job.prompt) - 1 : -1, : len(LETTERS)]
    chosen = torch.nn.functional.one_hot(torch.tensor(ids[len(job.prompt) :]), len(LETTERS))
    assert (scores - PENALTY * (chosen.cumsum(0) - chosen)).argmax(1).tolist() == ids[len(job.prompt) :]


def with_a_stop(job, whole, chance):
    """The job with a stop string from its own answer, and what is then left of that."""
    start = chance.randrange(len(whole.text) - 1)
    stop = whole.text[start : start + 2]
    end = whole.text.index(stop)
    return job._replace(stop=stop), Answer(whole.text[:end], end + 2, whole.logprobs[: end + 2], "stop")


def churn(client, visits, chance, clients=8):
    """A visit is a job, its answer on an idle server, and the pieces after which its client hangs up."""
    chance.shuffle(visits)
    with ThreadPoolExecutor(clients) as pool:
        answers = list(pool.map(lambda visit: ask(client, visit[0], visit[2]), visits))
    for (job, expected, _), answer in zip(visits, answers, strict=True):
        if expected:
            assert (answer.text, answer.finish_reason) == (expected.text, expected.finish_reason), job
            assert answer.num_tokens == expected.num_tokens, job
            assert answer.logprobs == expected.logprobs, job


def has_preempted(client, log):
    if HOST == "sglang":
        return "Retract requests" in log.read_text()
    metrics = httpx.get(str(client.base_url.join("/metrics"))).text
    return float(re.search(r"vllm:num_preemptions_total\{.*} (\S+)", metrics)[1]) > 0


@pytest.mark.every_version
@pytest.mark.parametrize(
    ("name", "dtype", "tp", "repeats"),
    [
        ("llama", "float32", 2, 1),
        pytest.param("llama", "bfloat16", 1, 4, marks=pytest.mark.slow),
        pytest.param("deepseek-v3", "bfloat16", 1, 4, marks=pytest.mark.slow),
    ],
)
def test_churn(tiny, tmp_path, name, dtype, tp, repeats):
    base = letters.with_tokenizer(tiny(name), tmp_path)
    lora = adapters.save(tiny(name), tmp_path / "lora", "plain", target_modules=["o_proj", "v_proj"])
    cramped = per_host(
        vllm=f"-tp {tp} --max-model-len 128 --block-size 16 --num-gpu-blocks-override 12",
        sglang=f"--tp-size {tp} --context-length 128 --max-total-tokens 192 --schedule-conservativeness 0.05",
    )
    with_lora = per_host(vllm="--enable-lora --lora-modules", sglang="--lora-paths")
    flags = f"--served-model-name model --dtype {dtype} {cramped} {with_lora} lora={lora.adapter}".split()
    chance = random.Random(0)
    jobs = random_jobs(chance)
    log = tmp_path / "log"
    with host.server(base, *flags, log=log) as client:
        idle = {job: ask(client, job) for job in jobs}
        for job, answer in idle.items():
            assert len(answer.text) == answer.num_tokens == len(answer.logprobs) == job.max_tokens
            if job.seed is None and dtype == "float32":
                assert_greedy(lora.merged if job.has_lora else base, job, answer.text)
        assert max(answer.longest_piece for answer in idle.values()) > 2, "there was no burst"

        cases = [*idle.items(), *(with_a_stop(job, answer, chance) for job, answer in 2 * [*idle.items()])]
        visits = [(job, expected, None) for job, expected in cases]
        visits += [(job._replace(max_tokens=70), None, chance.randint(1, 2)) for job in jobs]
        visits *= repeats
        churn(client, visits, chance)

        # Whether those overlapped enough to run out of pages was up to timing. A crowd of long ones does.
        longest = [(job, answer, None) for job, answer in idle.items() if job.max_tokens >= 45]
        for _ in range(MOST_CROWDS):
            if has_preempted(client, log):
                break
            churn(client, 3 * longest, chance, clients=3 * len(longest))
        assert has_preempted(client, log)
