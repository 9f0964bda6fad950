from atom_core.registry import Architecture

ROW = Architecture("ToyForCausalLM", "toy_model:Toy")
