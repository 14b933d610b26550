"""Machine code from earlier processes. It can be deleted at any time, and nothing about it may make a call fail.

A file's name is a digest of its function's symbol, the kernels' sources and the processor, so an upgrade or another
machine never finds stale code. Its contents start with a digest of their own, so a damaged file counts as missing.

The first hexadecimal digit of a name selects one of 16 shards. Each shard has an equal part of `MAX_BYTES` and evicts
its own least recently used files, so a write calls `stat` on few files, and processes share no index or lock. A
file's modification time is that of its last use, since many file systems do not record access times.
"""

import hashlib
import math
import os
import re
import uuid
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite

from cann_bench.backends.cpu.compiler import target

MAX_BYTES = 128 << 20
"""The size limit of each cache directory."""

_SHARD_COUNT = 16
_BLOCK_BYTES = 4096  # the disk space that the smallest file takes
# An entry, or the temporary file of a write, which a killed process leaves behind
_CACHE_FILE_NAME = re.compile(r"[0-9a-f]{32}\.bin(\.[0-9a-f]{32}\.part)?")
_PACKAGE = Path(__file__).parents[3]
_DIGEST_BYTES = hashlib.sha256().digest_size


def get_directories() -> list[Path]:
    """Return the cache directories. All are read, and entries are written to the first that is writable."""
    if configured := os.environ.get("NUMBA_CACHE_DIR"):
        return [Path(configured, "cann_bench")]
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111 (pathlib's raises)
    return [_PACKAGE / "__pycache__" / "kernels", Path(user_cache, "cann_bench")]


def read_entry(symbol: str) -> bytes | None:
    name = _make_file_name(symbol)
    for directory in get_directories():
        with suppress(OSError):
            contents = (directory / name).read_bytes()
            if contents[:_DIGEST_BYTES] == _compute_checksum(name, code := contents[_DIGEST_BYTES:]):
                with suppress(OSError):  # a read-only directory is still read
                    os.utime(directory / name)
                return code
    return None


def write_entry(symbol: str, code: bytes) -> None:
    name = _make_file_name(symbol)
    for directory in get_directories():
        temp_path = directory / f"{name}.{uuid.uuid4().hex}.part"
        try:
            directory.mkdir(parents=True, exist_ok=True)
            temp_path.write_bytes(_compute_checksum(name, code) + code)
            temp_path.replace(directory / name)
            _evict_least_recently_used(directory, shard=name[0])
            return
        except OSError:  # read-only, or full
            with suppress(OSError):
                temp_path.unlink()


def _evict_least_recently_used(directory: Path, shard: str) -> None:
    """Delete the oldest of the cache's own files whose names start with `shard`, until the rest fit its size limit."""
    files = []
    with os.scandir(directory) as entries:
        for entry in entries:
            if entry.name.startswith(shard) and _CACHE_FILE_NAME.fullmatch(entry.name):
                with suppress(OSError):  # another process has deleted it
                    status = entry.stat(follow_symlinks=False)
                    files.append((status.st_mtime_ns, status.st_size, entry.name))
    total_bytes = 0
    for _, size, name in sorted(files, reverse=True):
        total_bytes += math.ceil(size / _BLOCK_BYTES) * _BLOCK_BYTES
        if total_bytes > MAX_BYTES // _SHARD_COUNT:
            with suppress(OSError):
                (directory / name).unlink()


def _compute_checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def _make_file_name(symbol: str) -> str:
    return hashlib.sha256(_compute_build_digest() + symbol.encode()).hexdigest()[:32] + ".bin"


@cache
def _compute_build_digest() -> bytes:
    machine = target.TRIPLE, target.CPU_NAME, target.FLAGS, target.LANES, target.REGISTERS, llvmlite.__version__
    digest = hashlib.sha256(repr(machine).encode())
    for subpackage in "spec", "runtime", "backends/cpu":
        for source in sorted((_PACKAGE / subpackage).rglob("*.py")):
            digest.update(source.read_bytes())
    return digest.digest()
