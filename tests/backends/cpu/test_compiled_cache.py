"""Tests the disk cache of compiled kernels and the first call. No cache failure may make a call fail."""

import errno
import os
import shutil
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from backends.cpu.processes import start_python, wait_for_output

import cann_bench
from cann_bench.backends.cpu.compiler import disk_cache

PACKAGE = Path(cann_bench.__file__).parent
CAUSAL_MEANS_SCRIPT = """
import sys, torch, cann_bench
v = torch.arange(5.0).view(1, 5, 1, 1)
print(cann_bench.mha(v[:, :2] * 0, v, v, is_causal=True).flatten().tolist(), "numba" in sys.modules)
"""
KEY_END_SCRIPT = """
from cann_bench.backends.cpu.compiler.functions import get_entry_point
from cann_bench.backends.cpu.data.sequences import get_key_end
print(get_entry_point(get_key_end)(2, 0, 9))
"""


@pytest.fixture
def directories(tmp_path, monkeypatch):
    paths = [tmp_path / "package_cache", tmp_path / "user_cache"]
    monkeypatch.setattr(disk_cache, "get_directories", lambda: paths)
    return paths


@pytest.mark.parametrize("corrupt", [lambda x: b"", lambda x: x[:40], lambda x: x[:-1], lambda x: x[:-1] + b"?"])
def test_a_corrupt_file_is_a_cache_miss(directories, corrupt):
    disk_cache.write_entry("f", b"machine code" * 9)
    (file,) = directories[0].iterdir()
    file.write_bytes(corrupt(file.read_bytes()))
    assert disk_cache.read_entry("f") is None
    disk_cache.write_entry("f", b"anew")
    assert disk_cache.read_entry("f") == b"anew"


def test_a_full_disk_leaves_no_temporary_file(directories, monkeypatch):
    def fail_with_enospc(path, contents):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fail_with_enospc)
    disk_cache.write_entry("f", b"code")
    assert disk_cache.read_entry("f") is None and not [
        file for directory in directories for file in directory.iterdir()
    ]


def test_a_read_only_directory_is_still_read(directories, monkeypatch):
    write_bytes = Path.write_bytes

    def fail_in_first_directory(path, contents):
        if path.parent == directories[0]:
            raise OSError(errno.EROFS, "Read-only file system")
        write_bytes(path, contents)

    disk_cache.write_entry("f", b"warmed")
    monkeypatch.setattr(Path, "write_bytes", fail_in_first_directory)
    disk_cache.write_entry("g", b"later")
    assert (disk_cache.read_entry("f"), disk_cache.read_entry("g")) == (b"warmed", b"later")


def test_cache_files_have_default_permissions(directories):
    disk_cache.write_entry("f", b"code")
    (plain := directories[0] / "plain").touch()
    assert {file.stat().st_mode for file in directories[0].iterdir()} == {plain.stat().st_mode}


@pytest.fixture
def small_cache(directories, monkeypatch):
    """Return the directory of a cache in which each shard holds three small files."""
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 16 * 3 * 4096)
    return directories[0]


def test_the_least_recently_used_file_is_evicted(small_cache):
    symbols = [symbol for symbol in map(str, range(1000)) if disk_cache._make_file_name(symbol).startswith("a")][:4]
    for timestamp, symbol in enumerate(symbols[:3]):
        disk_cache.write_entry(symbol, b"code")
        os.utime(small_cache / disk_cache._make_file_name(symbol), (timestamp, timestamp))
    disk_cache.read_entry(symbols[0])
    disk_cache.write_entry(symbols[3], b"code")
    assert [disk_cache.read_entry(symbol) for symbol in symbols] == [b"code", None, b"code", b"code"]


def test_concurrent_writers_keep_the_size_limit_and_delete_only_cache_files(small_cache):
    small_cache.mkdir()
    foreign_files = {small_cache / "a.bin", small_cache / f"{'a' * 32}.nbi", small_cache.parent / f"{'a' * 32}.bin"}
    orphan = small_cache / f"{'a' * 32}.bin.{'b' * 32}.part"
    for path in *foreign_files, orphan:
        path.write_bytes(b"old")
        os.utime(path, (0, 0))

    def write_and_read(index):
        code = b"%4d" % index * 1000
        disk_cache.write_entry(str(index), code)
        assert disk_cache.read_entry(str(index)) in (code, None)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_and_read, range(600)))
    total_bytes = sum(path.stat().st_size for path in set(small_cache.iterdir()) - foreign_files)
    assert disk_cache.MAX_BYTES / 2 < total_bytes <= disk_cache.MAX_BYTES
    assert all(path.exists() for path in foreign_files) and not orphan.exists()


def test_a_file_whose_timestamp_is_read_only_is_still_read(directories):
    disk_cache.write_entry("f", b"code")
    with mock.patch.object(os, "utime", side_effect=PermissionError):
        assert disk_cache.read_entry("f") == b"code"


@pytest.mark.slow
def test_processes_share_a_cache_whatever_their_numba_settings(tmp_path):
    settings = {
        "NUMBA_DISABLE_JIT": 1,
        "NUMBA_OPT": 0,
        "NUMBA_BOUNDSCHECK": 1,
        "NUMBA_DEBUGINFO": 1,
        "NUMBA_CACHE_LOCATOR_CLASSES": "NoSuchLocator",
    }
    processes = [
        start_python("-c", CAUSAL_MEANS_SCRIPT, NUMBA_CACHE_DIR=tmp_path, **environment)
        for environment in (settings, {})
    ]
    assert [wait_for_output(process).rpartition(" ")[0] for process in processes] == ["[1.5, 2.0]"] * 2
    assert wait_for_output(start_python("-c", CAUSAL_MEANS_SCRIPT, NUMBA_CACHE_DIR=tmp_path)) == "[1.5, 2.0] False"


@pytest.mark.slow
def test_an_upgrade_finds_no_stale_code_in_the_users_cache(tmp_path):
    package, home = tmp_path / "site" / "cann_bench", tmp_path / "home"
    shutil.copytree(PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "__pycache__").touch()  # unlike permissions, a file in the way stops root too
    settings = {"PYTHONPATH": package.parent, "XDG_CACHE_HOME": home, "NUMBA_CACHE_DIR": ""}
    assert wait_for_output(start_python("-c", KEY_END_SCRIPT, **settings)) == "3" and list(home.rglob("*.bin"))
    source = package / "spec" / "window.py"
    source.write_bytes(source.read_bytes().replace(b"position + right + 1", b"position + right"))
    assert wait_for_output(start_python("-c", KEY_END_SCRIPT, **settings)) == "2"


@pytest.mark.slow
@pytest.mark.forks
def test_a_fork_while_another_thread_compiles(tmp_path):
    forking = """
import os, signal, sys, threading, time
from cann_bench.backends.cpu.kernels.validation import validate_common
threading.Thread(target=lambda: validate_common.address).start()
while "numba" not in sys.modules:
    time.sleep(0.001)
if os.fork():
    sys.exit(os.wait()[1])
signal.alarm(100)
"""
    assert (
        wait_for_output(
            start_python("-W", "ignore:This process", "-c", forking + KEY_END_SCRIPT, NUMBA_CACHE_DIR=tmp_path)
        )
        == "3"
    )


@pytest.mark.slow
def test_ctrl_c_while_numba_is_imported(tmp_path):
    interrupted = f"""
import signal, sys

def interrupt_once(event, arguments):
    if event == "import" and arguments[0] == "numba.core.typing" and not sent:
        sent.append(event)
        signal.raise_signal(signal.SIGINT)

sent = []
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(interrupt_once)
try:
{textwrap.indent(KEY_END_SCRIPT, "    ")}
except KeyboardInterrupt:
    print("interrupted", end=" ")
"""
    assert (
        wait_for_output(start_python("-c", interrupted + KEY_END_SCRIPT, NUMBA_CACHE_DIR=tmp_path)) == "interrupted 3"
    )
