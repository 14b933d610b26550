"""Adds instructions, a format and a score function that the package does not have, as a contributor would."""

import ctypes

import pytest
import torch
from conformance.cases import BF16, F16, F32, PATH_CASES, Case, parametrize_by_id
from llvmlite import binding, ir

import cann_bench
from cann_bench.backends.cpu import formats, isa
from cann_bench.backends.cpu.compiler import staging as st
from cann_bench.backends.cpu.compiler.staging import F32 as FLOAT
from cann_bench.backends.cpu.compiler.staging import I16, I32, I64, Pointer, Variable
from cann_bench.backends.cpu.compiler.target import LANES
from cann_bench.backends.cpu.formats.codec import Codec
from cann_bench.backends.cpu.formats.floats import BFLOAT16, FLOAT16
from cann_bench.backends.cpu.isa.bfloat16_dot import Bfloat16Dot
from cann_bench.runtime import plan_cache
from cann_bench.spec import scores
from cann_bench.spec.formats import FORMATS, Format
from cann_bench.spec.scores.expressions import RELATIVE_POSITION, make_aux_scalar, tanh

pytestmark = pytest.mark.backend("cpu")


@pytest.fixture(autouse=True)
def clear_plan_cache(monkeypatch):
    monkeypatch.setattr(plan_cache, "cached_plans", {})


class EmulatedDot(Bfloat16Dot):
    """Replaces only the instruction of `Bfloat16Dot` by FMAs, so that any processor tests the rest."""

    def is_available(self):
        return True

    def multiply_add(self, a, b, acc):
        (a_low, a_high), (b_low, b_high) = self.unpack_words(a), self.unpack_words(b)
        return st.fma(a_low, b_low, st.fma(a_high, b_high, acc))


EMULATED_DOT = EmulatedDot()


@parametrize_by_id("case", PATH_CASES | {"latent": Case(37, 170, is_latent=True)})
@parametrize_by_id(
    "widths", {"even": {"head_dim": 64, "rope_dim": 32}, "odd": {"head_dim": 37, "rope_dim": 5, "head_dim_v": 19}}
)
def test_the_bfloat16_dot(backend, case, widths, monkeypatch):
    monkeypatch.setattr(isa, "INSTRUCTIONS", [EMULATED_DOT, isa.FMA])
    call = case._replace(dtype=BF16, options=["causal", "scale_negative"], **widths).make_call(backend)
    assert isa.select_instruction("qk", BFLOAT16, BFLOAT16) is EMULATED_DOT
    call.check_outputs()
    if case.page_size is None:
        call.check_gradients()
        call.replace(out_dtype=F32).check_gradients()


HOOK_COUNTS = (ctypes.c_int64 * 2)()  # the calls of `set_up_thread` and of `tear_down_thread`
binding.add_symbol("hook_counts", ctypes.addressof(HOOK_COUNTS))


def get_hook_counts_ptr():
    module = st.get_builder().module
    return Pointer(module.globals.get("hook_counts") or ir.GlobalVariable(module, I64, "hook_counts"))


class SoftwareTile(isa.MatmulInstruction):
    """Models an instruction like AMX's: it multiplies tiles, reads only bfloat16, and fails before its set-up."""

    m, n, k = 4, LANES, 2

    def __init__(self, codec, num_terms):
        self.codec, self.num_terms = codec, num_terms

    def supports(self, product, a, b):
        return b is self.codec

    def set_up_thread(self):
        get_hook_counts_ptr().fetch_and_add(1)

    def tear_down_thread(self):
        (get_hook_counts_ptr() + 1).fetch_and_add(1)

    def multiply_panels(self, a, b, c, shape, add, transpose_a):
        num_tear_downs = (get_hook_counts_ptr() + 1).fetch_and_add(0)
        with st.if_then(get_hook_counts_ptr().fetch_and_add(0) == num_tear_downs):
            st.set_failure_flag()
        for row in st.for_range(0, shape.m, self.m):
            rows = [st.minimum(row + i, shape.m - 1) for i in range(self.m)]  # a partial tile repeats its last row
            for column in st.for_range(0, shape.n_vectors * LANES, self.n):
                c_tile = [Variable(st.where(add, c.get_ptr(i, column).load(), 0.0)) for i in rows]
                for k_begin in st.for_range(0, shape.k, self.k):
                    for t in st.for_range(k_begin, st.minimum(k_begin + self.k, shape.k)):
                        a_column = [(a.get_ptr(t, i) if transpose_a else a.get_ptr(i, t))[0] for i in rows]
                        self.add_outer_product(a_column, b.get_ptr(t, column).load(), c_tile)
                for i, acc in zip(rows, c_tile, strict=True):
                    c.get_ptr(i, column).store(acc.value)

    def add_outer_product(self, a_column, b_row, c_tile):
        for a, acc in zip(a_column, c_tile, strict=True):
            for terms in self.split_terms(st.splat(a), b_row):
                acc.value = st.fma(*(BFLOAT16.decode(BFLOAT16.encode(x)) for x in terms), acc.value)


# P takes two terms, and so does each float16 input.
TILES = [SoftwareTile(BFLOAT16, num_terms=(2, 1)), SoftwareTile(FLOAT16, num_terms=(2, 2))]


@parametrize_by_id(
    "case", PATH_CASES | {"latent": Case(70, 300, is_latent=True), "window": Case(70, 300, ["window", "mask_bool"])}
)
@parametrize_by_id("dtype", {"bf16": BF16, "f16": F16})
def test_a_matrix_instruction(backend, case, dtype, monkeypatch):
    monkeypatch.setattr(isa, "INSTRUCTIONS", [*TILES, EMULATED_DOT, isa.FMA])  # the last two serve decoding
    call = case._replace(
        dtype=dtype, options=case.options or ["causal"], head_dim=77, head_dim_v=19, rope_dim=5
    ).make_call(backend)
    num_set_ups = HOOK_COUNTS[0]
    call.check_outputs()
    if case.page_size is None:
        call.check_gradients()
    assert num_set_ups < HOOK_COUNTS[0] == HOOK_COUNTS[1]


def test_a_matrix_instruction_misses_the_accuracy_rule_with_p_in_one_term(backend, monkeypatch):
    monkeypatch.setattr(isa, "INSTRUCTIONS", [SoftwareTile(BFLOAT16, num_terms=(1, 1)), isa.FMA])
    with pytest.raises(AssertionError, match="excess"):
        Case(70, 300, dtype=BF16).make_call(backend).check_outputs()


@parametrize_by_id("case", {name: PATH_CASES[name] for name in ("decode", "prefill")})
def test_a_new_built_in_score_mod(backend, case, monkeypatch):
    def modify_score(score):
        t, weight = tanh(score / 2 + RELATIVE_POSITION / 100), make_aux_scalar("softcap")
        return score + weight / (2 - t), 1 + weight * (1 - t * t) / (2 * (2 - t) * (2 - t))

    monkeypatch.setitem(scores._BUILT_IN, "softcap", modify_score)
    call = case._replace(dtype=F32, options=["softcap", "alibi_per_batch", "mask_additive"]).make_call(backend)
    call.check_outputs()
    call.check_gradients()


@parametrize_by_id(
    "change",
    {
        "odd_mr": {"mr_choices": (5, 3, 1)},
        "no_short_tile": {"mr_choices": (8, 4)},
        "tile_crosses_panels": {"nr_vectors": 3},
        "n_exceeds_the_tile": {"n": 128},
        "k_exceeds_a_word": {"k": 2},
        "pairs_without_packing": {"k": 2, "elements_per_word": 2},
    },
)
def test_an_inconsistent_instruction_is_rejected(backend, change, monkeypatch):
    monkeypatch.setattr(isa, "INSTRUCTIONS", [type("Invalid", (type(isa.FMA),), change)()])
    with pytest.raises(ValueError, match="Invalid violates the rule"):
        Case().make_call(backend).run()


class Int16(Codec):
    bits = 16

    def decode(self, stored):
        return stored.to(I32, signed=True).to(FLOAT)

    def encode(self, x):
        rounded = st.minimum(st.maximum(x, -127.0), 127.0) + 1.5 * 2**23  # leaves the integer in the low bits
        return rounded.view(I32).to(I16)


INT16 = Int16()


@pytest.mark.parametrize("q_len", [1, 40])
def test_a_cache_of_another_format(backend, q_len, monkeypatch):
    monkeypatch.setitem(FORMATS, torch.int16, Format("int16", torch.int16, is_quantized=True))
    monkeypatch.setitem(formats.CODECS, torch.int16, INT16)
    k, v = torch.randn(2, 2, 150, 1, 37)
    k_cache, v_cache = torch.zeros(2, 2, 150, 1, 37, dtype=torch.int16)
    cann_bench.append_kv(k_cache, v_cache, k, v, 0, k_scale=0.03125)
    assert torch.equal(k_cache, (32 * k).round().clamp(-127, 127).to(torch.int16))
    case = Case(q_len, 150, dtype=F32, head_dim=37, page_size=0)
    case.make_call(backend, k_cache=k_cache, v_cache=v_cache, k_scale=0.03125).check_outputs()
