"""Back ends of known speed, for the tuner to choose among."""

import torch

from atom_core.kernels.checked import probes
from atom_core.kernels.checked.backend import CheckedKernels
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.kernels.tuning import Candidate

_DECODE_TOKENS = len(probes.TIMED_STEPS[0])


class Race:
    """Back ends that compute as the reference does, times a factor, and a timer that knows their seconds."""

    def __init__(self, device):
        self.device = device
        self.calls = []
        self.num_timed = 0

    def entrant(self, name, decode, prefill, factor=1.0, variants=()):
        race = self

        class Entrant(ReferenceKernels, Candidate):
            def variants(self):
                return variants

            def linear(self, out, x, matrices):
                super().linear(out, x, matrices)
                self._finish(out)

            def moe(self, out, *arguments):
                super().moe(out, *arguments)
                self._finish(out)

            def _finish(self, out):
                out.mul_(factor)
                race.calls.append(self)
                race.seconds = decode if len(out) <= _DECODE_TOKENS else prefill

        Entrant.name = name
        return Entrant()

    def timer(self, run):
        self.num_timed += 1
        run()
        return self.seconds

    def kernels(self, *backends, **options):
        return CheckedKernels(backends, self.device, torch.bfloat16, self.timer, **options)

    def winners(self, kernels, width=8, dtype=torch.bfloat16):
        """Those that run a matmul for one token, and for many."""
        weight = Matrix(torch.randn(8, width, device=self.device).bfloat16())
        ran = []
        for num_tokens in (1, 300):
            x = torch.randn(num_tokens, width, device=self.device).bfloat16()
            kernels.linear(x.new_empty(num_tokens, 8, dtype=dtype), x, [weight])
            ran.append(self.calls[-1])
        return ran
