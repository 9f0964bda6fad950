"""A model and its draft, named as repositories on a hub."""

import pytest
import transformers

from atom_core.checkpoint.files import locate
from tests.support.hosts import host, per_host
from tests.support.models import gguf_files, reference

_PROMPT = [3, 5, 7, 11]


def draft_flags(draft):
    return per_host(
        vllm=["--speculative-config", f'{{"model": "{draft}", "num_speculative_tokens": 2}}'],
        sglang=["--speculative-algorithm", "STANDALONE", "--speculative-draft-model-path", draft],
    )


@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize(
    ("model", "draft", "offline"),
    [
        pytest.param("own/tiny-GGUF:q8_0", "own/tiny-GGUF:Q4_0", False, marks=pytest.mark.slow),
        pytest.param("own/tiny-GGUF:q8_0", "own/tiny", True, marks=pytest.mark.every_version),
        pytest.param("own/tiny", "own/tiny-GGUF:Q4_0", True, marks=pytest.mark.slow),
    ],
)
def test_hub_names(hub, tmp_path, model, draft, offline):
    files = hub.repository("own/tiny-GGUF")
    for kind, file in (("Q4_0", "tiny-UD-Q4_0.gguf"), ("Q8_0", "tiny-Q8_0.gguf")):
        metadata, tensors, dequantized = gguf_files.contents("llama", [kind], num_hidden_layers=1)
        gguf_files.write(files / file, metadata, tensors)
    dequantized.save_pretrained(plain := hub.repository("own/tiny"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=gguf_files.tokenizer())
    tokenizer.save_pretrained(plain)
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    if offline:
        locate(model, tokenizer=True)
        locate(draft)
        hub.requests.clear()
        variables["HF_HUB_OFFLINE"] = "1"

    log = tmp_path / "log"
    cache = per_host(vllm=("--kv-cache-memory-bytes", 64 << 20), sglang=("--max-total-tokens", 2048))
    with host.server(model, "--dtype", "float32", *cache, *draft_flags(draft), log=log, **variables) as client:
        (served,) = client.models.list()
        (choice,) = client.completions.create(model=served.id, prompt=_PROMPT, max_tokens=8, temperature=0).choices
    (expected,) = reference.greedy(plain, [_PROMPT], 8)
    assert _ascii(choice.text) == _ascii(tokenizer.decode(expected, skip_special_tokens=True)) != ""
    assert "ATOM speculates by draft_model" in log.read_text()
    if ":" in model:
        assert served.id == model
        assert "/tiny-Q8_0.gguf as " in log.read_text()
    assert bool(hub.requests) != offline


def _ascii(text):
    """Random bytes may end within a character, which a host holds back."""
    return text.encode("ascii", "ignore").decode()
