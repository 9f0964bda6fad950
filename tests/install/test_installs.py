"""New environments outside the checkout: uv installs wheels that were built from sdists, and pip a git URL."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.models import reference

ROOT = Path(__file__).parents[2]
UV = ROOT / ".tools/bin/uv"
_NAMES = ["atom-core", "atom-vllm", "atom-sglang", "atom-omni"]
_QUESTION = "What is the capital of France?"
_REQUESTS = {
    "atom-vllm": f"""
import vllm
llm = vllm.LLM({reference.REAL_MODEL!r}, max_model_len=128, kv_cache_memory_bytes=1 << 26)
print(llm.chat([dict(role="user", content={_QUESTION!r})], vllm.SamplingParams(temperature=0))[0].outputs[0].text)
""",
    "atom-sglang": f"""
from tests.support.sglang.engines import engine
with engine({reference.REAL_MODEL!r}, skip_tokenizer_init=False) as llm:
    print(llm.generate("The capital of France is", dict(temperature=0, max_new_tokens=12))["text"])
""",
}
# These two requests use their suites' helpers.
_TEST_TOOLS = {"atom-sglang": ["pytest"], "atom-omni": ["pytest", "hypothesis"]}
# As docs/install.md gives them.
_OPTIONS = {name: ["--excludes", ROOT / "packages" / name / "cpu-excludes.txt"] for name in _REQUESTS}

pytestmark = pytest.mark.timeout(1800)


def run(*command, cwd, **variables):
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    for name in _NAMES:
        run(UV, "build", "--no-sources", "--out-dir", folder, ROOT / "packages" / name, cwd=folder)
    return {name: next(folder.glob(f"{name.replace('-', '_')}-*.whl")) for name in _NAMES}


def test_wheels_are_complete(wheels):
    for name, wheel in wheels.items():
        with zipfile.ZipFile(wheel) as archive:
            files = archive.namelist()
            (metadata,), (licence,) = (
                [archive.read(file).decode() for file in files if file.endswith(end)] for end in ("METADATA", "LICENSE")
            )
        assert f"{name.replace('-', '_')}/py.typed" in files
        assert "Apache License" in licence
        assert all(
            f"\n{field}: " in metadata for field in ("Summary", "License-Expression", "Requires-Python", "Classifier")
        )


@pytest.mark.parametrize("name", _NAMES)
@pytest.mark.parametrize("source", ["wheels", "git"])
def test_install(wheels, tmp_path, source, name):
    names = dict.fromkeys(["atom-core", *(["atom-vllm"] if name == "atom-omni" else []), name])
    python = tmp_path / "env/bin/python"
    files = [wheels[one] for one in names]
    run(UV, "venv", "--seed", "--python", sys.executable, "env", cwd=tmp_path)
    extras = [*_TEST_TOOLS.get(name, []), *_OPTIONS.get(name, [])]
    run(UV, "pip", "install", "--python", python, *files, *extras, cwd=tmp_path)
    if source == "git":  # beside the dependencies that uv has put there
        commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
        run(python, "-m", "pip", "uninstall", "--yes", *names, cwd=tmp_path)
        run(
            python,
            "-m",
            "pip",
            "install",
            *(["--no-deps"] if name in _OPTIONS else []),  # pip would look for what uv left out
            *(f"git+file://{ROOT}@{commit}#subdirectory=packages/{one}" for one in names),
            cwd=tmp_path,
        )

    assert "No problems found" in run(python.with_name("atom"), "doctor", cwd=tmp_path)
    if name == "atom-core":
        assert "Paris" in run(python.with_name("atom"), "generate", reference.REAL_MODEL, _QUESTION, cwd=tmp_path)
    elif name == "atom-omni":
        run(python, "-m", "pytest", ROOT / "tests/omni/test_images.py", "-k", "are_diffusers and flux", cwd=tmp_path)
    else:
        assert "Paris" in run(
            python, "-c", _REQUESTS[name], cwd=tmp_path, PYTHONPATH=str(ROOT), VLLM_ENABLE_V1_MULTIPROCESSING="0"
        )
