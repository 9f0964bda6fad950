"""Runs Python in a process of its own."""

import os
import subprocess
import sys


def run_python(script, **variables):
    command = [sys.executable, "-c", script]
    return subprocess.run(command, check=True, env=os.environ | variables, stdout=subprocess.PIPE, text=True).stdout
