"""The GPU tests' verdict, each kernel's share of the limit, and four models in vLLM with and without ATOM.

It writes one Markdown file and downloads nothing. Each stage has a time limit, and what fails or is late says so in its
place. The exit status is 1 if anything did. It takes 15 GB of disk for a while, and about 60 GB of the GPU's memory.
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import re
import signal
import statistics
import sys
import tempfile
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from atom_core import machine
from benchmarks import mla_model, random_weights
from benchmarks.gpu_engine import JOBS

Result = TypeVar("Result")


class Model(NamedTuple):
    """Released widths, with few layers and a small vocabulary."""

    config: dict[str, Any]
    cache_gibibytes: float


class Limits(NamedTuple):
    """The seconds that each stage may take."""

    preparing: float = 150
    """Tests, weights, compiling the kernels and starting vLLM's own models, side by side."""
    starting: float = 170
    """ATOM's models. They come later, since they time their kernels."""
    kernels: float = 60
    models: float = 90


_COMMON = {"torch_dtype": "bfloat16", "vocab_size": 32000, "rms_norm_eps": 1e-6, "max_position_embeddings": 8192}
_DENSE = _COMMON | {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
_MOE = _COMMON | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "num_hidden_layers": 4,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
MODELS = {
    "Dense: Llama-3.1-8B, 8 layers": Model(_DENSE, 3),
    "MoE: Qwen3-30B-A3B, 4 layers": Model(_MOE, 1),
    "MLA: DeepSeek-V2-Lite, 4 layers": Model(mla_model.CONFIG | _COMMON | {"num_hidden_layers": 4}, 1),
    "FP8: Llama-3.1-8B, 8 layers": Model(_DENSE | {"quantization_config": random_weights.FP8_FORMAT}, 3),
}
_TESTS = (
    ("test_kernels.py", "float32"),
    ("test_kernels.py", "bfloat16"),
    ("test_kernels.py", "not float32 and not bfloat16"),
    ("test_models.py", "each_family"),
    ("test_models.py", "not each_family"),
    ("test_self_check.py", ""),
    ("test_encodings.py", ""),
)
_COMPILERS = 4
_REJECTION = re.compile(r"ATOM (?:is not using|is falling back|could not time) .*?(?=\. Shapes|$)", re.MULTILINE)
# Sound models differ by a few hundredths in the median, and unrelated ones by about 1.
_MAX_MEDIAN_GAP = 0.2


class Failure(Exception):
    """What stands in the report in place of a result."""


@dataclass
class Report:
    """Runs programs, each in a session of its own, and keeps their logs and failures."""

    scratch: Path
    logs: Path
    failures: list[str] = field(default_factory=list)
    _processes: list[asyncio.subprocess.Process] = field(default_factory=list)

    async def start(self, name: str, *arguments: object, **variables: str) -> asyncio.subprocess.Process:
        """A Python module. Its standard error goes to the log of this name."""
        with self._log(name).open("w") as log:
            process = await asyncio.create_subprocess_exec(
                *map(str, (sys.executable, "-m", *arguments)),
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,
            )
        self._processes.append(process)
        return process

    async def output(self, name: str, seconds: float, *arguments: object) -> list[str]:
        """The lines that a module prints in time."""
        process = await self.start(name, *arguments)
        lines = []

        async def read() -> None:
            assert process.stdout
            async for line in process.stdout:
                lines.append(line.decode().rstrip())
            if await process.wait():
                raise Failure(f"exit status {process.returncode}")

        await self.attempt(name, read(), seconds)
        _end(process)
        with self._log(name).open("a") as log:
            print(*lines, sep="\n", file=log)
        return lines

    async def attempt(self, name: str, work: Awaitable[Result], seconds: float) -> Result | None:
        """None if it fails, which is noted."""
        try:
            return await asyncio.wait_for(work, seconds)
        except TimeoutError:
            self.failures.append(f"{name}: not done after {seconds:.0f} s. See `{self._log(name).name}`.")
        except Exception as error:
            self.failures.append(f"{name}: {error}. See `{self._log(name).name}`.")
        return None

    def note_rejections(self, name: str) -> None:
        """A kernel that the self-check rejects is replaced, so only the log tells of it."""
        log = self._log(name)
        rejections = _REJECTION.findall(log.read_text(errors="replace"))
        self.failures += [f"{name}: {rejection}. See `{log.name}`." for rejection in dict.fromkeys(rejections)]

    async def close(self) -> None:
        for process in self._processes:
            _end(process)
            await process.wait()

    def _log(self, name: str) -> Path:
        return self.logs / f"{'-'.join(name.replace(':', '').replace(',', '').split())}.log"


def _end(process: asyncio.subprocess.Process) -> None:
    if process.returncode is None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def check_identity(module: str, with_atom: bool) -> None:
    """With ATOM_GPU=1, ATOM leaves to vLLM what it cannot run, and the report would then compare vLLM with itself."""
    if module.startswith("atom_vllm") != with_atom:
        raise Failure(f"**THE WRONG MODEL RAN.** It came from {module}")


@dataclass
class Engine:
    """One model, with or without ATOM."""

    report: Report
    model_name: str
    with_atom: bool
    kernels: str = ""
    results: dict[str, Any] | None = None
    _process: asyncio.subprocess.Process | None = None

    @property
    def name(self) -> str:
        return f"{self.model_name} {'with' if self.with_atom else 'without'} ATOM"

    async def start(self, folder: Path, model: Model) -> None:
        # Its own verdicts, so that no later start keeps a choice that was timed beside other engines.
        switches = {"ATOM_GPU": "1", "XDG_CACHE_HOME": str(self.report.scratch)}
        process = await self.report.start(
            self.name,
            "benchmarks.gpu_engine",
            folder,
            model.cache_gibibytes,
            VLLM_ENABLE_V1_MULTIPROCESSING="0",
            HF_HUB_OFFLINE="1",
            **switches if self.with_atom else {"ATOM_DISABLE_VLLM_PLUGIN": "1"},
        )
        identity = await self._answer(process)
        check_identity(identity["module"], self.with_atom)
        self.kernels = identity["kernels"]
        self._process = process

    async def measure(self) -> None:
        if self._process and self._process.stdin:
            self._process.stdin.write(b"\n")
            self.results = await self._answer(self._process)
            self.report.note_rejections(self.name)

    def milliseconds(self, job: str, clock: str) -> str:
        return f"{self.results['seconds'][job][clock] * 1e3:.1f}" if self.results else "failed"

    async def _answer(self, process: asyncio.subprocess.Process) -> Any:
        """An engine that is late is ended, or it would share the GPU with the next."""
        assert process.stdout
        try:
            line = await process.stdout.readline()
        except asyncio.CancelledError:
            _end(process)
            raise
        if not line:
            raise Failure("the engine ended")
        return json.loads(line)


def _model_table(atom: Engine, stock: Engine) -> list[str]:
    lines = ["", f"### {atom.model_name}", "", "| Job | GPU time | Wall time |", "|---|--:|--:|"]
    for job in JOBS:
        cells = (f"{atom.milliseconds(job, clock)} / {stock.milliseconds(job, clock)}" for clock in ("gpu", "wall"))
        lines.append(f"| {job} | {' | '.join(cells)} |")
    if atom.kernels:
        lines += ["", f"ATOM's kernels: {atom.kernels}."]
    if atom.results and stock.results:
        pairs = zip(atom.results["logprobs"], stock.results["logprobs"], strict=True)
        gaps = [abs(ours - theirs) for ours, theirs in pairs]
        median = statistics.median(gaps)
        lines.append(f"Prompt logprobs differ by a median of {median:.3f}, at most {max(gaps):.3f}.")
        if not (median <= _MAX_MEDIAN_GAP and math.isfinite(sum(gaps))):
            atom.report.failures.append(f"{atom.name}: **ITS ANSWERS DIFFER** from vLLM's.")
    return lines


async def _tests(report: Report, seconds: float) -> list[str]:
    async def row(file: str, selection: str) -> str:
        name = f"{file} {selection}".strip()
        options = ("-q", "-p", "no:cacheprovider", "--confcutdir", "tests", "-k", selection)
        lines = await report.output(name, seconds, "pytest", f"tests/gpu/{file}", *options)
        return f"| {name} | {lines[-1] if lines else 'no verdict'} |"

    rows = await asyncio.gather(*(row(*test) for test in _TESTS))
    return ["| Tests | Verdict |", "|---|---|", *rows]


class Comparison:
    """Each model's two engines."""

    def __init__(self, report: Report, models: Mapping[str, Model]) -> None:
        self._report = report
        self._models = models
        self._folders = {name: report.scratch / f"model-{index}" for index, name in enumerate(models)}
        self._atom = [Engine(report, name, with_atom=True) for name in models]
        self._stock = [Engine(report, name, with_atom=False) for name in models]

    async def start_stock(self, seconds: float) -> None:
        async def start(engine: Engine) -> None:
            model = self._models[engine.model_name]
            folder = self._folders[engine.model_name]
            await asyncio.to_thread(random_weights.save, model.config, folder)
            await engine.start(folder, model)

        await asyncio.gather(*(self._report.attempt(engine.name, start(engine), seconds) for engine in self._stock))

    async def start_atom(self, seconds: float) -> None:
        async def start(engine: Engine) -> None:
            await engine.start(self._folders[engine.model_name], self._models[engine.model_name])

        await asyncio.gather(*(self._report.attempt(engine.name, start(engine), seconds) for engine in self._atom))

    async def tables(self, seconds: float) -> list[str]:
        """The engines take turns. None may use more than twice its share of the time that is left."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + seconds
        pairs = list(zip(self._atom, self._stock, strict=True))
        engines = [engine for pair in pairs for engine in pair]
        for done, engine in enumerate(engines):
            share = min(1, 2 / (len(engines) - done))
            await self._report.attempt(engine.name, engine.measure(), share * (deadline - clock()))
        return [line for pair in pairs for line in _model_table(*pair)]


async def write(path: Path, models: Mapping[str, Model], limits: Limits) -> list[str]:
    """Returns the failures. The logs go to a folder of the report's name."""
    logs = path.with_suffix("")
    logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        report = Report(Path(scratch), logs)
        comparison = Comparison(report, models)
        timing = ("benchmarks.gpu_kernels",)
        compilers = (
            report.output(f"compiling {part}", limits.preparing, *timing, "--compile", part, _COMPILERS)
            for part in range(_COMPILERS)
        )
        try:
            tests, *_ = await asyncio.gather(
                _tests(report, limits.preparing), comparison.start_stock(limits.preparing), asyncio.gather(*compilers)
            )
            await comparison.start_atom(limits.starting)
            tables = await comparison.tables(limits.models)
            await report.close()
            kernels = await report.output("kernels", limits.kernels, *timing)
        finally:
            await report.close()

    names = ("atom-core", "vllm", "torch", "triton", "flashinfer-python")
    versions = ", ".join(f"{name} {machine.version_of(name) or 'absent'}" for name in names)
    failures = [f"- {failure}" for failure in report.failures] or ["Nothing."]
    lines = ["# GPU report", "", f"{versions}.", "", "## What failed", "", *failures, "", "## Tests", "", *tests]
    lines += ["", "## Models in vLLM", "", "Milliseconds, as ATOM / vLLM's own model, on random weights.", *tables]
    path.write_text("\n".join([*lines, "", "## Triton's kernels", "", *kernels, ""]))
    return report.failures


def main() -> None:
    """Writes the report, and prints its failures."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    path = parser.parse_args().out
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    failures = asyncio.run(write(path, MODELS, Limits()))
    print(f"Wrote {path}.")
    sys.exit("\n".join(failures) or None)


if __name__ == "__main__":
    main()
