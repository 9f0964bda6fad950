"""Compiles the benchmark's launches for one target, with no device, and prints what each kernel needs as JSON lines."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from atom_core.kernels.arguments import Capacity
from atom_core.kernels.triton.backend import TritonKernels
from atom_core.kernels.triton.launching import Launcher
from atom_core.kernels.triton.targets import TARGETS
from benchmarks.gpu_cases import gpu_cases


class Compiler(Launcher):
    """Specializes a kernel for its arguments just as a launch would."""

    def __init__(self, name):
        super().__init__(torch.device("meta"), TARGETS[name], rounds_activations=True)
        self.gpu = GPUTarget("cuda", int(name[3:]), 32) if name.startswith("sm") else GPUTarget("hip", name, 64)
        self.case = ""
        self.done = set()

    def launch(self, kernel, grid, arguments, options):
        backend = make_backend(self.gpu)
        bind = create_function_from_signature(kernel.signature, kernel.params, backend)
        bound, specialization, others = bind(**arguments, **options)
        if (key := repr((kernel, specialization, options))) in self.done:
            return
        self.done.add(key)
        parsed, *source = kernel._pack_args(backend, options, bound, specialization, others)
        compiled = triton.compile(ASTSource(kernel, *source), target=self.gpu, options=vars(parsed))
        needs = {"shared": compiled.metadata.shared, "spills": spills(compiled.asm)}
        is_variant = not self.target.other_tiles
        print(
            json.dumps({"case": self.case, "kernel": kernel.fn.__name__, "is_variant": is_variant, **needs}), flush=True
        )


def spills(assembly):
    """To memory. AMD's compiler also parks scalars in the lanes of a vector register, which this does not count."""
    if "amdgcn" in assembly:
        return sum(
            map(int, re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size):\s+(\d+)", assembly["amdgcn"]))
        )
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(assembly["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    (stack,) = re.findall(r"STACK:(\d+)", usage)
    return int(stack)


if __name__ == "__main__":
    compiler = Compiler(sys.argv[1])
    cases = [case for case in gpu_cases() if re.search(sys.argv[2], case.name)]
    with compiler.device:
        for case in cases:
            compiler.case = case.name
            kernels = TritonKernels(compiler.device, Capacity(max_requests=512), compiler)
            for one in (kernels, *kernels.variants()):
                case.calls(one)[0]()
