"""Runs the `atom` command in this process."""

import json

from click.testing import CliRunner

from atom_core.cli.main import atom


def run(*arguments, status=0):
    result = CliRunner().invoke(atom, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout or result.stderr
