"""SmolVLM's first token about a picture: over HTTP from ATOM's hosts, beside transformers in this process.

Each time runs from the bytes of a PNG file to the first token. Every round has a new picture, which no cache has seen.
"""

import argparse
import base64
import io
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any

import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoProcessor

from atom_core.machine import usable_cores
from benchmarks.client import load_tokenizer
from benchmarks.servers import host_commands, running
from benchmarks.workload import cell

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What shapes and colours are in this picture?"
_DTYPES = ["bfloat16", "float32"]


def drawing(variant: int = 0) -> str:
    """A red disc and a blue square, as a data URL. No two variants have a tile in common."""
    picture = Image.new("RGB", (640, 480), (255 - variant, 255, 255))
    pen = ImageDraw.Draw(picture)
    pen.ellipse((60, 130, 280, 350), fill=(220, variant, 0))
    pen.rectangle((370, 140, 570, 340), fill=(0, variant, 220))
    picture.save(file := io.BytesIO(), "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def chat_about(url: str) -> list[dict[str, Any]]:
    """As the OpenAI API takes it."""
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def inputs_about(processor: Any, url: str) -> Any:
    """The same chat, as transformers' model takes it."""
    picture = Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    return processor(text=text, images=[picture], return_tensors="pt")


@torch.inference_mode()
def main() -> None:
    """Prints the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--sglang", type=Path, help="the Python of an environment that has SGLang")
    parser.add_argument("--dtypes", nargs="+", choices=_DTYPES, default=_DTYPES, help="of transformers")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    processor = AutoProcessor.from_pretrained(arguments.model)
    peers = {
        f"transformers, {dtype}": AutoModelForImageTextToText.from_pretrained(arguments.model, dtype=dtype)
        for dtype in arguments.dtypes
    }
    seconds: dict[str, list[float]] = defaultdict(list)
    lengths = set()
    with running(host_commands(arguments.model, arguments.sglang), load_tokenizer(arguments.model)) as servers:
        for variant in range(1 + arguments.rounds):
            url = drawing(variant)
            for name, server in servers.items():
                with server.turn() as client:
                    answer = client.stream({"messages": chat_about(url), "max_tokens": 1, "temperature": 0})
                seconds[name].append(answer.arrivals[0] - answer.sent)
                lengths.add(answer.prompt_tokens)
            for name, model in peers.items():
                start = time.perf_counter()
                inputs = inputs_about(processor, url)
                model.generate(**inputs, max_new_tokens=1, do_sample=False)
                seconds[name].append(time.perf_counter() - start)
                lengths.add(inputs.input_ids.numel())
    if len(lengths) > 1:
        raise RuntimeError(f"The programs made prompts of different lengths: {sorted(lengths)}.")

    rounds = {name: [1e3 * one for one in own[1:]] for name, own in seconds.items()}  # the first warms up
    print(
        f"| Program, on {lengths.pop()} tokens | First token, ms | {' | '.join(f'{name} over it' for name in peers)} |"
    )
    print("|---|--:|" + "--:|" * len(peers))
    for name, own in rounds.items():
        ratios = " | ".join(f"{median(rounds[peer]) / median(own):.2f}" for peer in peers)
        print(f"| {name} | {cell(own)} | {ratios} |")


if __name__ == "__main__":
    main()
