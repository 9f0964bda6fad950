"""MTP heads, and verifying draft tokens."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers.modeling_layers import MtpModel

from atom_core import CheckpointError, Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.decoding.batches import Chunk
from atom_core.runtime.state import StatePlan
from atom_core.runtime.step import PagedBatch
from atom_core.standalone.pages import PagePool
from tests.support.models import checkpoints, heads, quantization, reference
from tests.support.models.checkpoints import prompt

_LENGTH = 41
_PAGES = range(6)


def load(folder, speculation="head"):
    model = Backbone(images=False, speculation=speculation).build(Config.read(folder), torch.float32)
    plan_load(model, folder).bind(model.context.device)
    return model, PagePool(model, 2 * len(_PAGES), 8)


@torch.inference_mode()
def drafted(folder, ids, chunk):
    """The head's logits on the model's states, then on its own."""
    model, pool = load(folder)
    logits = []
    for first in range(0, _LENGTH, chunk):
        own = slice(first, min(first + chunk, _LENGTH))
        step, batch = pool.describe([Chunk(ids[own], first, _PAGES)])
        pool.plan(batch)
        hidden = model(step)
        hidden = model(replace(step, token_ids=torch.tensor(ids[1:][own]), prior_hidden=model.hidden_for_draft(hidden)))
        logits.append(model.logits(hidden))
    step, batch = pool.describe([Chunk(ids[-1:], _LENGTH, _PAGES)])
    pool.plan(batch)
    return torch.cat([*logits, model.logits(model(replace(step, prior_hidden=model.hidden_for_draft(hidden)[-1:])))])


@pytest.mark.parametrize("name", heads.NAMES)
def test_head(tmp_path, name):
    pair = heads.WithHead(name)
    ids = torch.tensor([prompt(_LENGTH + 2)])
    with torch.no_grad():
        logits, prior = pair.model(ids[:, :_LENGTH])
        _, own = pair.head(ids[:, 1:-1], prior)
        expected, _ = pair.head(ids[:, 1:], torch.cat([prior, own[:, -1:]], dim=1))
    pair.save(tmp_path)
    torch.testing.assert_close(Runner(tmp_path).logits(ids[0, :_LENGTH]), logits[0], atol=1e-4, rtol=0)
    for chunk in (_LENGTH, 4):
        torch.testing.assert_close(drafted(tmp_path, ids[0].tolist(), chunk), expected[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe"])
@torch.no_grad()
def test_head_against_transformers_own(tmp_path, name):
    pair = heads.WithHead(name)
    ids = torch.tensor([prompt(_LENGTH + 2)])
    model = reference.load(pair.save(tmp_path))
    decoder = pair.whole.model
    theirs = MtpModel(model, 1).eval()
    parts = {"mtp_block": decoder.layers[-1], "post_norm": decoder.norm}
    for part, module in (parts | {key: getattr(pair, key) for key in ("enorm", "hnorm", "eh_proj")}).items():
        getattr(theirs.layers[0], part).load_state_dict(module.state_dict())
    prior = model.model(ids[:, :_LENGTH]).last_hidden_state
    hidden = theirs.forward_layer(0, prior, torch.arange(_LENGTH)[None], None, input_ids=ids[:, 1:-1])
    actual = drafted(tmp_path, ids[0].tolist(), _LENGTH)[:-1]
    torch.testing.assert_close(actual, model.lm_head(hidden)[0], atol=1e-4, rtol=0)


def test_an_unquantized_head_in_an_fp8_model(tmp_path):
    """It has no scales, and the ignore list does not name it."""
    quantized, dequantized = quantization.save_pair("deepseek-v3", "fp8 blocks", tmp_path, num_hidden_layers=4)
    plain = load_file(dequantized / "model.safetensors")
    head = {name: tensor.bfloat16() for name, tensor in plain.items() if name.startswith("model.layers.3.")}
    width = len(plain["model.norm.weight"])
    head |= {
        f"model.layers.3.{name}.weight": torch.rand(width) + 0.5 for name in ("enorm", "hnorm", "shared_head.norm")
    }
    head["model.layers.3.eh_proj.weight"] = torch.randn(width, 2 * width).bfloat16() / 10

    def swap(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.3.")]:
            del tensors[name]
        tensors |= head

    for folder in (quantized, dequantized):
        checkpoints.edit_tensors(folder, swap)
        checkpoints.edit_config(folder, num_hidden_layers=3, num_nextn_predict_layers=1)
    actual, expected = (drafted(folder, prompt(_LENGTH + 2), _LENGTH) for folder in (quantized, dequantized))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_a_head_that_is_absent_or_incomplete(tiny, tmp_path):
    with pytest.raises(CheckpointError, match="LlamaForCausalLM has no MTP head"):
        load(tiny("llama"))
    with pytest.raises(CheckpointError, match="stores no MTP head"):
        load(tiny("qwen3-next"))
    folder = heads.WithHead("deepseek-v3").save(tmp_path)
    checkpoints.edit_tensors(folder, lambda tensors: tensors.pop("model.layers.3.hnorm.weight"))
    with pytest.raises(CheckpointError, match=r"Missing tensors: mtp\.3\.hnorm\.weight\. Check"):
        load(folder)
    checkpoints.edit_config(folder, num_nextn_predict_layers=0)
    with pytest.raises(CheckpointError, match="has no MTP head"):
        load(folder)


@pytest.mark.parametrize("name", ["mistral", "deepseek-v3", "glm-dsa", "deepseek-v4", "qwen3-next", "qwen3.5"])
@torch.inference_mode()
def test_rejected_drafts_leave_no_trace(tiny, name):
    """Two requests accept from none to all of three drafts, between steps that have no drafts."""
    model, pool = load(tiny(name), "host")
    texts = [prompt(48, seed) for seed in (1, 2)]
    expected = [reference.logits(tiny(name), text) for text in texts]
    done = [0, 0]
    for accepted in [(None, 1), (0, None), (3, 3), (None, None), (1, 0), (2, 3)] * 3:
        kept = [1 + (count or 0) for count in accepted]
        wrong = [0 if count is None else 3 - count for count in accepted]
        chunks = [
            Chunk(
                texts[i][done[i] :][: kept[i]] + [7] * wrong[i],
                done[i],
                range(6 * i, 6 * i + 6),
                accepted[i] is not None,
            )
            for i in range(2)
        ]
        for i, hidden in enumerate(pool.run(chunks)):
            actual = model.logits(hidden[: kept[i]])
            torch.testing.assert_close(actual, expected[i][done[i] :][: kept[i]], atol=1e-4, rtol=0)
            done[i] += kept[i]
        model.commit_accepted(pool.describe(chunks)[0].plans, torch.tensor(wrong))


def test_settling_leaves_state_at_the_end_of_a_page():
    plan = StatePlan(16, 8, torch.device("cpu"))
    table = torch.tensor([[1, 2], [3, 4], [5, 6]])
    starts = torch.tensor([0, 4, 5, 9])
    has_drafts = torch.tensor([True, False, True])
    plan.update(PagedBatch(starts, torch.tensor([10, 3, 12]), table, torch.zeros(9), has_drafts))
    assert plan.segments[:3].tolist() == [[0, 4, 1, -1], [4, 1, 3, 3], [5, 4, 5, -1]]
    first, second = plan.commit_segments(torch.tensor([1, 0, 2]))
    assert first.tolist() == [[0, 2, 1, 1], [4, 2, 5, 6]]
    assert second[:, 1].tolist() == [1, 0]
    assert second[0].tolist() == [2, 1, 1, 2]
