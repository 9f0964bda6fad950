"""Makes .venvs/newest-SUITE: the newest release of that suite's host, whatever the lock and the plugins allow."""

import subprocess
import sys

_UV = ".tools/bin/uv"
_GROUPS = {"vllm": ["test", "adapters", "embedders"], "sglang": ["test", "adapters"], "omni": ["test"]}
_PLUGINS = {"vllm": ["atom-vllm"], "sglang": ["atom-sglang"], "omni": ["atom-vllm", "atom-omni"]}


def newest_version(package: str) -> str:
    """Asked apart from its dependencies, since a resolver would quietly step back to an older release."""
    command = [_UV, "pip", "compile", "--quiet", "--no-deps", "--no-header", "--no-annotate", "-"]
    pinned = subprocess.check_output(command, input=package, text=True)
    return pinned.strip().removeprefix(f"{package}==")


def host_requirements(suite: str) -> list[str]:
    """Arguments for `uv pip install`."""
    if suite == "omni":
        version = newest_version("vllm-omni")
        # Each release of vllm-omni is made for the vLLM of the same minor version.
        major, minor, *_ = version.split(".")
        return [f"vllm-omni=={version}", f"vllm=={major}.{minor}.*", "pypi-simple"]
    host = f"{suite}=={newest_version(suite)}"
    return [host, "--excludes", "packages/atom-sglang/cpu-excludes.txt"] if suite == "sglang" else [host]


def main(suite: str) -> None:
    """Replaces the environment, so that nothing older lingers in it."""
    folder = f".venvs/newest-{suite}"
    requirements = host_requirements(suite)
    print(f"{folder}: {requirements[0]}", flush=True)
    install = [_UV, "pip", "install", "--quiet", "--python", folder]
    subprocess.check_call([_UV, "venv", "--quiet", "--clear", "--python", sys.executable, folder])
    groups = [flag for group in _GROUPS[suite] for flag in ("--group", group)]
    subprocess.check_call([*install, *groups, *requirements])
    subprocess.check_call([*install, "--no-deps", *(f"--editable=packages/{name}" for name in _PLUGINS[suite])])


if __name__ == "__main__":
    main(sys.argv[1])
