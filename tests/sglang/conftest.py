from tests.support import environment

environment.prepare_for("sglang")
