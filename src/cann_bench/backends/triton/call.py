"""An attention call on a device, and the kernel arguments that every family derives from it. No values are read."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from triton import cdiv

from cann_bench.backends.triton.configs import AttentionConfig, ForwardConfig, KernelConfig
from cann_bench.backends.triton.formats import get_encoding
from cann_bench.backends.triton.head_dim import MIN_DOT_SIZE, HeadDimSplit, get_scale_groups, split_head_dim
from cann_bench.backends.triton.kernel import Kernel, TensorSpecialization
from cann_bench.backends.triton.layout import (
    CallLayout,
    PointerAlignment,
    count_scale_groups,
    get_layout,
    get_page_geometry,
)
from cann_bench.backends.triton.score_mod_ir import ScoreModIR, build_score_mod_ir
from cann_bench.backends.triton.sizes import AttentionSizes, Int64
from cann_bench.backends.triton.targets import Target
from cann_bench.backends.triton.views import NUM_STATISTICS
from cann_bench.spec import dropout
from cann_bench.spec.formats import FORMATS, get_unpacked_width
from cann_bench.spec.problem import Problem
from cann_bench.spec.scores.expressions import FLOAT
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.window import UNBOUNDED

MAX_HEAD_DIM, MAX_HEAD_DIM_V = 512 + 128, 512
MAX_COUNT = 2**31 - 2**16  # kernels count tokens, rows and programs in 32 bits, and go a few blocks past the end


class DeviceCall(NamedTuple):
    problem: Problem
    tensors: Tensors
    layout: CallLayout
    v_is_k: bool
    target: Target

    @property
    def dtype(self) -> torch.dtype:
        return self.tensors["q"].dtype

    @property
    def device(self) -> torch.device:
        return self.tensors["q"].device

    @property
    def max_head_dim(self) -> int:
        return max(self.problem.head_dim + self.problem.rope_dim, self.problem.head_dim_v)

    @property
    def kv_bytes_per_token(self) -> int:
        """The bytes of one key and its value, in one KV head."""
        problem, (k_bits, v_bits) = self.problem, (FORMATS[self.tensors[name].dtype].bits for name in "kv")
        return ((problem.head_dim + problem.rope_dim) * k_bits + problem.head_dim_v * v_bits) // 8

    @property
    def uses_float32_matmul(self) -> bool:
        """Whether a matmul has float32 operands, as it does if scale groups are too narrow to be chunks."""
        return self.dtype == torch.float32 or min(map(self._get_group_chunk_width, "kv")) < MIN_DOT_SIZE

    @property
    def num_p_terms(self) -> int:
        precise = self.problem.settings.precise
        if self.dtype == torch.float32:
            return 1
        if "v_stored_scales" not in self.tensors:
            return 2 if precise else 1
        # P times V's scales is bfloat16, for its range. One term is too few, since even a row's largest element is then
        # rounded, by the same amount in every head in which that key dominates.
        return 3 if precise and self.dtype == torch.float16 else 2

    def estimate_seqlens(self) -> tuple[int, int]:
        """Return estimates of how many queries share a sequence's keys, and of how many keys they attend to."""
        problem, settings, batch_size = self.problem, self.problem.settings, max(self.problem.batch_size, 1)
        if "indices" in self.tensors:
            return 1, self.tensors["indices"].shape[-1]
        seqlen_q, seqlen_k = problem.seqlen_q, problem.seqlen_k
        if problem.is_varlen:
            seqlen_q = min(max(settings.max_seqlen_q or 0, cdiv(seqlen_q, batch_size)), seqlen_q)
        if "cu_seqlens_k" in self.tensors:
            seqlen_k = min(max(settings.max_seqlen_k or 0, cdiv(seqlen_k, batch_size)), seqlen_k)
        return seqlen_q, min(seqlen_k, sum(settings.window) + seqlen_q)

    def build_score_mod_ir(self, with_score_grad: bool = False, with_captured_grads: bool = False) -> ScoreModIR:
        functions = self.problem.get_score_functions(self.tensors)
        ir = build_score_mod_ir(functions, bool(self.problem.graph), with_score_grad, with_captured_grads)
        if self.target.vendor == "npu" and ir.uses_float64:
            raise NotImplementedError(
                "score_mod or mask_mod computes in float64, which Ascend does not have: use int64 or float32"
            )
        # Top-k keys form no range. Ascend's compiler can take minutes over block classification, if it finishes.
        classifies_blocks = "indices" not in self.tensors and self.target.vendor != "npu"
        return ir if classifies_blocks else replace(ir, mask_bounds=None)

    def split_head_dims(self, max_chunk_width: int) -> tuple[HeadDimSplit, HeadDimSplit]:
        """Return the chunks of K and of V, which align with scale groups if those are wide enough."""
        head_dim, head_dim_v = self.problem.head_dim, self.problem.head_dim_v
        k_width, v_width = (
            max_chunk_width if width < MIN_DOT_SIZE else min(width, max_chunk_width)
            for width in map(self._get_group_chunk_width, "kv")
        )
        if self.v_is_k:
            width = min(k_width, v_width)
            return split_head_dim(head_dim, width, head_dim_v), split_head_dim(head_dim_v, width)
        return split_head_dim(head_dim, k_width), split_head_dim(head_dim_v, v_width)

    def make_config(
        self, block_m: int, block_n: int, max_chunk_width: int, ir: ScoreModIR, row_axis: int = 0
    ) -> AttentionConfig:
        problem, tensors, mask_strides = self.problem, self.tensors, self.layout.strides.get("mask")
        splits = dict(zip("kv", self.split_head_dims(max_chunk_width), strict=True))
        k_scale_groups, v_scale_groups = (
            get_scale_groups(split, count_scale_groups(tensors, name)) if f"{name}_stored_scales" in tensors else None
            for name, split in splits.items()
        )
        return AttentionConfig(
            is_persistent=self.target.prefers_persistent_grid,
            use_int64_offsets=self.layout.needs_int64_offsets,
            head_dim=splits["k"],
            head_dim_v=splits["v"],
            rope_dim=split_head_dim(problem.rope_dim, max_chunk_width) if "q_rope" in tensors else None,
            k_scale_groups=k_scale_groups,
            v_scale_groups=v_scale_groups,
            page_size=get_page_geometry(tensors, "k")[0],
            block_m=block_m,
            block_n=block_n,
            row_axis=row_axis,
            q_heads_per_kv_head=problem.q_heads_per_kv_head,
            rows_per_token=cdiv(problem.q_heads_per_kv_head, block_m) * block_m
            if "indices" in tensors
            else problem.q_heads_per_kv_head,
            v_is_k=self.v_is_k,
            has_left_window=problem.settings.window.left < UNBOUNDED,
            has_q_offset=problem.settings.q_offset is not None,
            has_mask=mask_strides is not None or ir.mask is not None,
            mask_is_additive=mask_strides is not None and tensors["mask"].is_floating_point(),
            mask_varies_by_row=mask_strides is not None and (mask_strides.token, mask_strides.head) != (0, 0),
            defer_softmax_scale=False,
            score_mod_ir=ir,
        )

    def make_forward_config(self, block_m: int, block_n: int, max_chunk_width: int) -> ForwardConfig:
        config = self.make_config(block_m, block_n, max_chunk_width, self.build_score_mod_ir())
        has_plain_scores = config.score_mod_ir.score is None and not config.mask_is_additive
        return ForwardConfig(
            **vars(replace(config, defer_softmax_scale=has_plain_scores and 1e-30 < self.problem.softmax_scale < 1e30)),
            num_p_terms=self.num_p_terms,
            num_row_sums=2 if "out_residual" in self.tensors and self.num_p_terms == 1 else 1,
            max_offset=15 if self.dtype == torch.float16 and config.v_scale_groups is None else 0,
        )

    def make_kernel(
        self, function: Any, sizes_type: type, config: KernelConfig, num_warps: int, num_stages: int | None
    ) -> Kernel:
        specializations = tuple(sorted(self.layout.specializations.items()))
        return Kernel(function, specializations, sizes_type, config, num_warps, num_stages, self.target)

    def make_sizes(self) -> AttentionSizes:
        problem, settings, tensors = self.problem, self.problem.settings, self.tensors
        mask_seqlen = tensors["mask"].shape[-1] if "mask" in tensors and tensors["mask"].ndim else 1
        mask_seqlen = problem.seqlen_k if mask_seqlen == 1 else min(mask_seqlen, MAX_COUNT)
        values, scalars = problem.get_aux_scalars(tensors), self.build_score_mod_ir().aux_scalars
        return AttentionSizes(
            batch_size=problem.batch_size,
            seqlen_q=problem.seqlen_q,
            seqlen_k=min(problem.seqlen_k, mask_seqlen),  # a cached sequence that is longer than the mask is invalid
            num_kv_heads=problem.num_kv_heads,
            num_pages=get_page_geometry(tensors, "k")[1],
            topk=tensors["indices"].shape[-1] if "indices" in tensors else 0,
            mask_seqlen=mask_seqlen,
            window=settings.window,
            q_offset=Int64(settings.q_offset or 0),
            softmax_scale=float(problem.softmax_scale),
            aux_scalars=tuple((float if bits == FLOAT else int)(values[name]) for name, bits in scalars) or None,
            k_scale=settings.k_scale,
            v_scale=settings.v_scale,
            dropout_threshold=dropout.get_threshold(settings.dropout_p) - 2**31,
            dropout_scale=dropout.get_scale(settings.dropout_p),
        )

    def _get_group_chunk_width(self, name: str) -> int:
        """Return the widest chunk that divides each scale group of `name`. A single group may be split anywhere."""
        count = count_scale_groups(self.tensors, name)
        group_size = get_unpacked_width(self.tensors[name]) // count
        return group_size & -group_size if count > 1 else MAX_HEAD_DIM


def make_call(problem: Problem, tensors: Tensors, alignment: PointerAlignment, target: Target) -> DeviceCall:
    layout = get_layout(tensors, alignment, target, problem.settings.heads_first)
    if "grad_out" not in tensors:
        encoding, const_strides = get_encoding(torch.float32, target), (None, None, get_workspace_row_size(problem), 1)
        layout.specializations["out_partial"] = TensorSpecialization(encoding, True, const_strides)
    return DeviceCall(problem, tensors, layout, alignment.v_is_k, target)


def get_workspace_row_size(problem: Problem) -> int:
    """Return the float32 elements in a row of `out_partial`: the accumulator, then `row_max` and the row sums."""
    return (cdiv(problem.head_dim_v, NUM_STATISTICS) + 1) * NUM_STATISTICS


def check_head_dims(problem: Problem) -> None:
    if problem.head_dim + problem.rope_dim > MAX_HEAD_DIM:
        rope = f" + {problem.rope_dim}" if problem.rope_dim else ""
        raise ValueError(
            f"the head size of q and k, with any rope part, must be at most {MAX_HEAD_DIM} on the Triton back end, "
            f"got {problem.head_dim}{rope}"
        )
    if problem.head_dim_v > MAX_HEAD_DIM_V:
        raise ValueError(
            f"the head size of v must be at most {MAX_HEAD_DIM_V} on the Triton back end, got {problem.head_dim_v}"
        )
