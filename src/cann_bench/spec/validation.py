"""Validates a call and builds its `Problem` or `AppendProblem`. Nothing here reads a tensor's values."""

import math
from collections.abc import Callable, Mapping

import torch

from cann_bench.spec.arguments import INDEX_DTYPES, TensorValidator, check_bool, check_float, check_int
from cann_bench.spec.formats import FLOAT_DTYPES, FORMATS, get_quantized_dtypes, get_unpacked_width
from cann_bench.spec.problem import AppendProblem, Problem, Settings
from cann_bench.spec.scores.expressions import MAX_INDEX
from cann_bench.spec.tensors import BACKWARD_INPUTS, CAPTURED, Tensors
from cann_bench.spec.window import MAX_OFFSET, UNBOUNDED, Window

ProblemBuilder = Callable[..., Problem]
"""Called as `builder(tensors, *arguments)`, it validates one public function's arguments."""

_LABELS = {"q_offsets": "q_offset"} | {
    f"{prefix}_{kind}": f"{prefix}_scale" for prefix in "kv" for kind in ("scales", "stored_scales")
}
_CACHE_LABELS = _LABELS | {"k": "k_cache", "v": "v_cache"}
_MIN_SCALE = torch.finfo(torch.float32).tiny


def build_problem(tensors: Tensors, settings: Settings, labels: Mapping[str, str] | None = None) -> Problem:
    """Validate an attention call and return its `Problem`. `labels` maps our tensor names to the caller's."""
    has_cache = "cache_seqlens" in tensors
    validator = TensorValidator(tensors, labels or (_CACHE_LABELS if has_cache else _LABELS))
    settings = _validate_settings(settings)
    _check_combination(validator, settings)
    is_varlen = "cu_seqlens_q" in tensors
    dtype = tensors["q"].dtype
    out_dtypes = (settings.out_dtype,) if settings.out_dtype else (dtype, torch.float32)

    q_token_axes = ["query tokens"] if is_varlen else ["batch size", "query length"]
    q_axes = [*q_token_axes, "query heads"]
    kv_axes = ["key tokens", "KV heads"] if "cu_seqlens_k" in tensors else ["batch size", "key length", "KV heads"]
    if "block_table" in tensors:
        kv_axes = ["pages", "page size", "KV heads"]
    if settings.heads_first:
        q_axes, kv_axes = ([axes[0], axes[2], axes[1]] for axes in (q_axes, kv_axes))

    validator.check_tensor("q", [*q_axes, "head size"], FLOAT_DTYPES)
    for name, dim_axis in ("k", "head size"), ("v", "value head size"):
        validator.check_tensor(name, [*kv_axes, dim_axis], (dtype, *get_quantized_dtypes()) if has_cache else (dtype,))
    validator.check_tensor("q_rope", [*q_axes, "rope size"], (dtype,))
    rope_dtypes = (dtype,) if "k_stored_scales" in tensors else (dtype, tensors["k"].dtype)
    validator.check_tensor("k_rope", [*kv_axes, "rope size"], rope_dtypes)
    validator.check_cu_seqlens("cu_seqlens_q")
    validator.check_cu_seqlens("cu_seqlens_k")
    validator.check_scalar_or_vector("cache_seqlens", "batch size", INDEX_DTYPES)
    validator.check_tensor("block_table", ["batch size", "pages per sequence"], INDEX_DTYPES)
    validator.check_tensor("indices", [*q_token_axes, "keys per query"], INDEX_DTYPES)
    validator.check_scalar_or_vector("q_offsets", "batch size", INDEX_DTYPES)
    validator.check_tensor("sinks", ["query heads"], FLOAT_DTYPES)
    alibi_batch_axis = ["batch size"] if "alibi_slopes" in tensors and tensors["alibi_slopes"].ndim > 1 else []
    validator.check_tensor("alibi_slopes", [*alibi_batch_axis, "query heads"], FLOAT_DTYPES)
    validator.check_tensor("seed", ["seeds"], (torch.int32,))
    _check_scales(validator, ("k", "v"), kv_axes, settings.k_scale, settings.v_scale)
    if settings.out_dtype not in (None, dtype, torch.float32):
        raise TypeError(f"out_dtype must be q's dtype {dtype} or torch.float32, got {settings.out_dtype!r}")
    validator.check_tensor("out", [*q_axes, "value head size"], out_dtypes)
    validator.check_writable("out")

    sizes = validator.sizes
    num_q_heads, num_kv_heads = sizes["query heads"], sizes["KV heads"]
    if num_q_heads % num_kv_heads != 0 if num_kv_heads > 0 else num_q_heads > 0:
        raise ValueError(
            f"{validator.get_label('q')} has {num_q_heads} heads, which must be a multiple of "
            f"{validator.get_label('k')}'s {num_kv_heads}" + format_layout_hint(tensors, settings.heads_first)
        )
    problem = Problem(
        batch_size=sizes["batch size"],
        seqlen_q=sizes[q_token_axes[-1]],
        seqlen_k=sizes["key tokens"] if "cu_seqlens_k" in tensors else _get_capacity(validator),
        num_q_heads=num_q_heads,
        num_kv_heads=num_kv_heads,
        head_dim=sizes["head size"],
        rope_dim=sizes.get("rope size", 0),
        head_dim_v=sizes["value head size"],
        is_varlen=is_varlen,
        out_dtype=tensors["out"].dtype if "out" in tensors else out_dtypes[0],
        settings=settings,
    )
    if "mask" in tensors:
        _check_mask(validator, problem)
    if settings.functions:
        _check_mods(validator, problem)
    return problem


def make_window(causal: bool, left: int, right: int) -> Window:
    """Return the `Window` for flash-attn's `causal` and `window_size=(left, right)`, in which -1 is unbounded."""
    left, right = check_int("window_size[0]", left, -1), check_int("window_size[1]", right, -1)
    left, right = (UNBOUNDED if size < 0 else min(size, UNBOUNDED) for size in (left, right))
    return Window(left, 0 if check_bool("causal", causal) else right)


def format_layout_hint(tensors: Tensors, heads_first: bool) -> str:
    """Return a suffix for an error about head counts, whose usual cause is swapped head and token axes."""
    if tensors["q"].ndim != 4:
        return ""
    layout, other_layout = ("BNSD", "BSND") if heads_first else ("BSND", "BNSD")
    return (
        f". The tensors were read in the layout {layout}, where N is the heads and S the tokens: "
        f"if they are {other_layout}, pass transpose(1, 2) of each, or inputLayout='{other_layout}' to mla"
    )


def build_seeded_problem(tensors: Tensors, settings: Settings) -> Problem:
    """Return the `Problem` of an op's call. An op is a pure function, so its caller must supply the dropout seed."""
    problem = build_problem(tensors, settings)
    if settings.dropout_p > 0 and ("seed" not in tensors or tensors["seed"].shape[0] != 1):
        raise ValueError(f"seed must be an int32 tensor of one element when dropout_p is {settings.dropout_p}")
    return problem


def build_backward_problem(tensors: Tensors, settings: Settings) -> Problem:
    saved = {name: tensors[name] for name in BACKWARD_INPUTS if name in tensors}
    problem = build_seeded_problem({name: t for name, t in tensors.items() if name not in saved}, settings)
    if "cache_seqlens" in tensors:
        raise NotImplementedError("gradients do not flow through a cache: train with attention or varlen_attention")
    validator = TensorValidator(tensors, {})
    for name, tensor in saved.items():
        shape = problem.lse_shape if "lse" in name else problem.out_shape
        out_dtype = torch.bfloat16 if name == "out_residual" else problem.out_dtype
        validator.check_dtype(name, (torch.float32 if "lse" in name else out_dtype,))
        if tensor.shape != shape:
            raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")
    return problem


def build_append_problem(tensors: Tensors, k_scale: float, v_scale: float) -> AppendProblem:
    validator = TensorValidator(tensors, _LABELS)
    validator.check_paired("v_cache", "v")
    is_varlen = "cu_seqlens" in tensors
    token_axes = ["new tokens"] if is_varlen else ["batch size", "new tokens"]
    slot_axes = ["pages", "page size"] if "block_table" in tensors else ["batch size", "key length"]
    for name, dim_axis in ("k", "head size"), ("v", "value head size"):
        if name in tensors:
            validator.check_tensor(name, [*token_axes, "KV heads", dim_axis], FLOAT_DTYPES)
            cache_dtypes = tensors[name].dtype, *get_quantized_dtypes()
            validator.check_tensor(f"{name}_cache", [*slot_axes, "KV heads", dim_axis], cache_dtypes)
            validator.check_writable(f"{name}_cache")
    validator.check_cu_seqlens("cu_seqlens")
    validator.check_scalar_or_vector("start_positions", "batch size", INDEX_DTYPES)
    validator.check_tensor("block_table", ["batch size", "pages per sequence"], INDEX_DTYPES)
    k_scale, v_scale = check_float("k_scale", k_scale, _MIN_SCALE), check_float("v_scale", v_scale, _MIN_SCALE)
    _check_scales(validator, ("k_cache", "v_cache"), [*slot_axes, "KV heads"], k_scale, v_scale)
    validator.check_writable("k_stored_scales")
    validator.check_writable("v_stored_scales")
    sizes, capacity = validator.sizes, _get_capacity(validator)
    return AppendProblem(sizes["batch size"], sizes["new tokens"], capacity, sizes["KV heads"], k_scale, v_scale)


def _validate_settings(settings: Settings) -> Settings:
    def check_optional_int(name: str, minimum: int, maximum: float = math.inf) -> int | None:
        return None if (value := getattr(settings, name)) is None else check_int(name, value, minimum, maximum)

    scale, int_label = settings.softmax_scale, "an int in a score or mask function"
    return settings._replace(
        softmax_scale=None if scale is None else check_float("softmax_scale", scale),
        softcap=max(check_float("softcap", settings.softcap), 0.0),
        q_offset=check_optional_int("q_offset", -MAX_OFFSET, MAX_OFFSET),
        k_scale=check_float("k_scale", settings.k_scale, _MIN_SCALE),
        v_scale=check_float("v_scale", settings.v_scale, _MIN_SCALE),
        dropout_p=check_float("dropout_p", settings.dropout_p, 0.0, 1.0),
        precise=check_bool("precise", settings.precise),
        return_lse=check_bool("return_lse", settings.return_lse),
        transposed=settings.heads_first and settings.transposed,
        max_seqlen_q=check_optional_int("max_seqlen_q", 0),
        max_seqlen_k=check_optional_int("max_seqlen_k", 0),
        integers=tuple([check_int(int_label, n, -(2**63), 2**63 - 1) for n in settings.integers]),
        floats=tuple(settings.floats),
        captured_grad_slots=tuple(settings.captured_grad_slots),
    )


def _check_combination(validator: TensorValidator, settings: Settings) -> None:
    """Check which tensors are present together. The public functions can fail only the first two checks."""
    tensors = validator.tensors
    validator.check_paired("q_rope", "k_rope")
    if "mask" in tensors and "cu_seqlens_q" in tensors:
        raise ValueError("mask must be None with packed queries (cu_seqlens_q), got a tensor")
    if "cache_seqlens" in tensors:
        if "cu_seqlens_k" in tensors:
            raise ValueError("cu_seqlens_k must be None with a cache (cache_seqlens), got a tensor")
    else:
        validator.check_paired("cu_seqlens_q", "cu_seqlens_k")
        for name in "block_table", "indices":
            if name in tensors:
                validator.check_paired(name, "cache_seqlens")
    if settings.heads_first and ("cu_seqlens_q" in tensors or "cache_seqlens" in tensors):
        raise ValueError("heads_first must be False for packed sequences and caches, got True")


def _get_capacity(validator: TensorValidator) -> int:
    if "block_table" in validator.tensors:
        return validator.sizes["pages per sequence"] * validator.sizes["page size"]
    return validator.sizes["key length"]


def _check_scales(validator: TensorValidator, caches: tuple[str, str], axes: list[str], *scales: float) -> None:
    """Check the scalar `scales` and any scale tensors of the K and V `caches`, whose leading axes are `axes`."""
    tensors = validator.tensors
    is_quantized = any(tensors[cache].dtype in get_quantized_dtypes() for cache in caches if cache in tensors)
    for prefix, cache, scale in zip("kv", caches, scales, strict=True):
        validator.check_scalar_or_vector(f"{prefix}_scales", "KV heads", FLOAT_DTYPES)
        if not is_quantized and (f"{prefix}_scales" in tensors or scale != 1.0):
            actual, dtypes = "a tensor" if f"{prefix}_scales" in tensors else scale, _format_quantized_dtypes()
            raise ValueError(f"{prefix}_scale must be 1.0 unless the cache has dtype {dtypes}, got {actual}")
        _check_stored_scales(validator, prefix, cache, axes, scale)


def _check_stored_scales(validator: TensorValidator, prefix: str, cache: str, axes: list[str], scale: float) -> None:
    tensors, name, label = validator.tensors, f"{prefix}_stored_scales", validator.get_label(cache)
    format = FORMATS[tensors[cache].dtype] if cache in tensors else None
    if name not in tensors:
        if format is not None and format.needs_stored_scales:
            raise ValueError(
                f"{label} has dtype {format.dtype}, so {prefix}_scale must be a tensor of stored scales "
                f"[{', '.join(axes)}, groups], got {'per-head scales' if f'{prefix}_scales' in tensors else scale}"
            )
        return
    if format is None or not format.is_quantized:
        raise ValueError(
            f"{prefix}_scale has shape {list(tensors[name].shape)}, but stored scales need a {label} of dtype "
            f"{_format_quantized_dtypes()}, got {format and format.dtype}"
        )
    if scale != 1.0:
        raise ValueError(f"the scalar {prefix}_scale must be 1.0 with stored scales, got {scale}")
    validator.check_tensor(name, [*axes, f"{prefix} scale groups"], FLOAT_DTYPES)
    group_count, stored_width = tensors[name].shape[-1], tensors[cache].shape[-1]
    if group_count == 0 or stored_width % group_count != 0:
        raise ValueError(
            f"{prefix}_scale.shape[-1] ({group_count} scale groups) must divide the head size of {label} "
            f"({get_unpacked_width(tensors[cache])}){' into whole bytes' if format.pack_factor > 1 else ''}"
        )


def _format_quantized_dtypes() -> str:
    return " or ".join(map(str, get_quantized_dtypes()))


def _check_mods(validator: TensorValidator, problem: Problem) -> None:
    for name in CAPTURED:
        if name in validator.tensors:
            validator.check_dtype(name, (torch.bool, *INDEX_DTYPES, *FLOAT_DTYPES, torch.float64))
    q_offset = abs(problem.settings.q_offset or 0)
    sizes = problem.batch_size, problem.num_q_heads, problem.seqlen_q, problem.seqlen_k, q_offset
    if any(size > MAX_INDEX for size in sizes):
        raise ValueError(
            f"with score_mod or mask_mod, the batch size, the heads, both lengths and q_offset must be at most "
            f"{MAX_INDEX}, got {list(sizes)}"
        )


def _check_mask(validator: TensorValidator, problem: Problem) -> None:
    validator.check_dtype("mask", (torch.bool, *FLOAT_DTYPES))
    shape = validator.tensors["mask"].shape
    # `cache_seqlens` is in device memory, so the back end compares it with the mask's length.
    seqlen_k = shape[-1] if "cache_seqlens" in validator.tensors and len(shape) > 0 else problem.seqlen_k
    full_shape = (problem.batch_size, problem.num_q_heads, problem.seqlen_q, seqlen_k)
    if len(shape) > 4 or any(n != 1 and n != size for n, size in zip(shape[::-1], full_shape[::-1], strict=False)):
        raise ValueError(
            f"{validator.get_label('mask')} must broadcast to [batch size, query heads, query length, key length] = "
            f"{list(full_shape)}, got shape {list(shape)}"
        )
