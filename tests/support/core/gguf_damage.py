"""Damage to what a GGUF file says, within the rules of the format."""

import contextlib

import numpy as np
import torch
from hypothesis import strategies as st

from atom_core import CheckpointError
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.plan import plan_load
from atom_core.errors import UnsupportedError
from atom_core.standalone.pooled import is_for_pooling

_VALUES = st.sampled_from(
    [-1, 0, 1, 2, 3, 7, 2**31 - 1, 0.0, float("nan"), True, False, "a", [0], [5, 5], [1.5], ["a"]]
)
_RESHAPES = st.sampled_from([np.ravel, lambda data: data[None], lambda data: data[:1], lambda data: data[..., :1]])


@st.composite
def damaged(draw, metadata, tensors):
    """With one key or one tensor changed or gone."""
    metadata = dict(metadata)
    tensors = dict(tensors)
    if draw(st.booleans()):
        key = draw(st.sampled_from(sorted(metadata.keys() - {"general.architecture"})))
        metadata[key] = draw(_VALUES)
        if draw(st.integers(0, 4)) == 0:
            del metadata[key]
    else:
        name = draw(st.sampled_from(sorted(tensors)))
        data, kind = tensors.pop(name)
        if data.ndim < 4 and draw(st.booleans()):
            tensors[name] = np.ascontiguousarray(draw(_RESHAPES)(data)), kind
    return metadata, tensors


def loaded(file, tokenizer=True):
    """The model as a host would load it, with any vision encoder."""
    folder = locate(file, tokenizer=tokenizer)
    model = Backbone(pools=is_for_pooling(folder)).build(Config.read(folder), torch.float32)
    plan_load(model, folder).bind(torch.device("cpu"))
    return model


def assert_loads_or_is_refused(file, tokenizer=True):
    with contextlib.suppress(CheckpointError, UnsupportedError):
        loaded(file, tokenizer)
