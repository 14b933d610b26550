"""The planner's candidates, checked without compiling."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
import triton
from backends.triton import compile_matrix
from backends.triton.calls import BF16, CALLS, ENTRIES, F16, get_tile, make_empty, record_launches, run_dense
from triton.backends.compiler import GPUTarget
from triton.runtime.errors import OutOfResources

import cann_bench
from cann_bench.backends.triton import kernel as kernel_module
from cann_bench.backends.triton import plan, version
from cann_bench.backends.triton.head_dim import split_head_dim
from cann_bench.backends.triton.portable import family, tiles
from cann_bench.backends.triton.targets import KNOWN_TARGETS, make_target
from cann_bench.bench import sweep

H100 = KNOWN_TARGETS["sm_90"]


@pytest.fixture(autouse=True)
def skip_resource_checks():
    with mock.patch.object(family, "find_resource_error", return_value=None):
        yield


def plan_kernels(call):
    return {launch.kernel for launch in record_launches(call, H100, portable_only=True)}


def test_new_key_length_needs_no_new_kernel():
    kernels = set().union(
        *(plan_kernels(partial(run_dense, F16, 72, q_len=1, kv_len=n)) for n in (2, 15, 16, 17, 1000, 40_000))
    )
    assert sorted(kernel.function.__name__ for kernel in kernels) == ["attention_forward", "combine_splits"]


def test_new_prompt_length_needs_no_new_kernel():
    calls = [partial(run_dense, BF16, 128, q_len=n, kv_len=n, train=True) for n in (17, 64, 100, 255)]
    kernels = {kernel for call in calls for kernel in plan_kernels(call)}
    assert sum(kernel.function.__name__ != "combine_splits" for kernel in kernels) == 3


def test_new_numbers_and_tensors_of_a_function_need_no_new_kernel():
    def make_call(window, factor, size):
        table = make_empty(F16, 16, size)
        functions = {
            "score_mod": lambda score, b, h, q, kv: score * factor + table[h, kv],
            "mask_mod": lambda b, h, q, kv: q - kv < window,
        }
        return partial(run_dense, F16, 64, **functions)

    assert plan_kernels(make_call(100, 0.3, 1024)) == plan_kernels(make_call(333, 1.7, 2001))


@pytest.mark.parametrize("name,is_split", [("mha-10", True), ("mla-08", True), ("mha-05", False), ("mha-13", False)])
def test_split_kv_fills_the_sms(name, is_split):
    forward, *combine = record_launches(CALLS[name], H100)
    assert (forward.sizes.num_splits > 1) == bool(combine) == is_split
    assert not is_split or forward.grid_size >= 0.9 * H100.num_sms


@pytest.mark.parametrize(
    "name,expected",
    [
        ("prefill", ["hopper_forward"]),
        ("latent", ["hopper_forward_mla", "combine_splits"]),
        ("packed-training", ["hopper_forward", "hopper_backward_dq", "hopper_backward_dkv"]),
        ("paged-decode", ["attention_forward", "combine_splits"]),
        ("float32", ["attention_forward"]),
        ("odd-strides", ["attention_forward"]),
    ],
)
def test_hopper_family_takes_only_supported_calls(name, expected):
    assert [launch.kernel.function.__name__ for launch in record_launches(CALLS[name], H100)] == expected
    for launches in record_launches(CALLS[name], H100, True), record_launches(CALLS[name], KNOWN_TARGETS["sm_100"]):
        assert not any(launch.kernel.function.__name__.startswith("hopper") for launch in launches)


def test_gradient_of_alibi_slopes_takes_the_portable_kernels():
    call = partial(run_dense, BF16, 64, train=True, alibi_slopes=make_empty(torch.float32, 16).requires_grad_())
    names = {launch.kernel.function.__name__ for launch in record_launches(call, H100)}
    assert names == {"hopper_forward", "attention_backward_dq", "attention_backward_dkv"}


def test_first_family_that_supports_a_call_plans_it(monkeypatch):
    decode_family = mock.Mock(
        can_implement=lambda call: call.problem.seqlen_q == 1, plan_forward=mock.Mock(wraps=family.plan_forward)
    )
    monkeypatch.setitem(sys.modules, "decode_family", decode_family)
    monkeypatch.setattr(plan, "FAMILIES", ["decode_family", *plan.FAMILIES])
    for q_len in 100, 1:
        assert plan_kernels(partial(run_dense, F16, 64, q_len=q_len))
    assert [call.args[0].problem.seqlen_q for call in decode_family.plan_forward.call_args_list] == [1]


@pytest.mark.parametrize("target", compile_matrix.GPUS)
def test_compile_checks_reach_every_tile(target):
    reached = {
        (launch.kernel.function.__name__, get_tile(launch.kernel))
        for check in compile_matrix.list_default_checks()
        if check.target_name == target and check.kernel_name
        for launch in record_launches((CALLS | ENTRIES)[check.call_name], KNOWN_TARGETS[target], portable_only=True)
        if check.kernel_name == launch.kernel.function.__name__
    }
    for kind, row in tiles._HALF_TILES[target].items():
        assert {(compile_matrix.get_checked_kernel_name(kind), tile) for tile in row} <= reached


def test_one_plan_distinguishes_pointer_alignments():
    storage = make_empty(F16, 2, 64 * 2 * 64 + 8)
    k, other, shifted = (
        row[start:][: 64 * 2 * 64].view(1, 64, 2, 64)
        for row, start in zip([*storage, storage[1]], (0, 0, 1), strict=True)
    )
    launches = record_launches(lambda: [cann_bench.attention(k, k, v) for v in (k, other, shifted, k)], H100)
    assert [launch.kernel.config.v_is_k for launch in launches] == [True, False, False, True]
    assert [dict(launch.kernel.specializations)["v"].is_aligned for launch in launches] == [True, True, False, True]


@pytest.mark.parametrize(
    "sizes",
    [{"head_dim": 641, "head_dim_v": 64}, {"head_dim": 512, "rope_dim": 129}, {"head_dim": 64, "head_dim_v": 513}],
)
def test_head_dims_past_the_limit_are_rejected(sizes):
    with pytest.raises(ValueError, match=r"head size .* at most"):
        plan_kernels(partial(run_dense, F16, **sizes))


def test_token_count_beyond_32_bits_is_rejected():
    q, k = make_empty(F16, 1, 1, 1, 16), make_empty(F16, 1, 1, 1, 16).expand(1, 2**31, 1, 16)
    with pytest.raises(ValueError, match="counts tokens"):
        plan_kernels(lambda: cann_bench.attention(q, k, k))


@pytest.mark.parametrize("max_chunk_width", [64, 256])
def test_chunks_cover_every_head_dim(max_chunk_width):
    for head_dim in range(641):
        split = split_head_dim(head_dim, max_chunk_width)
        assert head_dim <= split.padded_size < max(head_dim, 1) + 32
        assert all(16 <= size <= max_chunk_width and size.bit_count() == 1 for size in split.widths)
        prefix = split_head_dim(max(head_dim // 2, 1), max_chunk_width)
        assert split_head_dim(head_dim, max_chunk_width, prefix.size).widths[: len(prefix.widths)] == prefix.widths


@pytest.mark.parametrize(
    "load_error,expected_type,message",
    [
        (
            OutOfResources(600, 512, "tensor memory"),
            ValueError,
            r"no tile fits 90 .*tensor memory: 600 required, limit 512",
        ),
        (RuntimeError("ub overflow, requires 9 bits"), ValueError, "no tile fits .*buffer overflows"),
        (RuntimeError("a compiler pass failed"), RuntimeError, "a compiler pass failed"),
    ],
)
def test_only_resource_errors_fall_back_to_smaller_tiles(load_error, expected_type, message):
    with (
        mock.patch.object(family, "find_resource_error", kernel_module.find_resource_error.__wrapped__),
        mock.patch.object(kernel_module, "load_kernel", side_effect=load_error),
        pytest.raises(expected_type, match=message),
    ):
        plan_kernels(partial(run_dense, F16, 64))


def test_old_or_missing_triton_raises_import_error():
    with mock.patch.object(triton, "__version__", "3.2.0"), pytest.raises(ImportError, match=r"3\.6 or later.*3\.2\.0"):
        version.require_triton()
    with mock.patch.dict(sys.modules, triton=None), pytest.raises(ImportError, match=r"3\.6 or later.*none"):
        version.require_triton()
    with mock.patch.object(triton, "__version__", "3.10.0+git1"):
        version.require_triton()


def test_fallback_ends_at_the_smallest_tile():
    assert list(tiles.iter_fallback_tiles(tiles.TileConfig(128, 128, 8, 4)))[-1] == (1, 16, 8, 1)


@pytest.mark.parametrize(
    "compiler,shared_kib,expected",
    [
        (GPUTarget("cuda", 90, 32), 227, "sm_90"),
        (GPUTarget("cuda", 87, 32), 163, "sm_80"),
        (GPUTarget("cuda", 120, 32), 99, "sm_86"),
        (GPUTarget("cuda", 75, 32), 64, "sm_86"),
        (GPUTarget("hip", "gfx950", 64), 160, "gfx942"),
    ],
)
def test_device_gets_tile_table_for_its_shared_memory(compiler, shared_kib, expected):
    assert make_target(compiler, 100, shared_kib * 1024).name == expected


@pytest.mark.backend("triton")
@pytest.mark.parametrize("kind", ["latent", "backward"])
def test_sweep_compares_and_times_tiles(backend, kind):
    case = sweep.SweepCase(kind, 1, 20, 40, 2, 1, 32, 16)
    candidates = [tiles.TileConfig(64, 32, 4, 2), tiles.TileConfig(32, 64, 4, 2)]
    assert list(sweep.time_tiles(case, candidates, torch.empty(0, device=backend.device).device)) == candidates


@pytest.mark.parametrize("case", sweep.SWEEP_CASES, ids=lambda case: f"{case.kind}-{case.head_dim}")
def test_sweep_compiles_candidate_tiles_without_loading(case):
    _, tile, *_ = sweep.get_candidate_tiles(case, H100)
    with mock.patch.object(sweep, "compile_kernel") as compile_kernel:
        assert sweep.try_compile(case, H100, tile)
    compiled_tiles = [get_tile(call.args[0]) for call in compile_kernel.call_args_list]
    assert compiled_tiles == [tile] * (2 if case.kind == "backward" else 1)
