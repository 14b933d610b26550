"""Compiles every kernel that `plan` can select, so that no later call compiles.

The exceptions are a user's `score_mod` and `mask_mod`, and decode kernels for uncommon scale group sizes.
"""

from collections.abc import Iterator
from itertools import combinations, product
from typing import Any

import torch

from cann_bench.backends.cpu.formats import CODECS
from cann_bench.backends.cpu.formats.floats import FLOAT32
from cann_bench.backends.cpu.isa import select_instruction
from cann_bench.backends.cpu.isa.fma import FMA
from cann_bench.backends.cpu.kernels import append, backward, forward, mainloop
from cann_bench.backends.cpu.micro import decode, masking, matmul, packing, quantization
from cann_bench.backends.cpu.micro.captured_gradients import accumulate_captured_grads
from cann_bench.backends.cpu.micro.evaluation import ScoreVariant
from cann_bench.backends.cpu.micro.score_mod import apply_score_mod
from cann_bench.backends.cpu.prefetch_tuning import DEFAULT_CONFIG, find_fastest_config
from cann_bench.spec import scores
from cann_bench.spec.formats import FLOAT_DTYPES, FORMATS, get_quantized_dtypes
from cann_bench.spec.scores.builder import CapturedSpecialization, build_score_functions

_COMMON_GROUP_SIZES = decode.WHOLE_ROW, 32


def warmup() -> None:
    configs = [DEFAULT_CONFIG, find_fastest_config(heads_first=False), find_fastest_config(heads_first=True)]
    for kernel in _iter_kernels({config.non_temporal for config in configs}):
        _ = kernel.address


def _iter_kernels(non_temporal_flags: set[bool]) -> Iterator[Any]:
    yield from (forward.run_forward, backward.run_backward, append.run_append)
    yield from (mainloop.attend_packed, mainloop.attend_unpacked)
    floats, quantized = ([CODECS[dtype] for dtype in dtypes] for dtypes in (FLOAT_DTYPES, get_quantized_dtypes()))
    for codec in CODECS.values():
        yield packing.pack_rows(FMA, codec)
        if codec not in quantized:
            yield from (masking.scan_mask(codec), masking.gather_mask_row(codec))

    for queries in floats:
        yield from (packing.load_element(queries), quantization.load_scales(queries))
        yield from (packing.write_rows(queries), packing.write_residuals(queries))
    for dtype, cache_dtype in product(FLOAT_DTYPES, FORMATS):
        if cache_dtype == dtype or FORMATS[cache_dtype].is_quantized:
            yield from _iter_cache_kernels(dtype, cache_dtype, non_temporal_flags)

    slope_layouts = {CapturedSpecialization.from_tensor(torch.empty(x, device="meta")) for x in ((2,), (2, 2))}
    for count in range(len(scores.BUILT_IN_OPTIONS) + 1):
        for options in combinations(scores.BUILT_IN_OPTIONS, count):
            functions = scores.compose_built_in_score_mod(options)
            yield from (apply_score_mod(ScoreVariant(functions), backward) for backward in (False, True))
            for layout in slope_layouts if "alibi_slopes" in options else ():  # slopes that require a gradient
                variant = ScoreVariant(build_score_functions(functions, None, (), (), layout))
                yield from (apply_score_mod(variant, True), accumulate_captured_grads(variant))


def _iter_cache_kernels(dtype: torch.dtype, cache_dtype: torch.dtype, non_temporal_flags: set[bool]) -> Iterator[Any]:
    queries, keys, format = CODECS[dtype], CODECS[cache_dtype], FORMATS[cache_dtype]
    qk, pv = select_instruction("qk", queries, keys), select_instruction("pv", FLOAT32, keys)
    decode_qk = select_instruction("qk", queries, keys, is_decode=True)
    decode_pv = select_instruction("pv", FLOAT32, keys, is_decode=True)
    group_sizes: list[int | None] = []
    if not format.needs_stored_scales:
        group_sizes.append(None)
        yield quantization.store_row(dtype, cache_dtype)
    if format.is_quantized:
        group_sizes += _COMMON_GROUP_SIZES
        yield from (quantization.quantize_group((dtype, cache_dtype, scale_dtype)) for scale_dtype in FLOAT_DTYPES)
    yield from (matmul.matmul_transposed(pv), packing.pack_rows(decode_qk, queries))
    for instruction, codec in product((qk, pv), (queries, keys)):
        yield from (packing.pack_rows(instruction, codec), matmul.matmul(instruction))
    for group_size, non_temporal in product(group_sizes, non_temporal_flags):
        yield decode.matmul_qk_unpacked(decode_qk, queries, None, non_temporal)  # for a rope cache
        yield decode.matmul_qk_unpacked(decode_qk, keys, group_size, non_temporal)
        yield decode.matmul_pv_unpacked(decode_pv, keys, group_size, non_temporal)
