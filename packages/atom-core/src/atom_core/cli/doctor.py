"""What would run here, and what stands in its way. It reads the hosts' metadata, and imports none of them."""

import os
import platform
import re
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from packaging.requirements import Requirement

from atom_core import machine
from atom_core.cli import text
from atom_core.errors import UnavailableError
from atom_core.hosting import releases
from atom_core.kernels.choice import choose_kernels
from atom_core.kernels.cpu import native
from atom_core.settings import Settings

# Each host's plugin, and the group of its platform plugins.
_HOSTS = {
    "vllm": ("atom-vllm", "vllm.platform_plugins"),
    "sglang": ("atom-sglang", "sglang.srt.platforms"),
    "vllm-omni": ("atom-omni", "vllm_omni.platform_plugins"),
}
_TESTED = {one.distribution: one.tested for one in (releases.VLLM, releases.SGLANG)}
_BYPASSES = {"VLLM_TARGET_DEVICE": "cpu", "SGLANG_USE_CPU_ENGINE": "1"}

Problem = tuple[str, str]
"""What is wrong, and what to do."""


def examine() -> dict[str, Any]:
    """The report on this machine."""
    problems: list[Problem] = []
    try:
        isas = native.runnable_isas()
    except UnavailableError as error:
        isas = []
        problems.append((f"{error}.", "Reinstall atom-core with a C++20 compiler that has OpenMP."))
    gpus = (
        [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())] if torch.cuda.is_available() else []
    )
    try:
        kernels, why = _kernels(bool(gpus))
    except (UnavailableError, ValueError) as error:
        kernels = "none"
        why = "a setting cannot be met"
        problems.append((f"{str(error).rstrip('.')}.", "Correct or unset that ATOM_ variable."))
    hosts = [_host(name, problems) for name in _HOSTS]
    memory = machine.usable_memory()
    problems += [*_variables(), *_caches(), *_aiter()]
    return {
        "atom": metadata.version("atom-core"),
        "torch": str(torch.__version__),
        "cpu": _cpu_name(),
        "instruction_sets": isas,
        "cores": machine.usable_cores(),
        "memory_bytes": memory.total,
        "available_bytes": memory.available,
        "gpus": gpus,
        "kernels": kernels,
        "why": why,
        "hosts": hosts,
        "problems": [{"problem": problem, "remedy": remedy} for problem, remedy in problems],
    }


def _cpu_name() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def _kernels(has_gpu: bool) -> tuple[str, str]:
    settings = Settings.from_environment()
    on_gpu = has_gpu and settings.gpu
    chosen = choose_kernels(torch.device("cuda" if on_gpu else "cpu"), torch.bfloat16).describe()
    if settings.kernels or settings.cpu_isa:
        return chosen, "ATOM_KERNELS or ATOM_CPU_ISA forces them"
    if has_gpu:
        return chosen, "ATOM_GPU is set" if on_gpu else "without ATOM_GPU=1, hosts keep their own models on the GPU"
    return chosen, "there is no GPU, and these are the best that the CPU runs"


def _host(host: str, problems: list[Problem]) -> dict[str, Any]:
    plugin, group = _HOSTS[host]
    version = machine.version_of(host)
    plugin_version = machine.version_of(plugin)
    fits = None
    if version and not plugin_version:
        problems.append((f"{host} is installed without {plugin}.", f"To serve through it, install packages/{plugin}."))
    if plugin_version:
        needs = [
            need
            for need in map(Requirement, metadata.requires(plugin) or ())
            if need.name == host or need.name.startswith("atom-")
        ]
        unmet = [need for need in needs if not _is_met(need)]
        fits = not unmet
        for need in unmet:
            found = machine.version_of(need.name) or "none"
            problems.append(
                (
                    f"{plugin} needs {need}, but {found} is installed.",
                    f"Install a version of {need.name} in that range.",
                )
            )
        for entry in metadata.entry_points(group=group):
            if entry.dist and entry.dist.name not in (plugin, host):
                conflict = (
                    f"{entry.dist.name} also offers {host} a platform. Where that one is active, {plugin} steps aside."
                )
                problems.append((conflict, f"Uninstall {entry.dist.name}, unless you mean to use it."))
    return {
        "host": host,
        "version": version,
        "adapter": plugin,
        "adapter_version": plugin_version,
        "fits": fits,
        "tested": _TESTED.get(host),
    }


def _is_met(need: Requirement) -> bool:
    installed = machine.version_of(need.name)
    return installed is not None and need.specifier.contains(installed, prereleases=True)


def _variables() -> Iterator[Problem]:
    known = {f"ATOM_{name.upper()}" for name in vars(Settings())}
    for name, value in os.environ.items():
        if name.startswith("ATOM_") and name not in known:
            yield f"{name} is not a setting, and has no effect.", f"The settings are {', '.join(sorted(known))}."
        elif _BYPASSES.get(name) == value or (name == "VLLM_PLUGINS" and "atom" not in value.split(",")):
            yield f"{name}={value} makes the host skip ATOM.", "Unset it."
        elif name.startswith("ATOM_DISABLE_") and value.lower() in ("1", "true", "yes", "on"):
            yield f"{name} is set.", "Unset it to serve with ATOM."


def _caches() -> Iterator[Problem]:
    """Hosts write under the home whatever XDG_CACHE_HOME says."""
    for folder, variable in ((Path.home(), "HOME"), (machine.cache_folder(), "XDG_CACHE_HOME")):
        nearest = next(one for one in (folder, *folder.absolute().parents) if os.path.exists(one))
        if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
            yield (
                f"{folder} cannot be written, and a server keeps caches there.",
                f"Set {variable} to a folder that can.",
            )
            return


def _aiter() -> Iterator[Problem]:
    if version := machine.version_of("aiter"):
        problem = f"The installed aiter {version} is an unrelated library, with the import name of AMD's amd-aiter."
        yield problem, "Uninstall aiter. On an AMD GPU, then install amd-aiter from AMD's source."
    elif torch.version.hip and not machine.version_of("amd-aiter"):
        yield "amd-aiter is not installed, so Triton would run every op.", "Install it from AMD's source."


def describe(report: dict[str, Any]) -> str:
    """The report, as text."""
    available = machine.format_bytes(report["available_bytes"])
    total = machine.format_bytes(report["memory_bytes"])
    lines = {
        "ATOM": f"{report['atom']}, on torch {report['torch']}",
        "CPU": f"{report['cpu']} ({', '.join(report['instruction_sets'])})",
        "Usable": f"{report['cores']} cores, {available} of {total}",
        "GPU": ", ".join(report["gpus"]) or "none",
        "Kernels": f"{report['kernels']}: {report['why']}",
    }
    for host in report["hosts"]:
        plugin = f", with {host['adapter']} {host['adapter_version']}: {'fits' if host['fits'] else 'does not fit'}"
        plugin += f", and is tested up to {host['tested']}" if host["tested"] else ""
        lines[host["host"]] = (host["version"] or "not installed") + (plugin if host["adapter_version"] else "")
    problems = [f"Problem: {one['problem']}\n  {one['remedy']}" for one in report["problems"]]
    return "\n".join([text.fields(lines), "", *(problems or ["No problems found."])])
