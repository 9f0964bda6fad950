"""A NaN or an infinity reaches just the tokens that see it, and never becomes a plausible number."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from atom_core import CheckpointError, Runner
from atom_core.decoding.batches import Chunk
from atom_core.standalone.pages import PagePool
from tests.support.kernels.poisoning import CASES, Trial
from tests.support.kernels.tensors import REFERENCE
from tests.support.marks import slow_except
from tests.support.models import checkpoints
from tests.support.models.checkpoints import ONE_OF_EACH_FAMILY, prompt

_QUICK = ("llama", "gpt-oss", "deepseek-v32", "qwen3-next", "gemma4")
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)


@each_case
def test_cpu_kernels(cpu, case):
    for seed in range(90):
        case(cpu, Trial(seed, most_tokens=70))


@each_case
def test_reference_kernels(case):
    for seed in range(18):
        case(REFERENCE, Trial(seed, most_tokens=20))


@torch.inference_mode()
def raw_logits(model, pool, chunks):
    """Of each chunk, with no check that they are finite."""
    return [model.logits(hidden).clone() for hidden in pool.run(chunks)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ONE_OF_EACH_FAMILY)
def test_a_nan_embedding_spares_earlier_tokens_and_other_requests(tiny, tmp_path, name, dtype):
    ids = prompt(45)
    neighbour_chunk = Chunk(prompt(30, seed=1), 0, range(6, 10))
    chunks = [Chunk(ids, 0, range(6)), neighbour_chunk]
    bad_token = min(set(range(checkpoints.VOCABULARY)) - {*ids, *neighbour_chunk.token_ids})

    def poison(tensors):
        names = ("embed_tokens.weight", "backbone.embeddings.weight")
        (table,) = (tensor for key, tensor in tensors.items() if key.endswith(names))
        table[bad_token, 0] = math.nan

    folder = checkpoints.copy(tiny(name), tmp_path)
    checkpoints.edit_tensors(folder, poison)
    model = Runner(folder, dtype).model
    pool = PagePool(model, pages=10, page_size=8)
    clean, clean_neighbour = raw_logits(model, pool, chunks)
    for position in (1, 23, 44):
        bad_chunk = Chunk([*ids[:position], bad_token, *ids[position + 1 :]], 0, range(6))
        poisoned, neighbour = raw_logits(model, pool, [bad_chunk, neighbour_chunk])
        assert poisoned[position].isnan().all()
        # The NaN token goes to other experts, which moves other tokens between kernels that sum in another order.
        tolerance = {"rtol": 0, "atol": 1e-4 if dtype == torch.float32 else 0.1}
        torch.testing.assert_close(poisoned[:position], clean[:position], **tolerance)
        torch.testing.assert_close(neighbour, clean_neighbour, **tolerance)
    # Its pages, its state and every buffer are as good as new for the next request.
    assert torch.equal(raw_logits(model, pool, chunks)[0], clean)


@pytest.mark.parametrize("name", slow_except(_QUICK, ONE_OF_EACH_FAMILY))
def test_a_nan_weight_never_gives_other_finite_logits(tiny, tmp_path, name):
    def logits(folder):
        model = Runner(folder).model
        return raw_logits(model, PagePool(model, pages=5, page_size=8), [Chunk(prompt(40), 0, range(5))])[0]

    clean = logits(tiny(name))
    folder = checkpoints.copy(tiny(name), tmp_path)
    tensors = load_file(tiny(name) / "model.safetensors")
    random = torch.Generator().manual_seed(0)
    noticed = 0
    for key, tensor in tensors.items():
        is_like_another = ".experts." in key and ".experts.0." not in key and tensor.ndim == 2 and "bias" not in key
        if is_like_another or not tensor.is_floating_point() or "vision" in key or "visual" in key:
            continue
        poisoned = tensor.clone()
        poisoned.view(-1)[torch.randint(tensor.numel(), (), generator=random)] = math.nan
        (folder / "model.safetensors").unlink()
        save_file(tensors | {key: poisoned}, folder / "model.safetensors")
        actual = logits(folder)
        finite = actual.isfinite().all(1)
        torch.testing.assert_close(actual[finite], clean[finite], rtol=0, atol=1e-4, msg=key)
        noticed += not finite.all()
    assert noticed > 15


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_nan_weight_is_not_quantized_to_zero(tiny, tmp_path, monkeypatch, kind):
    folder = checkpoints.copy(tiny("llama"), tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"][3, 5].fill_(math.nan))
    monkeypatch.setenv("ATOM_QUANTIZE", kind)
    with pytest.raises(CheckpointError, match="ATOM_QUANTIZE cannot take"):
        Runner(folder)
