"""The registry of adapters."""

from importlib.metadata import entry_points

from torch import Tensor, nn

from atom_omni.direct_mmap import ENTRY_POINT_GROUP, Adapter, Policy

_MODELS = "vllm_omni.diffusion.models"
_H3 = f"{_MODELS}.minimax_h3.minimax_h3_transformer"


def _is_a(module: nn.Module, name: str) -> bool:
    return any(f"{cls.__module__}:{cls.__name__}" == name for cls in type(module).__mro__)


def _minimax_h3(pipeline: nn.Module, name: str, tensor: Tensor) -> Policy:
    """The file has each head's query, key and value together. The model has all queries, then keys, then values."""
    path = name.removesuffix(".qkv_proj.weight")
    if path == name:
        return Policy(bypass_loader=True)
    attention = pipeline.get_submodule(path)
    if not _is_a(attention, f"{_H3}:MiniMaxH3Attention"):
        raise TypeError(
            f"ATOM cannot reorder {name}: {path} is a {type(attention).__name__}, not MiniMax-H3's attention. "
            "Start without --enable-distributed-layerwise-offload."
        )
    grouped = (attention.total_num_heads, 3, attention.head_dim)
    return Policy(True, lambda stored: stored.unflatten(0, grouped).transpose(0, 1).flatten(0, 2))


_BUILT_IN = (
    Adapter(f"{_H3}:MiniMaxH3DiTModel", _minimax_h3),
    Adapter(f"{_MODELS}.cosmos3.transformer_cosmos3:Cosmos3VFMTransformer", lambda *_: Policy(bypass_loader=True)),
)


def find(pipeline: nn.Module) -> Adapter | None:
    """Other packages' adapters come first."""
    for adapter in (*(entry.load() for entry in entry_points(group=ENTRY_POINT_GROUP)), *_BUILT_IN):
        if not isinstance(adapter, Adapter):
            raise TypeError(
                f"ATOM got {adapter!r}, which is not an Adapter, from an {ENTRY_POINT_GROUP} entry point. "
                "Mend or uninstall the package that declares it."
            )
        if any(_is_a(module, adapter.module) for module in pipeline.modules()):
            return adapter
    return None
