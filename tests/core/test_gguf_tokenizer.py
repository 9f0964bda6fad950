"""The tokenizer, the chat template and the ends of generation that a GGUF file describes."""

import json
from pathlib import Path

import pytest
from gguf import TokenType
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import normalizers
from transformers import AutoTokenizer

from atom_core import CheckpointError, Runner
from atom_core.checkpoint.files import locate
from atom_core.checkpoint.gguf.header import Header, read_header
from atom_core.checkpoint.gguf.tokenizer import save_tokenizer
from atom_core.checkpoint.gguf.vocabulary import Vocabulary
from tests.support.models import gguf_encoders, gguf_files, llama_cpp, pooling, reference
from tests.support.models.gguf_files import write

pytestmark = pytest.mark.usefixtures("own_cache")

TEXTS = st.text() | st.lists(st.sampled_from([" ", "  ", "\n", "the", "It's", "1234", "é", "你好", "🦙", ".!"])).map(
    "".join
)
CHAT = [{"role": "user", "content": "a"}]


@pytest.fixture(scope="module")
def small():
    return gguf_files.contents("llama", ["Q4_K"], num_hidden_layers=1)[:2]


@pytest.fixture(scope="module")
def mistral():
    """Mistral 7B v0.3's tokenizer as its makers ship it, its SentencePiece model, and its metadata."""
    from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
    from sentencepiece import SentencePieceProcessor

    makers = MistralTokenizer.v3()
    pieces = SentencePieceProcessor(str(makers.instruct_tokenizer.tokenizer.file_path))
    tests = {TokenType.UNKNOWN: pieces.is_unknown, TokenType.CONTROL: pieces.is_control, TokenType.BYTE: pieces.is_byte}
    ids = range(len(pieces))
    metadata = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": list(map(pieces.id_to_piece, ids)),
        "tokenizer.ggml.scores": list(map(pieces.get_score, ids)),
        "tokenizer.ggml.token_type": [next((int(kind) for kind in tests if tests[kind](index)), 1) for index in ids],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
    }
    return makers, pieces, metadata


def byte_level(*more, kind=TokenType.NORMAL, **keys):
    """The tests' vocabulary with more tokens. The keys are those under tokenizer.ggml."""
    metadata = gguf_files.vocabulary_of(gguf_files.tokenizer())
    metadata["tokenizer.ggml.tokens"] += more
    metadata["tokenizer.ggml.token_type"] += [int(kind)] * len(more)
    return metadata | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def stops_of(tokenizer):
    with open(f"{tokenizer.name_or_path}/generation_config.json") as file:
        return set(tokenizer.convert_ids_to_tokens(json.load(file)["eos_token_id"]))


def tokenizer_of(small, folder, vocabulary):
    metadata, tensors = small
    settings = {key: value for key, value in metadata.items() if not key.startswith("tokenizer.")}
    file = write(folder / "model.gguf", settings | vocabulary, tensors)
    return AutoTokenizer.from_pretrained(locate(file, tokenizer=True))


def test_a_real_byte_level_tokenizer(small, tmp_path):
    original = gguf_files.Tokenizer.from_file(str(locate(reference.REAL_MODEL, tokenizer=True) / "tokenizer.json"))
    ours = tokenizer_of(small, tmp_path, gguf_files.vocabulary_of(original))

    @given(TEXTS)
    def compare(text):
        marked = f"<|im_start|>{text}<|im_end|>"
        assert ours.encode(marked) == original.encode(marked).ids
        assert ours.decode(ours.encode(marked), skip_special_tokens=True) == original.decode(original.encode(text).ids)

    compare()


def test_sentencepiece_joins_the_best_neighbours_first(small, tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -3.0, "bc": -1.0, "▁a": -2.0, "▁ab": -4.0}
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.token_type": [2, 3, 3] + [6] * 256 + [1] * len(pieces),
        "tokenizer.ggml.scores": [0.0] * 259 + list(pieces.values()),
        "tokenizer.ggml.unknown_token_id": 0,
        "tokenizer.ggml.bos_token_id": 1,
    }
    ours = tokenizer_of(small, tmp_path, vocabulary)
    ids = ours.encode("abc abé")
    assert [tokens[index] for index in ids] == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>"]
    assert ours.decode(ids, skip_special_tokens=True) == "abc abé"
    assert ours.tokenize(" a</s>a") == ["▁", "▁a", "</s>", "▁a"]
    assert ours.tokenize("<s> a") == ["<s>", "▁a"]  # as the templates of Mistral v0.1 and v0.2 start


def test_an_ordinary_token_that_pads_stays_ordinary(small, tmp_path):
    original = gguf_files.tokenizer()
    roles = {f"tokenizer.ggml.{role}_token_id": original.token_to_id("t") for role in ("padding", "unknown", "bos")}
    ours = tokenizer_of(small, tmp_path, gguf_files.vocabulary_of(original) | roles)
    assert ours.encode("the t") == original.encode("the t").ids
    assert ours.decode(ours.encode("the t"), skip_special_tokens=True) == "the t"


def test_qwen2_gets_its_own_splitting_and_no_new_token(tmp_path):
    metadata, tensors, _ = gguf_files.contents("qwen2", ["F16"], num_hidden_layers=1)
    with pytest.raises(CheckpointError, match="another model's tokenizer"):
        locate(write(tmp_path / "model.gguf", metadata, tensors), tokenizer=True)
    tokens = ["<end>", *metadata["tokenizer.ggml.tokens"][1:]]
    own = {"tokenizer.ggml.pre": "qwen2", "tokenizer.ggml.tokens": tokens}
    folder = locate(write(tmp_path / "model.gguf", metadata | own, tensors), tokenizer=True)
    assert len(AutoTokenizer.from_pretrained(folder)) == len(tokens)


def test_the_template_and_the_stops_come_from_the_file(small, tmp_path):
    folder = locate(write(tmp_path / "model.gguf", *small), tokenizer=True)
    chat = AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert chat == "<|im_start|>a<|im_end|><|im_start|>"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, 2]


def test_an_unknown_way_of_splitting_refuses_only_the_tokenizer(small, tmp_path):
    metadata, tensors = small
    file = write(tmp_path / "model.gguf", metadata | {"tokenizer.ggml.pre": "novel"}, tensors)
    assert Runner(file).generate([[1, 5]], 1)
    with pytest.raises(CheckpointError, match=r"pre-tokenizer novel.*--tokenizer"):
        locate(file, tokenizer=True)


@pytest.mark.parametrize("is_flat", [False, True], ids=["its scores", "flat scores"])
def test_a_real_sentencepiece_tokenizer(small, tmp_path, mistral, is_flat):
    _, pieces, metadata = mistral
    flat = {"tokenizer.ggml.scores": [-1000.0] * len(pieces)} if is_flat else {}
    ours = tokenizer_of(small, tmp_path, metadata | flat)
    words = st.sampled_from([" ", "    ", "\n", "\t", "return", "total", "if x:", "the", "é", "🦙", "--"])

    @given(st.lists(words).map("".join) | st.just(reference.PASSAGE))
    def compare(text):
        assert ours.encode(text, add_special_tokens=False) == pieces.encode(text)

    compare()


def test_flat_scores_give_way_to_stored_merges(small, tmp_path):
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["▁", "a", "b", "c", "ab", "bc"],
        "tokenizer.ggml.token_type": [1] * 6,
        "tokenizer.ggml.scores": [0.0] * 6,
        "tokenizer.ggml.merges": ["b c", "a b"],
        "tokenizer.ggml.add_bos_token": False,
    }
    assert tokenizer_of(small, tmp_path, vocabulary).tokenize("abc") == ["▁", "a", "bc"]


def test_a_mistral_chat_is_as_its_makers_encode_it(small, tmp_path, mistral):
    from mistral_common.protocol.instruct.request import ChatCompletionRequest

    makers, _, metadata = mistral
    turn = "{% if m.role == 'user' %}[INST] {{ m.content }}[/INST]{% else %} {{ m.content }}</s>{% endif %}"
    ours = tokenizer_of(
        small, tmp_path, metadata | {"tokenizer.chat_template": "{% for m in messages %}" + turn + "{% endfor %}"}
    )
    turns = {"Name a river.": "user", "The Nile.": "assistant", "Another?": "user"}
    messages = [{"role": role, "content": content} for content, role in turns.items()]
    expected = makers.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    assert ours.apply_chat_template(messages, return_dict=False) == expected


@pytest.mark.parametrize(
    "template",
    [
        "{{ messages[0].content }}",
        "{{- bos_token }}{{ messages[0].content }}",
        "{% for m in messages %}{{ bos_token + m.content }}{% endfor %}",
        "<|endoftext|>{{ messages[0].content }}",
        "{# no bos_token #}{% if tools %}{{ bos_token }}{% endif %}{{ messages[0].content }}",
        "{% macro say(m) %}{{ prefix }}{{ m.content }}{% endmacro %}{% set prefix = '>' %}{{ say(messages[0]) }}",
        "\n {% set messages = messages[:1] %}\n{{ messages[0].content }}\n  ",
        "{{ messages[0].content }}\n\n",
    ],
)
def test_a_chat_starts_with_exactly_one_bos(small, tmp_path, template):
    def chat(adds_bos):
        vocabulary = byte_level(bos_token_id=0, add_bos_token=adds_bos) | {"tokenizer.chat_template": template}
        return tokenizer_of(small, tmp_path, vocabulary).apply_chat_template(CHAT, return_dict=False)

    assert chat(adds_bos=True) == [0, *filter(None, chat(adds_bos=False))]


@pytest.mark.parametrize(
    "kind", [TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.NORMAL], ids=lambda kind: kind.name
)
def test_endings_are_known_by_their_text(small, tmp_path, kind):
    endings = ["</s>", "<end_of_turn>", "<EOT>", "<|file_sep|>", "<|fim_pad|>", "<|end|>"]
    vocabulary = byte_level(*endings, "<think>", kind=kind) | {"tokenizer.chat_template": "a<end_of_turn>"}
    ours = tokenizer_of(small, tmp_path, vocabulary)
    assert stops_of(ours) == {*endings, "<|endoftext|>", "<|im_end|>"}
    chat = ours.apply_chat_template(CHAT, return_dict=False)
    assert ours.convert_ids_to_tokens(chat) == ["a", "<end_of_turn>"]
    assert ours.decode(chat, skip_special_tokens=True) == "a"
    assert (ours.tokenize("</s>") == ["</s>"]) == (kind != TokenType.NORMAL)


def test_endings_that_are_named_and_one_that_ends_only_a_channel(small, tmp_path):
    named = {"fim_sep_token_id": 322, "eos_token_ids": [323]}
    vocabulary = byte_level("<|end|>", "<|call|>", "<file>", "<done>", kind=TokenType.CONTROL, **named)
    expected = {"<|endoftext|>", "<|im_end|>", "<|call|>", "<file>", "<done>"}
    assert stops_of(tokenizer_of(small, tmp_path, vocabulary)) == expected


def test_keys_that_released_files_carry(small, tmp_path):
    roles = {f"{role}_token_id": 1 for role in ("seperator", "mask", "cls", "fim_pre", "prefix")}
    off = dict.fromkeys(("add_space_prefix", "add_sep_token", "add_padding_token", "remove_extra_whitespaces"), False)
    vocabulary = byte_level(scores=[0.0] * 320, **roles, **off, **{"normalizer.nfc": True})
    templates = {"tokenizer.chat_templates": ["tool_use"], "tokenizer.chat_template.tool_use": "tools"}
    ours = tokenizer_of(small, tmp_path, vocabulary | templates)
    assert ours.encode("the e\u0301") == gguf_files.tokenizer().encode("the \u00e9").ids
    assert ours.apply_chat_template(CHAT, tools=[{"name": "f"}], tokenize=False) == "tools"


def test_an_embedded_tokenizer_is_used(small, tmp_path):
    original = gguf_files.tokenizer()
    original.normalizer = normalizers.Lowercase()
    ours = tokenizer_of(small, tmp_path, byte_level() | {"tokenizer.huggingface.json": original.to_str()})
    assert ours.encode("THE Light") == original.encode("the light").ids


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("tokenizer.ggml.add_space_prefix", True),
        ("tokenizer.ggml.remove_extra_whitespaces", True),
        ("tokenizer.ggml.normalizer.lowercase", True),
        ("tokenizer.ggml.precompiled_charsmap", [1, 2]),
        ("tokenizer.ggml.add_eot_token", True),
        ("tokenizer.huggingface.json", "{}"),
        ("tokenizer.ggml.novel", 1),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused(small, tmp_path, key, value):
    with pytest.raises(CheckpointError, match=f"{key}.*--tokenizer"):
        tokenizer_of(small, tmp_path, byte_level() | {key: value})


@pytest.mark.parametrize(
    ("tokens", "message"),
    [(["x" * 1025], "1025 characters.*at most 1024"), (["x" * count for count in range(2, 1024)], "squared lengths")],
    ids=["one", "many"],
)
def test_long_tokens_are_refused(small, tmp_path, tokens, message):
    with pytest.raises(CheckpointError, match=message):
        tokenizer_of(small, tmp_path, byte_level(*tokens))


def test_a_file_that_names_no_splitting_is_known_by_its_vocabulary(small, tmp_path):
    vocabulary = byte_level()
    del vocabulary["tokenizer.ggml.pre"]
    with pytest.raises(CheckpointError, match=r"names no pre-tokenizer.*--tokenizer"):
        tokenizer_of(small, tmp_path, vocabulary)
    vocabulary["tokenizer.ggml.tokens"][1] = "<fim_prefix>"  # as in StarCoder, which splits as the tests' one does
    ours = tokenizer_of(small, tmp_path, vocabulary)
    assert ours.encode(reference.PASSAGE) == gguf_files.tokenizer().encode(reference.PASSAGE).ids


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-4o", ["It's", " Camel", "Case", " ", "123", "4", "\u4f60\u597dab", ".\n/", "e\u0301e"]),
        ("minimax-m2", ["It's", " Camel", "Case", " ", "123", "4", "\u4f60\u597dab", ".\n/", "e\u0301e"]),
        ("kimi-k2", ["It's", " Camel", "Case", " ", "123", "4", "\u4f60\u597d", "ab", ".\n", "/e\u0301e"]),
        ("glm4", ["It", "'s", " CamelCase", " ", "123", "4", "\u4f60\u597dab", ".\n", "/e", "\u0301e"]),
        ("qwen35", ["It", "'s", " CamelCase", " ", *"1234", "\u4f60\u597dab", ".\n", "/e\u0301e"]),
    ],
)
def test_each_way_of_splitting(small, tmp_path, name, words):
    ours = tokenizer_of(small, tmp_path, byte_level(pre=name)).backend_tokenizer
    pieces = ours.pre_tokenizer.pre_tokenize_str("".join(words))
    assert [ours.decoder.decode([piece]) for piece, _ in pieces] == words


def test_phi3s_special_tokens_swallow_the_blanks_after_them(small, tmp_path):
    vocabulary = {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": ["<s>", "<|user|>", "<|placeholder1|>", "▁", "a", "\n", "▁a"],
        "tokenizer.ggml.token_type": [3, 3, 3, 1, 1, 1, 1],
        "tokenizer.ggml.scores": [0.0] * 7,
        "tokenizer.ggml.bos_token_id": 0,
    }
    ours = tokenizer_of(small, tmp_path, vocabulary)
    ids = ours.encode("<|user|>\na<s>\na", add_special_tokens=False)
    assert ours.convert_ids_to_tokens(ids) == ["<|user|>", "▁a", "<s>", "▁", "\n", "a"]


def encoder_tokenizer(tmp_path, vocabulary):
    metadata = {"general.architecture": "bert"} | vocabulary
    save_tokenizer(Vocabulary(Header(tmp_path, metadata, {})), tmp_path)
    return AutoTokenizer.from_pretrained(tmp_path)


def test_a_real_wordpiece_tokenizer(tmp_path):
    original = reference.tokenizer(pooling.RERANKER)
    ours = encoder_tokenizer(tmp_path, gguf_encoders.wordpiece(original))

    @given(TEXTS, TEXTS)
    def compare(query, document):
        assert ours([query]).data == original([query]).data
        assert ours([query], [document]).data == original([query], [document]).data

    compare()


UNIGRAM = {
    "tokenizer.ggml.model": "t5",
    "tokenizer.ggml.tokens": ["<s>", "</s>", "<unk>", "▁", "a", "b", "c", "▁ab", "bc", "▁a"],
    "tokenizer.ggml.token_type": [3, 3, 2, *[1] * 7],
    "tokenizer.ggml.scores": [0.0, 0.0, 0.0, -9.0, -9.0, -9.0, -9.0, -1.0, -3.0, -3.0],
    "tokenizer.ggml.bos_token_id": 0,
    "tokenizer.ggml.eos_token_id": 1,
    "tokenizer.ggml.unknown_token_id": 2,
}


def test_unigram_takes_the_best_sum_of_scores(tmp_path):
    ours = encoder_tokenizer(tmp_path, UNIGRAM)
    pair = ours.convert_ids_to_tokens(ours.encode("abc  ab ", "é"))
    assert pair == ["<s>", "▁a", "bc", "▁ab", "</s>", "</s>", "▁", "<unk>", "</s>"]


@given(st.lists(st.integers(-128, 255), max_size=40))
def test_a_damaged_character_map_is_refused(tmp_path, table):
    with pytest.raises(CheckpointError, match="precompiled_charsmap"):
        encoder_tokenizer(tmp_path, UNIGRAM | {"tokenizer.ggml.precompiled_charsmap": table})


def llama_cpp_sample(name, folder, drop=()):
    """The tokenizer of one of llama.cpp's sample vocabularies, and that file."""
    if not llama_cpp.SOURCE:
        pytest.skip("LLAMA_CPP_SOURCE is not set")
    file = Path(llama_cpp.SOURCE, "models", f"ggml-vocab-{name}.gguf")
    metadata = {key: value for key, value in read_header(file).metadata.items() if key not in drop}
    if name == "qwen35":  # its vectors test the splitting of marks that Qwen's own tokenizer would first compose
        metadata["tokenizer.ggml.normalizer.nfc"] = False
    architecture = "bert" if "bert" in name else "llama"  # some samples have that of another model
    save_tokenizer(Vocabulary(Header(file, metadata | {"general.architecture": architecture}, {})), folder)
    return gguf_files.Tokenizer.from_file(str(folder / "tokenizer.json")), file


OLD_VOCABULARIES = ["deepseek-coder", "deepseek-llm", "gpt-2", "llama-bpe", "mpt", "qwen2", "refact", "starcoder"]


@pytest.mark.parametrize(
    ("name", "drop"),
    [
        *((name, ()) for name in (*OLD_VOCABULARIES, "bert-bge", "gemma-4", "llama-spm", "phi-3", "qwen35")),
        *(pytest.param(name, ["tokenizer.ggml.pre"], id=f"{name}-unnamed") for name in OLD_VOCABULARIES),
    ],
)
def test_llama_cpps_vectors(tmp_path, name, drop):
    ours, file = llama_cpp_sample(name, tmp_path, drop)
    separator = "\n__ggml_vocab_test__\n"
    texts = Path(f"{file}.inp").read_bytes().decode().removesuffix(separator).split(separator)
    expected = [list(map(int, line.split())) for line in Path(f"{file}.out").read_text().splitlines()]
    assert [ours.encode(text, add_special_tokens=False).ids for text in texts] == expected


def test_llama_cpps_sample_of_xlm_roberta(tmp_path):
    """It has no vectors, so the original stands in."""
    ours, _ = llama_cpp_sample("nomic-bert-moe", tmp_path)
    original = reference.tokenizer("FacebookAI/xlm-roberta-base")

    @given(TEXTS, TEXTS)
    def compare(query, document):
        assert ours.encode(query, document).ids == original([query], [document]).input_ids[0]

    compare()
