"""With ATOM_GPU=1: the choice of model and its arguments, which need no GPU."""

import pytest

from tests.support.models import checkpoints
from tests.support.processes import run_python


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "GemmaForCausalLM"])
def test_atom_takes_only_what_it_implements(tiny, tmp_path, architecture):
    checkpoints.edit_config(folder := checkpoints.copy(tiny("llama"), tmp_path), architectures=[architecture])
    script = f"""
import os
os.environ.pop("SGLANG_EXTERNAL_MODEL_PACKAGE", None)
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.server_args import ServerArgs
from atom_sglang import gpu, patches

patches.offer_arguments(gpu.resolve_arguments)
args = ServerArgs(model_path={str(folder)!r}, device="cpu", load_format="dummy", skip_tokenizer_init=True)
args.resolve_once()
resolved = resolving_view(args)
if resolved.attention_backend == "atom":
    assert (resolved.page_size, resolved.max_running_requests) == (16, 512)
print(args.load_format, resolved.attention_backend == "atom", getattr(resolved.load_format, "__name__", None))
"""
    printed = run_python(script, ATOM_DISABLE_SGLANG_PLUGIN="1").splitlines()[-1]
    assert printed == ("dummy True AtomLoader" if architecture == "LlamaForCausalLM" else "dummy False None")
