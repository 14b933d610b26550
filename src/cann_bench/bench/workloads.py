"""This module defines the benchmark cases."""

import csv
import math
import random
from collections.abc import Iterator
from importlib.resources import files
from itertools import count
from typing import Any, NamedTuple

import torch

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
_DTYPE_ABBREVIATIONS = {torch.float16: "f16", torch.bfloat16: "bf16", torch.float32: "f32"}
_MAX_DECODE_Q_LEN = 8  # covers speculative decoding; a longer query is a prefill


def get_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


dtype_name = get_dtype_name  # users' baseline files import this name


class Case(NamedTuple):
    name: str
    op: str  # "mha", or "mla", whose v is a copy of k_nope
    dtype: torch.dtype
    batch: int
    q_len: int
    kv_len: int
    q_heads: int
    kv_heads: int
    head_dim: int
    rope_dim: int = 0
    causal: bool = False
    layout: str = "BSND"
    scale: float = -1.0  # as `scaleValue`: a value <= 0 selects the default
    amplitude: float = 1.0  # inputs are uniform in [-amplitude, amplitude]
    v_dim: int = 0  # 0 means head_dim

    @property
    def q_heads_per_kv_head(self) -> int:
        return self.q_heads // self.kv_heads

    @property
    def group(self) -> int:  # users' baseline files use this name
        return self.q_heads_per_kv_head

    @property
    def key_dim(self) -> int:
        return self.head_dim + self.rope_dim

    @property
    def value_dim(self) -> int:
        return self.v_dim or self.head_dim

    @property
    def softmax_scale(self) -> float:
        return self.scale if self.scale > 0 else self.key_dim**-0.5

    @property
    def phase(self) -> str:
        return "prefill" if self.q_len > _MAX_DECODE_Q_LEN else "decode"

    @property
    def unmasked_pair_count(self) -> int:
        """Return the number of unmasked (query, key) pairs in one head of one sequence."""
        return self.q_len * self.kv_len - self.causal * self.q_len * (self.q_len - 1) // 2

    def count_flops(self, backward: bool = False) -> int:
        """Return the FLOPs on unmasked pairs. The backward pass recomputes QK^T and adds two gradients per matmul."""
        matmul_dims = 4 * self.key_dim + 3 * self.value_dim if backward else self.key_dim + self.value_dim
        return 2 * self.batch * self.q_heads * self.unmasked_pair_count * matmul_dims

    def count_bytes(self, backward: bool = False) -> int:
        """Return the bytes of the inputs and output. The backward pass rereads each, and transfers its gradient."""
        rows = self.batch * (self.q_len * self.q_heads + self.kv_len * self.kv_heads)
        return rows * (self.key_dim + self.value_dim) * self.dtype.itemsize * (3 if backward else 1)

    def __str__(self) -> str:
        heads = f"N{self.q_heads}" + f"/{self.kv_heads}" * (self.q_heads > self.kv_heads)
        dims = f"D{self.head_dim}" + f"+{self.rope_dim}" * (self.rope_dim > 0) + f" E{self.v_dim}" * (self.v_dim > 0)
        sizes = f"B{self.batch} S{self.q_len} T{self.kv_len} {heads} {dims}"
        return f"{_DTYPE_ABBREVIATIONS[self.dtype]} {sizes}" + " causal" * self.causal


EXAMPLES = [
    Case("mha", "mha", torch.float16, 2, 128, 128, 8, 8, 64),
    Case("mla", "mla", torch.float16, 2, 128, 256, 128, 1, 512, 64),
]


def load_cases(suite: str) -> list[Case]:
    """Return the cases in `{suite}.csv`, where `suite` is "cann", "models" or "gpu"."""
    parsers: dict[type, Any] = {int: int, float: float, str: str, bool: "1".__eq__, torch.dtype: DTYPES.__getitem__}
    rows = csv.DictReader(files(__package__).joinpath(f"{suite}.csv").read_text().splitlines())
    types = Case.__annotations__
    return [Case(**{key: parsers[types[key]](text) for key, text in row.items() if text}) for row in rows]


def iter_random_cases(seed: int) -> Iterator[Case]:
    """Yield an infinite sequence of random cases, each small enough to time quickly on a CPU."""
    rng = random.Random(seed)
    for index in count():
        phase, op = rng.choice(["encode", "prefill", "chunk", "decode", "speculate"]), rng.choice(["mha"] * 3 + ["mla"])
        case = _sample_case(rng, f"{phase}-{seed}.{index}", phase, op)
        while case.count_flops() > 1e10 or case.count_bytes() > 2**27:
            case = _sample_case(rng, case.name, phase, op)
        yield case


def _sample_case(rng: random.Random, name: str, phase: str, op: str) -> Case:
    def sample_size(low: int, high: int) -> int:
        return round(math.exp(rng.uniform(math.log(low), math.log(high))))

    q_lens = {"decode": 1, "speculate": rng.randint(2, _MAX_DECODE_Q_LEN), "chunk": sample_size(9, 512)}
    q_len = q_lens.get(phase) or sample_size(9, 4096)
    kv_len = q_len + (0 if phase in ("encode", "prefill") else sample_size(16, 32_000))
    if op == "mla":
        kv_heads, group_size = 1, rng.choice([8, 16, 20, 32, 40, 64, 128])
        dims = rng.choice([128, 256, 448, 512, 512]), rng.choice([32, 64, 64, 128])
    else:
        group_size = rng.choice([1, 1, 1, 2, 3, 4, 5, 7, 8, 16])
        kv_heads = sample_size(1, 64 // group_size)
        dims = rng.choice([32, 40, 64, 64, 72, 80, 96, 128, 128, 160, 256]), 0
    dtype, batch = rng.choice(list(DTYPES.values())), rng.choice([1, sample_size(2, 64)])
    return Case(name, op, dtype, batch, q_len, kv_len, kv_heads * group_size, kv_heads, *dims, causal=phase != "encode")
