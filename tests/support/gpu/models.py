"""Loads and runs a model on a GPU back end, and traces what it launches."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.standalone.pages import PagePool

_DATA_READS = {
    "item",
    "tolist",
    "numpy",
    "cpu",
    "nonzero",
    "unique",
    "masked_select",
    "__bool__",
    "__int__",
    "__index__",
}


def load(folder, device, dtype=torch.float32, page_size=8, groups=None, **options):
    limits = {"max_tokens": 64, "max_requests": 4, "max_context": 128}
    backbone = Backbone(device=device.type, groups=groups, images=False, **limits | options)
    model = backbone.build(Config.read(folder), dtype)
    plan_load(model, folder).bind(device)
    return model, PagePool(model, 12, page_size)


@torch.inference_mode()
def logits(model, pool, ids):
    """A prompt, and two steps of decode."""
    spans = ((0, len(ids) - 2), (len(ids) - 2, len(ids) - 1), (len(ids) - 1, len(ids)))
    return torch.cat([model.logits(pool.run([Chunk(ids[a:b], a, [3, 1, 5, 2, 4])])[0]).cpu() for a, b in spans])


class Trace(TorchFunctionMode):
    """Every launch with its addresses, and every call of torch with its shapes."""

    def __init__(self):
        super().__init__()
        self.events = []

    def launch(self, kernel, grid, arguments, options):
        self.events.append(
            (kernel, grid, [one.data_ptr() if torch.is_tensor(one) else one for one in tree_leaves(arguments)])
        )

    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function.__name__ not in _DATA_READS
        result = function(*args, **kwargs or {})
        self.events.append((function.__name__, [one.shape for one in tree_leaves(result) if torch.is_tensor(one)]))
        return result


TRACED = ["gpt-oss", "deepseek-v3", "glm-dsa", "deepseek-v4", "qwen3.5-moe"]
