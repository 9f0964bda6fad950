"""Finds out whether a step can be replayed."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class TorchWatch(TorchDispatchMode):
    """Notices any torch call that does more than take a view. A replay would silently leave it out."""

    computed: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # Otherwise the first call imports torch's compiler, which takes seconds.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        outputs = result if isinstance(result, list | tuple) else [result]
        # The flag alone is not enough: reshape, contiguous and to have it, yet may copy.
        if not (func.is_view and all(_same_memory(output, args[0]) for output in outputs)):
            self.computed = self.computed or str(func)
        return result


def _same_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
