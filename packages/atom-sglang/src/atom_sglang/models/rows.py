"""A model class for each row of the registry."""

from atom_core import registry
from atom_sglang.names import host_name
from atom_sglang.translation.model import AtomModel

# SGLang knows an architecture by the name of its class.
EntryClass = [
    type(name, (AtomModel,), {})
    for name in sorted({*registry.architectures(), *map(host_name, registry.architectures().values())})
]
