"""An enabled model exports to ONNX, and the graph gives eager attention's logits at other shapes."""

import pytest
import transformers as hf
from integrations.transformers.small_models import assert_close, build_model_pair, make_inputs
from runtime.exporting import Calling, exported

pytestmark = [
    pytest.mark.usefixtures("no_grad"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "error:kv_b_proj"),
]

TOKEN_AXES = {0: "batch", 1: "tokens"}


@pytest.mark.parametrize(
    ("name", "exporter"),
    [
        *((name, "torchscript") for name in ("gemma2", "gemma4", "deepseek_v3", "doge", "modernbert")),
        pytest.param("gpt_oss", "dynamo", marks=pytest.mark.slow),  # a window and sinks
    ],
)
def test_logits(name, exporter):
    """The default exporter takes seconds for each layer."""
    layers = {"num_hidden_layers": 1} if exporter == "dynamo" else {}
    enabled, eager = build_model_pair(name, use_cache=False, experts_implementation="batched_mm", **layers)
    module = Calling(lambda ids, mask: enabled(ids, attention_mask=mask).logits, enabled)
    run_onnx = exported(module, tuple(make_inputs().values()), [TOKEN_AXES] * 2, exporter)
    for padding, length in ("left", 17), ("right", 4):
        ids, mask = (tensor[1:] for tensor in make_inputs(padding, length).values())
        (logits,), is_real = run_onnx(ids, mask), mask.bool()
        assert_close(logits[is_real], eager(ids, attention_mask=mask).logits[is_real])
        assert_close(logits, module(ids, mask))  # left padding is fully masked


@pytest.mark.parametrize("name", ["deepseek_v3", "gemma2"])
def test_a_step_with_a_cache(name):
    enabled, eager = build_model_pair(name, num_hidden_layers=1)

    def run_step(model, ids, mask, keys, values):
        cache = hf.DynamicCache()
        cache.update(keys, values, 0)
        return model(ids, attention_mask=mask, cache=cache).logits, cache.layers[0].keys, cache.layers[0].values

    def make_step_inputs(batch, past, new):
        ids, mask = (tensor[:batch] for tensor in make_inputs("left", past + new).values())
        cache = hf.DynamicCache()
        for end in past - 1, past:  # the second call leaves reserved capacity
            enabled(ids[:, cache.get_seq_length() : end], attention_mask=mask[:, :end], cache=cache)
        (layer,) = cache.layers
        return ids[:, past:].contiguous(), mask, layer.keys, layer.values

    past = {0: "batch", 2: "past"}
    module = Calling(lambda *tensors: run_step(enabled, *tensors), enabled)
    run_onnx = exported(
        module, make_step_inputs(3, 9, 2), [TOKEN_AXES, {0: "batch", 1: "all"}, past, past], "torchscript"
    )
    for shape in (2, 14, 1), (1, 3, 40):
        assert_close(run_onnx(*make_step_inputs(*shape)), run_step(eager, *make_step_inputs(*shape)))
