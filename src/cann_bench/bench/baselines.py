"""This module defines the PyTorch baselines. Each yields implementations, of which the fastest is reported."""

import importlib.util
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from cann_bench.bench.inputs import Implementation, Inputs
from cann_bench.bench.layouts import HeadsFirst, iter_layouts, make_layout

Baseline = Callable[[Inputs], Iterable[Implementation]]

_MAX_BLOCK_ROWS = 512
_SCORES_PER_BLOCK = 1 << 20


def bind_sdpa(inputs: Inputs) -> Iterator[Implementation]:
    """Yield PyTorch's SDPA in each layout. v is padded because the fused CPU kernel needs equal head dimensions."""
    for layout in iter_layouts(inputs):
        v, bias = layout.pad_v(), None if layout.use_causal_flag else layout.make_bias()
        yield layout.make_implementation(_make_sdpa_call(layout, v, bias), v)


def _make_sdpa_call(
    layout: HeadsFirst, v: Tensor, mask: Tensor | None, enable_gqa: bool = False
) -> Callable[[], Tensor]:
    """Bind SDPA, by default with K and V broadcast by a zero stride: in an unfused kernel `enable_gqa` copies them."""
    k, v = (tensor if enable_gqa else tensor.expand(*layout.q.shape[:2], -1, -1) for tensor in (layout.k, v))
    scale = layout.inputs.case.softmax_scale
    options: dict[str, Any] = {"is_causal": layout.use_causal_flag, "scale": scale, "enable_gqa": enable_gqa}
    return partial(scaled_dot_product_attention, layout.q, k, v, mask, **options)


def bind_blocked_blas(inputs: Inputs) -> Iterator[Implementation]:
    """Yield float32 `matmul` and `softmax` on blocks of query rows, each of which skips its fully masked keys."""
    case, layout, group_size = inputs.case, make_layout(inputs, torch.float32), inputs.case.q_heads_per_kv_head
    q, k, v = (tensor.flatten(0, 1) for tensor in (layout.q, layout.k, layout.v))
    # Half of a causal block's diagonal tile is masked, so block_m is limited to a small fraction of kv_len.
    block_m = min(case.q_len, max(1, _MAX_BLOCK_ROWS // group_size))
    block_m = min(block_m, max(32, case.kv_len // 8)) if case.causal else block_m
    block_heads = max(torch.get_num_threads(), _SCORES_PER_BLOCK // (block_m * group_size * case.kv_len))
    diagonal_bias = q.new_full((block_m, block_m), -torch.inf).triu(1).repeat_interleave(group_size, 0)

    def run_blocks() -> Tensor:
        out = q.new_empty(*q.shape[:2], case.value_dim)
        for h_start, q_start in product(range(0, len(q), block_heads), range(0, case.q_len, block_m)):
            q_count = min(block_m, case.q_len - q_start)
            kv_end = case.kv_len - case.q_len + q_start + q_count if case.causal else case.kv_len
            heads = slice(h_start, h_start + block_heads)
            rows = heads, slice(q_start * group_size, (q_start + q_count) * group_size)
            scores = torch.baddbmm(q.new_empty(()), q[rows], k[heads, :kv_end].mT, beta=0, alpha=case.softmax_scale)
            if inputs.needs_mask:
                scores[..., -q_count:] += diagonal_bias[: q_count * group_size, :q_count]
            probs = torch.softmax(scores, -1, out=scores)
            if out[rows].is_contiguous():
                torch.bmm(probs, v[heads, :kv_end], out=out[rows])
            else:  # `bmm` is slow to write a strided result
                out[rows] = torch.bmm(probs, v[heads, :kv_end])
        return out.unflatten(0, layout.q.shape[:2])

    yield layout.make_implementation(run_blocks)


def bind_sdpa_backend(backend: SDPBackend, inputs: Inputs) -> Iterator[Implementation]:
    """Yield SDPA restricted to `backend` in each layout. An unsupported layout raises instead of falling back."""
    from torch.nn.attention.bias import causal_lower_right  # deferred, because it imports the compiler

    for layout in iter_layouts(inputs):
        mask = None
        if inputs.needs_mask and not layout.use_causal_flag:
            is_causal = layout.rows_per_token == 1 and inputs.mask is None and backend != SDPBackend.CUDNN_ATTENTION
            mask = causal_lower_right(inputs.case.q_len, inputs.case.kv_len) if is_causal else layout.make_bias()
        v = layout.pad_v() if backend == SDPBackend.FLASH_ATTENTION else layout.v
        for enable_gqa in [False] if layout.pack_gqa else [False, True]:
            call = layout.make_implementation(sdpa_kernel(backend)(_make_sdpa_call(layout, v, mask, enable_gqa)), v)
            yield call._replace(label=f"{call.label} enable_gqa") if enable_gqa else call


def bind_flex(inputs: Inputs) -> Iterator[Implementation]:
    """Yield `flex_attention`, compiled for the shapes of `inputs`."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    case, layout = inputs.case, make_layout(inputs, inputs.case.dtype)
    group_size, diagonal_offset = case.q_heads_per_kv_head, case.kv_len - case.q_len

    def mask_mod(b: Tensor, h: Tensor, row_idx: Tensor, kv_idx: Tensor) -> Tensor:
        return kv_idx <= row_idx // group_size + diagonal_offset

    mask_shape = None, None, case.q_len * group_size, case.kv_len
    block_mask = create_block_mask(mask_mod, *mask_shape, inputs.device) if inputs.needs_mask else None
    torch.compiler.reset()  # at its recompile limit, Dynamo would fall back to unfused eager execution
    attend = partial(torch.compile(flex_attention, dynamic=False), block_mask=block_mask, scale=case.softmax_scale)
    yield layout.make_implementation(partial(attend, layout.q, layout.k, layout.v))


PYTORCH_BASELINES: dict[str, Baseline] = {
    "sdpa": bind_sdpa,
    "blas": bind_blocked_blas,
    "flash": partial(bind_sdpa_backend, SDPBackend.FLASH_ATTENTION),
    "cudnn": partial(bind_sdpa_backend, SDPBackend.CUDNN_ATTENTION),
    "efficient": partial(bind_sdpa_backend, SDPBackend.EFFICIENT_ATTENTION),
    "flex": bind_flex,
}
DIFFERENTIABLE = set(PYTORCH_BASELINES) - {"blas"}
DEFAULTS = {"cpu": ["sdpa", "blas"], "cuda": ["flash", "cudnn", "efficient", "flex"]}  # by device type


def load_baseline(source: str) -> tuple[str, Baseline]:
    """Return the name and function of the baseline `source`, which is a built-in name or a path `NAME_peer.py`."""
    if source in PYTORCH_BASELINES:
        return source, PYTORCH_BASELINES[source]
    path = Path(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    if spec is None or spec.loader is None or not path.is_file():
        raise ValueError(f"--peers takes {', '.join(PYTORCH_BASELINES)} or a Python file, got {source!r}")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not hasattr(module, "contestants"):
        raise ValueError(f"the baseline file {source} must define contestants(inputs)")
    return path.stem.removesuffix("_peer"), module.contestants
