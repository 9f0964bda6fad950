"""The check at start on a release of a host that ATOM is not tested with.

The plugin sends `probes` through the host, all at once, and gives the answers to `find_fault` on every rank. That runs
the same tokens on the same weights without the host, and compares logprobs and choices. A model that embeds or
classifies has `pooled_inputs` and `find_pooled_fault` in their place.
"""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from atom_core.checkpoint.sentence_transformers.pooling import Pooling
from atom_core.comparison import relative_error
from atom_core.kernels.sampling import SamplingKernels
from atom_core.layers.pooling import DenseModules, pool
from atom_core.models.base.language_model import LanguageModel
from atom_core.runtime.sampling import Sampling
from atom_core.standalone.guest import hidden_states

NEW_TOKENS = 16
_PAGE_CROSSING = 62  # a prompt whose answer goes on into a second page, at the usual sizes of pages
_SAME = 1e-4
"""Logprobs that differ by less come from the same logits, and so must lead to the same token."""
_NOISE_FACTOR = 4


@dataclass(frozen=True)
class Probe:
    """A request for `NEW_TOKENS` tokens that ignores the end of sequence, with each token's logprob before any rule."""

    subject: str
    prompt: Sequence[int] = ()
    temperature: float = 0
    seed: int = 1
    top_k: int | None = None
    top_p: float = 1
    min_p: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    frequency_penalty: float = 0
    presence_penalty: float = 0
    repetition_penalty: float = 1


@dataclass(frozen=True)
class Answer:
    """What the host gave for a probe."""

    tokens: Sequence[int]
    logprobs: Sequence[float]
    """Of the prompt's tokens but the first, and then of `tokens`."""


def probes(vocab_size: int, context_length: int) -> list[Probe]:
    """One for each rule of sampling. Their prompts differ in length, so that a mix-up of rows shows."""
    tokens = random.Random(0)
    favoured = tokens.sample(range(vocab_size), 4)
    # Penalties then have to wear down a lead, which takes a number of tokens that depends on their exact size.
    lead = dict(zip(favoured, (100.0, 88.0, 85.0, 82.0), strict=True))
    rules = [
        Probe("greedy decoding"),
        Probe("a temperature", temperature=0.6),
        Probe("top_k", temperature=1.5, top_k=3),
        Probe("top_p", temperature=1.5, top_p=0.4),
        Probe("min_p", temperature=1.5, min_p=0.5),
        Probe("frequency and presence penalties", logit_bias=lead, frequency_penalty=2, presence_penalty=1.5),
        Probe("a repetition penalty", repetition_penalty=0.6),
    ]
    lengths = [_PAGE_CROSSING, *range(2, len(rules) + 1)]
    room = max(1, context_length - NEW_TOKENS - 2)
    return [
        replace(probe, prompt=tokens.choices(range(vocab_size), k=min(length, room)))
        for probe, length in zip(rules, lengths, strict=True)
    ]


def find_fault(
    model: LanguageModel,
    asked: Sequence[Probe],
    answers: Sequence[Answer],
    *,
    penalizes_prompt: bool,
    has_own_rules: bool = False,
) -> str | None:
    """How the host's answers differ from ATOM's own, if they do. Only the last pipeline stage can tell.

    `penalizes_prompt` says whether the host's repetition penalty counts the prompt's tokens. If the user
    `has_own_rules` that may change any choice, only logprobs are compared.
    """
    pairs = list(zip(asked, answers, strict=True))
    for probe, answer in pairs:
        is_whole = len(answer.tokens) == NEW_TOKENS and len(answer.logprobs) == len(probe.prompt) - 1 + NEW_TOKENS
        if not is_whole or not all(0 <= token < model.vocab_size for token in answer.tokens):
            return f"With {probe.subject}, it gave no whole answer of {NEW_TOKENS} tokens."
    sequences = [[*probe.prompt, *answer.tokens] for probe, answer in pairs]
    inputs = [sequence[:-1] for sequence in sequences]
    stepwise = hidden_states(model, inputs, [len(probe.prompt) for probe in asked])
    at_once = hidden_states(model, inputs, list(map(len, inputs)))
    if not model.context.groups.is_last_stage:
        return None

    errors = []
    noise = []
    wrong_choices = []
    num_agreeing = 0
    for (probe, answer), sequence, hidden, other_hidden in zip(pairs, sequences, stepwise, at_once, strict=True):
        logits = model.logits(hidden)
        logprobs = _logprobs(logits, sequence)
        errors.append((torch.tensor(answer.logprobs) - logprobs).abs())
        noise.append((_logprobs(model.logits(other_hidden), sequence) - logprobs).abs())
        for position in range(len(probe.prompt) - 1, len(logits)):
            expected = _choose(logits[position], probe, sequence[: position + 1], penalizes_prompt)
            if expected == sequence[position + 1]:
                num_agreeing += 1
            elif errors[-1][position] < _SAME:
                wrong_choices.append(f"With {probe.subject}, it chose token {sequence[position + 1]}, not {expected}.")

    # A fault may spoil only one answer. Rounding may spoil a few of its tokens, by tipping a choice of experts.
    worst_answer = max(float(of_probe[-NEW_TOKENS:].median()) for of_probe in errors)
    error = max(float(torch.cat(errors).mean()), worst_answer)
    if not error <= (bound := _bound(float(torch.cat(noise).mean()), model.context.dtype)):
        return f"Its logprobs are off by {error:.2g}, where rounding explains {bound:.2g}."
    if has_own_rules:
        return None
    if wrong_choices:
        return wrong_choices[0]
    if num_agreeing < NEW_TOKENS * len(asked) * 3 / 4:
        return f"Only {num_agreeing} of its {NEW_TOKENS * len(asked)} tokens are those that ATOM would choose."
    return None


def pooled_inputs(vocab_size: int, context_length: int) -> list[list[int]]:
    """Token ids for a model that embeds or classifies."""
    tokens = random.Random(0)
    return [tokens.choices(range(vocab_size), k=min(length, context_length - 1)) for length in (11, 3, 6)]


def find_pooled_fault(
    model: LanguageModel, inputs: Sequence[Sequence[int]], outputs: Sequence[Sequence[Any]], pooling: Pooling
) -> str | None:
    """As `find_fault`. `outputs` are embeddings of any length and norm, or else a classifier's scores."""
    inputs = [tokens[: pooling.unpadded_length(tokens)] for tokens in inputs]
    lengths = list(map(len, inputs))
    # Each alone, since a step that is not causal must hold whole inputs.
    hidden = torch.cat([hidden_states(model, [tokens], [len(tokens)])[0] for tokens in inputs])
    if not model.context.groups.is_last_stage:
        return None
    given = torch.cat([torch.atleast_2d(torch.tensor(output)) for output in outputs])
    expected = hidden.float() if pooling.per_token else pool(hidden, lengths, pooling.mode)
    if model.classifier:
        expected = pooling.activate(model.classifier(expected))
    else:
        given = functional.normalize(given)
        expected = DenseModules(model.context, model.hidden_size, pooling.dense).load()(expected)
        expected = functional.normalize(expected[:, : given.shape[1]])
    error = float(relative_error(given, expected))
    if error > (bound := _bound(torch.finfo(model.context.dtype).eps, model.context.dtype)):
        return f"Its results are off by {error:.2g} of their length, where rounding explains {bound:.2g}."
    return None


def _bound(noise: float, dtype: torch.dtype) -> float:
    """`noise` is how far two sound orders of the same sums lie apart."""
    return _NOISE_FACTOR * max(noise, torch.finfo(dtype).eps) + _SAME


def _logprobs(logits: Tensor, sequence: Sequence[int]) -> Tensor:
    return logits.log_softmax(-1)[range(len(logits)), sequence[1:]]


def _choose(logits: Tensor, probe: Probe, before: Sequence[int], penalizes_prompt: bool) -> int:
    """By the ops' definitions, and so with none of the code that has served the probe."""
    sampling = Sampling(
        logit_bias=probe.logit_bias,
        repetition_penalty=probe.repetition_penalty,
        frequency_penalty=probe.frequency_penalty,
        presence_penalty=probe.presence_penalty,
        temperature=probe.temperature,
        min_p=probe.min_p,
        top_k=probe.top_k or 0,
        top_p=probe.top_p,
        seed=probe.seed,
        penalizes_prompt=penalizes_prompt,
    )
    ops = SamplingKernels()
    plan = ops.new_plan()
    plan.update([ops.rules(sampling, torch.tensor(before), len(probe.prompt))])
    token = torch.zeros(1, dtype=torch.int64)
    arguments = (token, logits[None].clone(), plan, torch.tensor([len(before)]))
    ops.apply_rules(*arguments)
    ops.choose(*arguments)
    return int(token)
