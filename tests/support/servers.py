"""Starts and ends real servers, on loopback."""

import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil

from benchmarks.processes import free_port


@contextlib.contextmanager
def process(command, log, **variables):
    """In a session of its own, which ends with the block."""
    with log.open("w") as output:
        started = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=output, start_new_session=True, env=os.environ | variables
        )
    try:
        yield started
    finally:
        for member in members(started):
            with contextlib.suppress(psutil.NoSuchProcess):
                member.send_signal(signal.SIGKILL)
        started.wait()


def members(started):
    """The live processes of a session that `process` began."""
    found = []
    for candidate in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(candidate.pid) == started.pid and candidate.status() != psutil.STATUS_ZOMBIE:
                found.append(candidate)
    return found


def beyond_loopback(processes):
    """The addresses on which these processes listen, and which another machine could reach."""
    sockets = (one for member in processes for one in member.net_connections())
    addresses = [one.laddr for one in sockets if one.status == psutil.CONN_LISTEN]
    assert addresses
    return [one for one in addresses if not ipaddress.ip_address(one.ip.removeprefix("::ffff:")).is_loopback]


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@contextlib.contextmanager
def server(program, *flags, log, ready, **variables):
    """A client of `program serve`. Its attribute `process` is the server."""
    port = free_port()
    command = [Path(sys.executable).with_name(program), "serve", *flags, "--host", "127.0.0.1", "--port", port]
    with process(command, log, **variables) as started:
        while ready not in log.read_text():
            assert started.poll() is None, log.read_text()
            time.sleep(0.5)
        client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
        client.process = started
        yield client
