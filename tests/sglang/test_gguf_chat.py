import pytest

from tests.support import servers
from tests.support.hosts import gguf_chats


@pytest.mark.slow
def test_a_gguf_files_template_gets_its_bos_and_is_bounded(tmp_path):
    flags = ("--model-path", gguf_chats.save(tmp_path), "--served-model-name", "model", "--max-total-tokens", 2048)
    ready = "ready to roll"
    with servers.server("sglang", *flags, log=tmp_path / "log", ready=ready, XDG_CACHE_HOME=str(tmp_path)) as client:
        gguf_chats.assert_one_bos_and_no_explosion(client)
