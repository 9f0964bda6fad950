"""Released Whisper models on a real server, against transformers. Most of these tests need espeak-ng."""

import difflib
import io
import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import requests
import soundfile

from benchmarks.speech import RATE, as_wav, passage, spoken
from tests.support.hosts import HOST, host, per_host
from tests.support.models import speech
from tests.support.processes import with_newer_release

pytestmark = pytest.mark.slow

TINY = "openai/whisper-tiny"
SMALL = "openai/whisper-small"
GERMAN = "Guten Morgen. Heute ist das Wetter sehr schön, und wir gehen in den Park."
TONE = (8000 * np.sin(np.arange(2 * RATE) / 5)).astype(np.int16)


def needs_espeak(test):
    return pytest.mark.heavy(pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")(test))


class Server(NamedTuple):
    model: str
    url: str

    def post(self, contents, route="transcriptions", **fields):
        return requests.post(f"{self.url}/v1/audio/{route}", fields, files={"file": ("a.wav", contents)}, timeout=500)

    def answer(self, samples, **fields):
        reply = self.post(as_wav(samples), **fields)
        assert reply.status_code == 200, reply.text
        return reply

    def text(self, samples, **fields):
        return self.answer(samples, **fields).json()["text"].strip()

    def pieces(self, samples, **fields):
        events = re.findall(r"^data: (\{.*)$", self.answer(samples, stream=True, **fields).text, re.MULTILINE)
        return [json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events]

    def timed(self, samples, **fields):
        fields |= {"response_format": "verbose_json", "timestamp_granularities[]": "segment"}
        return self.answer(samples, **fields).json()


def server_of(model, client):
    return Server(model, str(client.base_url).removesuffix("/v1/"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    log = tmp_path_factory.mktemp("server") / "log"
    with host.server(TINY, "--dtype", "float32", log=log) as client:
        yield server_of(TINY, client)


def likeness(text, expected):
    return difflib.SequenceMatcher(None, *(re.findall(r"\w+", one.lower()) for one in (text, expected))).ratio()


def test_a_tone(server):
    """As a stream, since vLLM would otherwise sample again what is so unlikely."""
    assert "".join(server.pieces(TONE, language="en")).strip() == speech.text(server.model, TONE, language="en")
    assert requests.get(f"{server.url}/health", timeout=60).status_code == 200


def test_bad_requests_get_a_400(server):
    not_finite = io.BytesIO()
    soundfile.write(not_finite, np.full(RATE, np.nan), RATE, "FLOAT", format="WAV")
    two_days = as_wav(np.zeros(48 * 3600, np.int16), rate=1)
    for contents in (b"This is no sound.", b"", as_wav(TONE[:0]), not_finite.getvalue(), two_days):
        reply = server.post(contents, language="en")
        assert reply.status_code == 400, reply.text
    assert server.post(b"This is no sound.", stream=True).status_code == 400
    assert server.post(as_wav(TONE), language="no such").status_code == 400
    reply = requests.post(f"{server.url}/v1/completions", json={"model": server.model, "prompt": "a"}, timeout=60)
    assert reply.status_code == 400, reply.text
    if HOST == "sglang":
        assert "atom-vllm" in server.post(as_wav(TONE), "translations").text
    assert server.pieces(TONE, language="en")


@needs_espeak
def test_text_alone_in_a_batch_and_as_a_stream(server):
    recordings = [spoken(passage(3 * index, 1 + index)) for index in range(3)]
    expected = [speech.text(server.model, samples, language="en") for samples in recordings]
    assert likeness(expected[2], passage(6, 3)) > 0.7
    assert server.text(recordings[0], language="en") == expected[0]
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda samples: server.text(samples, language="en"), recordings)) == expected
    pieces = server.pieces(recordings[2], language="en")
    assert "".join(pieces).strip() == expected[2]
    assert len(pieces) > 1


@needs_espeak
def test_the_language_is_detected(server):
    samples = spoken(GERMAN, "de")
    assert server.text(samples) == speech.text(server.model, samples)
    assert server.timed(samples)["language"] == "de"


@needs_espeak
@pytest.mark.only_on("vllm")
def test_translation(server):
    samples = spoken(GERMAN, "de")
    expected = speech.text(server.model, samples, language="de", task="translate")
    assert server.text(samples, route="translations", language="de") == expected


@needs_espeak
def test_timestamps(server):
    samples = spoken(passage(0, 4))
    starts, ends, texts = zip(*speech.segments(server.model, samples), strict=True)
    found = server.timed(samples, language="en")["segments"]
    assert tuple(segment["text"].strip() for segment in found) == texts
    assert [segment["end"] for segment in found] == pytest.approx(ends, abs=1e-3)
    assert [segment["start"] for segment in found[1:]] == pytest.approx(starts[1:], abs=1e-3)


@needs_espeak
def test_a_long_recording(server):
    samples = spoken(passage(0, 12))
    seconds = len(samples) / RATE
    assert seconds > 35
    assert likeness(server.text(samples, language="en"), passage(0, 12)) > 0.8
    timed = server.timed(samples, language="en")
    assert likeness(timed["text"], passage(0, 12)) > 0.8
    assert timed["segments"][-1]["end"] == pytest.approx(seconds, abs=2)


@needs_espeak
def test_a_larger_model(tmp_path):
    english = spoken(passage(0, 3))
    german = spoken(GERMAN, "de")
    with host.server(SMALL, "--dtype", "float32", log=tmp_path / "log") as client:
        server = server_of(SMALL, client)
        assert server.text(english, language="en") == speech.text(SMALL, english, language="en")
        assert server.text(german) == speech.text(SMALL, german, language="de")


@needs_espeak
def test_preempted_requests_with_quantized_weights(tmp_path):
    """vLLM has pages for two recordings, but not for both of their texts. It also makes its check at start."""
    flags = per_host(vllm=["--block-size", 16, "--max-model-len", 128, "--num-gpu-blocks-override", 197], sglang=[])
    variables = with_newer_release("vllm", tmp_path) if HOST == "vllm" else {"SGLANG_TEST_RETRACT": "1"}
    recordings = [spoken(passage(index, 7)) for index in range(3)]
    log = tmp_path / "log"
    with host.server(TINY, *flags, log=log, ATOM_QUANTIZE="int8", **variables) as client:
        server = server_of(TINY, client)
        alone = [server.text(samples, language="en") for samples in recordings]
        with ThreadPoolExecutor() as threads:
            assert list(threads.map(lambda samples: server.text(samples, language="en"), recordings)) == alone
        if HOST == "vllm":
            assert re.search(r"num_preemptions_total\S* [1-9]", requests.get(f"{server.url}/metrics", timeout=60).text)
        else:
            assert "retract" in log.read_text().lower().rpartition("ready to roll")[2]
    assert likeness(alone[0], passage(0, 7)) > 0.8


@pytest.mark.only_on("vllm")
def test_offline_prompts():
    header = "<|startoftranscript|><|en|><|transcribe|><|notimestamps|>"
    with host.engine(TINY, tokenizer=True, dtype="float32") as engine:

        def transcribe(samples):
            prompt = {"prompt": header, "multi_modal_data": {"audio": (samples / 2**15, RATE)}}
            params = engine.native.get_default_sampling_params()
            params.temperature = 0
            (output,) = engine.native.generate(prompt, params)
            return output.outputs[0].text.strip()

        with pytest.raises(host.RequestError, match="30 s of audio"):
            transcribe(np.tile(TONE, 16))
        with pytest.raises(host.RequestError, match="needs a recording"):
            engine.native.generate(header)
        assert transcribe(TONE) == speech.text(TINY, TONE, language="en")
