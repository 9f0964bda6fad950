"""The encoders and heads that ask something new of a host, and cutting long inputs. The core proves each family."""

import pytest
import torch

from tests.support.hosts import HOST, host, per_host
from tests.support.models import checkpoints, pooling, reference
from tests.support.models.pooling import INPUTS, TEXTS, assert_close

_WITH_TEXT = {"tokenizer": True, "context_length": None, "sglang": {"max_total_tokens": None}}
_TOKEN_IDS = {"context_length": None, "tokenizer": HOST == "vllm"}  # vLLM does not pool without one


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modernbert-classifier", "embedding-gemma", "deberta-classifier", "nomic"])
def test_tiny(tmp_path, name):
    expected = pooling.expected(name, pooling.save(name, tmp_path))
    if name == "nomic":
        pooling.as_remote_nomic(tmp_path)
    with host.engine(tmp_path, **_TOKEN_IDS) as llm:
        pooled = llm.classify if pooling.classifies(name) else llm.embed
        together = torch.as_tensor(pooled(INPUTS))
        assert_close(together, expected)
        assert torch.equal(together, torch.cat([torch.as_tensor(pooled([ids])) for ids in INPUTS]))


@pytest.mark.slow
def test_a_config_that_only_remote_code_knows(tmp_path):
    """Some hosts' transformers lack GTE, so the weights are a Nomic's, and the reference is the core."""
    from atom_core.standalone.pooled import PooledRunner

    def as_gte(tensors):
        for name in list(tensors):
            if ".fc11." in name:
                merged = torch.cat([tensors.pop(name), tensors.pop(name.replace("fc11", "fc12"))])
                tensors[name.replace("fc11", "up_gate_proj")] = merged
        parts = {"layers": "layer", "attn.Wqkv": "attention.qkv_proj", "attn.out_proj": "attention.o_proj"}
        parts |= {"norm1": "attn_ln", "norm2": "mlp_ln", "fc2": "down_proj", "emb_ln": "embeddings.LayerNorm"}
        for old, new in parts.items():
            tensors.update({name.replace(old, new): tensors.pop(name) for name in list(tensors) if old in name})
        biased = ("qkv_proj.weight", "o_proj.weight", "down_proj.weight")
        for name in [name for name in tensors if name.endswith(biased)]:
            tensors[name.replace("weight", "bias")] = torch.randn(len(tensors[name]))

    checkpoints.edit_tensors(pooling.save("nomic", tmp_path), as_gte)
    checkpoints.edit_config(tmp_path, hidden_act="gelu")
    pooling.as_remote_gte(tmp_path)
    with host.engine(tmp_path, **_TOKEN_IDS) as llm:
        assert llm.longest_input == 130
        assert_close(llm.embed(INPUTS), PooledRunner(tmp_path, torch.float32)(INPUTS))


def test_a_classifier_of_tokens_that_cuts_long_inputs(tmp_path, monkeypatch):
    monkeypatch.setenv("ATOM_TRUNCATE", "1")
    long = checkpoints.prompt(200)
    expected = pooling.expected("bert-tokens", pooling.save("bert-tokens", tmp_path), [*INPUTS, long[:130]])
    with host.engine(tmp_path, **_TOKEN_IDS) as llm:
        assert_close(torch.cat(llm.classify_tokens([*INPUTS, long])), expected)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["Qwen2ForRewardModel", "Qwen2ForProcessRewardModel"])
def test_a_reward_model(tmp_path, architecture):
    expected = pooling.save_reward_model(tmp_path, architecture)
    step_tag = INPUTS[1][1]
    options = {}
    if HOST == "vllm":
        from vllm.config import PoolerConfig

        chunks = {"max_num_batched_tokens": 32, "max_num_seqs": 8}
        options = {"pooler_config": PoolerConfig(step_tag_id=step_tag)} if "Process" in architecture else chunks
    with host.engine(tmp_path, **_TOKEN_IDS, vllm=options) as llm:
        actual = llm.classify_tokens(INPUTS)
    for ids, scores, wanted in zip(INPUTS, actual, expected, strict=True):
        if "Process" in architecture:
            assert_close(scores, per_host(vllm=wanted[torch.tensor(ids) == step_tag], sglang=wanted))
        else:
            assert_close(scores, per_host(vllm=wanted, sglang=wanted[-1]))


@pytest.mark.slow
def test_a_long_pair_is_cut_as_in_sentence_transformers(monkeypatch):
    monkeypatch.setenv("ATOM_TRUNCATE", "1")
    document = reference.PASSAGE * 8
    pair = reference.tokenizer(pooling.RERANKER)([pooling.QUERY], [document], truncation=True, max_length=512)
    expected = pooling.expected("bert-classifier", pooling.RERANKER, pair.input_ids, pair.token_type_ids)[:, 0]
    with host.engine(pooling.RERANKER, **_WITH_TEXT) as llm:
        assert_close(llm.score(pooling.QUERY, [document]), expected)


@pytest.mark.slow
@pytest.mark.heavy
def test_the_real_mpnet(monkeypatch):
    monkeypatch.setenv("ATOM_TRUNCATE", "1")
    texts = [*TEXTS, reference.PASSAGE * 8]
    inputs = reference.tokenizer(pooling.REAL_MPNET)(texts, truncation=True, max_length=384).input_ids
    with host.engine(pooling.REAL_MPNET, **_WITH_TEXT) as llm:
        assert_close(llm.embed(texts), pooling.expected("mpnet", pooling.REAL_MPNET, inputs))


@pytest.mark.slow
@pytest.mark.heavy
def test_the_real_tagger():
    texts = ["Ada Lovelace wrote to Charles Babbage from London.", *TEXTS]
    inputs = reference.tokenizer(pooling.REAL_TAGGER)(texts).input_ids
    with host.engine(pooling.REAL_TAGGER, **_WITH_TEXT) as llm:
        assert_close(
            torch.cat(llm.classify_tokens(texts)), pooling.expected("bert-tokens", pooling.REAL_TAGGER, inputs)
        )
        with pytest.raises(host.RequestError, match="ATOM_TRUNCATE=1"):
            llm.classify_tokens([reference.PASSAGE * 8])


@pytest.mark.slow
@pytest.mark.heavy
def test_the_real_classifier():
    inputs = reference.tokenizer(pooling.REAL_CLASSIFIER)(["What a dull film.", *TEXTS]).input_ids
    with host.engine(pooling.REAL_CLASSIFIER, **_WITH_TEXT) as llm:
        assert_close(llm.classify(inputs), pooling.expected("distilbert-classifier", pooling.REAL_CLASSIFIER, inputs))
