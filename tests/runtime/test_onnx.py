"""`torch.onnx.export` gives standard graphs, which hold at other shapes than the traced ones."""

from functools import partial

import pytest
import torch
from runtime.exporting import Calling, exported
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask

import cann_bench
from cann_bench import reference

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")

TRACED, OTHERS = (3, 5, 7), [(2, 9, 11), (1, 1, 6), (4, 6, 2), (1, 1, 1), (2, 3, 0)]  # B, S and T
QUERIES, KEYS = {0: "B", 1: "S"}, {0: "B", 1: "T"}


def make_qkv(batch, seqlen_q, seqlen_k, kv_heads=2):
    return (
        torch.randn(batch, seqlen_q, 4, 8),
        torch.randn(batch, seqlen_k, kv_heads, 8),
        torch.randn(batch, seqlen_k, kv_heads, 8),
    )


def make_masks(batch, seqlen_q, seqlen_k):
    """Return a bool mask and an additive one, both of which fully mask the last query."""
    keep_mask = torch.rand(batch, 1, seqlen_q, seqlen_k) < 0.7
    keep_mask[:, :, -1] = False
    return keep_mask, torch.randn(seqlen_q, seqlen_k).masked_fill(~keep_mask[0, 0], -torch.inf)


MASK_AXES = [{0: "B", 2: "S", 3: "T"}, {0: "S", 1: "T"}]


def assert_close(results, expected_results):
    for result, expected in zip(results, expected_results, strict=True):
        torch.testing.assert_close(result, expected.float())


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_scaled_dot_product_attention(exporter):
    def run_calls(sdpa, q, k, v, keep_mask, bias):
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return (
            sdpa(q, k, v, keep_mask, enable_gqa=True),
            sdpa(q[:, :2], k, v, bias, scale=0.9),
            sdpa(q, k, v, is_causal=True, enable_gqa=True),
            sdpa(q[:, 0], k[:, 0], v[:, 0]),
        )

    module = Calling(lambda *tensors: run_calls(cann_bench.scaled_dot_product_attention, *tensors))
    run = exported(module, (*make_qkv(*TRACED), *make_masks(*TRACED)), [QUERIES, KEYS, KEYS, *MASK_AXES], exporter)
    for shape in OTHERS[:-1]:  # TorchScript's `flatten` fails without keys
        inputs = *make_qkv(*shape), *make_masks(*shape)
        doubles = [tensor.double() if tensor.is_floating_point() else tensor for tensor in inputs]
        assert_close(run(*inputs), run_calls(functional.scaled_dot_product_attention, *doubles))


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_score_and_mask_functions(exporter):
    def run_calls(attention, q, k, v, table):
        def score_mod(score, b, h, q_idx, kv_idx):
            return score * 0.5 + table[h, kv_idx - q_idx] + b

        return attention(q, k, v, score_mod=score_mod, mask_mod=lambda b, h, q, kv: (q + kv) % 3 > 0, return_lse=True)

    def run_reference(*tensors, return_lse, **functions):
        return reference.attention(*tensors, **functions)

    table, module = torch.randn(4, 40), Calling(lambda *tensors: run_calls(cann_bench.attention, *tensors))
    run = exported(module, (*make_qkv(*TRACED), table), [QUERIES, KEYS, KEYS, {}], exporter)
    for shape in OTHERS[:-1]:
        inputs = *make_qkv(*shape), table
        assert_close(run(*inputs), run_calls(run_reference, *inputs))


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("program", marks=pytest.mark.slow)])
def test_every_option_of_attention(exporter):
    sinks, slopes = torch.tensor([0.5, -torch.inf, torch.inf, 3.0]), torch.rand(4)

    def run_calls(attention, q, k, v, keep_mask, bias, offsets):
        ropes = {"q_rope": q[..., :3], "k_rope": k[..., 3:6]}
        return (
            *attention(q, k, v[..., :5], causal=True, softcap=1.5, alibi_slopes=slopes, mask=bias, **ropes),
            *attention(q, k, v, window_size=(2, 1), q_offset=offsets, sinks=sinks, mask=keep_mask, softmax_scale=-0.4),
        )

    def make_inputs(*shape):
        return *make_qkv(*shape), *make_masks(*shape), torch.randint(-2, 4, shape[:1], dtype=torch.int32)

    def attend_with_lse(*tensors, **options):
        return cann_bench.attention(*tensors, return_lse=True, **options)

    module = Calling(lambda *tensors: run_calls(attend_with_lse, *tensors))
    run = exported(module, make_inputs(*TRACED), [QUERIES, KEYS, KEYS, *MASK_AXES, {0: "B"}], exporter)
    for shape in OTHERS:
        tensors = make_inputs(*shape)
        assert_close(run(*tensors), run_calls(reference.attention, *tensors))


def test_mha_and_mla_round_once_in_16_bits():
    def run_calls(q, k, v):
        latent = k[:, :, :1]
        return (
            cann_bench.mha(q, k, v, is_causal=True),
            cann_bench.mla(q, q[..., :4], latent, v[:, :, :1, :4], latent),
        )

    def make_inputs(*shape):
        return tuple(tensor.half() for tensor in make_qkv(*shape, kv_heads=4))

    run = exported(Calling(run_calls), make_inputs(*TRACED), [QUERIES, KEYS, KEYS], "torchscript")
    q, k, v = make_inputs(2, 9, 11)
    mha, _ = reference.attention(q, k, v, causal=True)
    mla, _ = reference.attention(q, k[:, :, :1], k[:, :, :1], q_rope=q[..., :4], k_rope=v[:, :, :1, :4])
    torch.testing.assert_close(run(q, k, v), (mha.half(), mla.half()))


def test_nan_propagates_from_a_query_but_not_from_a_masked_key():
    module = Calling(lambda q, k, v: cann_bench.attention(q, k, v, causal=True, q_offset=0))
    q, k, v = make_qkv(*TRACED)
    run = exported(module, (q, k, v), [{}] * 3, "torchscript")
    q[0, 1, 2], k[:, -1] = torch.nan, torch.nan
    torch.testing.assert_close(run(q, k, v)[0], module(q, k, v), equal_nan=True)


def test_a_block_mask_whose_last_block_is_partial():
    block_mask = create_block_mask(lambda b, h, q_idx, kv_idx: kv_idx <= q_idx, None, None, 40, 40, "cpu")
    inputs = tuple(torch.randn(3, 1, 2, 40, 8))
    module = Calling(lambda *tensors: cann_bench.flex_attention(*tensors, block_mask=block_mask))
    run = exported(module, inputs, [{}] * 3, "torchscript")
    assert_close(run(*inputs), [functional.scaled_dot_product_attention(*inputs, is_causal=True)])


DIVISIONS = {
    "//": lambda x, y: x // y,
    "floor_divide": torch.floor_divide,
    "Tensor.floor_divide": lambda x, y: x.floor_divide(y),
    "constant // x": lambda x, y: -7 // (2 * x + 1),
    "floor": lambda x, y: torch.div(x, y, rounding_mode="floor"),
    "trunc": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "%": lambda x, y: x % y,
    "remainder": torch.remainder,
    "constant % x": lambda x, y: -7 % (2 * x + 1),
    "fmod": torch.fmod,
    ">>": lambda x, y: x.long() >> 1,
    "<<": lambda x, y: x.long() << 2,
}


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_division_of_negative_values_in_a_score_function(exporter):
    """Over one key of score 0, a row's LSE is the function's result. Each sequence takes one kind of division."""

    def score_mod(score, b, h, q_idx, kv_idx):
        dividend, divisor = q_idx - 6, 3 - 6 * h
        for index, divide in enumerate(DIVISIONS.values()):
            score = torch.where(b == 2 * index, divide(dividend, divisor), score)
            score = torch.where(b == 2 * index + 1, divide(dividend * 0.75, divisor), score)
        return score

    def compute_lse(q, k):
        return cann_bench.attention(q, k, k, score_mod=score_mod, q_offset=0, return_lse=True)[1]

    inputs = torch.zeros(2 * len(DIVISIONS), 13, 2, 4), torch.zeros(2 * len(DIVISIONS), 1, 2, 4)
    (actual,) = exported(Calling(compute_lse), inputs, [{}] * 2, exporter)(*inputs)
    expected = score_mod(torch.zeros(()), *torch.meshgrid(*map(torch.arange, actual.shape), indexing="ij"), 0)
    assert [
        name for name, x, y in zip(DIVISIONS, actual.split(2), expected.split(2), strict=True) if not x.equal(y)
    ] == []


def test_a_graph_has_no_dropout_as_with_pytorchs_attention():
    inputs = tuple(torch.randn(3, 1, 2, 9, 8))
    actual, expected = (
        exported(Calling(partial(sdpa, dropout_p=0.5)), inputs, [{}] * 3, "torchscript")(*inputs)
        for sdpa in (cann_bench.scaled_dot_product_attention, functional.scaled_dot_product_attention)
    )
    assert_close(actual, expected)


UNSUPPORTED_CALLS = {
    "paged_attention": lambda q, k, v: cann_bench.paged_attention(q, k, v, 4),
    "varlen_attention": lambda q, k, v: cann_bench.varlen_attention(q[0], k[0], v[0], *torch.tensor([[0, 5], [0, 7]])),
    "append_kv": lambda q, k, v: cann_bench.append_kv(k, v, k[:, :1] + 1, v[:, :1] + 1, 0) or k + v,
}


@pytest.mark.parametrize(
    ("feature", "exporter"), [*((name, "torchscript") for name in UNSUPPORTED_CALLS), ("paged_attention", "dynamo")]
)
def test_calls_without_a_standard_graph_are_rejected(feature, exporter):
    with pytest.raises((NotImplementedError, torch.onnx.OnnxExporterError), match=f"{feature} cannot be exported"):
        exported(Calling(UNSUPPORTED_CALLS[feature]), make_qkv(*TRACED), [{}] * 3, exporter)


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
def test_a_score_function_keeps_its_dtypes(exporter):
    """Over one key of score 0, a row's LSE is the function's result. Each head takes one dtype."""

    def compute_results(time):
        count = (time - 1.7e9).int()
        return [
            (time - (1.7e9 + 3)).float(),
            (time <= 1.7e9 + 3).float(),
            (count * 1103515245 // 2**16).float(),
            (~(count * 100).byte()).float(),
            (count.half() * 0.1 + 7).float(),
            (count.bfloat16() * 0.1 + 7).float(),
        ]

    def compute_lse(q, k, times):
        def score_mod(score, b, h, q_idx, kv_idx):
            for head, result in enumerate(compute_results(times[q_idx])):
                score = torch.where(h == head, result, score)
            return score

        return cann_bench.attention(q, k, k, score_mod=score_mod, q_offset=0, return_lse=True)[1]

    inputs = torch.zeros(1, 8, 6, 4), torch.zeros(1, 1, 6, 4), 1.7e9 + torch.arange(8, dtype=torch.float64)
    (actual,) = exported(Calling(compute_lse), inputs, [{}] * 3, exporter)(*inputs)
    assert torch.equal(actual[0], torch.stack(torch.vmap(compute_results)(inputs[2])))
