"""The example and the benchmark run as their documentation says."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from runtime.sharded.rank_pool import LOOPBACK_INTERFACE

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]


def run_python(*arguments):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}
    process = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_example():
    assert run_python(*TORCHRUN, "examples/context_parallel.py", "--tokens=301").count("matches one process") == 4


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_benchmark():
    output = run_python(
        "benchmarks/context_parallel.py", "--tokens=128", "--heads=2", "--rounds=1", "--contexts", "64", "2048"
    )
    assert re.search(r"two, by position +[\d.]+ ms +[\d.]+x", output)
    short_context_bytes, long_context_bytes = re.findall(r"tokens +([\d,]+)$", output, re.MULTILINE)
    assert short_context_bytes == long_context_bytes
