"""One plan for whichever back end an op turns out to run on."""

from collections.abc import Callable, Hashable

from atom_core.kernels.interface import Kernels
from atom_core.kernels.reference.backend import ReferenceKernels
from atom_core.runtime.step import CachePlan, PagedBatch


class SharedPlan(CachePlan):
    """The best back end's plan, which the others on the device also take, and the reference's once that is needed."""

    def __init__(self, best: Kernels, op: str, arguments: tuple[object, ...], page_size: int) -> None:
        """`op` names the method of a back end that makes the plan from `arguments`."""
        self._best = best
        self.op = op
        self.arguments = arguments
        self.page_size = page_size
        self.description = f"{op}{arguments}"
        self._on_device = self._maker(best)(*arguments)
        self._reference: CachePlan | None = None
        self._batch: PagedBatch | None = None

    def _maker(self, backend: Kernels) -> Callable[..., CachePlan]:
        maker: Callable[..., CachePlan] = getattr(backend, self.op)
        return maker

    def new_alike(self) -> "SharedPlan":
        """A plan like this one with buffers of its own, so that a probe leaves the real step alone."""
        return SharedPlan(self._best, self.op, self.arguments, self.page_size)

    def update(self, batch: PagedBatch) -> None:
        self._batch = batch
        for plan in filter(None, (self._on_device, self._reference)):
            plan.update(batch)

    def launch_shape(self) -> Hashable:
        return self._on_device.launch_shape()

    @property
    def is_decode(self) -> bool:
        """False if the step takes the kernels for prompts, as any may that a graph for prompts can hold."""
        return getattr(self._on_device, "is_decode", True)

    def of(self, backend: Kernels) -> CachePlan:
        """The plan that this back end takes, for the current step."""
        if backend.name != ReferenceKernels.name:
            return self._on_device
        if self._reference is None:
            assert self._batch
            self._reference = self._maker(backend)(*self.arguments)
            self._reference.update(self._batch)
        return self._reference
