"""Embeds the benchmark's sentences with a peer, in its own environment, once for each line on standard input.

It imports nothing of ATOM. A peer runs as a library, so it pays nothing for HTTP.
"""

import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.processes import answerer
from benchmarks.workload import TEXT

SENTENCES = [sentence[:500] for sentence in re.split(r"(?<=\.) ", TEXT)][:1000]
MAX_TOKENS = {"sentence-transformers/all-MiniLM-L6-v2": 256, "sentence-transformers/all-mpnet-base-v2": 384}
"""By model. Each gives the normalized mean of its tokens."""
Embed = Callable[[Sequence[str]], np.ndarray]

_BATCH = 32  # sentence-transformers' default


def in_sentence_transformers(model: str, threads: int) -> Embed:
    """It sorts the texts by length, and pads each batch."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    embed: Embed = SentenceTransformer(model, device="cpu").encode
    return embed


def in_onnx_runtime(model: str, threads: int, in_int8: bool = False) -> Embed:
    """In batches that are sorted by their tokens, which pads least."""
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic
    from transformers import AutoTokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "model.onnx")
        _export(model, file)
        if in_int8:
            quantize_dynamic(file, file, per_channel=True, op_types_to_quantize=["MatMul"])
        session = onnxruntime.InferenceSession(file, options)
    tokenizer = AutoTokenizer.from_pretrained(model)

    def embed_batch(inputs: list[list[int]]) -> np.ndarray:
        width = max(map(len, inputs))
        ids = np.array([tokens + [tokenizer.pad_token_id] * (width - len(tokens)) for tokens in inputs])
        mask = (ids != tokenizer.pad_token_id).astype(np.int64)
        hidden, *_ = session.run(None, {"input_ids": ids, "attention_mask": mask})
        sums: np.ndarray = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums

    def embed(texts: Sequence[str]) -> np.ndarray:
        inputs = tokenizer(list(texts), truncation=True, max_length=MAX_TOKENS[model]).input_ids
        order = np.argsort([len(tokens) for tokens in inputs])
        batches = ([inputs[i] for i in order[first : first + _BATCH]] for first in range(0, len(order), _BATCH))
        sums = np.concatenate([embed_batch(batch) for batch in batches])[np.argsort(order)]
        normalized: np.ndarray = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return normalized

    return embed


def _export(model: str, file: Path) -> None:
    """By tracing transformers' model, as Optimum does."""
    import torch
    from transformers import AutoModel

    class Traced(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = AutoModel.from_pretrained(model, attn_implementation="eager")

        def forward(self, input_ids: Any, attention_mask: Any) -> Any:
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    names = ["input_ids", "attention_mask"]
    example = (torch.full((2, 9), 7), torch.ones(2, 9, dtype=torch.int64).triu())
    axes = {name: {0: "batch", 1: "tokens"} for name in names}
    torch.onnx.export(Traced().eval(), example, file, input_names=names, dynamic_axes=axes, dynamo=False)


PEERS: dict[str, Callable[[str, int], Embed]] = {
    "ONNX Runtime": in_onnx_runtime,
    "ONNX Runtime, int8": lambda model, threads: in_onnx_runtime(model, threads, in_int8=True),
    "sentence-transformers": in_sentence_transformers,
}


def main() -> None:
    """Answers each line, which says how many sentences to embed, with the seconds and the embeddings, as JSON."""
    answer = answerer()
    peer, model, threads = sys.argv[1:]
    embed = PEERS[peer](model, int(threads))
    for line in sys.stdin:
        start = time.perf_counter()
        embeddings = embed(SENTENCES[: int(line)])
        answer([time.perf_counter() - start, embeddings.tolist()])


if __name__ == "__main__":
    main()
