"""Implements flash-attn's dense and varlen functions, each with separate, kvpacked and qkvpacked inputs."""

from torch import Tensor

from cann_bench.api.general import Result, attention, paged_attention, varlen_attention
from cann_bench.integrations.flash_attn import conventions
from cann_bench.integrations.flash_attn.conventions import convert_options
from cann_bench.integrations.flash_attn.validation import INDEX_DTYPES, call_with_names, check_tensor

# These map the argument names in our error messages to the expressions that a flash-attn caller would recognize.
_KV_NAMES = {"k": "kv[:, :, 0]", "v": "kv[:, :, 1]"}
_QKV_NAMES = {"q": "qkv[:, :, 0]", "k": "qkv[:, :, 1]", "v": "qkv[:, :, 2]"}
_VARLEN_KV_NAMES = {"k": "kv[:, 0]", "v": "kv[:, 1]"}
_VARLEN_QKV_NAMES = {"q": "qkv[:, 0]", "k": "qkv[:, 1]", "v": "qkv[:, 2]"}
_VARLEN_QKV_NAMES |= {f"{name}_{side}": name for name in ("cu_seqlens", "max_seqlen") for side in "qk"}
_PAGED_NAMES = {"k_cache": "k", "v_cache": "v", "cache_seqlens": "cu_seqlens_k.diff()"}


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Compute attention over a batch of sequences of equal length. Query i has position `p = i + T - S`.

    Args:
        q: `[B,S,N,D]`.
        k: `[B,T,H,D]`, where H divides N.
        v: The same shape as `k`.
        dropout_p: The probability of dropping each attention weight.
        softmax_scale: Multiplies the scores. None is `1/sqrt(D)`.
        causal: Mask key j unless `j <= p`.
        window_size: `(left, right)`: mask key j unless `p - left <= j <= p + right`. -1 is unbounded.
        softcap: If positive, a score becomes `softcap * tanh(score / softcap)`.
        alibi_slopes: `[N]` or `[B,N]`: adds `-slope * abs(p - j)` to the score of key j.
        deterministic: Ignored: results are always deterministic.
        return_attn_probs: Return `(out, lse, an empty tensor)`, with a float32 `[B,N,S]` LSE. Needs `dropout_p=0`.
    """
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    result = attention(q, k, v, **options)
    if not return_attn_probs:
        return result
    out, lse = result
    if (slopes := conventions.get_causal_alibi_slopes(options, k.shape[1])) is not None:
        lse = conventions.add_causal_alibi(lse, slopes, k.shape[1])
    return out, conventions.mark_masked_rows(lse), out.new_empty(0)  # flash-attn has no attn_probs without dropout


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Compute `flash_attn_func` with the keys and values stacked as `[B,T,2,H,D]`."""
    check_tensor("kv", kv, ("batch size", "key length", 2, "KV heads", "head size"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call_with_names(_KV_NAMES, flash_attn_func, q, *kv.unbind(2), *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Compute `flash_attn_func` with the queries, keys and values stacked as `[B,S,3,N,D]`."""
    check_tensor("qkv", qkv, ("batch size", "length", 3, "heads", "head size"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    return call_with_names(_QKV_NAMES, flash_attn_func, *qkv.unbind(2), *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Result:
    """Compute `flash_attn_func` over concatenated sequences of any lengths. The LSE is `[N,query tokens]`.

    Args:
        q: `[query tokens,N,D]`.
        k: `[key tokens,H,D]`, or `[pages,page size,H,D]` with a `block_table`.
        v: The same shape as `k`.
        cu_seqlens_q: `[B+1]`, the cumulative query lengths, starting at 0.
        cu_seqlens_k: `[B+1]`, the cumulative key lengths, starting at 0.
        max_seqlen_q: The maximum query length.
        max_seqlen_k: The maximum key length.
        block_table: `[B,max pages]`: each sequence's pages, in order. There is then no backward pass.
    """
    options = convert_options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, return_attn_probs)
    if block_table is None:
        result = varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options)
    else:
        check_tensor("cu_seqlens_q", cu_seqlens_q, ("batch size + 1",))
        check_tensor("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape, INDEX_DTYPES)
        args = q, k, v, cu_seqlens_k.diff(), block_table
        result = call_with_names(_PAGED_NAMES, paged_attention, *args, cu_seqlens_q=cu_seqlens_q, **options)
    if not return_attn_probs:
        return result
    out, lse = result
    max_seqlen_k = cu_seqlens_k.diff().max() if max_seqlen_k is None else max_seqlen_k
    if (slopes := conventions.get_causal_alibi_slopes(options, max_seqlen_k)) is not None:
        lse = conventions.add_varlen_causal_alibi(lse, slopes, cu_seqlens_q, cu_seqlens_k)
    return out, conventions.mark_masked_rows(lse), out.new_empty(0)  # flash-attn has no attn_probs without dropout


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Compute `flash_attn_varlen_func` with the keys and values stacked as `[key tokens,2,H,D]`."""
    check_tensor("kv", kv, ("key tokens", 2, "KV heads", "head size"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    seqlens = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return call_with_names(_VARLEN_KV_NAMES, flash_attn_varlen_func, q, *kv.unbind(1), *seqlens, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Result:
    """Compute `flash_attn_varlen_func` with the queries, keys and values stacked as `[tokens,3,N,D]`."""
    check_tensor("qkv", qkv, ("tokens", 3, "heads", "head size"))
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    seqlens = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return call_with_names(_VARLEN_QKV_NAMES, flash_attn_varlen_func, *qkv.unbind(1), *seqlens, *options)
