"""The default cache grows in place, and otherwise behaves as it does in Transformers."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
from integrations.transformers.small_models import assert_close, build_model, build_model_pair, make_inputs
from transformers import DynamicCache, DynamicLayer
from transformers.integrations.executorch import register_dynamic_cache_export_support

from cann_bench.integrations.transformers import attention, enable, growing_cache

pytestmark = pytest.mark.usefixtures("no_grad")


class GrowingLayer(DynamicLayer):
    """Has the `update` that a layer has during an enabled model's forward pass."""

    def update(self, keys, values):
        return growing_cache._InPlaceUpdate(self)(keys, values)


def make_states(length, batch=2):
    return torch.randn(batch, 3, length, 8), torch.randn(batch, 3, length, 4)


def make_filled_layer(layer_class):
    torch.manual_seed(0)
    layer = layer_class()
    for length in 700, 1:
        layer.update(*make_states(length))
    return layer


def test_reallocation_is_amortized():
    enabled, reference = make_filled_layer(GrowingLayer), make_filled_layer(DynamicLayer)
    reallocation_count, current = 0, enabled.update(*make_states(0))
    for length in [1] * 300 + [0, 200, 1]:
        new = make_states(length)
        previous, current = current, enabled.update(*new)
        torch.testing.assert_close(current, reference.update(*new), rtol=0, atol=0)
        reallocation_count += current[0].data_ptr() != previous[0].data_ptr()
    assert reallocation_count <= 4


@pytest.mark.parametrize(
    "operation",
    [
        lambda layer: layer.crop(-2),
        lambda layer: layer.reorder_cache(torch.tensor([1, 1])),
        lambda layer: layer.batch_repeat_interleave(2),
        lambda layer: layer.reset(),
    ],
    ids=["crop", "reorder", "repeat", "reset"],
)
def test_returned_tensors_are_never_overwritten(operation):
    enabled, reference = make_filled_layer(GrowingLayer), make_filled_layer(DynamicLayer)
    previous, expected = enabled.keys, reference.keys
    operation(enabled)
    operation(reference)
    new = make_states(2, batch=2 if reference.keys is None else len(reference.keys))
    torch.testing.assert_close(enabled.update(*new), reference.update(*new), rtol=0, atol=0)
    assert torch.equal(previous, expected)


def test_cropping_copies_nothing():
    layer = make_filled_layer(GrowingLayer)
    keys, _ = layer.update(*make_states(3))
    layer.crop(0)
    assert layer.update(*make_states(1))[0].data_ptr() == keys.data_ptr()
    layer.crop(-2)
    keys.fill_(7.0)  # this reaches the cropped keys only if they share this storage
    assert torch.equal(layer.keys, torch.full((2, 3, 703, 8), 7.0))


@pytest.mark.parametrize("copy_function", [copy.copy, copy.deepcopy])
def test_copies_of_a_prefix_are_independent(copy_function):
    first = make_filled_layer(GrowingLayer)
    branches = [(layer, make_states(1)) for layer in (copy_function(first), copy_function(first), first)]
    for layer, new in branches:
        layer.update(*new)
    for layer, new in branches:
        assert torch.equal(layer.keys, make_filled_layer(DynamicLayer).update(*new)[0])


def test_an_inference_mode_cache_works_outside_it():
    with torch.inference_mode():
        layer = make_filled_layer(GrowingLayer)
    new = make_states(1)
    assert torch.equal(layer.update(*new)[0], make_filled_layer(DynamicLayer).update(*new)[0])


def test_a_mismatched_batch_is_not_broadcast():
    with pytest.raises(RuntimeError, match="must match"):
        make_filled_layer(GrowingLayer).update(*make_states(1, batch=1))


@pytest.mark.parametrize("frozen", [(), ("k_proj", "v_proj", "embed", "norm")], ids=["all", "only queries"])
@torch.enable_grad()
def test_gradients_flow_through_several_steps(frozen):
    def compute_gradients(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not any(word in name for word in frozen))
        cache = DynamicCache(config=model.config)
        sum(model(chunk, cache=cache).logits.mean() for chunk in make_inputs()["input_ids"].split(3, 1)).backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(*map(compute_gradients, build_model_pair("llama")))


def decode_manually(model, cache=None, steps=3):
    cache = DynamicCache(config=model.config) if cache is None else cache
    for chunk in make_inputs(length=32 + steps)["input_ids"].split([32] + [1] * steps, 1):
        model(chunk, cache=cache)
    return cache


def generate_cache(model, **options):
    return model.generate(**make_inputs(length=32), max_new_tokens=4, return_dict_in_generate=True, **options).cache


def make_cropped_cache(model):
    cache = decode_manually(model)
    cache.crop(-2)
    return cache


def get_cache_tensors(cache):
    return [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def save_and_load(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def round_trip_safetensors(cache):
    loaded = safetensors.torch.load(safetensors.torch.save({str(i): t for i, t in enumerate(get_cache_tensors(cache))}))
    return [loaded[name] for name in sorted(loaded)]


@pytest.mark.parametrize("decode", [generate_cache, decode_manually])
def test_decoding_grows_in_place(decode, monkeypatch):
    keys, run_attention = [], attention.run_attention

    def record_call(build_problem, tensors, *arguments):
        keys.append(tensors["k"])
        return run_attention(build_problem, tensors, *arguments)

    monkeypatch.setattr(attention, "run_attention", record_call)
    decode(enable(build_model("llama", num_hidden_layers=1)))
    assert [k.shape[2] for k in keys[1:]] == [33, 34, 35]
    assert len({k.data_ptr() for k in keys[1:]}) == 1


def test_reserved_capacity_is_zeroed():
    torch.use_deterministic_algorithms(True)  # it fills empty tensors with NaN
    try:
        keys, _ = make_filled_layer(GrowingLayer).update(*make_states(1))
    finally:
        torch.use_deterministic_algorithms(False)
    storage = torch.empty(0).set_(keys.untyped_storage())
    assert storage.numel() > keys.numel() == storage.count_nonzero()


@pytest.mark.parametrize(
    "save",
    [
        lambda cache: save_and_load(get_cache_tensors(cache), weights_only=True),
        lambda cache: get_cache_tensors(save_and_load(cache, weights_only=False)),
        lambda cache: get_cache_tensors(pickle.loads(pickle.dumps(cache))),
        lambda cache: get_cache_tensors(copy.deepcopy(cache)),
        lambda cache: save_and_load([tensor.detach().cpu() for tensor in get_cache_tensors(cache)]),
        round_trip_safetensors,
    ],
    ids=["tensors", "whole", "pickle", "deepcopy", "detached", "safetensors"],
)
@pytest.mark.parametrize(
    "decode", [generate_cache, decode_manually, torch.inference_mode()(decode_manually), make_cropped_cache]
)
def test_only_the_caches_values_are_saved(decode, save):
    enabled, eager = map(decode, build_model_pair("llama"))
    saved = save(enabled)
    assert all(type(t) is torch.Tensor and t.untyped_storage().nbytes() == t.nbytes and not vars(t) for t in saved)
    assert_close(saved, get_cache_tensors(eager))


@pytest.mark.parametrize("decode", [generate_cache, decode_manually])
@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_a_saved_cache_does_not_need_cann_bench(name, decode):
    assert b"cann_bench" not in pickle.dumps(decode(enable(build_model(name))))


@pytest.mark.parametrize("error", [IndexError, KeyboardInterrupt])
def test_a_cache_saved_after_an_error_does_not_need_cann_bench(error):
    def raise_error(*_):
        raise error

    model = enable(build_model("llama"))
    cache = decode_manually(model)
    with model.model.embed_tokens.register_forward_hook(raise_error), pytest.raises(error):
        decode_manually(model, cache)
    saved = pickle.dumps(cache)
    assert b"cann_bench" not in saved
    assert_close(
        get_cache_tensors(decode_manually(model, pickle.loads(saved))), get_cache_tensors(decode_manually(model, cache))
    )


@pytest.mark.parametrize("is_cache_passed", [False, True])
def test_generate_releases_reserved_capacity(is_cache_passed):
    model = enable(build_model("llama"))
    if is_cache_passed:
        model.generate(**make_inputs(), max_new_tokens=3, cache=(cache := DynamicCache(config=model.config)))
    else:
        cache = generate_cache(model)
    assert all(type(t) is torch.Tensor and t.untyped_storage().nbytes() == t.nbytes for t in get_cache_tensors(cache))


def test_a_model_switched_back_reserves_no_capacity():
    model = enable(build_model("llama"))
    model.set_attn_implementation("sdpa")
    assert all(type(tensor) is torch.Tensor for tensor in get_cache_tensors(decode_manually(model)))


def test_writes_to_a_cache_take_effect():
    def compute_logits(model):
        cache = decode_manually(model)
        cache.layers[0].keys[..., :-1, :].mul_(2)
        cache.layers[1].values[0] = 0.0
        return model(make_inputs(length=4)["input_ids"], cache=cache).logits

    assert_close(*map(compute_logits, build_model_pair("llama")))


@pytest.mark.slow
@pytest.mark.parametrize("tracer", ["export", "compile"])
def test_a_grown_cache_can_be_traced(tracer):
    register_dynamic_cache_export_support()
    enabled, eager = build_model_pair("llama", num_hidden_layers=1)
    step = {"input_ids": make_inputs(length=4)["input_ids"], "use_cache": True}
    if tracer == "export":
        traced = torch.export.export(enabled, (), step | {"cache": decode_manually(enabled)}).module()
    else:
        traced = torch.compile(enabled, fullgraph=True, backend="aot_eager")
    assert_close(
        traced(**step, cache=decode_manually(enabled)).logits, eager(**step, cache=decode_manually(eager)).logits
    )


def test_a_model_that_accepts_only_plain_layers():
    assert_close(*(get_cache_tensors(generate_cache(model)) for model in build_model_pair("dory")))
