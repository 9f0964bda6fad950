"""What a prefill server hands to a decode server, on SGLang's own objects. tests/nodes runs the servers."""

import inspect
from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.disaggregation import decode, utils
from sglang.srt.managers.io_struct import GenerateReqInput
from sglang.srt.managers.schedule_batch import Req
from sglang.srt.sampling.sampling_params import SamplingParams

from atom_core.hosting import patching
from atom_sglang import compat
from atom_sglang.errors import RequestError
from atom_sglang.guards import handover

pytestmark = pytest.mark.skipif(not compat.sends_without_a_gpu(), reason="this SGLang has no separate servers")

ADDRESS = {"bootstrap_host": "127.0.0.1", "bootstrap_room": 7}


@pytest.fixture
def patched(monkeypatch):
    """Every row must fit, even an optional one."""
    from atom_sglang.connectors import disaggregation

    for patch in disaggregation.patches({"weights": "ours"}):
        owner, name = patching.locate(patch.target)
        monkeypatch.setattr(owner, name, inspect.getattr_static(owner, name))
        patch.install(patch.target, patch.change)


def req_of(tokens, **options):
    return Req("id", "", array("q", tokens), SamplingParams(), **ADDRESS | options)


@pytest.mark.usefixtures("patched")
@pytest.mark.parametrize(
    ("tokens", "salt", "is_taken"),
    [([1, 2, 3], None, True), ([1, 2], None, False), ([1, 2, 3, 4], None, False), ([1, 2, 3], "a", False)],
)
def test_only_the_pages_of_the_same_prompt_are_taken(tokens, salt, is_taken):
    buffers = utils.MetadataBuffers(2, 16, torch.float32, 1)
    prefilled = req_of(tokens, cache_salt=salt)
    prefilled.metadata_buffer_index = 1
    prefilled.output_ids.append(9)
    prefilled.cached_tokens = 2
    buffers.set_buf(prefilled)

    req = req_of([1, 2, 3])
    queue = mock.Mock(metadata_buffers=buffers, **{"scheduler.kv_checksum_computer": None})
    waiting = SimpleNamespace(req=req, metadata_buffer_index=1, kv_receiver=mock.Mock(), is_rebootstrap=False)
    decode.DecodeTransferQueue._commit_transfer_to_req(queue, waiting)
    assert waiting.kv_receiver is None
    assert queue.scheduler.batch_result_processor.commit_handoff_token.called == is_taken
    if is_taken:
        assert (req.finished_reason, req.cached_tokens) == (None, 2)
    else:
        assert "other tokens" in req.finished_reason.message


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"bootstrap_host": utils.FAKE_BOOTSTRAP_HOST}, "for health checks"),
        ({"bootstrap_room": None}, "bootstrap_room"),
        ({"sampling_params": {"n": 2}}, "n above 1"),
        ({"return_hidden_states": True}, "hidden states"),
        ({"logprob_start_len": 0}, "a prompt's logprobs"),
        ({"token_ids_logprob": [3]}, "token_ids_logprob"),
        ({"top_logprobs_num": 129}, "top logprobs"),
        ({"session_params": {"id": "a"}}, "sessions"),
    ],
)
def test_what_no_handover_carries_is_refused(changes, message):
    fields = ADDRESS | {"input_ids": [1], "sampling_params": {}, "return_logprob": True, "logprob_start_len": -1}
    handover.check_prompt(GenerateReqInput(**fields))
    with pytest.raises(RequestError, match=message):
        handover.check_prompt(GenerateReqInput(**fields | changes))
