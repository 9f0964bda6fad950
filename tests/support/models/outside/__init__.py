"""Another package's architecture. The folder `site` holds that package as an install would leave it."""

import shutil
from pathlib import Path

from atom_core import registry
from tests.support.models import checkpoints, reference

SITE = Path(__file__).with_name("site")


def save(llama, tmp_path):
    """A checkpoint of the toy, with the weights of `llama`."""
    folder = checkpoints.copy(llama, tmp_path)
    checkpoints.edit_config(folder, architectures=["ToyForCausalLM"])
    return folder


def greedy(llama, tmp_path, prompts, max_tokens):
    """The toy is a Llama that doubles its embeddings."""
    doubled = shutil.copytree(llama, tmp_path / "doubled")
    checkpoints.edit_tensors(doubled, lambda tensors: tensors["model.embed_tokens.weight"].mul_(2))
    tokens = reference.greedy(doubled, prompts, max_tokens)
    assert tokens != reference.greedy(llama, prompts, max_tokens)
    return tokens


def families_named_in(package):
    """But for SGLang's own names for a route, an option or a function, which the plugin treats alike for any model."""
    words = "".join(path.read_text().lower() for path in package.rglob("*.py"))
    of_models = ("is_deepseek_v4_arch", "deepseek_v4_fp4_indexer", "_is_qwen3_reranker_template", "is_embedding_gemma")
    of_kinds = ("mamba2", "transcription_adapters.whisper", "whisperadapter")  # all recurrent state, and all speech
    for name in (*of_models, *of_kinds, "ollama", "philox"):
        words = words.replace(name, "")
    rows = (row for row in registry.architectures().values() if registry.Capability.GENERAL not in row.capabilities)
    modules = (row.target.partition(":")[0] for row in rows)
    families = {module.removesuffix(".model").rpartition(".")[2] for module in modules}
    return [family for family in {*families, "gptoss", "forcausallm"} if family in words]
