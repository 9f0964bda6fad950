"""What a LoRA of rank 16 on every projection costs SmolLM2-360M in vLLM, beside the base in the same engine."""

import argparse
import tempfile
from functools import partial

import peft
import transformers

from benchmarks.engine import Vllm
from benchmarks.models import alternate, checkpoint, print_ratio
from benchmarks.workload import Rates


def main() -> None:
    """Prints the table."""
    from vllm.lora.request import LoRARequest

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    base = checkpoint("SmolLM2-360M")
    with tempfile.TemporaryDirectory() as folder:
        config = peft.LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
        engine = Vllm(str(base), "bfloat16", enable_lora=True)

        def measure(lora_request: object) -> Rates:
            engine.lora_request = lora_request
            return engine.round(decode_only=False)

        programs = {"Base": partial(measure, None), "LoRA": partial(measure, LoRARequest("adapter", 1, folder))}
        alternate(programs, 1)  # to warm up
        print_ratio("SmolLM2-360M-Instruct", alternate(programs, rounds))


if __name__ == "__main__":
    main()
