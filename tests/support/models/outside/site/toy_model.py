from atom_core.layers.decoder import Multipliers
from atom_core.models.llama import Llama


class Toy(Llama):
    def multipliers(self, config):
        return Multipliers(embeddings=2.0)
