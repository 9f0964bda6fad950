"""A host, with or without drafts, in whichever environment runs this. It times each job on its standard input."""

import json
import sys

from benchmarks.engine import Sglang, Vllm
from benchmarks.processes import answerer


def main() -> None:
    """A job has questions to ask at once, a temperature and a number of tokens. Its answer is their rate."""
    answer = answerer()
    host, model, options = sys.argv[1:]
    engine = (Vllm if host == "vllm" else Sglang)(model, "bfloat16", **json.loads(options))
    for line in sys.stdin:
        job = json.loads(line)
        engine.temperature = job["temperature"]
        chats = [[{"role": "user", "content": question}] for question in job["questions"]]
        prompts = engine.tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
        answer(engine.decode_rate(prompts, job["tokens"]))


if __name__ == "__main__":
    main()
