"""Embeds the benchmark's sentences in whichever environment runs this, once for each line on standard input.

It imports nothing of ATOM, so that it also runs beside the peers.
"""

import re
import sys
import time
from collections.abc import Callable, Sequence

import numpy as np

from benchmarks.processes import answerer
from benchmarks.workload import TEXT

SENTENCES = [sentence[:500] for sentence in re.split(r"(?<=\.) ", TEXT)][:1000]
Embed = Callable[[Sequence[str]], np.ndarray]

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
_MAX_TOKENS = 256
_BATCH = 32  # sentence-transformers' default


def in_vllm(threads: int) -> Embed:
    """With vLLM's defaults, in its separate processes."""
    from vllm import LLM

    llm = LLM(_MODEL)

    def embed(texts: Sequence[str]) -> np.ndarray:
        outputs = llm.embed(texts, use_tqdm=False, tokenization_kwargs={"truncate_prompt_tokens": _MAX_TOKENS})
        return np.array([output.outputs.embedding for output in outputs])

    return embed


def in_sentence_transformers(threads: int) -> Embed:
    """It sorts the texts by length, and pads each batch."""
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    embed: Embed = SentenceTransformer(_MODEL, device="cpu").encode
    return embed


def in_onnx_runtime(threads: int) -> Embed:
    """In float32, in batches that are sorted by their tokens, which pads least."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from transformers import AutoTokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(_ONNX_MODEL, "onnx/model.onnx"), options)
    tokenizer = AutoTokenizer.from_pretrained(_MODEL)

    def embed_batch(inputs: list[list[int]]) -> np.ndarray:
        width = max(map(len, inputs))
        ids = np.array([tokens + [tokenizer.pad_token_id] * (width - len(tokens)) for tokens in inputs])
        mask = (ids != tokenizer.pad_token_id).astype(np.int64)
        hidden, *_ = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids})
        sums: np.ndarray = (mask[:, None].astype(np.float32) @ hidden)[:, 0]
        return sums

    def embed(texts: Sequence[str]) -> np.ndarray:
        inputs = tokenizer(list(texts), truncation=True, max_length=_MAX_TOKENS).input_ids
        order = np.argsort([len(tokens) for tokens in inputs])
        batches = ([inputs[i] for i in order[first : first + _BATCH]] for first in range(0, len(order), _BATCH))
        sums = np.concatenate([embed_batch(batch) for batch in batches])[np.argsort(order)]
        normalized: np.ndarray = sums / np.linalg.norm(sums, axis=1, keepdims=True)
        return normalized

    return embed


PROGRAMS = {
    "ATOM in vLLM": in_vllm,
    "sentence-transformers": in_sentence_transformers,
    "ONNX Runtime": in_onnx_runtime,
}


def main() -> None:
    """Answers each line with the seconds and the embeddings of one round, as JSON."""
    answer = answerer()
    program, threads = sys.argv[1:]
    embed = PROGRAMS[program](int(threads))
    for _ in sys.stdin:
        start = time.perf_counter()
        embeddings = embed(SENTENCES)
        answer([time.perf_counter() - start, embeddings.tolist()])


if __name__ == "__main__":
    main()
