"""The prompt cache on disk. tests/vllm has that host's own tests of adapters, images and kinds of cache."""

import os
import shutil
import stat

import pytest

from atom_core.hosting import prompt_cache
from tests.support.hosts import host, per_host
from tests.support.hosts.interface import Disk
from tests.support.marks import slow_except
from tests.support.models import adapters, checkpoints, heads, images, long_context, reference
from tests.support.models.checkpoints import prompt

IDS = prompt(150)
IN_PAGES = 144

pytestmark = pytest.mark.usefixtures("own_cache")


def caching(model, root, *max_bytes, **options):
    return host.engine(model, disk=Disk(root, *max_bytes), **{"page_size": 16} | options)


def bits(output):
    return output.tokens, output.logprobs, output.top_logprobs


def ask(llm, token_ids=IDS, **options):
    """It leaves the prompt only on disk."""
    (output,) = llm.generate([token_ids], 20, logprobs=3, ignore_eos=True, **options)
    llm.forget()
    return output


def files_in(root):
    return sorted(root.rglob("*.bin"))


@pytest.mark.every_version_on("sglang")
def test_it_outlives_a_restart_and_any_damage_but_not_other_weights(tiny, tmp_path):
    model = checkpoints.copy(tiny("llama"), tmp_path)
    root = tmp_path / "prompts"
    with caching(model, root, step_tokens=64) as llm:
        (cold,) = llm.generate([IDS], 10, logprobs=3, ignore_eos=True)
        llm.forget()
    assert cold.num_cached_tokens == 0
    assert cold.tokens[:8] == reference.greedy(model, [IDS], 8)[0]

    def cut():
        os.truncate(files_in(root)[3], 100)

    def flip():
        for file in files_in(root)[2:4]:
            content = bytearray(file.read_bytes())
            content[777] ^= 0x40
            file.write_bytes(content)

    def swap():
        files_in(root)[0].replace(files_in(root)[1])

    with caching(model, root) as llm:

        def cached_tokens():
            (output,) = llm.generate([IDS], 10, logprobs=3, ignore_eos=True)
            assert bits(output) == bits(cold)
            llm.forget()
            return output.num_cached_tokens

        assert cached_tokens() == IN_PAGES
        # Without extended attributes, only a wrong size is found.
        changes = (flip, swap, swap) if prompt_cache.seal(tmp_path, "", []) else ()
        for damage in (cut, *changes, lambda: shutil.rmtree(root)):
            damage()
            assert cached_tokens() < IN_PAGES
            # A damaged file is found only once the prompt reaches it.
            assert any(cached_tokens() == IN_PAGES for _ in range(per_host(vllm=2, sglang=4)))
        assert len(files_in(root)) == IN_PAGES // 16
        assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (root, *root.rglob("*")))
        assert len(ask(llm, prompt_logprobs=0).prompt_logprobs) == len(IDS) - 1

        root.rename(tmp_path / "aside")
        root.touch()  # so that nothing can be written
        assert [cached_tokens(), cached_tokens()] == [0, 0]
        root.unlink()
        (tmp_path / "aside").rename(root)

    name = "model.layers.0.self_attn.v_proj.weight"
    checkpoints.edit_tensors(model, lambda tensors: tensors.update({name: -tensors[name]}))
    with caching(model, root) as llm:
        other = ask(llm)
    assert other.num_cached_tokens == 0
    assert other.logprobs[0] != cold.logprobs[0]


@pytest.mark.only_on("sglang")
@pytest.mark.every_version
def test_salts_and_adapters_are_kept_apart(tiny, tmp_path):
    base = tiny("llama")
    old, new = (adapters.save(base, tmp_path / str(seed), "varied", seed) for seed in range(2))
    tuned = shutil.copytree(old.adapter, tmp_path / "tuned")
    cases = [{}, {"salt": "a"}, {"salt": "b"}, {"loras": ["tuned"]}]
    with caching(base, tmp_path / "prompts", loras={"tuned": tuned}) as llm:
        cold = [ask(llm, **case) for case in cases]
    assert not any(output.num_cached_tokens for output in cold)

    shutil.copytree(new.adapter, tuned, dirs_exist_ok=True)
    with caching(base, tmp_path / "prompts", loras={"tuned": tuned}) as llm:
        retrained = ask(llm, loras=["tuned"])
        shutil.copytree(old.adapter, tuned, dirs_exist_ok=True)
        llm.load_lora("tuned", tuned)
        warm = [ask(llm, **case) for case in cases]
    assert retrained.num_cached_tokens == 0
    assert retrained.tokens[:8] == reference.greedy(new.merged, [IDS], 8)[0]
    assert [output.num_cached_tokens for output in warm] == [IN_PAGES] * len(cases)
    assert list(map(bits, warm)) == list(map(bits, cold))


@pytest.mark.slow
def test_weights_that_change_in_use_leave_no_file(tiny, tmp_path):
    model = checkpoints.copy(tiny("llama"), tmp_path)
    with caching(model, tmp_path / "prompts", step_tokens=32) as llm:
        with (model / "model.safetensors").open("r+b") as file:
            file.seek(-5000, os.SEEK_END)
            file.write(bytes(5000))
        with pytest.raises(host.ComputeError, match="overwritten"):
            ask(llm)
        llm.forget()
    assert not files_in(tmp_path / "prompts")


@pytest.mark.slow
def test_the_size_limit_holds_while_requests_are_preempted(tiny, tmp_path):
    prompts = [prompt(70 + seed, seed) for seed in range(12)]

    def answers(llm):
        return list(map(bits, llm.generate(prompts, 60, logprobs=3, **per_host(vllm={"ignore_eos": True}, sglang={}))))

    with host.engine(tiny("llama")) as llm:
        expected = answers(llm)
    tight = {
        "vllm": {"num_gpu_blocks_override": 24},
        "sglang": {"max_total_tokens": 384, "schedule_conservativeness": 0.05},
    }
    with caching(tiny("llama"), tmp_path, 200_000, **tight) as llm:
        for _ in range(3):
            assert answers(llm) == expected
            llm.forget()
            assert 150_000 < sum(file.stat().st_size for file in files_in(tmp_path)) <= 200_000
        assert llm.counts().preemptions


@pytest.mark.only_on("sglang")
@pytest.mark.slow
def test_the_size_limit_keeps_what_other_pages_depend_on(tiny, tmp_path):
    system = prompt(64)
    with caching(tiny("llama"), tmp_path, 80_000, context_length=512, step_tokens=128) as llm:
        for seed in range(1, 13):  # while the system prompt stays in memory
            llm.generate([system + prompt(70, seed)], 2)
        llm.forget()
        room = len(files_in(tmp_path))
        assert room < 12 * 4
        assert ask(llm, system + prompt(10, seed=20)).num_cached_tokens == len(system)

        too_long = prompt(470, seed=30)
        ask(llm, too_long)
        assert room // 2 <= ask(llm, too_long).num_cached_tokens // 16 < 470 // 16


KINDS = {
    "latent": ("deepseek-v3", {}),
    "sparse": ("deepseek-v32", {}),
    "window": ("mistral", {}),
    "some windows": ("gemma3", {}),
    "shared layers": ("gemma4", {}),
    "fp8": ("llama", {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"}),
    "tp": ("llama", {"tp": 2}),
    "latent tp": ("deepseek-v3", {"tp": 2}),
}


@pytest.mark.only_on("sglang")
@pytest.mark.parametrize("kind", slow_except([], KINDS))
def test_each_kind_of_cache_comes_back_with_the_same_bits(tiny, tmp_path, kind):
    name, options = KINDS[kind]
    ids = prompt(390)
    longer = ids + prompt(90, seed=1)
    options = options | {"context_length": 512}
    with caching(tiny(name), tmp_path / "unused", **options) as llm:
        expected = ask(llm, longer)
    with caching(tiny(name), tmp_path, **options) as llm:
        cold = ask(llm, ids)
        for token_ids, answer in ((ids, cold), (longer, expected)):
            warm = ask(llm, token_ids)
            assert warm.num_cached_tokens == 384
            assert bits(warm) == bits(answer)


@pytest.mark.only_on("sglang")
@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-vl", "gemma3-with-vision"])
def test_images_are_kept_apart(tiny, tmp_path, name):
    model = images.save(tiny(name), tmp_path)
    pictures = [images.PICTURES[0], images.PICTURES[0].rotate(180)]

    def answers():
        options = {"tokenizer": True, "page_size": 4, "sglang": {"enable_multimodal": True}}
        with caching(model, tmp_path / "prompts", **options) as llm:
            for picture in pictures:
                yield llm.chat(images.messages([images.url(picture)]), 12)
                llm.forget()

    cold = list(answers())
    warm = list(answers())
    expected = [images.greedy(tiny(name), [picture], 12)[1] for picture in pictures]
    assert [output.tokens for output in cold] == [output.tokens for output in warm] == expected
    assert cold[1].num_cached_tokens <= 8
    assert warm[1].num_cached_tokens >= warm[1].num_prompt_tokens - 4 > 8


@pytest.mark.only_on("sglang")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["longrope", "dynamic"])
def test_pages_of_another_rope_are_kept_apart(tmp_path, kind):
    model = long_context.save(kind, tmp_path / "model")
    with caching(model, tmp_path / "prompts", context_length=long_context.CONTEXT) as llm:
        for ids in long_context.PROMPTS * 2:
            output = ask(llm, ids)
            long_context.assert_answer(model, ids, output.tokens, output.logprobs)
    assert output.num_cached_tokens == long_context.ORIGINAL


@pytest.mark.only_on("sglang")
@pytest.mark.slow
def test_a_head_whose_cache_would_stay_behind_is_left_out(tmp_path):
    model = heads.WithHead("glm4-moe").save(tmp_path / "model")
    with caching(model, tmp_path / "prompts") as llm:
        assert not llm.has_drafter
        cold = ask(llm)
        warm = ask(llm)
    assert (cold.num_cached_tokens, warm.num_cached_tokens) == (0, IN_PAGES)
    assert bits(warm) == bits(cold)
