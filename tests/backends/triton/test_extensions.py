"""A format and a score function that the package does not have, added as a contributor would add them."""

import pytest
import torch
import triton
import triton.language as tl
from backends.triton.calls import apply_every_operation
from conformance.cases import F32, PATH_CASES, assert_accurate, parametrize_by_id

import cann_bench
from cann_bench import reference
from cann_bench.backends.triton import formats
from cann_bench.backends.triton.formats.encoding import Encoding
from cann_bench.runtime import plan_cache
from cann_bench.spec import scores
from cann_bench.spec.formats import FORMATS, Format

pytestmark = pytest.mark.backend("triton")


@pytest.fixture(autouse=True)
def isolate_plan_cache(monkeypatch):
    monkeypatch.setattr(plan_cache, "cached_plans", {})


@parametrize_by_id("case", {name: PATH_CASES[name] for name in ("decode", "prefill")})
def test_score_function_with_every_operation(backend, case, monkeypatch):
    monkeypatch.setitem(scores._BUILT_IN, "softcap", apply_every_operation)
    call = case._replace(dtype=F32, options=["softcap", "alibi_per_batch", "mask_additive"]).make_call(backend)
    call.check_outputs()
    call.check_gradients()


@triton.jit
def _decode_e5m2(byte, dtype: tl.constexpr):
    return (byte.to(tl.int16) << 8).to(tl.float16, bitcast=True).to(dtype)


@triton.jit
def _encode_e5m2(x, storage_dtype: tl.constexpr):
    return (x.to(tl.float16).to(tl.int16, bitcast=True) >> 8).to(storage_dtype)


def test_float8_e5m2_cache(backend, monkeypatch):
    """It has the `storage_dtype` of the other 8-bit formats, so a kernel that dispatched on that would misread it."""
    e5m2 = torch.float8_e5m2
    monkeypatch.setitem(FORMATS, e5m2, Format("float8_e5m2", e5m2, is_quantized=True))
    monkeypatch.setitem(formats.ENCODINGS, e5m2, lambda target: Encoding(torch.int8, _decode_e5m2, _encode_e5m2))
    q, k, v = (torch.randn(1, n, 2, 32, device=backend.device) for n in (3, 70, 70))
    caches = [torch.zeros_like(x, dtype=e5m2) for x in (k, v)]
    start = torch.zeros(1, dtype=torch.int32, device=backend.device)

    cann_bench.append_kv(*caches, k, v, start, k_scale=1 / 16, v_scale=1 / 32)
    assert torch.equal(caches[0].half(), ((k * 16).half().view(torch.int16) & -256).view(torch.float16))
    out = cann_bench.paged_attention(q, *caches, start + 70, k_scale=1 / 16, v_scale=1 / 32)
    assert_accurate(out, reference.attention(q, caches[0].float() / 16, caches[1].float() / 32)[0].cpu())
