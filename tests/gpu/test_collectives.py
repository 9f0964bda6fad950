"""A GPU's collectives and rehearsal, on gloo ranks. MORI_SOURCE names a checkout of MORI to check its stand-in by."""

import ast
import contextlib
import inspect
import os
import socket
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from atom_core import machine
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.parallel import amd, mori
from atom_core.parallel.choice import choose_exchange
from atom_core.parallel.exchange import AllGather, Routed
from atom_core.parallel.groups import Group, Groups
from atom_core.standalone.rehearsal import rehearse
from benchmarks.ranks import Layout, on_ranks
from tests.support.gpu import stand_ins
from tests.support.gpu.half_precision import HEADS, IDS, assert_tokens_within, save
from tests.support.gpu.models import load, logits
from tests.support.kernels.tensors import REFERENCE
from tests.support.models import reference
from tests.support.servers import free_port

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="the stand-ins run on a CPU")

_CPU = torch.device("cpu")


def as_on_gpus(groups, has_peer_access=True):
    tp = replace(groups.tp, host_handle=groups.tp.handle, has_peer_access=has_peer_access)
    return replace(groups, tp=tp, ep=replace(groups.ep, host_handle=groups.ep.handle))


@pytest.mark.parametrize(
    "layout", [pytest.param(Layout(tp=2), marks=pytest.mark.slow), Layout(dp=2, ep=2, exchange="mori")], ids=str
)
def test_a_model(on_amd, tmp_path, layout):
    on_amd()
    folder = save("qwen3-moe", tmp_path, HEADS)

    def work():
        groups = as_on_gpus(layout.groups())
        model, pool = load(folder, _CPU, torch.bfloat16, 16, groups)
        stand_ins.calls.pop("masked", None)  # of the self-check
        return logits(model, pool, IDS[: 4 if groups.dp.rank else None]), dict(stand_ins.calls)

    (actual, calls), _ = on_ranks(2, work, free_port())
    assert_tokens_within(0.04, actual, folder)
    if layout.tp > 1:
        assert 0 < calls["declined"] < calls["custom_all_reduce"]
        assert (
            calls["fused_ar_rms"] == 1 + 2 * 2 * reference.load(folder).config.num_hidden_layers
        )  # checked, then decode
        assert calls["pool bytes"] == 192 << 20
        assert "masked" not in calls
    else:
        assert calls[64, -1, 4] > 0
        assert calls["masked"] > 0
        assert calls["most rows"] == 2 * 18  # of the 2 * 64 that MORI returns


@pytest.mark.parametrize(("over_tcp", "has_peer_access"), [(False, True), (True, False)])
def test_the_hosts_all_reduce_serves_where_aiters_cannot(on_amd, over_tcp, has_peer_access):
    on_amd()

    def work():
        groups = as_on_gpus(Layout(tp=2).groups(), has_peer_access)
        groups = replace(groups, tp=replace(groups.tp, host_sum=lambda x: x + 7))
        x = torch.ones(4)
        amd.with_aiter(groups, _CPU).tp.all_reduce(x)
        return x.tolist()

    assert on_ranks(2, work, free_port() if over_tcp else 0) == [[8] * 4] * 2


def test_a_fused_norm_that_is_wrong_on_one_rank_is_used_on_none():
    def work():
        tp = Layout(tp=2).groups().tp

        def fused(out, x, weight, epsilon, residual):
            tp.all_reduce(x)
            REFERENCE.rms_norm(out, x, weight * (1 + tp.rank), epsilon, residual)
            return True

        out, x, residual = torch.ones(3, 2, 16).bfloat16()
        return tp.with_fused_norm(fused).sum_and_norm(
            out, x, torch.ones(16).bfloat16(), 1e-6, residual
        ), x.unique().item()

    assert on_ranks(2, work) == [(False, 1)] * 2


def test_capturing_enters_aiters_context_once(on_amd):
    on_amd()

    def work():
        communicator = amd.with_aiter(as_on_gpus(Layout(tp=2).groups()), _CPU).tp.faster_sum.__self__
        for _ in range(2):
            with amd.capturing(contextlib.nullcontext, "stream") as context, amd.capturing(contextlib.nullcontext):
                assert (context, communicator.capturing) == ("stream", True)
            assert not communicator.capturing

    on_ranks(2, work, free_port())


@pytest.mark.parametrize(
    ("nodes", "kind", "per_node", "heap"), [("aaaa", "IntraNode", 4, "4G"), ("aabb", "InterNodeV1", 2, "5G")]
)
def test_mori_is_told_the_nodes_and_the_sizes(on_amd, nodes, kind, per_node, heap):
    on_amd()

    def work():
        groups = as_on_gpus(Layout(dp=2, tp=2, ep=4).groups())
        socket.gethostname = lambda: nodes[groups.ep.rank]
        tokens = Routed(torch.ones(1, 7168).bfloat16(), torch.zeros(1, 2, dtype=torch.int32), torch.ones(1, 2))
        stand_ins.mori.EpDispatchCombineOp.dispatch = None  # its buffers would be real
        with pytest.raises(TypeError):
            mori.Mori(groups, num_experts=8, capacity=32768).dispatch(tokens, 1)
        return stand_ins.calls["config"], os.environ["MORI_SHMEM_HEAP_SIZE"]

    config, heap_size = on_ranks(4, work)[0]
    assert (config["kernel_type"], config["gpu_per_node"], heap_size) == (kind, per_node, heap)
    assert config["max_num_inp_token_per_rank"] == 16384


@pytest.mark.parametrize(
    ("distribution", "dtype", "stages", "method"),
    [
        ("amd-mori", torch.bfloat16, 1, mori.Mori),
        ("amd-mori-nightly", torch.bfloat16, 1, mori.Mori),
        ("amd-mori", torch.float16, 1, AllGather),
        ("amd-mori", torch.bfloat16, 2, AllGather),
    ],
)
def test_where_mori_is_chosen(monkeypatch, distribution, dtype, stages, method):
    monkeypatch.setattr(torch.version, "hip", "7")
    monkeypatch.setattr(machine, "version_of", {distribution: "1"}.get)
    groups = replace(Groups.planned(dp=2, expert_shards=2), pp=Group(0, stages))
    assert type(choose_exchange(groups, torch.device("cuda"), 8, 2, 64, dtype)) is method


@pytest.mark.skipif("MORI_SOURCE" not in os.environ, reason="MORI_SOURCE is not set")
@pytest.mark.parametrize("name", ["dispatch", "combine"])
def test_signatures_are_moris(name):
    tree = ast.parse(Path(os.environ["MORI_SOURCE"], "python/mori/ops/dispatch_combine.py").read_text())
    (operator,) = (node for node in tree.body if getattr(node, "name", "") == "EpDispatchCombineOp")
    (real,) = (node.args.args for node in operator.body if getattr(node, "name", "") == name)
    ours = list(inspect.signature(getattr(stand_ins.mori.EpDispatchCombineOp, name)).parameters)
    assert ours == [argument.arg for argument in real[: len(ours)]]


def model_on(groups, folder):
    model = Backbone(groups=groups, max_tokens=256, images=False).build(Config.read(folder), torch.float32)
    plan_load(model, folder).bind(_CPU)
    return model


@pytest.mark.parametrize("layout", [Layout(pp=2), Layout(pcp=2), Layout(dp=2, ep=2)], ids=str)
def test_every_rank_can_rehearse(tiny, layout):
    folder = tiny("deepseek-v3")

    def work():
        groups = layout.groups()
        without_handle = Group(groups.dp.rank, groups.dp.size)  # as in SGLang
        model = model_on(replace(groups, dp=without_handle), folder)
        rehearse(model, max_requests=8)
        return model.has_caches_bound

    assert on_ranks(2, work) == [False, False]


def test_a_rehearsal_takes_one_slot_of_state_and_keeps_nothing(tiny, monkeypatch):
    model = model_on(Groups(), tiny("qwen3-next"))
    slots = set()
    bound = []
    bind_cache = model.bind_cache

    def watch(name, *tensors):
        bound.extend(map(weakref.ref, tensors))
        if model.cache_specs[name].kind == "state":
            slots.update(map(len, tensors))
        bind_cache(name, *tensors)

    monkeypatch.setattr(model, "bind_cache", watch)
    rehearse(model, max_requests=8)
    assert slots == {1}
    assert [reference() for reference in bound] == [None] * 2 * len(model.cache_specs)
