"""Pairs a LoRA adapter with a model's layers, and loads this rank's part of it."""

from atom_core.models.base.lora.load import load_lora, spoiled_lora
from atom_core.models.base.lora.plan import plan_lora

__all__ = ["load_lora", "plan_lora", "spoiled_lora"]
