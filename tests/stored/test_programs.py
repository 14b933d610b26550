"""Programs and caches stored by a release must always load and give the same results. Never regenerate them."""

from pathlib import Path

import pytest
import torch

import cann_bench

RELEASE_DIRECTORY = Path(__file__).with_name("0.1.0")
DIFFERENTIABLE = ["mha", "mla", "options", "sdpa", "decomposed"]

ATTENTION_ARGUMENTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_rope, Tensor? k_rope, Tensor? mask, Tensor? sinks, Tensor? alibi_slopes, "
    "Tensor? q_offsets, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cache_seqlens, Tensor? block_table, "
    "Tensor? indices, Tensor? k_scales, Tensor? v_scales, Tensor? seed, float? softmax_scale, float softcap, "
    "bool causal, SymInt window_left, SymInt window_right, SymInt? q_offset, float k_scale, float v_scale, "
    "float dropout_p, bool precise, ScalarType? out_dtype, bool return_lse, bool heads_first, SymInt? max_seqlen_q, "
    "SymInt? max_seqlen_k"
)
FUNCTION_ARGUMENTS = "str functions, SymInt[] integers, float[] floats, " + ", ".join(
    f"Tensor? captured{index}" for index in range(16)
)
GRADIENT_ARGUMENTS = (
    "bool with_mask, Tensor grad_out, Tensor? grad_lse, Tensor out, Tensor lse, Tensor lse_residual, "
    f"Tensor? out_residual, {ATTENTION_ARGUMENTS}, bool transposed"
)
STATE = "Tensor out, Tensor lse, Tensor lse_residual"
GRADIENTS = (
    "Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_q_rope, Tensor grad_k_rope, Tensor grad_mask, "
    "Tensor grad_sinks, Tensor delta"
)
CAPTURED_GRADIENTS = ", ".join(f"Tensor grad_captured{index}" for index in range(16))
SCHEMAS = {
    "mha": "(Tensor query, Tensor key, Tensor value, float scaleValue=-1., bool is_causal=False) -> Tensor",
    "mla": (
        "(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor v, int numKVHeads=1, "
        'float scaleValue=-1., str inputLayout="BSND", bool is_causal=False) -> Tensor'
    ),
    "attention": f"({ATTENTION_ARGUMENTS}) -> ({STATE})",
    "attention_for_training": f"({ATTENTION_ARGUMENTS}, bool transposed) -> ({STATE}, Tensor out_residual)",
    "attention_gradients": f"({GRADIENT_ARGUMENTS}) -> ({GRADIENTS})",
    "variant": f"({ATTENTION_ARGUMENTS}, {FUNCTION_ARGUMENTS}) -> ({STATE})",
    "variant_for_training": (
        f"({ATTENTION_ARGUMENTS}, bool transposed, {FUNCTION_ARGUMENTS}) -> ({STATE}, Tensor out_residual)"
    ),
    "variant_gradients": (
        f"({GRADIENT_ARGUMENTS}, {FUNCTION_ARGUMENTS}, int[] learned) -> ({GRADIENTS}, {CAPTURED_GRADIENTS})"
    ),
    "alibi_gradients": (
        f"({GRADIENT_ARGUMENTS}, {FUNCTION_ARGUMENTS}, int[] learned, bool learns_alibi) -> "
        f"({GRADIENTS}, {CAPTURED_GRADIENTS}, Tensor grad_alibi_slopes)"
    ),
    "attention_backward": (
        "(Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor lse_residual, bool grad_mask, "
        f"{ATTENTION_ARGUMENTS}) -> Tensor[]"
    ),
    "append_kv": (
        "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor start_positions, Tensor? block_table, "
        "Tensor? cu_seqlens, Tensor? k_scales, Tensor? v_scales, float k_scale, float v_scale) -> ()"
    ),
    "append_kv_and_scales": (
        "(Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor start_positions, Tensor? block_table, "
        "Tensor? cu_seqlens, Tensor(c!)? k_scales, Tensor(d!)? v_scales, float k_scale, float v_scale) -> ()"
    ),
    "draw_seed": "(Tensor like) -> Tensor",
}


def load_program(name):
    program = torch.export.load(RELEASE_DIRECTORY / f"{name}.pt2").module()
    stored = torch.load(RELEASE_DIRECTORY / "expected.pt")[name]
    torch.manual_seed(0)  # dropout draws its seed in the graph
    return program, stored


def assert_matches_stored(tensors, stored):
    """Compare floats up to rounding, which differs among processors, and a cache's bytes exactly."""
    for tensor, expected in zip(tensors, stored, strict=True):
        floats = expected is not None and expected.is_floating_point()
        tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-5) if floats else 0
        torch.testing.assert_close(tensor, expected, rtol=tolerance, atol=tolerance)


def test_a_stored_program_with_a_users_functions_trains_as_it_did():
    program = torch.export.load(RELEASE_DIRECTORY.with_name("variant-1.pt2")).module()
    inputs, *stored = torch.load(RELEASE_DIRECTORY.with_name("variant-1.pt"))
    out = program(*(x.requires_grad_() for x in inputs))
    assert_matches_stored([out, *torch.autograd.grad(out.square().sum(), inputs)], stored)


@pytest.mark.parametrize("name", SCHEMAS)
def test_a_released_schema_is_unchanged(name):
    assert str(getattr(torch.ops.cann_bench, name).default._schema) == f"cann_bench::{name}{SCHEMAS[name]}"


def test_every_op_has_a_pinned_schema():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("cann_bench::")}
    assert registered == {f"cann_bench::{name}" for name in SCHEMAS}


@pytest.mark.parametrize("name", [*DIFFERENTIABLE, "paged", "decomposed_paged", "backward"])
def test_a_stored_program_gives_the_stored_results(name):
    program, stored = load_program(name)
    assert_matches_stored(program(*stored["inputs"]), stored["results"])


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_stored_program_gives_the_stored_gradients(name):
    program, stored = load_program(name)
    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in stored["inputs"]]
    torch.autograd.backward(program(*leaves), stored["upstream"])
    assert_matches_stored([leaf.grad for leaf in leaves], stored["gradients"])


def test_a_stored_float8_cache_gives_the_stored_result():
    stored = torch.load(RELEASE_DIRECTORY / "float8_cache.pt")
    assert_matches_stored([cann_bench.paged_attention(**stored["call"], **stored["scales"])], [stored["result"]])


def test_a_float8_cache_is_written_as_the_stored_one_was():
    stored = torch.load(RELEASE_DIRECTORY / "float8_cache.pt")
    expected = [stored["call"][name].view(torch.uint8) for name in ("k_cache", "v_cache")]
    written = [torch.zeros_like(cache) for cache in expected]
    caches = (cache.view(torch.float8_e4m3fn) for cache in written)
    addressing = torch.tensor([0, 0]), stored["call"]["block_table"]
    cann_bench.append_kv(*caches, stored["k"], stored["v"], *addressing, **stored["scales"])
    assert_matches_stored(written, expected)
