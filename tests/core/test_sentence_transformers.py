"""Each setting of sentence-transformers is honoured as that library does it, or refused."""

import contextlib
import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import CheckpointError
from atom_core.checkpoint.sentence_transformers.pooling import Pooling, read_activation, read_pooling
from atom_core.checkpoint.sentence_transformers.text_settings import read_text_settings
from atom_core.checkpoint.token_labels import stored_overrides
from atom_core.errors import UnsupportedError
from atom_core.hosting.source import Source
from atom_core.hosting.texts import TextEncoder
from atom_core.standalone.pooled import PooledRunner
from tests.support.models import checkpoints, pooling, reference, sentences
from tests.support.models.pooling import assert_close
from tests.support.models.sentences import (
    CASES,
    LONG_TEXT,
    OTHER_TEXT,
    TEXT,
    edit_json,
    transformer_settings,
    write_json,
)
from tests.support.strategies import json_values

TRANSFORMER = "sentence_bert_config.json"
SETTINGS = "config_sentence_transformers.json"
POOLING = "1_Pooling/config.json"
_PARTS = "{% for m in messages %}<{{ m.role | upper }}> {{ m.content[0].text }} <DONE> {% endfor %}"


@pytest.fixture(scope="module")
def library():
    return pytest.importorskip("sentence_transformers")


def in_library(library, folder):
    is_classifier = "Classification" in (folder / "config.json").read_text()
    return (library.CrossEncoder if is_classifier else library.SentenceTransformer)(str(folder), device="cpu")


def results_of(model, inputs, **options):
    run = model.predict if isinstance(inputs[0], tuple) else model.encode
    return run(list(inputs), convert_to_tensor=True, **options)


def in_atom(folder, inputs, prompt_name=None):
    """Inputs that are too long are cut, as the library cuts them."""
    settings = Source(str(folder)).text_settings()
    encoder = TextEncoder(settings, str(folder))
    options = {"prompt": settings.prompts.get(prompt_name), "max_length": settings.max_length}
    token_ids, types = zip(
        *(encoder.encode([one] if isinstance(one, str) else one, **options) for one in inputs), strict=True
    )
    runner = PooledRunner(folder, torch.float32)
    results = runner(token_ids, types if types[0] else None)
    return runner.pooling.activate(results).squeeze(1) if runner.pooling.num_labels else results


@pytest.mark.parametrize("name", CASES)
def test_like_the_library(library, tmp_path, name):
    model = in_library(library, sentences.save(name, tmp_path))
    for prompt_name, one in CASES[name].tokens:
        wanted = results_of(model, [one], prompt_name=prompt_name)
        assert_close(in_atom(tmp_path, [one], prompt_name), wanted)
        assert_close(sentences.expected(name, tmp_path, one, prompt_name=prompt_name), wanted)


@pytest.mark.parametrize("name", CASES)
def test_what_the_library_has_saved_again(library, tmp_path, name):
    in_library(library, sentences.save(name, tmp_path / "first")).save(str(tmp_path / "again"))
    inputs = [one for prompt_name, one in CASES[name].tokens if prompt_name is None]
    assert_close(in_atom(tmp_path / "again", inputs), sentences.expected(name, tmp_path / "first", *inputs))


@pytest.mark.parametrize("name", [name for name in pooling.TINY if pooling.TINY[name][2] or pooling.classifies(name)])
def test_each_architecture_that_the_library_has_saved_again(library, tmp_path, name):
    sentences.save_tokenizer(pooling.save(name, tmp_path / "first"), chat_template=None)
    in_library(library, tmp_path / "first").save(str(tmp_path / "again"))
    inputs = [ids for ids in pooling.INPUTS if ids[-1] != sentences.PADDING]
    assert_close(
        PooledRunner(tmp_path / "again", torch.float32)(inputs), pooling.expected(name, tmp_path / "first", inputs)
    )


@pytest.mark.parametrize("name", [pooling.EMBEDDERS[0], pooling.RERANKER])
def test_a_real_model_that_the_library_has_saved_again(library, tmp_path, name):
    is_reranker = name == pooling.RERANKER
    model = (library.CrossEncoder if is_reranker else library.SentenceTransformer)(name, device="cpu")
    model.save(str(tmp_path))
    texts = [*pooling.TEXTS, pooling.TEXTS[-1] * 6]
    inputs = [(pooling.QUERY, text) for text in texts] if is_reranker else texts
    assert_close(in_atom(tmp_path, inputs), results_of(model, inputs))
    assert read_text_settings(tmp_path).max_length == (512 if is_reranker else 256)


@pytest.mark.parametrize(
    ("file", "values", "template"),
    [
        (TRANSFORMER, transformer_settings(message={"format": "structured"}), _PARTS),
        (TRANSFORMER, transformer_settings(message={}), _PARTS),
        (TRANSFORMER, transformer_settings(message={}), None),
        (TRANSFORMER, {"do_lower_case": True}, None),
        (TRANSFORMER, {"processing_kwargs": {"chat_template": {"restore_suffix": False}}}, None),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 9}}}, None),
        (TRANSFORMER, {"processing_kwargs": {"chat_template": {"max_length": 9}, "text": {"max_length": 11}}}, None),
        (TRANSFORMER, {"processing_kwargs": {"chat_template": {"mark": "c"}}}, "{{ mark }} " + sentences.TEMPLATE),
        (TRANSFORMER, {"max_seq_length": 11, "tokenizer_args": {"model_max_length": 9, "padding_side": "left"}}, None),
        (TRANSFORMER, {"max_seq_length": 20, "model_args": {"trust_remote_code": True}}, None),
        (SETTINGS, {"prompts": {"query": None}, "truncate_dim": 500}, None),
        (POOLING, {"pooling_mode_lasttoken": False}, None),
        (POOLING, {"pooling_mode": ["cls"]}, None),
        (POOLING, {"include_prompt": False}, None),
    ],
)
def test_other_spellings(library, tmp_path, file, values, template):
    edit_json(sentences.save("chat", tmp_path) / file, **values)
    if template:
        (tmp_path / "chat_template.jinja").write_text(template)
    inputs = [TEXT, LONG_TEXT]
    assert_close(in_atom(tmp_path, inputs), results_of(in_library(library, tmp_path), inputs, batch_size=1))


@pytest.mark.parametrize("similarity", ["cosine", "dot", "euclidean", "manhattan"])
def test_similarities(library, tmp_path, similarity):
    edit_json(sentences.save("prefix", tmp_path) / SETTINGS, similarity_fn_name=similarity)
    model = in_library(library, tmp_path)
    first, second = results_of(model, [TEXT, OTHER_TEXT])
    assert_close(read_pooling(tmp_path).compare(first, second), model.similarity(first, second)[0, 0])


@pytest.mark.parametrize(
    "values",
    [
        {"sbert_ce_default_activation_function": "torch.nn.modules.activation.Tanh"},
        {"sentence_transformers": {"activation_fn": "torch.nn.modules.linear.Identity", "version": "4.1.0"}},
    ],
)
def test_the_activation_of_an_older_cross_encoder(library, tmp_path, values):
    sentences.save_tokenizer(pooling.save("xlm-roberta-reranker", tmp_path), chat_template=None)
    checkpoints.edit_config(tmp_path, **values)
    pairs = [(TEXT, OTHER_TEXT)]
    assert_close(in_atom(tmp_path, pairs), results_of(in_library(library, tmp_path), pairs))


@pytest.mark.parametrize("residual", [False, True])
def test_dense_modules_as_the_library_makes_them(library, tmp_path, residual):
    from sentence_transformers.sentence_transformer.modules import Dense, Normalize

    model = in_library(library, sentences.save("prefix", tmp_path / "first"))
    torch.manual_seed(0)
    model.extend([Dense(72, 72, use_residual=residual), Dense(72, 30, False, torch.nn.GELU(), use_residual=residual)])
    model.append(Normalize())
    model.save(str(tmp_path / "dense"))
    assert_close(in_atom(tmp_path / "dense", [TEXT, LONG_TEXT]), results_of(model, [TEXT, LONG_TEXT]))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"in_features": 40}, "takes 40 numbers, and would be given 72"),
        ({"bias": False}, "Unexpected tensors: linear.bias"),
        ({"activation_function": "custom.Tanh"}, "custom.Tanh as activation_function in 2_Dense"),
        ({"module_output_name": "scores"}, "module_output_name"),
        ({"scale": 2}, "scale in 2_Dense"),
    ],
)
def test_a_dense_module_that_does_not_fit_is_refused(tmp_path, values, message):
    edit_json(pooling.save("bert-dense", tmp_path) / "2_Dense/config.json", **values)
    with pytest.raises(CheckpointError, match=message):
        PooledRunner(tmp_path, torch.float32)


@pytest.mark.parametrize(("name", "has_baseline"), [("qwen3", True), ("qwen3-biased", True), ("gemma2", False)])
def test_a_cross_encoder_that_answers_with_a_token(library, tmp_path, name, has_baseline):
    first = sentences.save_answering_reranker(tmp_path / "first", name)
    if not has_baseline:
        edit_json(first / "1_LogitScore/config.json", false_token_id=None)
    model = library.CrossEncoder(str(first), device="cpu", model_kwargs={"attn_implementation": "eager"})
    model.save(str(tmp_path / "again"))
    pairs = [(TEXT, OTHER_TEXT), (LONG_TEXT, TEXT)]
    wanted = results_of(model, pairs, batch_size=1)
    assert_close(in_atom(tmp_path / "again", pairs), wanted)
    if has_baseline:
        assert_close(sentences.expected_answer(first, sentences.ANSWERED_CHAT), wanted[:1])


def test_overrides_that_name_a_token_for_each_label(tmp_path):
    folder = sentences.save_answering_reranker(tmp_path, as_cross_encoder=False)
    given = {"classifier_from_token": ["c", "a", "7"], "method": "no_post_processing"}
    overrides = Source(str(folder)).with_token_labels(given, pools=True)
    ids = sentences.token_ids(TEXT)
    wanted = reference.logits(folder, ids)[-1:, sentences.token_ids("c a 7")]
    checkpoints.edit_config(folder, **overrides)
    assert_close(PooledRunner(folder, torch.float32)([ids]), wanted)
    for bad, message in (
        ({"method": None}, 'needs a "method"'),
        ({"classifier_from_token": ["yes"]}, "no token 'yes'"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            Source(str(folder)).with_token_labels(given | bad, pools=True)


def test_remote_code_that_may_attend_bidirectionally(tmp_path):
    wanted = sentences.save_remote_embedder(tmp_path)
    with pytest.raises(CheckpointError, match=r'modeling_qwen.*"is_causal": false'):
        PooledRunner(tmp_path, torch.float32)
    checkpoints.edit_config(tmp_path, is_causal=False)
    assert_close(in_atom(tmp_path, [TEXT]), wanted)


@pytest.mark.parametrize(
    ("has_end", "flags", "tokens"),
    [
        (False, {"add_eos_token": True}, "a </s>"),
        (True, {"add_eos_token": True}, "a </s>"),
        (True, {"add_bos_token": True}, "<s> a </s>"),
        (False, {"add_bos_token": True, "add_eos_token": False}, "<s> a"),
    ],
)
def test_the_tokenizers_flags_add_what_its_file_leaves_out(tmp_path, has_end, flags, tokens):
    sentences.save_tokenizer(tmp_path, ends=has_end)
    edit_json(tmp_path / "tokenizer_config.json", **flags)
    assert TextEncoder(read_text_settings(tmp_path), str(tmp_path)).encode(["a"]).token_ids == sentences.token_ids(
        tokens
    )


def test_a_template_that_would_drop_a_text_is_refused(tmp_path):
    template = sentences.save("chat-reranker", tmp_path) / "chat_template.jinja"
    template.write_text("{{ messages[0].content }}")
    with pytest.raises(ValueError, match="leaves out the query or the document"):
        in_atom(tmp_path, [(TEXT, OTHER_TEXT)])
    template.unlink()
    with pytest.raises(CheckpointError, match="asks for a chat template"):
        in_atom(tmp_path, [(TEXT, OTHER_TEXT)])


def test_the_files_of_version_2(tmp_path):
    assert read_pooling(tmp_path) is None
    pooling.write_modules(tmp_path, "cls", normalize=False)
    write_json(tmp_path / "sentence_roberta_config.json", {"max_seq_length": 77, "do_lower_case": False})
    write_json(tmp_path / SETTINGS, {"__version__": {"sentence_transformers": "2.0.0"}})
    assert read_pooling(tmp_path) == Pooling("first", normalize=False, max_length=77)
    (tmp_path / POOLING).write_text('{"pooling_mode": "mean"}', encoding="utf-8-sig")
    assert read_pooling(tmp_path).mode == "mean"


def modules(*kinds, path="1_Pooling"):
    return [{"type": kind, "path": path if index else ""} for index, kind in enumerate(kinds)]


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (POOLING, {"pooling_mode": "max"}, "the pooling max"),
        (POOLING, {"pooling_mode": ["cls", "mean"]}, "the pooling cls and mean"),
        (POOLING, {"pooling_mode_weightedmean_tokens": True}, "weightedmean"),
        (POOLING, {"pooling_mode": "mean", "include_prompt": False}, "include_prompt"),
        (POOLING, {"temperature": 2}, "temperature in 1_Pooling"),
        ("2_Normalize/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("modules.json", modules("Transformer", "Pooling", "LayerNorm"), "LayerNorm"),
        ("modules.json", modules("custom_st.Transformer", "Pooling"), "custom_st.Transformer"),
        ("modules.json", modules("Transformer", "Pooling", path=".."), "inside the checkpoint"),
        (TRANSFORMER, {"query_length": 32}, "query_length"),
        (TRANSFORMER, {"tokenizer_name_or_path": "other"}, "tokenizer_name_or_path"),
        (TRANSFORMER, {"tokenizer_args": {"strip_accents": True}}, "tokenizer_args.strip_accents"),
        (TRANSFORMER, {"config_args": {"is_causal": False}}, "config_args.is_causal"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "fill-mask"),
        (TRANSFORMER, {"transformer_task": "sequence-classification"}, "has no classifier"),
        (TRANSFORMER, {"modality_config": {"text": {"method_output_name": "pooler_output"}}}, "pooler_output"),
        (TRANSFORMER, {"modality_config": {"image": {}}}, "without text"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        (SETTINGS, {"model_type": "SparseEncoder"}, "SparseEncoder"),
        (SETTINGS, {"default_prompt_name": "absent"}, "default_prompt_name"),
        (SETTINGS, {"similarity_fn_name": "maxsim"}, "maxsim"),
        (SETTINGS, {"query_prefix": "[Q]"}, "query_prefix"),
    ],
)
def test_what_would_change_an_embedding_is_refused(tmp_path, file, content, message):
    write_json(pooling.save("bert", tmp_path) / file, content)
    with pytest.raises(CheckpointError, match=message):
        PooledRunner(tmp_path, torch.float32)


def test_what_would_change_a_score_is_refused(tmp_path):
    write_json(pooling.save("bert-classifier", tmp_path) / SETTINGS, {"activation_fn": "custom.Sigmoid"})
    with pytest.raises(CheckpointError, match=r"custom\.Sigmoid as activation_fn"):
        PooledRunner(tmp_path, torch.float32)
    pooling.write_modules(tmp_path, "mean")
    with pytest.raises(CheckpointError, match="asks for embeddings, and its architecture is a classifier"):
        PooledRunner(tmp_path, torch.float32)


def _places(values):
    """Each container in a JSON value, with each of its keys."""
    for key in range(len(values)) if isinstance(values, list) else values:
        yield values, key
        if isinstance(values[key], dict | list):
            yield from _places(values[key])


@given(data=st.data(), value=json_values)
def test_any_value_in_those_files_is_read_or_refused(tmp_path, data, value):
    pooling.write_modules(tmp_path, "mean")
    files = {name: json.loads((tmp_path / name).read_text()) for name in ("modules.json", POOLING)}
    files[TRANSFORMER] = json.loads(json.dumps(CASES["chat"].transformer | CASES["prefix"].transformer))
    files[SETTINGS] = json.loads(json.dumps(CASES["chat"].settings | CASES["reranker"].settings))
    files["tokenizer_config.json"] = {"add_eos_token": True, "model_max_length": 1e30}
    container, key = data.draw(st.sampled_from(list(_places(files))))
    container[key] = value
    for name, content in files.items():
        write_json(tmp_path / name, content)
    with contextlib.suppress(CheckpointError):
        assert isinstance(read_text_settings(tmp_path).default_prompt, str)
        assert read_activation(tmp_path) in (None, "Tanh")
        stored = read_pooling(tmp_path)
        assert stored is None or stored.mode in ("first", "last", "mean")


@given(data=st.data(), value=json_values)
def test_any_value_in_a_dense_or_logit_score_module_is_read_or_refused(tmp_path, data, value):
    pooling.write_modules(tmp_path, "mean", more=["Dense"])
    dense = dict(pooling.DENSE["bert-dense"][1])
    score = {"true_token_id": 1, "false_token_id": 0, "module_input_name": "causal_logits"}
    container, key = data.draw(st.sampled_from([*_places(dense), *_places(score)]))
    container[key] = value
    write_json(tmp_path / "2_Dense/config.json", dense)
    with contextlib.suppress(CheckpointError):
        (read,) = read_pooling(tmp_path).dense
        assert min(read.in_features, read.out_features) > 0
    write_json(tmp_path / "config.json", {"architectures": ["Qwen3ForCausalLM"]})
    write_json(tmp_path / "modules.json", modules("Transformer", "LogitScore", path="score"))
    write_json(tmp_path / "score/config.json", score)
    with contextlib.suppress(CheckpointError):
        assert stored_overrides(tmp_path)["label_token_ids"][0] >= 0
