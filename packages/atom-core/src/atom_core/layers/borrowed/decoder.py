"""A model of transformers', which loads the mapped tensors by its own rules, and runs on ATOM's caches."""

import contextlib
import copy
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from atom_core.checkpoint.claims import Claims, Fetch
from atom_core.checkpoint.formats import WeightFormat
from atom_core.checkpoint.plan import Binder, SelfLoading
from atom_core.checkpoint.sharding import Materializer
from atom_core.errors import CheckpointError, cannot_load
from atom_core.layers.borrowed import attention, probes, products
from atom_core.layers.borrowed.attention_block import Angles, Block, Embeddings, find_blocks
from atom_core.layers.borrowed.replayed import Replayed
from atom_core.layers.context import Context
from atom_core.layers.paged import PagedCache
from atom_core.runtime.cache import CacheSpec
from atom_core.runtime.step import Step

_NOT_GENERAL = "Use a model whose architecture `atom models` lists, or serve this one without ATOM."


class BorrowedDecoder(SelfLoading):
    """`model_class` is a decoder with its output layer. What it cannot run rightly raises CheckpointError."""

    def __init__(self, model_class: Any, hf_config: Any, context: Context) -> None:
        super().__init__()
        attention.register()
        self.context = context
        self._model_class = model_class
        self._config = hf_config
        self._loaded: list[Any] = []  # in a list, or it would become a part of this module
        with self._refusing():
            if not model_class._supports_attention_backend:
                raise NotImplementedError("it does not use transformers' attention interface")
            with torch.device("meta"):
                # This form of the experts reads no data.
                outline = self._from_config(experts_implementation="batched_mm")
            calls = probes.attention_calls(outline)
            self._windows = probes.windows(hf_config.get_text_config(), calls)
        self.num_parameters: int = outline.num_parameters()
        self.caches = nn.ModuleList(map(self._new_cache, calls, self._windows))
        self._attention = [Replayed(context, call.queries.shape[1], call.values.shape[2]) for call in calls]
        self._angles = Angles(context.buffers.new(torch.float32))

    def forget_caches(self) -> None:
        """Once the host has bound others."""
        for replayed in self._attention:
            replayed.clear()

    def claim(self, claims: Claims, path: str) -> Binder:
        claims.taken.update(claims.stored)

        def bind(fetch: Fetch) -> None:
            self._loaded = [self._load({stored.name: fetch(name) for name, stored in claims.stored.items()})]

        return bind

    def shard(self, materializer: Materializer) -> None:
        (model,) = self._loaded = self._loaded or [self._from_config()]
        model.eval().requires_grad_(False)
        matrices = products.take_over(model, self.context, materializer)
        with self._refusing():
            probes.check_independence(model, self._windows)
            blocks = find_blocks(model, self.context, matrices)
        for layer, block in enumerate(blocks):
            self._attention[layer] = Replayed(self.context, len(block.output.weight))
            block.module.forward = partial(self._run_block, layer, block)

    def forward(self, token_ids: Tensor, positions: Tensor, step: Step) -> Tensor:
        self._step = step
        with attention.attending(self._attend):
            output = probes.run(self._loaded[0], token_ids, positions)
        self._output_class = type(output)
        hidden: Tensor = output.last_hidden_state[0]
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        """The whole model's forward pass, with its decoder skipped, since many models go on to scale their logits."""
        (model,) = self._loaded
        decoder = model.get_decoder()
        decoder.forward = lambda *args, **kwargs: self._output_class(last_hidden_state=hidden[None])
        try:
            logits: Tensor = model(input_ids=torch.zeros(1, len(hidden), dtype=torch.int64)).logits[0]
        finally:
            del decoder.forward
        return logits.float()

    def _new_cache(self, call: attention.Call, window: int | None) -> PagedCache:
        _, num_kv_heads, key_width = call.keys.shape
        spec = CacheSpec("kv", num_kv_heads, (key_width, call.values.shape[2]), self.context.cache_dtype, window)
        return PagedCache(self.context, call.queries.shape[1], spec)

    def _run_block(
        self, layer: int, block: Block, hidden_states: Tensor, position_embeddings: Embeddings, **options: Any
    ) -> tuple[Tensor, None]:
        attention.check_causal(block.module, options.get("attention_mask"), options)
        cache = self.caches[layer]
        assert isinstance(cache, PagedCache)
        cos_sin = self._angles(position_embeddings)
        plan = self._step.plans[cache.name]
        op = partial(block.run, self.context, cache, self._step, cos_sin)
        return self._attention[layer](op, hidden_states, key=(plan, plan.launch_shape())), None

    def _attend(self, call: attention.Call) -> Tensor:
        step = self._step
        cache = self.caches[call.layer]
        assert isinstance(cache, PagedCache)

        def attend(out: Tensor, queries: Tensor, keys: Tensor, values: Tensor) -> None:
            plan = cache.write(step, keys, values)
            key_cache, value_cache = cache.tensors
            kernels = self.context.kernels
            kernels.attention(out, queries, key_cache, value_cache, plan, call.scale, call.sinks, call.soft_cap)

        plan = step.plans[cache.name]
        key = (plan, plan.launch_shape())
        return self._attention[call.layer](attend, call.queries, call.keys, call.values, key=key)

    def _from_config(self, **options: Any) -> Any:
        options |= {"dtype": self.context.dtype, "attn_implementation": attention.IMPLEMENTATION}
        return self._model_class._from_config(copy.deepcopy(self._config), **options).eval()

    def _load(self, tensors: dict[str, Tensor]) -> Any:
        """transformers would draw at random whatever it does not find."""
        model, report = self._model_class.from_pretrained(
            None,
            config=copy.deepcopy(self._config),
            state_dict=tensors,
            dtype=self.context.dtype,
            attn_implementation=attention.IMPLEMENTATION,
            experts_implementation="eager",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        problems = {
            "Missing tensors": report["missing_keys"],
            "Misshapen tensors": [name for name, *_ in report["mismatched_keys"]],
            "Unexpected tensors": report["unexpected_keys"],
        }
        claims = Claims({}, WeightFormat())
        for kind, names in problems.items():
            for name in sorted(names):
                claims.report(kind, name)
        if claims.problems():
            raise claims.error()
        return model

    @contextlib.contextmanager
    def _refusing(self) -> Iterator[None]:
        """transformers' code may fail in any way on a use that it was not written for."""
        try:
            yield
        except Exception as error:
            raise refusal(self._model_class.__name__, error) from error


def refusal(architecture: str, cause: object) -> CheckpointError:
    """Of a model that the general path cannot run rightly."""
    return cannot_load(f"it has no code of its own for {architecture}, and on the general path {cause}", _NOT_GENERAL)
