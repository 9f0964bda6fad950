"""Each layout on real gloo ranks, against one rank."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from atom_core import Runner
from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import bind_random, plan_load
from atom_core.decoding.batches import Chunk
from atom_core.errors import UnsupportedError
from atom_core.kernels.encodings import Encoding
from atom_core.kernels.matrix import Matrix
from atom_core.kernels.reference.dequantize import dequantize
from atom_core.parallel.choice import METHODS, choose_exchange
from atom_core.parallel.exchange import AllGather, AllToAll
from atom_core.parallel.groups import Group, Groups, TokenBounds
from benchmarks.ranks import Layout, Rank, on_ranks
from tests.support.core.parallel import assert_like_one_rank
from tests.support.models import checkpoints, quantization

_FOUR_HEADS = {"num_attention_heads": 4, "hidden_size": 96}
_MLA = {"num_attention_heads": 4, "num_key_value_heads": 4}
_TWO = [Layout(tp=2), Layout(tp=2, ep=2), Layout(pp=2), Layout(dp=2), Layout(pcp=2)]
_TWO += [Layout(ep=2, exchange=method, **{axis: 2}) for method in METHODS for axis in ("tp", "dp", "pcp")]
_FOUR = [Layout(tp=4), Layout(tp=4, ep=2), Layout(pp=2, tp=2, ep=2), Layout(dp=2, pp=2, ep=2), Layout(dp=4, ep=4)]
_FOUR += [
    Layout(exchange=method, **sizes)
    for method in METHODS
    for sizes in (
        {"dp": 2, "tp": 2, "ep": 4},
        {"dp": 2, "tp": 2, "ep": 2},
        {"dp": 2, "pcp": 2, "ep": 4},
        {"pcp": 2, "tp": 2, "ep": 4},
    )
]


def save(name, folder, **changes):
    checkpoints.random_model(name, **changes).save_pretrained(folder / name)
    return folder / name


@pytest.mark.parametrize("layouts", [_TWO, pytest.param(_FOUR, marks=pytest.mark.slow)], ids=["two", "four"])
def test_layouts(tmp_path, layouts):
    """The dense model has one KV head, biases, tied embeddings and an odd vocabulary.

    The MLA one has a routed scale of 2.5 and a shared expert. In FP8, ranks cut an expert's one block of 128.
    """
    fp8, _ = quantization.save_pair(
        "deepseek-v3", "fp8 blocks", tmp_path, moe_intermediate_size=128, intermediate_size=320, **_MLA
    )
    dense = save("llama-tied-biased", tmp_path, num_key_value_heads=1, **_FOUR_HEADS)
    assert_like_one_rank(
        [dense, save("granite-moe", tmp_path, **_FOUR_HEADS), save("deepseek-v3", tmp_path, **_MLA), fp8], layouts
    )


def test_every_family(tiny):
    families = {entry.family: name for name, entry in checkpoints.TINY.items()}
    assert_like_one_rank(
        [tiny(name) for name in (*families.values(), "kimi-k3")], [Layout(tp=2), Layout(tp=2, ep=2), Layout(dp=2, ep=2)]
    )
    assert_like_one_rank(
        [tiny(name) for name in families.values() if name not in checkpoints.ONE_STAGE], [Layout(pp=2)]
    )
    assert_like_one_rank([tiny("glm-dsa")], [Layout(pcp=2)])


def test_a_norm_over_replicated_heads(tmp_path):
    assert_like_one_rank([save("minimax-m2", tmp_path, **_FOUR_HEADS)], [Layout(tp=4)])


def test_every_weight_format(tmp_path):
    folders = [
        quantization.save_pair(
            "gpt-oss" if name == "mxfp4" else "qwen3-moe-some-dense", name, tmp_path / name, **sizes
        )[0]
        for name in quantization.FORMATS
        for sizes in [{"hidden_size": 96, "intermediate_size": 96} if name == "mxfp4" else {}]
    ]
    assert_like_one_rank(folders, [Layout(tp=2), Layout(tp=2, ep=2)])


def test_ranks_take_unequal_parts_where_equal_ones_would_cut_a_block(tmp_path):
    """As GPT-OSS's experts of 2880 channels need on 8 ranks."""
    sizes = {"intermediate_size": 160, "num_key_value_heads": 4, **_FOUR_HEADS}
    experts, _ = quantization.save_pair("gpt-oss", "mxfp4", tmp_path / "experts", **sizes)
    dense, _ = quantization.save_pair("qwen3", "compressed int4", tmp_path / "dense", **sizes)
    assert_like_one_rank([experts, dense], [Layout(tp=4)])


def test_bounds_are_the_largest_over_dp_and_then_over_pcp():
    def work():
        groups = Layout(dp=2, pcp=2).groups()
        return groups.token_bounds([[3, 0], [5, 1]][groups.dp.rank][groups.pcp.rank])

    assert on_ranks(4, work) == [TokenBounds(5, 10), TokenBounds(1, 10)] * 2


def test_steps_with_collectives_are_replayed_and_agree_bounds_once(tiny):
    def work():
        groups = Layout(dp=2, ep=2).groups()
        rank = Rank(tiny("granite-moe"), groups, torch.float32, 1, 8)
        entered = []
        rank.model.model.register_forward_pre_hook(lambda *_: entered.append(1))
        for position in range(5):
            rank.run([Chunk([1], position, [0])])
        return len(entered), groups.dp.traffic.bytes

    assert on_ranks(2, work) == [(2, 5 * 8)] * 2


def build(folder, groups):
    return Backbone(groups=groups).build(Config.read(folder), torch.float32)


@pytest.mark.parametrize(
    "groups",
    [
        Groups.planned(tp=2),
        Groups.planned(tp=2, expert_shards=2),
        Groups.planned(dp=2, expert_shards=2),
        Groups(pp=Group(1, 2)),
    ],
)
def test_a_rank_keeps_its_share_as_views(tmp_path, groups):
    folder = save("mixtral", tmp_path, intermediate_size=1024)
    model = build(folder, groups)
    random = build(folder, groups)
    whole = Runner(folder).model
    plan_load(model, folder).bind(torch.device("cpu"))
    bind_random(random, torch.device("cpu"), torch.float32)
    assert model.weight_bytes == random.weight_bytes == pytest.approx(whole.weight_bytes / 2, rel=0.03)
    part = model.model.layers["1"].self_attn.o_proj.matrix.weight
    assert part.untyped_storage().nbytes() == 72 * 72 * 4


@pytest.mark.parametrize(
    ("name", "groups", "message"),
    [
        ("llama", Groups.planned(tp=4), "6 attention heads do not divide among 4 ranks"),
        ("llama", Groups.planned(tp=3), "2 KV heads"),
        ("llama", Groups.planned(tp=6), "100 MLP channels"),
        ("llama", Groups(pp=Group(0, 3)), "2 layers"),
        ("mixtral", Groups.planned(dp=3, expert_shards=3), "8 experts"),
        ("glm-dsa", Groups(pp=Group(2, 3)), "no pipeline stage can begin there"),
        ("deepseek-v4", Groups(pp=Group(0, 2)), "PP or PCP"),
        ("qwen3-next", Groups.planned(pcp=2), "must read in order"),
        ("mixtral", Groups.planned(dp=3), "100 channels of each expert"),
    ],
)
def test_a_size_that_does_not_divide_is_refused(tiny, name, groups, message):
    with pytest.raises(UnsupportedError, match=message):
        build(tiny(name), groups)


def test_a_cut_inside_a_group_of_scales_is_refused_by_the_plan(tmp_path):
    folder, _ = quantization.save_pair("qwen3-moe", "compressed int4", tmp_path)
    with pytest.raises(UnsupportedError, match=r"24 columns of .*down_proj.* only by 16"):
        plan_load(build(folder, Groups.planned(dp=4)), folder)


@pytest.mark.parametrize(
    ("groups", "device", "method"),
    [
        (Groups.planned(tp=4, expert_shards=4), "cpu", type(None)),
        (Groups.planned(dp=2, expert_shards=2), "cpu", AllGather),
        (Groups.planned(dp=8), "cpu", AllGather),
        (Groups.planned(dp=8, expert_shards=8), "cpu", AllToAll),
        (Groups.planned(dp=8, expert_shards=8), "cuda", AllGather),
    ],
)
def test_choice_of_exchange(groups, device, method):
    assert type(choose_exchange(groups, torch.device(device), 16, 2)) is method


@given(
    st.sampled_from([Encoding.INT8, Encoding.OFFSET_INT4]), st.integers(1, 8), st.integers(0, 9), st.integers(1, 150)
)
def test_a_view_of_some_inputs_has_the_same_weights(encoding, block_units, start_units, count):
    torch.manual_seed(0)
    block = 16 * block_units
    start = 16 * start_units
    columns = 300
    scales = torch.rand(2, -(-columns // block))
    values = torch.randint(256, (5, columns // encoding.values_per_byte), dtype=torch.uint8)
    whole = Matrix(values, None, scales, (scales * 9).to(torch.int8), encoding, columns, 3, block)
    assert torch.equal(dequantize(whole.inputs(start, start + count)), dequantize(whole)[:, start : start + count])
