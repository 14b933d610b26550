"""A mask behaves as eager attention's, and computes no more elements than are read."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import assert_close, build_model, build_model_pair, make_inputs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from cann_bench.integrations.transformers import attention, enable

pytestmark = pytest.mark.usefixtures("no_grad")
LENGTH = 512


class AllocationRecorder(TorchDispatchMode):
    """Records the largest storage, in bytes, that any op returns."""

    max_bytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        sizes = [leaf.untyped_storage().nbytes() for leaf in tree_leaves(result) if type(leaf) is torch.Tensor]
        self.max_bytes = max([self.max_bytes, *sizes])
        return result


def make_mask_pair(length=12, create_mask=hf.masking_utils.create_sliding_window_causal_mask):
    """Return the lazy mask and eager attention's mask for the same inputs."""
    padding = make_inputs("left", length)["attention_mask"]
    configs = (hf.MistralConfig(sliding_window=5, attn_implementation=name) for name in ("cann_bench", "eager"))
    return [create_mask(config, torch.empty(3, length, 0), padding, None) for config in configs]


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: mask[:, :, -1:, :] + 0,
        lambda mask: mask[:, :, -1] == 0,
        lambda mask: mask[1, 0, 7].clone(),
        lambda mask: mask[..., 3:9][1:, :, 4:] * 2,
        lambda mask: mask.to("cpu", torch.float32).detach()[..., -2].sum(1),
    ],
)
def test_reading_a_slice_computes_only_the_slice(read):
    enabled, eager = make_mask_pair(LENGTH)
    with AllocationRecorder() as recorder:
        elements = read(enabled)
    assert torch.equal(elements, read(eager))
    assert recorder.max_bytes < LENGTH**2


def test_moving_a_mask_does_not_build_it():
    enabled, _ = make_mask_pair(LENGTH)
    with AllocationRecorder() as recorder:
        moved = enabled.to("meta")
    assert moved.is_meta and moved.pattern.mask.is_meta
    assert recorder.max_bytes < LENGTH**2


def test_materializing_allocates_nothing_larger_than_the_mask():
    enabled = hf.masking_utils.create_causal_mask(
        enable(build_model("llama")).config, torch.empty(1, LENGTH, 0), None, None
    )
    with AllocationRecorder() as recorder:
        enabled.sum()
    assert recorder.max_bytes == 4 * LENGTH**2


@pytest.mark.parametrize(
    "read",
    [
        lambda mask: mask[:, :, ::2],
        lambda mask: mask[:, :, 4:4],
        lambda mask: mask[:, :, [1, 5]],
        lambda mask: mask[0, 0][None, 3],
        lambda mask: mask.to(torch.float64),
        lambda mask: copy.deepcopy(mask[1:]),
        lambda mask: pickle.loads(pickle.dumps(mask)),
    ],
)
def test_other_reads_match_the_eager_mask(read):
    assert torch.equal(*map(read, make_mask_pair()))


def run_masked_attention(mask):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(len(mask), 2, mask.shape[axis], 8, generator=generator) for axis in (2, 3, 3))
    return attention.attention_forward(torch.nn.Module(), q, k, v, mask)[0]


@pytest.mark.parametrize("index", [(slice(2), ..., slice(-3, None), slice(None)), (slice(1), ..., slice(4, 11))])
def test_attention_applies_a_sliced_mask(index):
    enabled, eager = (mask[index] for mask in make_mask_pair())
    has_unmasked_key = (eager == 0).any(-1)[:, 0]
    assert_close(run_masked_attention(enabled)[has_unmasked_key], run_masked_attention(eager)[has_unmasked_key])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "write",
    [
        lambda mask: mask[..., :4].zero_(),
        lambda mask: mask[..., :4].squeeze(1).zero_(),
        lambda mask: mask.view(-1, 12)[:, :4].zero_(),
        lambda mask: mask.numpy()[..., :4].fill(0),
        lambda mask: mask.data[..., :4].zero_(),
    ],
)
def test_a_write_reaches_the_mask_and_its_slices(write, mode):
    def compute_results(mask):
        last_row = mask[:, :, -1:]
        write(mask)
        return run_masked_attention(mask), run_masked_attention(last_row), last_row + 0

    with mode():
        assert_close(*map(compute_results, make_mask_pair()))


@pytest.mark.slow
@pytest.mark.parametrize(("name", "overrides"), [("gemma4", {}), ("llama4", {"attention_chunk_size": 8192})])
def test_a_prompt_builds_no_mask(name, overrides):
    enabled, eager = build_model_pair(name, **overrides)
    inputs = {"input_ids": make_inputs(length=2 * LENGTH)["input_ids"][:1], "logits_to_keep": 1}
    with AllocationRecorder() as recorder:
        logits = enabled(**inputs).logits
    assert recorder.max_bytes < (2 * LENGTH) ** 2
    assert_close(logits, eager(**inputs).logits)


@pytest.mark.slow
def test_a_compiled_layer_builds_no_mask():
    enabled, _ = make_mask_pair()
    layer = torch.compile(attention.attention_forward, fullgraph=True, backend="aot_eager")
    arguments = torch.nn.Module(), *torch.randn(3, 3, 2, 12, 8), enabled
    assert_close(layer(*arguments)[0], attention.attention_forward(*arguments)[0])
    assert enabled.dense is None
