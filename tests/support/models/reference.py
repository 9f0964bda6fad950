"""What transformers says. Every model is judged against it."""

import functools

import torch
import transformers
from transformers import AutoTokenizer

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
REAL_LARGER = ["HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.3-2b-instruct"]
REAL_WITHOUT_ROW = "openai-community/gpt2"
SAMPLINGS = [
    {},
    {"temperature": 0.5, "top_k": 12},
    {"temperature": 0.7, "top_p": 0.6},
    {"temperature": 1.3, "min_p": 0.3},
]
PASSAGE = (
    "The lighthouse stood on a spur of rock two miles from the harbour, and for forty years the same family kept it. "
    "Every evening the keeper climbed one hundred and twelve steps, trimmed the wick, and wound the clockwork that "
    "turned the lens. In winter the supply boat could not land for weeks, so they salted fish, mended nets and read "
    "the same six books aloud. When the lamp was finally made electric, the youngest daughter wrote down everything "
    "that she remembered: the names of the ships, the order of the storms, and the recipe for her mother's bread. "
)


@functools.cache
def load(model, dtype=torch.float32):
    """By its own class, since hosts register theirs with transformers' automatic ones."""
    (name,) = transformers.PreTrainedConfig.get_config_dict(model)[0]["architectures"]
    if name == "KimiK3ForConditionalGeneration":
        from tests.support.models import kimi_k3

        return kimi_k3.random_model()
    if name == "DeciLMForCausalLM":
        from tests.support.models import llama_nemotron

        return llama_nemotron.random_model()
    return getattr(transformers, name).from_pretrained(model, dtype=dtype, attn_implementation="eager").eval()


@functools.cache
def tokenizer(model=REAL_MODEL):
    return AutoTokenizer.from_pretrained(model)


@torch.inference_mode()
def logits(model, token_ids, dtype=torch.float32):
    return load(model, dtype)(torch.tensor([token_ids])).logits[0].float()


@torch.inference_mode()
def greedy(model, prompts, max_tokens):
    def continuation(ids):
        mask = torch.ones(1, len(ids), dtype=torch.int64)
        output = load(model).generate(
            torch.tensor([ids]), attention_mask=mask, max_new_tokens=max_tokens, do_sample=False
        )
        return output[0, len(ids) :].tolist()

    return [continuation(ids) for ids in prompts]


def mixed_prompts(model=REAL_MODEL):
    """From one token to over a hundred. The chat ends by itself, early."""
    words = tokenizer(model)
    chat = words.apply_chat_template(
        [{"role": "user", "content": "What is 2 + 2?"}], add_generation_prompt=True, tokenize=False
    )
    return [
        words.encode(text) for text in ("Once", "The capital of France is", "def fibonacci(n):", chat, PASSAGE + "She")
    ]


def assert_distribution(model, prompt, sampling, draws):
    """A chi-square test of tokens that were drawn to follow `prompt`."""
    warpers = {
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    scores = logits(model, prompt)[-1:]
    for name, value in sampling.items():
        scores = warpers[name](value)(None, scores)
    expected = scores[0].double().softmax(-1) * len(draws)
    observed = torch.tensor(draws).bincount(minlength=len(expected))

    assert not observed[expected == 0].any()
    common = expected >= 5
    chi_square = ((observed - expected)[common] ** 2 / expected[common]).sum()
    assert torch.special.gammaincc(common.sum() / 2, chi_square / 2) > 1e-3
