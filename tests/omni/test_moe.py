"""Omni's real MoE blocks in its real workers, on gloo ranks."""

import types

import pytest
import torch
from torch.nn.functional import silu

from tests.support.omni.layouts import LAYOUTS, on_layout

HIDDEN = 32
WIDTH = 48
EXPERTS = 8
CHOSEN = 2


def hunyuan_block():
    from vllm_omni.diffusion.models.hunyuan_image3.hunyuan_image3_transformer import HunYuanSparseMoeBlock

    sizes = {"hidden_size": HIDDEN, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH, "num_experts": EXPERTS}
    config = types.SimpleNamespace(
        **sizes, moe_topk=CHOSEN, use_mixed_mlp_moe=1, num_shared_expert=1, hidden_act="silu"
    )
    return HunYuanSparseMoeBlock(config, prefix="block")


def token_counts(place):
    return [5 + 2 * place, 11 - 3 * place, 0 if place == 1 else 20]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_hunyuan_block_is_the_dense_formula(layout):
    torch.manual_seed(0)
    router = torch.randn(EXPERTS, HIDDEN)
    gates, ups = torch.randn(2, EXPERTS + 1, WIDTH, HIDDEN) / 6
    downs = torch.randn(EXPERTS + 1, HIDDEN, WIDTH) / 7

    def dense(x):
        top = (x @ router.T).softmax(-1).topk(CHOSEN)
        shares = torch.zeros(len(x), EXPERTS + 1).scatter(1, top.indices, top.values / top.values.sum(-1, True))
        shares[:, EXPERTS] = 1
        return torch.einsum("te,eth->th", shares, (silu(x @ gates.mT) * (x @ ups.mT)) @ downs.mT)

    def work(started, place):
        from vllm_omni.platforms import current_omni_platform

        block = hunyuan_block()
        errors = []
        layer = block.experts.routed_experts
        shared = block.shared_mlp
        block.gate.weight.copy_(router)
        for expert in range(EXPERTS):
            for shard, target, stack in (("w1", "w13", gates), ("w3", "w13", ups), ("w2", "w2", downs)):
                parameter = getattr(layer, f"{target}_weight")
                parameter.weight_loader(parameter, stack[expert], f"{target}_weight", shard, expert)
        for weight, stored in (
            (shared.gate_up_proj.weight, torch.cat([gates[-1], ups[-1]])),
            (shared.down_proj.weight, downs[-1]),
        ):
            weight.weight_loader(weight, stored)

        torch.manual_seed(place)
        for tokens in token_counts(place):
            current_omni_platform.reset_diffusion_fused_moe_forward_context()
            x = torch.randn(tokens, HIDDEN)
            by_position = block.experts(x, block.gate(x)[0])
            errors += (
                (
                    torch.cat([by_position, block(x) if tokens else block.experts(x, block.gate(x)[0])])
                    - dense(x).repeat(2, 1)
                )
                .abs()
                .flatten()
                .tolist()
            )
        return type(block.experts).__name__, max(errors)

    for runner, error in on_layout(LAYOUTS[layout], work, {"num_experts": EXPERTS}):
        assert runner == "AtomMoERunner"
        assert error < 1e-5


def test_hidream_experts_divide_among_ranks():
    def work(started, place):
        from vllm_omni.diffusion.models.hidream_image.hidream_image_transformer import MOEFeedForwardSwiGLU

        from atom_omni import hidream, moe

        torch.manual_seed(0)
        own = MOEFeedForwardSwiGLU(HIDDEN, WIDTH, 4, CHOSEN).eval()
        holder = torch.nn.Sequential(own)
        hidream.adopt(holder)
        errors = []
        for tokens in token_counts(place)[:2]:
            moe.reset()
            x = torch.randn(2, tokens, HIDDEN) + place
            errors.append(float((holder(x) - own(x)).abs().max()))
        return list(holder[0].experts), max(errors)

    (first, first_error), (second, second_error) = on_layout(LAYOUTS["CFG 2"], work, {"num_routed_experts": 4})
    assert (first, second) == (["0", "1"], ["2", "3"])
    assert max(first_error, second_error) < 1e-5


def test_dp_without_ep_is_refused():
    with pytest.raises(RuntimeError, match="DP without --enable-expert-parallel"):
        on_layout({"data_parallel_size": 2, "enable_expert_parallel": False}, lambda *_: hunyuan_block(), {})
