"""Contract tests against vllm-ascend's real source, with real gloo groups. Only the device is stood in."""

import importlib.machinery
import os
import sys
import tarfile
import types
from unittest import mock

import pypi_simple
import pytest
import torch

from tests.support.omni.layouts import LAYOUTS, on_layout

VERSION = "0.30.0rc2"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ascend")
    with pypi_simple.PyPISimple(os.environ.get("PIP_INDEX_URL", pypi_simple.PYPI_SIMPLE_ENDPOINT)) as index:
        packages = index.get_project_page("vllm-ascend").packages
        (sdist,) = (one for one in packages if (one.version, one.package_type) == (VERSION, "sdist"))
        index.download_package(sdist, folder / sdist.filename)
    with tarfile.open(folder / sdist.filename) as archive:
        archive.extractall(folder, [member for member in archive if "/vllm_ascend/" in member.name], filter="data")
    return folder / f"vllm_ascend-{VERSION}"


def npu_platform(source, chip):
    """Omni's real NPU platform with ATOM's bridge installed, in a rank that ends with the test."""
    import vllm_omni.platforms

    from atom_omni import plugin

    sys.path.append(str(source))
    for name in (
        "torch_npu",
        "torch_npu.op_plugin",
        "torch_npu.op_plugin.atb",
        "torch_npu.op_plugin.atb._atb_ops",
        "acl",
        "acl.rt",
    ):
        sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
    torch.npu = mock.MagicMock()
    sys.modules["vllm_ascend._build_info"] = build = types.SimpleNamespace(__device_type__=chip)
    importlib.import_module("vllm_ascend")._build_info = build
    from vllm_omni.platforms.npu.platform import NPUOmniPlatform

    vllm_omni.platforms.current_omni_platform = platform = object.__new__(NPUOmniPlatform)
    with mock.patch.object(plugin.vllm_plugin, "platform", return_value=None):
        plugin.register()
        plugin.register()
    return platform


def layer_on(platform):
    """A module with the hooks that omni gives a MoE runner. Ascend's own would call its kernels."""
    from vllm_ascend.ascend_forward_context import MoECommType
    from vllm_ascend.ops.fused_moe import moe_comm_method
    from vllm_omni.diffusion.layers import fused_moe

    class Runner(torch.nn.Module):
        moe_config = types.SimpleNamespace(num_experts=8, num_local_experts=2)

        def forward(self, hidden_states):
            return hidden_states

    for kind in MoECommType:
        moe_comm_method._MoECommMethods[moe_comm_method._moe_config_key(kind, Runner.moe_config)] = (
            f"method {kind.name}"
        )
    with (
        mock.patch.object(fused_moe, "current_omni_platform", platform),
        mock.patch("vllm.model_executor.layers.fused_moe.FusedMoEFactory", return_value=Runner()),
    ):
        return fused_moe.FusedMoE()


def open_context():
    from vllm import forward_context

    return forward_context.override_forward_context(forward_context.ForwardContext({}, None, {}))


@pytest.mark.parametrize("v2_runner", ["0", "1"])
def test_registration_groups_bounds_and_reset(source, v2_runner):
    def work(started, place):
        from vllm.forward_context import get_forward_context
        from vllm.model_executor.custom_op import op_registry_oot

        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = v2_runner
        platform = npu_platform(source, "A3")
        from vllm_ascend.ascend_forward_context import _EXTRA_CTX as read
        from vllm_ascend.distributed.parallel_state import get_mc2_group

        op_registry_oot.clear()
        op_registry_oot["RoutedExperts"] = taken = type("Taken", (), {})
        layer = layer_on(platform)
        group = get_mc2_group()
        second = layer_on(platform)
        assert {name: cls.__name__ for name, cls in op_registry_oot.items()} == {
            "MoERunner": "AscendMoERunner",
            "RoutedExperts": taken.__name__,
        }
        assert get_mc2_group() is group
        assert group.ranks == [0, 1, 2, 3]

        platform.reset_diffusion_fused_moe_forward_context()
        bounds = []
        with open_context():
            for tokens in (3 + place, 20 - 2 * place):
                layer(hidden_states=torch.zeros(tokens, 4))
                second(torch.zeros(tokens, 4))
                assert (read.num_tokens, read.in_profile_run, read.moe_comm_method) == (
                    tokens,
                    False,
                    "method ALLTOALL",
                )
                assert get_forward_context().flash_comm_v1_enabled is False
                assert get_forward_context().additional_kwargs["flash_comm_v1_enabled"] is False
                bounds.append((read.max_tokens_across_dp, read.max_tokens_across_pcp))
                platform.reset_diffusion_fused_moe_forward_context()
                assert read.max_tokens_across_dp is read.max_tokens_across_pcp is None
        return bounds

    assert (
        on_layout(LAYOUTS["SP 2 x CFG 2"], work, {"num_experts": 8}) == [[(5, 12), (20, 40)], [(6, 12), (18, 40)]] * 2
    )


def test_the_choice_for_each_chip(source):
    def work(started, place):
        platform = npu_platform(source, "A3")
        from vllm_ascend.ascend_forward_context import _EXTRA_CTX as read
        from vllm_ascend.utils import AscendDeviceType
        from vllm_omni.platforms.npu.layers import fused_moe as bridge

        def choice(chip):
            with mock.patch.object(bridge, "get_ascend_device_type", return_value=chip), open_context():
                layer_on(platform)(torch.zeros(2, 4))
                return read.moe_comm_type.name

        choices = {chip.name: choice(chip) for chip in AscendDeviceType}
        if started.od_config.parallel_config.world_size > 1:
            with pytest.raises(ValueError, match="A9"):
                choice("A9")
            started.vllm_config.parallel_config.enable_expert_parallel = False
            assert choice(AscendDeviceType.A3) == "ALLGATHER"
        return choices

    chips = {"A2": "ALLGATHER", "_310P": "ALLGATHER", "A3": "ALLTOALL", "A5": "ALLTOALL"}
    assert on_layout(LAYOUTS["TP 2"], work, {"num_experts": 8})[0] == chips
    assert on_layout({"enable_expert_parallel": True}, work, {"num_experts": 8}) == [dict.fromkeys(chips, "ALLGATHER")]
