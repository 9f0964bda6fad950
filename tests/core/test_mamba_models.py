"""What `test_models.py` leaves out of the families with Mamba-2 or short convolutions, and of Llama-Nemotron."""

import pytest
import torch

from atom_core import CheckpointError, Runner
from atom_core.checkpoint.files import locate
from atom_core.decoding.batches import Chunk
from atom_core.errors import UnsupportedError
from atom_core.speculation.records import Options
from atom_core.standalone.pages import PagePool
from benchmarks.ranks import Layout
from tests.support.core.drafting import PAGE_SIZE, PROMPTS, Host, assert_drafts_as_stated
from tests.support.core.logits import PAGES, TOKENS, assert_logits
from tests.support.core.parallel import assert_like_one_rank
from tests.support.marks import slow_except
from tests.support.models import checkpoints, reference
from tests.support.models.nemotron_head import NemotronWithHead

NAMES = [*checkpoints.WITH_MAMBA_OR_CONVOLUTIONS, "llama-nemotron"]


@pytest.mark.parametrize("name", slow_except(["mamba2", "lfm2"], NAMES))
@torch.inference_mode()
def test_rejected_drafts_leave_nothing_in_the_state(tiny, name):
    model = Runner(tiny(name), torch.float32).model
    pool = PagePool(model, pages=12, page_size=PAGE_SIZE, state_by_page=True)
    expected = reference.logits(tiny(name), TOKENS)
    pool.run([Chunk(TOKENS[:20], 0, PAGES)])
    start = 20
    for num_right, num_wrong in [(1, 3), (7, 0), (4, 2), (12, 1), (1, 1)]:
        drafted = Chunk(TOKENS[start : start + num_right] + [1] * num_wrong, start, PAGES, has_drafts=True)
        step, batch = pool.describe([drafted])
        pool.plan(batch)
        assert_logits(model.logits(model(step))[:num_right], expected[start : start + num_right])
        model.commit_accepted(step.plans, torch.tensor([num_wrong]))
        start += num_right
    assert_logits(model.logits(*pool.run([Chunk(TOKENS[start:], start, PAGES)])), expected[start:])


def test_nemotrons_mtp_head(tmp_path):
    pair = NemotronWithHead()
    assert_drafts_as_stated(Host(pair.save(tmp_path), Options("mtp", 3)), pair)
    assert_logits(Runner(tmp_path).logits(TOKENS), pair.model(torch.tensor([TOKENS]))[0][0].detach())


def test_a_model_with_no_attention_drafts_only_by_ngrams(tiny):
    host = Host(tiny("mamba2"), Options("ngram", 3))
    prompts = [ids + ids for ids in PROMPTS[:2]]
    assert host.generate(prompts, 20) == reference.greedy(tiny("mamba2"), prompts, 20)
    assert host.num_drafted > 0
    with pytest.raises(UnsupportedError, match="one that has no attention"):
        Host(tiny("mamba2"), Options("draft_model", 3, str(tiny("llama"))))


@pytest.mark.parametrize("name", ["granite4", "nemotron-h"])
def test_the_released_spelling_of_the_layers(tiny, tmp_path, name):
    folder = checkpoints.respell_layers(checkpoints.copy(tiny(name), tmp_path))
    checkpoints.edit_config(folder, time_step_limit=[0.0, float("inf")])
    assert_logits(Runner(folder).logits(TOKENS), reference.logits(tiny(name), TOKENS))


def test_lfm2_is_tied_unless_it_says_otherwise(tmp_path):
    checkpoints.random_model("lfm2", tie_word_embeddings=True).save_pretrained(tmp_path)
    checkpoints.edit_config(tmp_path, ["tie_word_embeddings", "intermediate_size"], block_ff_dim=100)
    assert_logits(Runner(tmp_path).logits(TOKENS), reference.logits(tmp_path, TOKENS))


_LINEAR = [{"attention": {"replace_with_linear": True}, "ffn": {"no_op": True}}] * 5


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mamba2", {"time_step_limit": [2, 1]}, "time_step_limit is .*a lower and an upper limit"),
        ("mamba2", {"n_groups": 3}, "num_heads is 8, but .* multiple of the 3 groups"),
        ("mamba2", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("nemotron-h", {"layers_block_type": ["mamba", "conv"]}, "layers_block_type is"),
        ("nemotron-h", {"num_hidden_layers": 2}, "its pattern has 6 layers"),
        ("nemotron-h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act is 'silu'"),
        ("granite4", {"position_embedding_type": "alibi"}, "position_embedding_type is 'alibi'"),
        ("llama-nemotron", {"block_configs": [{}]}, "a list of 5 objects"),
        ("llama-nemotron", {"block_configs": _LINEAR}, r"block_configs\[0\].attention.replace_with_linear is True"),
    ],
)
def test_a_config_that_would_be_computed_wrongly_is_refused(tiny, tmp_path, name, changes, message):
    folder = checkpoints.copy(tiny(name), tmp_path)
    checkpoints.edit_config(folder, **changes)
    with pytest.raises(CheckpointError, match=message):
        Runner(folder)


# What no GGUF file holds: limits on the step, a norm before the gate, LFM2's biases, and RoPE beside Granite's Mamba-2.
_AS_RELEASED = {
    "mamba2-grouped": {"time_step_limit": [0.0, float("inf")]},
    "lfm2": {"conv_bias": False, "tie_word_embeddings": True},
    "lfm2-moe": {"tie_word_embeddings": True},
    "granite4-dense": {"position_embedding_type": "nope"},
}


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize("name", [name for name in NAMES if name != "falcon-h1-early-norm"])
def test_as_llama_cpps_converter_writes_it(convert, tiny, tmp_path, name):
    folder = tiny(name)
    if name in _AS_RELEASED:
        checkpoints.random_model(name, **_AS_RELEASED[name]).save_pretrained(folder := tmp_path / "saved")
    expected = reference.logits(folder, TOKENS)
    folder = checkpoints.respell_layers(checkpoints.copy(folder, tmp_path))
    if name == "nemotron-h":  # transformers' config class would add keys for experts, and so change the architecture
        checkpoints.edit_config(folder, ["n_routed_experts", "n_group", "topk_group"], model_type="remote_code")
    file = convert(folder, tmp_path / "model.gguf")
    assert_logits(Runner(file, torch.float32).logits(TOKENS), expected)


@pytest.mark.usefixtures("own_cache")
def test_nemotrons_mtp_head_in_gguf(convert, tmp_path):
    pair = NemotronWithHead()
    file = convert(pair.save(tmp_path / "saved"), tmp_path / "model.gguf")
    assert_drafts_as_stated(Host(locate(file), Options("mtp", 3)), pair)


@pytest.mark.slow
def test_on_two_ranks(tiny):
    """`test_parallel.py` has one of each family. These differ in their norms, their biases or their layers."""
    folders = [tiny(name) for name in ("mamba2-grouped", "granite4-dense", "nemotron3-nano", "llama-nemotron")]
    assert_like_one_rank(folders, [Layout(tp=2), Layout(pp=2)])
