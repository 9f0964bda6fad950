"""How a family is read from llama.cpp's files. Each mapping lies beside its model, and the registry names it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from atom_core import registry
from atom_core.checkpoint.gguf.header import Header
from atom_core.checkpoint.gguf.keys import Keys
from atom_core.checkpoint.gguf.pooling import task_config
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from atom_core.checkpoint.safetensors import StoredTensor
from atom_core.errors import CheckpointError, cannot_load

Values = dict[str, Any]
"""Keys of a config.json."""
Tensors = dict[str, StoredTensor]

_REMEDY = "Use the model's safetensors checkpoint."


class WithImages(NamedTuple):
    """What an mmproj file adds to the folder of its model."""

    config: Values
    """Keys of the whole config.json. Its `text_config` has only what changes in the model's own."""
    files: Mapping[str, Values]
    """The settings of the image processor, by the name of their file."""
    named_tokens: Mapping[str, str] = MappingProxyType({})
    """The tokens that the processor asks the tokenizer for."""


@dataclass(frozen=True)
class VisionMapping:
    """How a vision encoder is read from its mmproj file. The names on the right follow "vision_encoder."."""

    projector: str
    """As in the file's `clip.projector_type`."""
    describe: Callable[[Keys, Vocabulary], WithImages]
    """From the keys under `clip.vision`, and the model's vocabulary."""
    outside_blocks: Mapping[str, str]
    restore: Callable[[Tensors], None] = lambda tensors: None
    in_blocks: Mapping[str, str] = field(default_factory=dict)
    """The names after "v.blk.N.", beyond the usual ones."""
    telltale: str | None = None
    """A tensor without which a file of this projector holds another encoder."""


@dataclass(frozen=True)
class GgufMapping:
    """What llama.cpp's converter does to one of its architectures, in reverse.

    A name with {} on the right stands for both a module's weight and its bias. Any other entry is a whole name.
    """

    config: Callable[[Keys], Values]
    """A key of the architecture that it does not ask for is refused."""
    in_layers: Mapping[str, str] = field(default_factory=dict)
    """The names after "blk.N." and after "model.layers.N.", beyond or in place of the usual ones."""
    outside_layers: Mapping[str, str] = field(default_factory=dict)
    restore: Callable[[Tensors, Values], None] = lambda tensors, config: None
    """Edits the renamed tensors in place, with `restoring`, to undo what was done to their values."""
    vision: Sequence[VisionMapping] = ()
    """The encoders that a model of this architecture may have."""

    def vision_of(self, mmproj: Header) -> VisionMapping:
        """Raises CheckpointError if the file holds none of them."""
        projector = mmproj.get("clip.projector_type", str, mmproj.get("clip.vision.projector_type", str, "none"))
        vision = next((one for one in self.vision if one.projector == projector), None)
        if vision is None:
            wanted = " or ".join(one.projector for one in self.vision)
            raise CheckpointError(f"The projector of {mmproj.path.name} is {projector}, and the model's is {wanted}.")
        if vision.telltale and vision.telltale not in mmproj.tensors:
            raise CheckpointError(
                f"ATOM has no {projector} encoder without {vision.telltale}, as in {mmproj.path.name}."
            )
        return vision


def mapping_of(header: Header) -> GgufMapping:
    """Raises CheckpointError for a file that holds no model that ATOM knows."""
    if (kind := header.get("general.type", str, "model")) != "model":
        raise cannot_load(f"{header.path} holds no model, but a GGUF {kind}", "Give the model's own file.")
    architecture = header.get("general.architecture", str)
    rows = registry.gguf_architectures()
    if architecture not in rows:
        known = ", ".join(sorted(rows))
        raise cannot_load(f"{header.path} has the GGUF architecture {architecture}, and ATOM reads {known}", _REMEDY)
    mapping: GgufMapping = rows[architecture].load()
    return mapping


def model_config(header: Header) -> Values:
    """The config.json that a file stands for. Raises CheckpointError for a key that ATOM does not know."""
    mapping = mapping_of(header)
    keys = Keys(header, header.get("general.architecture", str), _REMEDY)
    # A rotation that was folded into the weights would have to be applied to the activations too.
    if rotated := [key for key in header.metadata if "hadamard" in key]:
        raise keys.unsupported(rotated)
    values: Values = {"dtype": "bfloat16", "quantization_config": {"quant_method": "gguf"}}
    values |= mapping.config(keys)
    values |= task_config(keys, values["architectures"][0])
    keys.refuse_unread()
    return values
