"""The draft loop, with each source of drafts."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from atom_core import CheckpointError, Runner
from atom_core.errors import UnsupportedError
from atom_core.speculation.ngrams import find_match
from atom_core.speculation.records import NO_TOKEN, Options
from atom_core.speculation.verify import count_new_tokens
from tests.support.core.drafting import PROMPTS, Host, assert_drafts_as_stated
from tests.support.models import checkpoints, eagle, heads, reference


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v4", "qwen3.5"])
def test_an_mtp_head(tmp_path, name):
    pair = heads.WithHead(name)
    assert_drafts_as_stated(Host(pair.save(tmp_path), Options("mtp", 3)), pair)


@pytest.mark.parametrize("as_speculators_saves", [False, True])
def test_an_eagle3_head(tmp_path, as_speculators_saves):
    pair = eagle.WithEagle(own_embeddings=as_speculators_saves, norm_before_residual=as_speculators_saves)
    target, head = pair.save(tmp_path)
    assert_drafts_as_stated(Host(target, Options("eagle3", 3, str(head))), pair)


@pytest.mark.parametrize(
    "spelling",
    [
        {"eagle_aux_hidden_state_layer_ids": [0, 1, 5]},
        {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 4]}},
    ],
    ids=["inputs", "outputs"],
)
def test_the_layers_that_a_head_names(tmp_path, monkeypatch, spelling):
    monkeypatch.setattr(eagle, "TAPPED", [1, 2, 5] if "eagle_config" in spelling else [0, 1, 5])
    pair = eagle.WithEagle()
    target, head = pair.save(tmp_path)
    checkpoints.edit_config(head, **spelling)
    assert_drafts_as_stated(Host(target, Options("eagle3", 2, str(head))), pair, steps=1)


def test_a_trained_eagle3_head_is_accepted(striding):
    target, head = striding
    host = Host(target, Options("eagle3", 2, str(head)))
    assert host.generate(eagle.STRIDES, 20) == reference.greedy(target, eagle.STRIDES, 20)
    assert host.num_accepted > 0.8 * host.num_drafted


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "deepseek-v3"])
def test_a_model_accepts_all_of_its_own_drafts(tiny, name):
    """The second prompts get pages that hold the first."""
    host = Host(tiny(name), Options("draft_model", 3, str(tiny(name))))
    for prompts in (PROMPTS, [[7, *ids[1:]] for ids in PROMPTS]):
        assert host.generate(prompts, 12) == reference.greedy(tiny(name), prompts, 12)
    assert host.num_accepted == host.num_drafted > 0


@pytest.mark.parametrize("target", ["llama", "qwen3-next"])
def test_a_small_model_drafts_as_it_would_go_on(tiny, target):
    host = Host(tiny(target), Options("draft_model", 3, str(tiny("qwen3"))))
    host.start(PROMPTS)
    for _ in range(4):
        host.step()
        assert host.drafts.tolist() == reference.greedy(tiny("qwen3"), host.texts, 3)
    assert host.generate(PROMPTS, 12) == reference.greedy(tiny(target), PROMPTS, 12)


def test_a_request_outlives_the_drafts_table_of_positions(tiny, tmp_path):
    config = transformers.GPT2Config(vocab_size=checkpoints.VOCABULARY, n_positions=24, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    host = Host(tiny("llama"), Options("draft_model", 3, str(tmp_path)))
    assert host.generate(PROMPTS, 8) == reference.greedy(tiny("llama"), PROMPTS, 8)


@pytest.mark.parametrize(("target_rows", "draft_rows"), [(256, 224), (199, 256)])
def test_a_draft_whose_table_is_padded_otherwise(tmp_path, target_rows, draft_rows):
    """The same weights, with random padding. So the larger table's model often chooses a row that the other lacks."""
    for name, rows in (("target", target_rows), ("draft", draft_rows)):
        model = checkpoints.random_model("llama", vocab_size=256)
        model.resize_token_embeddings(rows)
        model.save_pretrained(tmp_path / name)
    expected = reference.greedy(tmp_path / "target", PROMPTS, 24)
    host = Host(tmp_path / "target", Options("draft_model", 3, str(tmp_path / "draft")))
    assert host.generate(PROMPTS, 24) == expected
    if target_rows < draft_rows:
        assert host.num_accepted == host.num_drafted > 0
    else:
        assert max(map(max, expected)) >= draft_rows
        assert host.num_accepted > 0


def test_a_draft_is_found_in_the_targets_download_folder(tiny, tmp_path, monkeypatch):
    commit = "0" * 40
    shutil.copytree(tiny("llama"), tmp_path / "models--own--draft/snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    host = Host(tiny("llama"), Options("draft_model", 2, "own/draft", commit, cache_dir=str(tmp_path)))
    host.generate(PROMPTS, 4)
    assert host.num_accepted == host.num_drafted > 0


@pytest.mark.parametrize("method", ["ngram", "draft_model"])
def test_text_is_the_same_when_drafts_come_and_go(tiny, monkeypatch, method):
    monkeypatch.delenv("ATOM_FIXED_DRAFTS")
    host = Host(tiny("qwen3-next"), Options(method, 4, str(tiny("llama"))))
    assert host.generate(PROMPTS[:2], 70) == Runner(tiny("qwen3-next")).generate(PROMPTS[:2], 70)


@given(st.lists(st.integers(0, 2), min_size=1, max_size=14), st.integers(1, 3), st.integers(0, 3))
def test_ngram_lookup(history, shortest, extra):
    sizes = range(shortest, shortest + extra + 1)
    copies = [(n, end) for n in sizes for end in range(n, len(history)) if history[end - n : end] == history[-n:]]
    match = find_match(np.array(history), shortest, shortest + extra)
    if not copies:
        assert match is None
        return
    length, end = max(copies)
    assert (match.length, match.continuation.tolist()) == (length, history[end:])


@given(st.lists(st.tuples(st.integers(NO_TOKEN, 1), st.integers(NO_TOKEN, 1)), max_size=5), st.integers(0, 1))
def test_a_token_stands_if_the_drafts_before_it_were_chosen(drafts_and_next, first):
    chosen = [first]
    for draft, following in drafts_and_next:
        if draft != chosen[-1] or following == NO_TOKEN:
            break
        chosen.append(following)
    drafts, later = torch.tensor(drafts_and_next, dtype=torch.int64).view(-1, 2).T
    assert count_new_tokens(drafts[None], torch.tensor([[first, *later]])).tolist() == [len(chosen)]


_MISFITS = {
    "vocabulary": (lambda f: checkpoints.edit_config(f, vocab_size=300), "vocab_size is 300, but the target's is 199"),
    "width": (lambda f: checkpoints.edit_config(f, hidden_size=96), "hidden_size is 96, but the target's is 72"),
    "tensor": (lambda f: checkpoints.edit_tensors(f, lambda t: t.pop("fc.weight")), "Missing tensors: model.fc.weight"),
    "table": (lambda f: checkpoints.edit_tensors(f, lambda t: t.pop("d2t")), "Missing tensors: d2t"),
    "layers": (lambda f: checkpoints.edit_config(f, eagle_aux_hidden_state_layer_ids=[1, 2, 9]), "the target has 6"),
    "variant": (lambda f: checkpoints.edit_config(f, norm_before_fc=True), "norm_before_fc is True"),
}


@pytest.mark.parametrize("misfit", _MISFITS)
def test_a_head_that_does_not_fit(tmp_path, misfit):
    target, head = eagle.WithEagle().save(tmp_path)
    spoil, message = _MISFITS[misfit]
    spoil(head)
    with pytest.raises(CheckpointError, match=f"{message}.*is the draft"):
        Host(target, Options("eagle3", 2, str(head)))


def test_a_model_that_cannot_draft(tiny, tmp_path):
    checkpoints.random_model("llama", vocab_size=800).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="its vocabulary has 800 tokens, and the target's 199"):
        Host(tiny("llama"), Options("draft_model", 2, str(tmp_path)))
    with pytest.raises(UnsupportedError, match="draft model with recurrent layers"):
        Host(tiny("llama"), Options("draft_model", 2, str(tiny("qwen3-next"))))
    with pytest.raises(UnsupportedError, match="draft model with block-sparse attention"):
        Host(tiny("llama"), Options("draft_model", 2, str(tiny("minimax-m3"))))


def test_a_dspark_head_is_left_out_or_refused_by_name(tiny, tmp_path):
    folder = checkpoints.copy(tiny("deepseek-v4"), tmp_path)
    parts = ["0.main_proj", "0.main_norm", "1.attn.wq_a", "2.markov_head.markov_w1", "2.confidence_head.proj"]
    checkpoints.edit_tensors(
        folder, lambda tensors: tensors.update({f"mtp.{part}.weight": torch.ones(2) for part in parts})
    )
    assert Runner(folder).generate(PROMPTS, 4) == reference.greedy(tiny("deepseek-v4"), PROMPTS, 4)
    with pytest.raises(CheckpointError, match="its draft head is a DSpark one"):
        Host(folder, Options("mtp", 2))
