"""Builds attention calls from `Case` descriptions, and compares their results with the float64 reference."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple
from unittest import mock

import pytest
import torch
from torch import Tensor

import cann_bench
from cann_bench import accuracy, reference
from cann_bench.spec import dropout
from cann_bench.spec.tensors import DIFFERENTIABLE

F16, BF16, F32, FP8 = torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn
INT8, INT4 = torch.int8, torch.uint8
DTYPES = {"f16": F16, "bf16": BF16, "f32": F32}
NAN, INF = torch.nan, torch.inf


def parametrize_by_id(names, rows):
    """Return a `parametrize` mark for the arguments `names`. `rows` maps each test id to its values."""
    return pytest.mark.parametrize(names, rows.values(), ids=rows.keys())


parametrize_dtype = parametrize_by_id("dtype", DTYPES)


class Case(NamedTuple):
    """A case describes one call. A length is an int for the whole batch, or a tuple with an int for each sequence."""

    q_len: int | tuple[int, ...] = 19  # a tuple makes the queries varlen
    kv_len: int | tuple[int, ...] = 83
    options: Sequence[str] = ()  # names in OPTIONS
    dtype: torch.dtype = F16
    batch_size: int = 2
    num_heads: int = 2
    num_kv_heads: int = 1
    head_dim: int = 32
    head_dim_v: int | None = None
    rope_dim: int = 0
    is_latent: bool = False  # v is a view of k's leading columns
    page_size: int | None = None  # a cache's page size; 0 is a contiguous cache
    is_fp8: bool = False
    cache_dtypes: tuple[torch.dtype | None, torch.dtype | None] = None, None  # the caches' dtypes, with stored scales
    num_scale_groups: int = 1
    scale_dtype: torch.dtype = F32
    top_k: int | None = None
    index_dtype: torch.dtype = torch.int32

    def get_lengths(self):
        """Return the query lengths and the key lengths, each as a tuple with an int for each sequence."""
        batch = next((len(x) for x in (self.q_len, self.kv_len) if isinstance(x, tuple)), self.batch_size)
        return [x if isinstance(x, tuple) else (x,) * batch for x in (self.q_len, self.kv_len)]

    def make_call(self, backend, **overrides):
        arguments = {
            name: _to_device(value, backend.device) for name, value in (_make_arguments(self) | overrides).items()
        }
        k, v = ("k", "v") if self.page_size is None else ("k_cache", "v_cache")
        if self.is_latent:
            arguments.pop("v_scale", None)
            arguments[v] = arguments[k][..., : arguments[v].shape[-1]]
        return Call(backend, arguments)


# These cover split-KV decode and prefill, with dense, varlen and paged keys.
PATH_CASES = {
    "decode": Case(3, 300),
    "prefill": Case(37, 170),
    "varlen": Case((2, 37, 5), (270, 70, 9)),
    "paged": Case((2, 37, 5), (270, 70, 9), page_size=16),
}
UNCACHED_CASES = {name: case for name, case in PATH_CASES.items() if case.page_size is None}
parametrize_dense_path = parametrize_by_id("case", {name: PATH_CASES[name] for name in ("decode", "prefill")})


class Sizes(NamedTuple):
    """These are the batch size, head count, lengths and dtype from which an option builds its tensors."""

    B: int
    N: int
    S: int
    T: int
    dtype: torch.dtype


def _mask_random_elements(bias):
    return bias.masked_fill(torch.rand(bias.shape) < 0.3, -INF)


def _make_document_mask(sizes):
    """Return a document mask for `sizes` that has both empty and full blocks."""
    return (torch.arange(sizes.S)[:, None] + sizes.T - sizes.S) // 150 == torch.arange(sizes.T) // 150


# Options that set the same argument share the prefix before the first underscore.
OPTIONS = {
    "offset_zero": lambda sizes: {"q_offset": 0},
    "offset_negative": lambda sizes: {"q_offset": -3},
    "offset_beyond": lambda sizes: {"q_offset": sizes.T + 5},
    "offset_per_batch": lambda sizes: {"q_offset": torch.randint(-4, sizes.T + 4, (sizes.B,))},
    "scale": lambda sizes: {"softmax_scale": 0.07},
    "scale_zero": lambda sizes: {"softmax_scale": 0.0},
    "scale_negative": lambda sizes: {"softmax_scale": -0.11},
    "softcap": lambda sizes: {"softcap": 1.5},
    "softcap_large": lambda sizes: {"softcap": 5000.0},  # a tanh computed from exp cancels near 0
    "alibi": lambda sizes: {"alibi_slopes": torch.rand(sizes.N) / 8},
    "alibi_per_batch": lambda sizes: {"alibi_slopes": (torch.rand(sizes.B, sizes.N) / 8).to(sizes.dtype)},
    "mask_bool": lambda sizes: {"mask": torch.rand(sizes.B, sizes.N, sizes.S, sizes.T) < 0.6},
    "mask_padding": lambda sizes: {"mask": torch.arange(sizes.T) >= torch.randint(sizes.T + 1, (sizes.B, 1, 1, 1))},
    "mask_rows": lambda sizes: {"mask": torch.rand(sizes.S, 1) < 0.7},
    "mask_documents": lambda sizes: {"mask": _make_document_mask(sizes)},
    "mask_additive": lambda sizes: {
        "mask": _mask_random_elements(torch.randn(sizes.B, sizes.N, sizes.S, sizes.T)).to(sizes.dtype)
    },
    "mask_per_head": lambda sizes: {"mask": torch.randn(sizes.N, sizes.S, sizes.T)},
    "mask_per_key": lambda sizes: {"mask": _mask_random_elements(torch.randn(sizes.T))},
    "mask_transposed": lambda sizes: {"mask": torch.randn(sizes.B, 1, sizes.T, sizes.S).to(sizes.dtype).mT},
    "causal": lambda sizes: {"causal": True},
    "window": lambda sizes: {"window_size": (21, 6)},
    "window_left": lambda sizes: {"window_size": (70, -1)},
    "window_right": lambda sizes: {"window_size": (-1, 2)},
    "window_single": lambda sizes: {"window_size": (0, 0)},
    "sinks": lambda sizes: {"sinks": torch.randn(sizes.N) + 2},
    "sinks_input_dtype": lambda sizes: {"sinks": (torch.randn(sizes.N) + 2).to(sizes.dtype)},
    "dropout": lambda sizes: {"dropout_p": 0.3},
    "precise": lambda sizes: {"precise": True},
    "out_float32": lambda sizes: {"out_dtype": F32},
}


def add_required_options(option):
    """Return `option` in a list, adding "causal" to an offset, which has no effect without a positional option."""
    return [option, "causal"] if option.startswith("offset") else [option]


def make_cu_seqlens(lengths, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype)


def make_block_table(lengths, page_size, dtype=torch.int32):
    """Return a shuffled block table for `lengths`, padded with -1, and the page count, which includes two unused pages.

    Page 0 is always one of the unused pages.
    """
    page_counts = [-(-length // page_size) for length in lengths]
    page_ids = (torch.randperm(sum(page_counts) + 1) + 1).split([*page_counts, 1])
    block_table = torch.full((len(lengths), max(page_counts, default=0) + 1), -1, dtype=dtype)
    for row, pages in zip(block_table, page_ids, strict=False):
        row[: len(pages)] = pages
    return block_table, sum(page_counts) + 2


def get_slot_indices(block_table, page_size, sequence, positions):
    """Return the cache index of the tokens at `positions` of `sequence`."""
    if block_table is None:
        return sequence, positions
    return block_table[sequence, positions // page_size].long(), positions % page_size


def _make_arguments(case):
    q_lens, kv_lens = case.get_lengths()
    batch, is_varlen = len(q_lens), isinstance(case.q_len, tuple)
    q_shape = (sum(q_lens),) if is_varlen else (batch, case.q_len)
    head_dims = {"k": case.head_dim, "v": case.head_dim if case.head_dim_v is None else case.head_dim_v}
    arguments = {"q": torch.randn(*q_shape, case.num_heads, case.head_dim).to(case.dtype)}
    if case.rope_dim:
        arguments["q_rope"] = torch.randn(*q_shape, case.num_heads, case.rope_dim).to(case.dtype)
        head_dims["k_rope"] = case.rope_dim
    if is_varlen:
        arguments["cu_seqlens_q"] = make_cu_seqlens(q_lens, case.index_dtype)

    if case.page_size is not None:
        arguments |= _make_cache_arguments(case, kv_lens, head_dims)
    else:
        kv_shape = (sum(kv_lens),) if is_varlen else (batch, case.kv_len)
        arguments |= {
            name: torch.randn(*kv_shape, case.num_kv_heads, dim).to(case.dtype) for name, dim in head_dims.items()
        }
        if is_varlen:
            arguments["cu_seqlens_k"] = make_cu_seqlens(kv_lens, case.index_dtype)
    if case.top_k is not None:
        kv_len_per_query = torch.tensor(kv_lens).repeat_interleave(torch.tensor(q_lens)).view(*q_shape, 1)
        indices = torch.randint(2**30, (*q_shape, case.top_k)) % (kv_len_per_query + 1) - 1
        arguments["indices"] = indices.masked_fill(torch.rand(indices.shape) < 0.1, -1).to(case.index_dtype)

    max_kv_len = max(kv_lens) if isinstance(case.kv_len, tuple) else case.kv_len
    sizes = Sizes(batch, case.num_heads, max(q_lens) if is_varlen else case.q_len, max_kv_len, case.dtype)
    for name in case.options:
        arguments |= OPTIONS[name](sizes)
    return arguments


def quantize_rows(rows, dtype, num_scale_groups, scale_dtype):
    """Return the quantized elements and the scales that `append_kv` must write for `rows`."""
    min_value, max_value = {FP8: (-448, 448), INT8: (-127, 127), INT4: (-8, 7)}[dtype]
    rows = rows.float().unflatten(-1, (num_scale_groups, -1))
    min_scales = (
        torch.maximum(rows / min_value, rows / max_value).amax(-1).clamp(max=torch.finfo(scale_dtype).max).abs()
    )
    scales = min_scales.to(scale_dtype)
    scales = torch.where(scales < min_scales, scales.nextafter(torch.full_like(scales, INF)), scales)
    elements = (
        torch.where(scales[..., None] > 0, rows / scales[..., None].float(), 0.0)
        .clamp(min_value, max_value)
        .flatten(-2)
    )
    if dtype != INT4:
        return (elements if dtype == FP8 else elements.round()).to(dtype), scales
    low, high = (elements.round() + 8).to(dtype).unflatten(-1, (-1, 2)).unbind(-1)
    return low | high << 4, scales


def _make_cache_arguments(case, lengths, head_dims):
    """Return the cache arguments of `case`. Unused slots contain NaN, so a test fails if a kernel uses one."""
    arguments = {"cache_seqlens": torch.tensor(lengths, dtype=case.index_dtype)}
    shape = (len(lengths), max(lengths, default=0) + 3)
    if case.page_size:
        arguments["block_table"], pages = make_block_table(lengths, case.page_size, case.index_dtype)
        shape = (pages, case.page_size)
    if case.is_fp8:
        arguments["k_scale"] = 0.3
    for name, head_dim in head_dims.items():
        cache = torch.full((*shape, case.num_kv_heads, head_dim), NAN)
        for b, length in enumerate(lengths):
            used_slots = get_slot_indices(arguments.get("block_table"), case.page_size, b, torch.arange(length))
            cache[used_slots] = torch.randn(length, case.num_kv_heads, head_dim)
        if name == "k_rope":
            arguments[name] = cache.to(case.dtype)
        elif cache_dtype := case.cache_dtypes["kv".index(name)]:
            magnitudes = (
                torch.rand(*cache.shape[:-1], case.num_scale_groups).repeat_interleave(
                    head_dim // case.num_scale_groups, -1
                )
                + 0.5
            )
            elements, scales = quantize_rows(cache * magnitudes, cache_dtype, case.num_scale_groups, case.scale_dtype)
            arguments |= {f"{name}_cache": elements, f"{name}_scale": scales}
        else:
            arguments[f"{name}_cache"] = (cache / 0.3).to(FP8) if case.is_fp8 else cache.to(case.dtype)
    return arguments


def _to_device(value, device):
    return value.to(device) if isinstance(value, Tensor) else value


class Call(dict):
    """A call is the keyword arguments of `attention`, `varlen_attention` or `paged_attention`."""

    def __init__(self, backend, arguments):
        super().__init__(arguments)
        self.backend = backend

    def replace(self, **changes):
        return type(self)(
            self.backend, self | {name: _to_device(value, self.backend.device) for name, value in changes.items()}
        )

    def map_tensors(self, transform, names=None):
        """Return a copy with `transform` applied to the tensors in `names`, or by default to all tensors."""
        names = names or [name for name, value in self.items() if isinstance(value, Tensor)]
        return self.replace(**{name: transform(self[name]) for name in names})

    @property
    def function_name(self):
        return "paged_attention" if "k_cache" in self else "varlen_attention" if "cu_seqlens_k" in self else "attention"

    def run(self, return_lse=True):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            return getattr(cann_bench, self.function_name)(**self, return_lse=return_lse)

    def run_reference(self):
        """Return the reference's `(out, lse)`. It runs on the CPU because some devices lack float64."""
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(7)
            seed = dropout.draw_seed(self.backend.device)
        with mock.patch.object(dropout, "draw_seed", return_value=seed):
            return getattr(reference, self.function_name)(
                **{name: _to_device(value, "cpu") for name, value in self.items()}
            )

    def check_outputs(self):
        (out, lse), (expected_out, expected_lse) = self.run(), self.run_reference()
        dtype = self["q"].dtype
        assert out.dtype == (self["out"].dtype if "out" in self else self.get("out_dtype", dtype))
        assert out.device == self["q"].device
        assert "out" in self or out.is_contiguous()
        is_p_rounded = self.backend.name == "triton" and dtype != F32 and not self.get("precise")
        assert_accurate(out.to(dtype) if is_p_rounded else out, expected_out, is_p_rounded)
        assert lse.dtype == F32
        torch.testing.assert_close(lse.cpu().double(), expected_lse, rtol=1e-5, atol=2e-5, equal_nan=True)
        return out, lse

    def make_leaves(self, dtype=None):
        """Return a copy whose differentiable arguments require gradients, and those arguments by name."""
        names = [name for name in DIFFERENTIABLE if name in self and self[name].is_floating_point()]
        device = "cpu" if dtype else self.backend.device
        leaves = {name: self[name].detach().to(device, dtype).requires_grad_() for name in names}
        return Call(self.backend, self | leaves), leaves

    def check_gradients(self, through_lse=False):
        (call, leaves), (reference_call, reference_leaves) = self.make_leaves(), self.make_leaves(torch.float64)
        results, expected_results = call.run()[: 1 + through_lse], reference_call.run_reference()[: 1 + through_lse]
        # A sink's gradient sums over all rows. Zero-mean noise would often cancel and inflate the relative error.
        means = expected_results[0].detach().sign(), -1
        grad_outputs = [(torch.randn(x.shape) + mean).to(x.dtype) for x, mean in zip(results, means, strict=False)]
        grads = compute_gradients(results, grad_outputs, leaves)
        assert_gradients(grads, compute_gradients(expected_results, grad_outputs, reference_leaves), self["q"].dtype)
        return grads


def add_guard_band(tensor, fill_value=9.0):
    """Return a copy of `tensor` inside a larger buffer, and a function that returns whether the border is unchanged."""
    buffer = tensor.new_full([size + 2 for size in tensor.shape], fill_value)
    interior = (slice(1, -1),) * tensor.ndim

    def is_guard_intact():
        border = buffer.clone()
        border[interior] = fill_value
        return bool((border == fill_value).all())

    return buffer[interior].copy_(tensor), is_guard_intact


def compute_gradients(results, grad_outputs, leaves):
    grad_outputs = [grad.to(result) for grad, result in zip(grad_outputs, results, strict=True)]
    return dict(zip(leaves, torch.autograd.grad(results, list(leaves.values()), grad_outputs), strict=True))


def assert_gradients(grads, expected, dtype):
    for name, grad in grads.items():
        assert grad.shape == expected[name].shape, name
        assert accuracy.compute_gradient_error(grad, expected[name]) <= accuracy.get_gradient_tolerance(dtype), name


def assert_accurate(actual, expected, is_p_rounded=False):
    """Assert that `actual` has the NaNs and the all-zero rows of `expected`, and meets the accuracy rule elsewhere."""
    actual, expected = actual.detach().cpu(), expected.detach()
    assert actual.shape == expected.shape
    nan_mismatch = actual.isnan() != expected.isnan()
    assert not nan_mismatch.any(), f"NaN positions differ, first at index {nan_mismatch.nonzero()[0].tolist()}"
    assert not actual[(expected == 0).all(-1)].any(), "a row that is zero in expected is nonzero in actual"
    is_not_nan = ~expected.isnan()
    report = accuracy.measure_accuracy(actual[is_not_nan], expected[is_not_nan], is_p_rounded)
    assert report.passed, report


def assert_same_bits(actual, expected):
    """Assert that `actual` equals `expected` exactly. Both may be tensors, or tuples or dicts of tensors."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
