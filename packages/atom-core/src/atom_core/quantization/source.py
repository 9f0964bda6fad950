"""The unquantized checkpoint that `atom quantize` reads."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import gguf_of, locate
from atom_core.checkpoint.gguf.tensors import read_tensors
from atom_core.checkpoint.mapping import MappedFiles
from atom_core.checkpoint.plan import plan_load
from atom_core.checkpoint.safetensors import BlockTensor, StoredTensor, read_headers
from atom_core.checkpoint.watch import FileWatch
from atom_core.errors import UnsupportedError
from atom_core.progress import Progress
from atom_core.quantization.rounded import recipes_for
from atom_core.standalone.pooled import is_for_pooling
from atom_core.standalone.runner import declared_dtype


class Source:
    """Its model is planned, and never bound. `stored` has all its tensors, and `tensors` those that the model takes."""

    def __init__(self, name: str, bits: int) -> None:
        described = locate(name, weights=False)
        self.bits = bits
        self.gguf = gguf_of(described)
        self.config = Config.read(described)
        if is_for_pooling(described):
            raise UnsupportedError(
                f"{name} embeds or classifies, and this writes only models that generate. Use ATOM_QUANTIZE."
            )
        self.model = Backbone(images=False).build(self.config, declared_dtype(self.config))
        if self.model.on_transformers:
            raise UnsupportedError(
                f"{name} uses the Transformers back end, which reads no quantized files. Use ATOM_QUANTIZE."
            )
        if self.model.audio_encoder:
            raise UnsupportedError(f"{name} takes audio, and this calibrates only on text. Use ATOM_QUANTIZE.")
        if self.model.weight_format.is_quantized and not self.gguf:
            raise _quantized_already(name, self.model.weight_format.name)
        self.folder = described if self.gguf else locate(name, tokenizer=True)
        self.stored = read_tensors(self.gguf) if self.gguf else read_headers(self.folder)  # without any mmproj file
        if kinds := sorted({tensor.kind for tensor in self.stored.values() if isinstance(tensor, BlockTensor)}):
            raise _quantized_already(name, " and ".join(kinds))
        self.tensors = plan_load(self.model, self.folder, self.stored).tensors
        self.modules = dict(self.model.named_modules())
        self.recipes = recipes_for(self.model, self.tensors, bits)
        self._watch = FileWatch({tensor.file for tensor in self.stored.values()})
        self._files = MappedFiles(self._watch)

    def read(
        self, tensors: Sequence[StoredTensor], label: str, progress: Progress
    ) -> Iterator[tuple[StoredTensor, Tensor]]:
        """Each with a view of its file, whose pages are given back before the next."""
        with progress.bar(label, sum(tensor.bytes for tensor in tensors)) as advance:
            for tensor in tensors:
                view = self._files.view(tensor)
                yield tensor, view
                self._files.release(view)
                advance(tensor.bytes)
        self._watch.check()


def _quantized_already(name: str, kind: str) -> UnsupportedError:
    return UnsupportedError(f"{name} is stored as {kind}. Give its unquantized checkpoint.")
