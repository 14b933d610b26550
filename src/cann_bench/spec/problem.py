"""What a back end receives about a call: its validated sizes and settings, without its tensors."""

import math
import struct
from typing import Any, NamedTuple

import torch

from cann_bench.spec import exact_sums, scores
from cann_bench.spec.scores.builder import (
    CapturedSpecialization,
    ScoreFunctions,
    build_score_functions,
    iter_layout_scalars,
)
from cann_bench.spec.scores.expressions import BATCH_IDX, HEAD_IDX, KV_IDX, Q_IDX
from cann_bench.spec.tensors import CAPTURED, SCORE_MOD_INPUTS, Tensors, is_transposed
from cann_bench.spec.window import FULL_WINDOW, Window


class Settings(NamedTuple):
    """The non-tensor arguments. Where one may also be a tensor, the tensor overrides it."""

    softmax_scale: float | None = None
    softcap: float = 0.0
    window: Window = FULL_WINDOW
    q_offset: int | None = None
    k_scale: float = 1.0
    v_scale: float = 1.0
    dropout_p: float = 0.0
    precise: bool = False
    out_dtype: torch.dtype | None = None
    return_lse: bool = False
    heads_first: bool = False  # [B,N,S,D] instead of [B,S,N,D], for the output too
    transposed: bool = False  # the output and gradients of a heads-first call are in memory order [B,S,N,D]
    max_seqlen_q: int | None = None  # hints for planning; results must be correct even if they are wrong
    max_seqlen_k: int | None = None
    functions: str = ""  # the `Recording.text` of score_mod and mask_mod, which reads the next two and `CAPTURED`
    integers: tuple[int, ...] = ()
    floats: tuple[float, ...] = ()
    captured_grad_slots: tuple[int, ...] = ()  # in a backward pass, the `CAPTURED` tensors that get gradients
    alibi_requires_grad: bool = False  # in a backward pass, whether `alibi_slopes` gets a gradient

    @property
    def score_mod_grad_inputs(self) -> list[str]:
        """Return the names of the `SCORE_MOD_INPUTS` tensors that get gradients."""
        return ["alibi_slopes"] * self.alibi_requires_grad + [CAPTURED[slot] for slot in self.captured_grad_slots]


class Problem(NamedTuple):
    """One attention call. Dense, varlen and paged calls differ only in how a token's address is computed."""

    batch_size: int
    seqlen_q: int  # per sequence, or the total if varlen
    seqlen_k: int  # likewise; for a KV cache, each sequence's capacity
    num_q_heads: int
    num_kv_heads: int
    head_dim: int
    rope_dim: int
    head_dim_v: int
    is_varlen: bool  # whether the queries are packed, with `cu_seqlens_q`
    out_dtype: torch.dtype
    settings: Settings
    graph: scores.Expression | None = None  # the traced `settings.functions`, which planning fills in

    @property
    def q_heads_per_kv_head(self) -> int:
        return self.num_q_heads // max(self.num_kv_heads, 1)

    @property
    def softmax_scale(self) -> float:
        scale = self.settings.softmax_scale
        return max(self.head_dim + self.rope_dim, 1) ** -0.5 if scale is None else scale

    def match_layout(self, q: torch.Tensor) -> "Problem":
        """Return this heads-first problem with its output in the memory order of `q`, which saves a model a copy."""
        return self._replace(settings=self.settings._replace(transposed=is_transposed(q)))

    def get_built_in_score_mod(self, tensors: Tensors) -> ScoreFunctions:
        """Return the composition of the enabled built-in options: tensors that are present and nonzero scalars."""
        options = [name for name in scores.BUILT_IN_OPTIONS if name in tensors or getattr(self.settings, name, False)]
        return scores.compose_built_in_score_mod(options)

    def get_score_functions(self, tensors: Tensors) -> ScoreFunctions:
        specialize, settings = CapturedSpecialization.from_tensor, self.settings
        captured = tuple(specialize(tensors[name]) for name in CAPTURED if name in tensors)
        alibi = specialize(tensors["alibi_slopes"]) if settings.alibi_requires_grad else None
        built_in = self.get_built_in_score_mod(tensors)
        return build_score_functions(built_in, self.graph, captured, settings.captured_grad_slots, alibi)

    def count_gradient_terms(self, tensors: Tensors, name: str) -> int:
        """Return an upper bound on the number of terms in the gradient of any one element of `tensors[name]`."""
        extents = {BATCH_IDX: self.batch_size, HEAD_IDX: self.num_q_heads, Q_IDX: self.seqlen_q, KV_IDX: self.seqlen_k}
        # An element fixes each coordinate that is one of its indices. But a negative query position wraps around to
        # the index of another query, and `indices` may repeat a key.
        first_position = self.seqlen_k - self.seqlen_q if self.settings.q_offset is None else self.settings.q_offset
        may_wrap = self.is_varlen or "q_offsets" in tensors or first_position < 0
        fixed_extents = {BATCH_IDX: 1, HEAD_IDX: 1, Q_IDX: 2 if may_wrap else 1, KV_IDX: 1}
        if "indices" in tensors:
            extents[KV_IDX] = fixed_extents[KV_IDX] = tensors["indices"].shape[-1]
        return sum(
            math.prod((fixed_extents if coordinate in term.indices else extents)[coordinate] for coordinate in extents)
            for term in self.get_score_functions(tensors).captured_grads
            if term.tensor == name
        )

    def get_aux_scalars(self, tensors: Tensors) -> dict[str, Any]:
        """Return every run-time scalar that a score expression can read, by name."""
        scalars = self.settings._asdict()
        for kind, values in ("integer", self.settings.integers), ("float", self.settings.floats):
            scalars |= {f"{kind}{index}": value for index, value in enumerate(values)}
        for index, value in enumerate(self.settings.floats):
            scalars[f"float{index}_bits"] = int.from_bytes(struct.pack("<d", value), "little", signed=True)
        for name in tensors.keys() & SCORE_MOD_INPUTS:
            scalars.update(iter_layout_scalars(name, tensors[name]))
            if (limbs := tensors.get(f"limbs_{name}")) is not None:
                scalars |= {f"{name}_limb_bits": exact_sums.get_limb_bits(limbs), f"{name}_numel": limbs.shape[1]}
        return scalars

    @property
    def out_shape(self) -> tuple[int, ...]:
        if self.is_varlen:
            return self.seqlen_q, self.num_q_heads, self.head_dim_v
        if self.settings.heads_first:
            return self.batch_size, self.num_q_heads, self.seqlen_q, self.head_dim_v
        return self.batch_size, self.seqlen_q, self.num_q_heads, self.head_dim_v

    @property
    def lse_shape(self) -> tuple[int, ...]:
        shape = self.batch_size, self.num_q_heads, self.seqlen_q
        return shape[1:] if self.is_varlen else shape


class AppendProblem(NamedTuple):
    """One write to a KV cache. The scales apply only to a quantized cache."""

    batch_size: int
    seqlen_new: int  # new tokens per sequence, or the total if varlen
    capacity: int  # the maximum tokens per sequence
    num_kv_heads: int
    k_scale: float
    v_scale: float
