"""The names that vLLM knows ATOM's model classes by. Naming one imports none of vLLM's models."""

from atom_core import registry


def model_class_name(row: registry.Architecture) -> str:
    """A model that takes images or audio has its own class, for its processor. Others share one for each kind."""
    if row.capabilities & (registry.Capability.MULTIMODAL | registry.Capability.AUDIO):
        return row.name
    if row.only_pools:
        encoder = "Encoder" if registry.Capability.ENCODER in row.capabilities else ""
        if registry.Capability.PROCESS_REWARD in row.capabilities:
            return "ProcessRewardModel"
        if registry.Capability.TOKEN_CLASSIFIER in row.capabilities:
            return "EncoderModel" if encoder else "PoolingModel"
        return f"{encoder}{'Classifier' if registry.Capability.CLASSIFIER in row.capabilities else 'Model'}"
    return "HybridModel" if registry.Capability.HYBRID in row.capabilities else "AtomModel"
