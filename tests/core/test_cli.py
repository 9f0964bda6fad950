import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from atom_core.backbone import Backbone
from atom_core.checkpoint.config import Config
from atom_core.checkpoint.plan import plan_load
from atom_core.cli import bench
from atom_core.parallel.groups import Groups
from tests.support.cli import run
from tests.support.models import checkpoints, quantization, reference
from tests.support.models.faults import FAULTS


def test_the_installed_command_lists_the_documented_models_without_torch():
    command = [sys.executable, "-X", "importtime", Path(sys.executable).with_name("atom"), "models"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert " torch\n" not in done.stderr
    assert done.stdout in (Path(__file__).parents[2] / "docs/models.md").read_text()
    assert run("--version").startswith("atom 0.")


@pytest.mark.parametrize("fault", FAULTS)
def test_inspect_names_a_fault(tiny, tmp_path, fault):
    damage, message = FAULTS[fault]
    damage(folder := checkpoints.copy(tiny("llama"), tmp_path))
    assert message in run("inspect", folder, status=1)


@pytest.mark.parametrize("name", ["llama-tied-biased", "deepseek-v3", "qwen3.5-moe", "deepseek-v4"])
def test_inspect_predicts_what_a_rank_keeps(tiny, name):
    report = run("inspect", tiny(name), "--json")
    assert report["parameters"] >= reference.load(tiny(name)).num_parameters()
    assert [one["tp"] for one in report["per_rank"]] == [1, 2]
    for layout in report["per_rank"]:
        model = Backbone(groups=Groups.planned(tp=layout["tp"])).build(Config.read(tiny(name)), torch.float32)
        plan_load(model, tiny(name)).bind(model.context.device)
        assert layout["weight_bytes"] == pytest.approx(model.weight_bytes, rel=0.01)
    assert "Weights per rank" in run("inspect", tiny(name))


def test_inspect_leaves_out_a_tp_size_that_the_format_cannot_take(tmp_path):
    sizes = {"num_attention_heads": 4, "head_dim": 32, "moe_intermediate_size": 96}
    quantized, dequantized = quantization.save_pair("qwen3-moe", "compressed int4", tmp_path, **sizes)
    reports = [run("inspect", folder, "--json") for folder in (quantized, dequantized)]
    assert [(one["format"], [rank["tp"] for rank in one["per_rank"]]) for one in reports] == [
        ("compressed-tensors", [1, 2]),
        ("unquantized", [1, 2, 4]),
    ]


def test_inspect_of_a_hub_name():
    layouts = run("inspect", reference.REAL_MODEL, "--json")["per_rank"]
    assert [layout["tp"] for layout in layouts] == [1, 3, 9]
    assert layouts[0]["cache_bytes_per_token"] == 30 * 3 * 64 * 2 * 2


def sparse_deepseek(folder, layers):
    """DeepSeek-V3's shapes and FP8 tensors, in a file that is one hole."""
    values = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "num_hidden_layers": layers,
        "hidden_size": 7168,
        "vocab_size": 129280,
        "num_attention_heads": 128,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "intermediate_size": 18432,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
    }
    shapes = {
        name: one.shape for name, one in Backbone(device=None).build(Config(values), torch.bfloat16).named_parameters()
    }
    for stack in [name for name in shapes if name.endswith(".experts.down_proj")]:
        del shapes[stack], shapes[stack.replace("down", "gate_up")]
        for part, shape in (("gate", (2048, 7168)), ("up", (2048, 7168)), ("down", (7168, 2048))):
            shapes |= {stack.replace("down_proj", f"{expert}.{part}_proj.weight"): shape for expert in range(256)}
    header = {}
    end = 0
    for name, shape in shapes.items():
        scaled = [(name, "F8_E4M3", 1, shape), (f"{name}_scale_inv", "F32", 4, [-(-side // 128) for side in shape])]
        for key, dtype, size, sides in scaled if "_proj" in name else [(name, "BF16", 2, shape)]:
            header[key] = {
                "dtype": dtype,
                "shape": list(sides),
                "data_offsets": [end, end := end + size * math.prod(sides)],
            }
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(values))
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded := json.dumps(header).encode()).to_bytes(8, "little") + encoded)
        file.truncate(file.tell() + end)
    return folder


def test_inspect_at_full_size(tmp_path):
    report = run("inspect", sparse_deepseek(tmp_path / "whole", 61), "--json")
    assert (report["tensors"], round(report["parameters"] / 1e9)) == (90427, 671)
    assert [one["tp"] for one in report["per_rank"]] == [1, 2, 4, 8, 16, 32, 64]


def test_generate():
    assert "Paris" in run("generate", reference.REAL_MODEL, "What is the capital of France?", "--max-tokens", 12)
    words = reference.tokenizer()
    (expected,) = reference.greedy(reference.REAL_MODEL, [words.encode("Ein café, 你好")], 9)
    assert (
        run("generate", reference.REAL_MODEL, "Ein café, 你好", "--raw", "--max-tokens", 9, "--dtype", "float32")
        == words.decode(expected) + "\n"
    )


def test_bench(tiny):
    report = run("bench", tiny("deepseek-v3"), "--threads", 3, "--threads", 1, "--tokens", 40, "--json")
    assert [row["threads"] for row in report["rows"]] == [1, 3]
    for row in report["rows"]:
        assert all(0 < value < math.inf for value in row.values())
        assert row["decode"] < row["decode_limit"]
        # No core comes near these, but a probe that the compiler has removed does.
        assert max(row["bytes_per_second"], row["flops_per_second"]) < row["threads"] * 1e12
    assert "| Prefill 40 | Its limit |" in " ".join(bench.describe(report).split())


def test_the_profile_accounts_for_the_bytes_of_a_token(tiny):
    report = run("bench", tiny("llama"), "--profile", "--tokens", 40, "--json")
    phases = {phase["name"]: phase for phase in report["phases"]}
    stored = load_file(tiny("llama") / "model.safetensors")
    gate_and_up = [weight for name, weight in stored.items() if "gate_proj" in name or "up_proj" in name]
    assert phases["MLP, gate and up"]["bytes"] == sum(weight.nbytes for weight in gate_and_up)
    assert phases["MLP, gate and up"]["count"] == phases["attention"]["count"] == len(gate_and_up) / 2
    assert all(0 < phase["leader_seconds"] < phase["seconds"] for phase in report["phases"])
    assert "| whole token |" in " ".join(bench.describe_profile(report).split())
    assert "one count" in run("bench", tiny("llama"), "--profile", "--threads", 1, "--threads", 2, status=2)


def test_mistakes_get_one_message(tiny, tmp_path, monkeypatch):
    assert "Error: Cannot use the tokenizer" in run("generate", tiny("llama"), "Hello", status=1)
    assert "at least one token" in run("generate", reference.REAL_MODEL, "", "--raw", status=1)
    assert "config.json" in run("verify", tmp_path, status=1)
    assert "No such command" in run("train", status=2)
    assert "MODEL first" in run("serve", "--", "--port", status=2)
    monkeypatch.setenv("ATOM_THREADS", "many")
    assert "ATOM_THREADS=many is not valid" in run("verify", tiny("llama"), status=1)


def test_doctor_on_a_sound_install():
    report = run("doctor", "--json")
    assert report["kernels"].startswith(f"cpu ({report['instruction_sets'][0]}")
    assert [host["fits"] for host in report["hosts"]] == [True, None, None]
    assert "No problems found" in run("doctor")


def test_doctor_finds_problems(tmp_path, monkeypatch):
    for name, version in (("vllm", "0.29.0"), ("aiter", "0.13.20191203"), ("other-cpu", "1")):
        (folder := tmp_path / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (folder / "entry_points.txt").write_text("[vllm.platform_plugins]\nother = other:platform\n")
    monkeypatch.syspath_prepend(tmp_path)
    for name, value in (("VLLM_TARGET_DEVICE", "cpu"), ("ATOM_THREAD", "2"), ("ATOM_QUANTIZE", "int3")):
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HOME", str(folder / "METADATA"))
    printed = run("doctor", status=1)
    for part in (
        "METADATA cannot be written",
        "but 0.29.0 is installed",
        "is an unrelated library",
        "other-cpu also offers",
        "skip ATOM",
        "ATOM_THREAD is not",
        "int3",
    ):
        assert part in printed
