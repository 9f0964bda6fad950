"""Runs Python in a process of its own."""

import os
import subprocess
import sys


def run_python(script, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, check=True, env=os.environ | variables, stdout=subprocess.PIPE, text=True).stdout


def with_newer_release(package, folder):
    """The variables under which Python finds release 9.0.0 of a package, whose metadata goes into `folder`."""
    (info := folder / f"{package}-9.0.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 9.0.0\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
