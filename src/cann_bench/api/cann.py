"""`mha` and `mla`, as the CANN specification defines them."""

from torch import Tensor

from cann_bench.runtime.calls import run_attention
from cann_bench.runtime.registration import define_op
from cann_bench.spec.arguments import check_bool, check_float, check_int
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import Tensors
from cann_bench.spec.validation import build_problem, format_layout_hint
from cann_bench.spec.window import CAUSAL, FULL_WINDOW

_MHA_LABELS = {"q": "query", "k": "key", "v": "value"}
_MLA_LABELS = {"q": "q_nope", "k": "k_nope"}


def mha(query: Tensor, key: Tensor, value: Tensor, scaleValue: float = -1.0, is_causal: bool = False) -> Tensor:
    """Multi-head attention, `softmax(query keyᵀ · scale) value`.

    Args:
        query: `[B,S,N,D]`, in float16, bfloat16 or float32.
        key: `[B,T,N,D]`.
        value: `[B,T,N,D]`.
        scaleValue: The softmax scale; zero or less means `1/sqrt(D)`.
        is_causal: Query i attends to key j only if `j <= i + T - S`. Requires `S <= T`.

    Returns:
        `[B,S,N,D]`, contiguous.
    """
    return run_attention(_build_mha_problem, {"q": query, "k": key, "v": value}, scaleValue, is_causal)[0]


def mla(
    q_nope: Tensor,
    q_rope: Tensor,
    k_nope: Tensor,
    k_rope: Tensor,
    v: Tensor,
    numKVHeads: int = 1,
    scaleValue: float = -1.0,
    inputLayout: str = "BSND",
    is_causal: bool = False,
) -> Tensor:
    """Multi-head latent attention: each query and key is its nope part followed by its rope part.

    Args:
        q_nope: `[B,S,N,D]`, in float16, bfloat16 or float32.
        q_rope: `[B,S,N,R]`.
        k_nope: `[B,T,H,D]`.
        k_rope: `[B,T,H,R]`.
        v: `[B,T,H,D]`; often `k_nope` itself.
        numKVHeads: H, which divides N. Query head n uses KV head `n // (N // H)`.
        scaleValue: The softmax scale; zero or less means `1/sqrt(D + R)`.
        inputLayout: "BSND", or "BNSD" if every tensor has its middle axes swapped.
        is_causal: Query i attends to key j only if `j <= i + T - S`. Requires `S <= T`.

    Returns:
        `[B,S,N,D]` in the inputs' layout, contiguous.
    """
    tensors = {"q": q_nope, "k": k_nope, "v": v, "q_rope": q_rope, "k_rope": k_rope}
    return run_attention(_build_mla_problem, tensors, numKVHeads, scaleValue, inputLayout, is_causal)[0]


def _build_cann_problem(
    tensors: Tensors, labels: dict[str, str], scale: float, causal: bool, heads_first: bool
) -> Problem:
    scale = check_float("scaleValue", scale)
    settings = Settings(
        softmax_scale=scale if scale > 0 else None,
        window=CAUSAL if check_bool("is_causal", causal) else FULL_WINDOW,
        precise=True,
        heads_first=heads_first,
    )
    problem = build_problem(tensors, settings, labels)
    if problem.head_dim_v != problem.head_dim:
        raise ValueError(
            f"{labels.get('v', 'v')} has head size {problem.head_dim_v}, "
            f"but must match {labels['k']}, which has head size {problem.head_dim}"
        )
    if causal and problem.seqlen_q > problem.seqlen_k:
        raise ValueError(
            f"is_causal needs a query length of at most the key length, "
            f"got {problem.seqlen_q} in {labels['q']} and {problem.seqlen_k} in {labels['k']}"
        )
    return problem


def _build_mha_problem(tensors: Tensors, scale: float, causal: bool) -> Problem:
    problem = _build_cann_problem(tensors, _MHA_LABELS, scale, causal, heads_first=False)
    if problem.num_kv_heads != problem.num_q_heads:
        raise ValueError(
            f"key and value have {problem.num_kv_heads} heads, but must match query, which has {problem.num_q_heads}; "
            f"attention() supports GQA{format_layout_hint(tensors, heads_first=False)}"
        )
    return problem


def _build_mla_problem(tensors: Tensors, num_kv_heads: int, scale: float, layout: str, causal: bool) -> Problem:
    if layout not in ("BSND", "BNSD"):
        raise ValueError(f"inputLayout must be 'BSND' or 'BNSD', got {layout!r}")
    num_kv_heads = check_int("numKVHeads", num_kv_heads, 1)
    problem = _build_cann_problem(tensors, _MLA_LABELS, scale, causal, heads_first=layout == "BNSD")
    if problem.num_kv_heads != num_kv_heads:
        raise ValueError(
            f"numKVHeads is {num_kv_heads}, but must match k_nope, which has {problem.num_kv_heads}"
            + format_layout_hint(tensors, layout == "BNSD")
        )
    return problem


define_op(
    "mha(Tensor query, Tensor key, Tensor value, float scaleValue=-1.0, bool is_causal=False) -> Tensor",
    CompositeImplicitAutograd=mha,
)
define_op(
    "mla(Tensor q_nope, Tensor q_rope, Tensor k_nope, Tensor k_rope, Tensor v, int numKVHeads=1, "
    "float scaleValue=-1.0, str inputLayout='BSND', bool is_causal=False) -> Tensor",
    CompositeImplicitAutograd=mla,
)
