"""The draft loop on the Triton kernels."""

from dataclasses import replace

import pytest
import torch

from atom_core.kernels.triton.launching import Launcher
from atom_core.speculation.records import Options, Requests, Verified
from atom_core.speculation.verify import count_new_tokens
from tests.support.core.drafting import Host, assert_drafts_as_stated
from tests.support.gpu.models import Trace
from tests.support.models import heads
from tests.support.models.checkpoints import prompt

_DRAFTS = 2


@pytest.fixture(autouse=True)
def on_triton(monkeypatch):
    monkeypatch.setenv("ATOM_KERNELS", "triton")


@pytest.mark.parametrize("name", ["glm4-moe", pytest.param("deepseek-v3", marks=pytest.mark.slow)])
def test_an_mtp_head(tmp_path, device, name):
    pair = heads.WithHead(name)
    host = Host(pair.save(tmp_path), Options("mtp", _DRAFTS), device.type)
    assert_drafts_as_stated(host, pair, steps=2, prompts=[prompt(7), prompt(2, seed=1)])


@pytest.mark.parametrize("name", ["glm4-moe", "deepseek-v3", "glm-dsa", "deepseek-v4"])
@torch.inference_mode()
def test_a_step_with_drafts_reads_no_data(tmp_path, device, monkeypatch, name):
    """From the plan to the next drafts. The model's own launches do not move, so they can be captured."""
    host = Host(heads.WithHead(name).save(tmp_path), Options("mtp", _DRAFTS), device.type)
    # A GPU's kernels check themselves on first use.
    if device.type != "cpu":
        host.generate([prompt(5), prompt(9)], 4)
    launches = []
    for lengths in ([2, 2], [5, 30], [47, 3]):  # the first makes the buffers
        host.start([prompt(length + 1) for length in lengths])
        host.lengths = lengths
        host.drafts.fill_(7)
        step, batch = host.describe()
        batch = replace(batch, has_drafts=None)
        drafts = host.drafts.to(device)
        rows = torch.arange(2, device=device)
        with Trace() as trace:
            monkeypatch.setattr(Launcher, "launch", trace.launch)
            host.pool.plan(batch)
            trace.events.clear()
            hidden = host.model(step)
            launches.append(list(trace.events))
            chosen = host.model.logits(hidden).argmax(1).view(2, -1)
            num_new = count_new_tokens(drafts, chosen)
            num_rejected = _DRAFTS + 1 - num_new
            newest = chosen.gather(1, num_new[:, None] - 1)[:, 0]
            host.speculator.commit(Verified(step, batch, hidden, rows, num_rejected, newest))
            kept = batch.context_lens - num_rejected
            proposed = host.speculator.propose(Requests(rows, kept, kept + _DRAFTS, batch.page_table, list))
        assert proposed.shape == (2, _DRAFTS)
        assert len(trace.events) > len(launches[-1]) > 100
    assert launches[1] == launches[2]
