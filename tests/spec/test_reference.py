"""The reference is the oracle of every other test, so it is checked against scalar loops and against PyTorch."""

import math
from types import SimpleNamespace

import pytest
import torch
from conformance.cases import F32, OPTIONS, Case, add_required_options, parametrize_by_id

from cann_bench import reference

HOST = SimpleNamespace(device="cpu")
SMALL = Case(4, 30, dtype=F32, num_heads=4, num_kv_heads=2, head_dim=3, head_dim_v=2, rope_dim=2)


def read_token(call, name, b, j, head):
    """Return token `j` of sequence `b` in k, v or k_rope, for any layout."""
    if "k_cache" not in call:
        index = (call["cu_seqlens_k"][b] + j,) if "cu_seqlens_k" in call else (b, j)
        return call[name][index][head].tolist()
    cache = call[name if name == "k_rope" else f"{name}_cache"]
    page, slot = divmod(j, cache.shape[1])
    row = cache[call["block_table"][b, page] if "block_table" in call else b, slot, head].double()
    scale = torch.as_tensor(call.get(f"{name}_scale", call.get("k_scale", 1.0)), dtype=torch.float64)
    return (row * scale.expand(cache.shape[2])[head] if cache.element_size() == 1 else row).tolist()


def compute_row(call, sizes, b, i, n):
    """Return one row's output and LSE, applying the options in the order of the table in docs/api.md."""
    B, N, S, T = sizes
    row = (call["cu_seqlens_q"][b] + i,) if "cu_seqlens_q" in call else (b, i)
    q, head = call["q"][row][n].tolist() + call["q_rope"][row][n].tolist(), n // (N // SMALL.num_kv_heads)
    p = i + int(torch.as_tensor(call.get("q_offset", T - S)).expand(B)[b])
    left, right = call.get("window_size", (-1, -1))
    row_sum, acc_o = math.exp(call["sinks"][n]) if "sinks" in call else 0.0, [0.0] * SMALL.head_dim_v
    for j in call["indices"][row].tolist() if "indices" in call else range(T):
        if j == -1 or (call.get("causal") and j > p) or 0 <= left < p - j or 0 <= right < j - p:
            continue
        k = read_token(call, "k", b, j, head) + read_token(call, "k_rope", b, j, head)
        score = sum(x * y for x, y in zip(q, k, strict=True)) * call.get("softmax_scale", len(q) ** -0.5)
        if "softcap" in call:
            score = call["softcap"] * math.tanh(score / call["softcap"])
        if "alibi_slopes" in call:
            score -= float(call["alibi_slopes"].expand(B, N)[b, n]) * abs(p - j)
        if "mask" in call:
            bias = call["mask"].expand(B, N, S, SMALL.kv_len)[b, n, i, j].item()
            score += -math.inf if bias is False else 0.0 if bias is True else bias
        row_sum += math.exp(score)
        acc_o = [s + math.exp(score) * x for s, x in zip(acc_o, read_token(call, "v", b, j, head), strict=True)]
    return [*(s / (row_sum or 1) for s in acc_o), math.log(row_sum) if row_sum else -math.inf]


COMBINED_OPTIONS = ["offset_per_batch", "scale", "softcap", "alibi_per_batch", "window", "sinks"]


@parametrize_by_id(
    "case",
    {name: SMALL._replace(options=add_required_options(name)) for name in OPTIONS if name != "dropout"}
    | {
        "together": SMALL._replace(options=[*COMBINED_OPTIONS, "mask_additive"]),
        "packed": SMALL._replace(q_len=(3, 0, 5), kv_len=(9, 4, 2), options=["causal", "alibi"]),
        "contiguous": SMALL._replace(kv_len=(30, 0, 7), page_size=0, options=["mask_bool", "causal"]),
        "paged_fp8": SMALL._replace(q_len=(3, 5), kv_len=(9, 20), page_size=4, is_fp8=True, options=COMBINED_OPTIONS),
        "top_k": SMALL._replace(kv_len=(5, 30), page_size=4, top_k=8, options=["alibi", "softcap"]),
    },
)
def test_agrees_with_scalar_loops(case):
    torch.manual_seed(0)
    call = case.make_call(HOST, **({"v_scale": torch.tensor([0.5, 3.0])} if case.is_fp8 else {}))
    q_lens, kv_lens = case.get_lengths()
    rows = [
        compute_row(call, (len(q_lens), case.num_heads, q_len, kv_lens[b]), b, i, n)
        for b, q_len in enumerate(q_lens)
        for i in range(q_len)
        for n in range(case.num_heads)
    ]
    out, lse = call.run_reference()
    actual = torch.cat([out, lse.mT[..., None]], -1).flatten(0, -2)
    torch.testing.assert_close(actual, torch.tensor(rows, dtype=torch.float64), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("causal", [False, True])
def test_agrees_with_pytorch(causal):
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, 9, heads, 8, dtype=torch.float64) for heads in (6, 2, 2))
    expected = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal, enable_gqa=True
    )
    torch.testing.assert_close(reference.attention(q, k, v, causal=causal)[0], expected.transpose(1, 2))


def test_its_gradients_agree_with_finite_differences():
    torch.manual_seed(0)
    case = Case(3, 2, ["causal", "softcap", "mask_per_head", "sinks", "dropout"], batch_size=1, head_dim=2, rope_dim=1)
    call, leaves = case.make_call(HOST).make_leaves(torch.float64)
    assert torch.autograd.gradcheck(
        lambda *inputs: call.replace(**dict(zip(leaves, inputs, strict=True))).run_reference(), list(leaves.values())
    )
