"""With `kv_cache`, attention is exact over the dequantized cache, and that cache is close to the unquantized one."""

import copy
import io
import math
import pickle

import pytest
import torch
import transformers as hf
from integrations.transformers.small_models import DECODERS, assert_close, build_model, make_inputs, mark_slow_except

from cann_bench.integrations.transformers import disable, enable, quantised_layer, quantized_kv
from cann_bench.integrations.transformers.quantized_attention import _attend_and_merge
from cann_bench.spec.problem import Settings

pytestmark = pytest.mark.usefixtures("no_grad")
parametrize_formats = pytest.mark.parametrize("kv_cache", ["int8", "int4"])
QUANT_CONFIGS = quantized_kv.QUANT_CONFIGS
GREEDY = {"max_new_tokens": 6, "do_sample": False, "return_dict_in_generate": True, "output_logits": True}


@pytest.fixture
def low_thresholds(monkeypatch):
    """Lower the length thresholds, so that 12 tokens reach both the quantized slots and the tail."""
    monkeypatch.setattr(quantised_layer, "_MIN_TOKENS", 6)
    monkeypatch.setitem(QUANT_CONFIGS, "int4", QUANT_CONFIGS["int4"]._replace(tail_length=2))


@pytest.fixture
def eight_bit_elements(low_thresholds, monkeypatch):
    """Give the int4 config 8-bit elements, so that a wrong token's error exceeds the quantization error."""
    monkeypatch.setitem(QUANT_CONFIGS, "int4", QUANT_CONFIGS["int4"]._replace(dtype=torch.int8))


def build_quantized_pair(name, kv_cache, **overrides):
    eager = build_model(name, **overrides)
    return enable(copy.deepcopy(eager), kv_cache=kv_cache), eager


def prefill_cache(model, **inputs):
    return model(**inputs, cache=hf.DynamicCache(config=model.config)).cache


def assert_relative_error(enabled, expected, tolerance=0.03):
    enabled, expected = (torch.stack(x) if isinstance(x, tuple) else x for x in (enabled, expected))
    assert (enabled.float() - expected.float()).norm() <= tolerance * expected.float().norm()


def dequantize_layer(layer):
    """Return the keys and values of `layer` in float64, decoded from its state as the manual specifies."""
    state = layer.__getstate__()
    slots, sequences, (start, stop) = state["slots"], state["sequences"], state["held"]

    def dequantize_slots(name, is_rotated):
        x = slots[name]
        if f"{name}_scale" in slots:
            x = torch.stack([x & 15, x >> 4], -1).flatten(-2).double() - 8 if x.dtype == torch.uint8 else x
            scales = slots[f"{name}_scale"].double()
            x = x * scales.repeat_interleave(x.shape[3] // scales.shape[3], 3)
        head_dim = x.shape[3]
        angles = 2 * math.pi / head_dim * torch.arange(head_dim).double().outer(torch.arange(head_dim).double())
        return x.double() @ (angles.cos() + angles.sin()) / math.sqrt(head_dim) if is_rotated else x.double()

    kv = dequantize_slots("k", True) + sequences.get("mean", 0), dequantize_slots("v", False)
    kv = [x.transpose(1, 2) for x in kv]
    if "first_position" in sequences:
        is_first = torch.arange(start, stop)[:, None] == sequences["first_position"]
        kv = [sequences[name].where(is_first, x) for name, x in zip(("first_key", "first_value"), kv, strict=True)]
    for x, tail in zip(kv, state["recent"], strict=False):
        x[:, :, x.shape[2] - tail.shape[2] :] = tail
    return kv


def to_dynamic_cache(cache, config, updated_cache):
    """Return `cache` dequantized. With int8, new tokens take their dequantized values from `updated_cache`."""
    plain = hf.DynamicCache(config=config)
    for layer, enabled, updated_layer in zip(plain.layers, cache.layers, updated_cache.layers, strict=True):
        if hasattr(enabled, "quantized"):
            layer.update(*dequantize_layer(enabled))
            layer.cumulative_length = enabled.get_seq_length()
            if enabled.kv_cache == "int8":
                update, stored = layer.update, dequantize_layer(updated_layer)
                layer.update = lambda k, *_, u=update, s=stored, **__: u(*(x[:, :, -k.shape[2] :] for x in s))
    return plain


SUPPORTED_DECODERS = [name for name in DECODERS if name != "doge"]


@parametrize_formats
@pytest.mark.parametrize("padding", [None, "left"])
@pytest.mark.parametrize("name", mark_slow_except(["llama", "gemma2", "gpt_oss", "deepseek_v3"], SUPPORTED_DECODERS))
def test_attention_is_exact_over_the_dequantized_cache(name, padding, kv_cache, low_thresholds):
    overrides = {"experts_implementation": "eager"} if name == "gpt_oss" else {}  # the default has no float64
    enabled, eager = build_quantized_pair(name, kv_cache, **overrides)
    ids, mask = make_inputs(padding).values()
    cache = prefill_cache(enabled, input_ids=ids, attention_mask=mask)
    for count in 1, 2, 3:
        new, before = make_inputs(length=count)["input_ids"], copy.deepcopy(cache)
        mask = torch.cat([mask, torch.ones_like(new)], 1)
        logits = enabled(new, attention_mask=mask, cache=cache).logits
        expected = eager.double()(new, attention_mask=mask, cache=to_dynamic_cache(before, eager.config, cache)).logits
        assert_close(logits, expected.float())


@parametrize_formats
@pytest.mark.parametrize("head_dim", [16, 24, 80, 96])
def test_quantization_error_is_small_despite_outlier_channels(head_dim, kv_cache, low_thresholds):
    enabled, eager = build_quantized_pair("llama", kv_cache, head_dim=head_dim, attention_bias=True)
    for model in enabled, eager:
        model.model.layers[0].self_attn.k_proj.bias[head_dim // 2 - 1] = (
            100  # the channel with the lowest RoPE frequency
        )
    layer, expected = (prefill_cache(model, **make_inputs()).layers[0] for model in (enabled, eager))
    keys, values = dequantize_layer(layer)
    mean, tolerance = expected.keys.mean(2, keepdim=True), {"int8": 0.01, "int4": 0.1}[kv_cache]
    assert_relative_error(keys - mean, expected.keys - mean, tolerance)
    assert_relative_error(values, expected.values, tolerance)


def test_padding_is_neither_in_the_mean_nor_the_first_token(low_thresholds):
    enabled, eager = build_quantized_pair("llama", "int4")
    inputs = make_inputs("left")
    retained, keys = (
        prefill_cache(enabled, **inputs).layers[0].quantized.per_sequence,
        prefill_cache(eager, **inputs).layers[0].keys,
    )
    assert retained["first_position"].flatten().tolist() == [0, 3, 10]
    for row, first in enumerate([0, 3, 10]):
        assert_close(retained["mean"][row, 0], keys[row, :, first:].mean(1))
        assert_close(retained["first_key"][row, :, 0], keys[row, :, first])


@parametrize_formats
@pytest.mark.parametrize("name", ["llama", "gemma2", "deepseek_v3"])
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"do_sample": True, "num_return_sequences": 2}, {"prefill_chunk_size": 4}],
    ids=["greedy", "beams", "samples", "chunks"],
)
def test_generate(options, name, kv_cache, eight_bit_elements):
    """Quantization may change a token, so the logits are compared on the generated sequences."""
    enabled, eager = build_quantized_pair(name, kv_cache)
    inputs = make_inputs("left")
    result = enabled.generate(**inputs, **GREEDY | options)
    assert all(layer.quantized is not None for layer in result.cache.layers)
    ids = result.sequences
    mask = torch.ones_like(ids)
    mask[:, :12] = inputs["attention_mask"].repeat_interleave(len(ids) // 3, 0)
    expected = eager(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits[:, 11:-1]
    logits = torch.stack(result.logits, 1)
    if "num_beams" in options:
        logits = logits[result.beam_indices, torch.arange(6)]
    assert_relative_error(logits, expected)


@parametrize_formats
@pytest.mark.parametrize("name", ["llama", "mistral"])
def test_assisted_decoding_crops(name, kv_cache, eight_bit_elements):
    enabled, eager = build_quantized_pair(name, kv_cache)
    assistant = enable(build_model(name, num_hidden_layers=1), kv_cache=kv_cache)
    assistant.generation_config.update(assistant_confidence_threshold=0.0, num_assistant_tokens=4)
    result = enabled.generate(make_inputs()["input_ids"][:1], assistant_model=assistant, **GREEDY)
    assert result.cache.get_seq_length() == 17
    assert_relative_error(torch.stack(result.logits, 1), eager(result.sequences).logits[:, 11:-1])


@parametrize_formats
@pytest.mark.parametrize("retained", [0, 2, 11])
def test_cropped_tokens_have_no_effect(retained, kv_cache, eight_bit_elements):
    enabled, eager = build_quantized_pair("llama", kv_cache)
    ids, mask = make_inputs("left").values()
    caches = [prefill_cache(model, input_ids=ids, attention_mask=mask) for model in (enabled, eager)]
    for cache in caches:
        cache.crop(retained - 12)
        cache.batch_repeat_interleave(2)
        cache.batch_select_indices(torch.tensor([0, 3, 4]))
    mask = mask[:, :retained]
    for new in make_inputs(length=13)["input_ids"].split(6, 1):
        mask = torch.cat([mask, torch.ones_like(new)], 1)
        results = (m(new, attention_mask=mask, cache=c).logits for m, c in zip((enabled, eager), caches, strict=True))
        assert_relative_error(*results)


def test_a_first_token_leaves_the_window_in_the_middle_of_a_call(eight_bit_elements):
    enabled, eager = build_quantized_pair("mistral", "int4")
    ids, mask = make_inputs("left", length=20).values()
    mask[2, 9:] = 1
    cache = prefill_cache(enabled, input_ids=ids[:, :12], attention_mask=mask[:, :12])
    logits = enabled(ids[:, 12:], attention_mask=mask, cache=cache).logits
    assert_relative_error(logits, eager(ids, attention_mask=mask).logits[:, 12:])


@parametrize_formats
@pytest.mark.parametrize("name", ["llama", "mistral"])
@pytest.mark.parametrize("start", ["no cache", "no config", "unquantized", "inference mode"])
def test_a_manual_decode_loop(start, name, kv_cache, eight_bit_elements):
    enabled, eager = build_quantized_pair(name, kv_cache)
    ids = make_inputs(length=24)["input_ids"]
    with torch.inference_mode() if start == "inference mode" else torch.no_grad():
        cache = {"no cache": None, "no config": hf.DynamicCache()}.get(start, hf.DynamicCache(config=enabled.config))
        cache = (eager if start == "unquantized" else enabled)(ids[:, :8], cache=cache).cache
    logits = torch.cat([enabled(new, cache=cache).logits for new in ids[:, 8:].split([1, 1, 1, 7, 1, 4, 1], 1)], 1)
    assert all(layer.quantized is not None for layer in cache.layers)
    assert_relative_error(logits, eager(ids).logits[:, 8:])


@parametrize_formats
@pytest.mark.parametrize("name", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("precision", ["bfloat16", "autocast"])
def test_16_bits(precision, name, kv_cache, eight_bit_elements):
    enabled, eager = build_quantized_pair(name, kv_cache)
    enabled = enabled.bfloat16() if precision == "bfloat16" else enabled
    with torch.autocast("cpu", enabled=precision == "autocast"):
        result = enabled.generate(**make_inputs(), **GREEDY)
    assert_relative_error(torch.stack(result.logits, 1), eager(result.sequences).logits[:, 11:-1], 0.06)


@parametrize_formats
@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
@pytest.mark.parametrize("prompt", [4, 8], ids=["unquantized", "quantized"])
def test_a_cache_works_across_dtypes(prompt, name, kv_cache, eight_bit_elements):
    enabled, eager = build_quantized_pair(name, kv_cache)
    ids = make_inputs()["input_ids"]
    first, second, third = ids.split([prompt, 1, 11 - prompt], 1)
    cache = prefill_cache(enabled, input_ids=first)
    logits = [copy.deepcopy(enabled).half()(second, cache=cache).logits, enabled(third, cache=cache).logits]
    assert_relative_error(torch.cat(logits, 1), eager(ids).logits[:, prompt:])


@parametrize_formats
@pytest.mark.parametrize("prompt", [4, 8], ids=["unquantized", "quantized"])
def test_another_batch_size_is_rejected_and_can_be_repaired(prompt, kv_cache, eight_bit_elements):
    enabled, eager = build_quantized_pair("llama", kv_cache)
    ids = make_inputs()["input_ids"][:1]
    cache = prefill_cache(enabled, input_ids=ids[:, :prompt])
    with pytest.raises(ValueError, match="this cache has batch size 1, but the model's input has 2"):
        enabled.generate(ids, cache=cache, **GREEDY, num_beams=2)
    cache.batch_repeat_interleave(2)
    assert_relative_error(
        enabled.generate(ids, cache=cache, **GREEDY, num_beams=2).logits[0], eager(ids).logits[[0, 0], -1]
    )


@parametrize_formats
def test_an_encoder_decoder_quantizes_its_self_attention(kv_cache, eight_bit_elements):
    enabled, eager = build_quantized_pair("t5", kv_cache)
    result = enabled.generate(**make_inputs("right"), **GREEDY | {"max_new_tokens": 12})
    assert result.cache.self_attention_cache.layers[0].quantized is not None
    assert_relative_error(
        torch.stack(result.logits, 1), eager(**make_inputs("right"), decoder_input_ids=result.sequences[:, :-1]).logits
    )


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@parametrize_formats
@pytest.mark.parametrize(
    "copy_function", [copy.deepcopy, save_and_load, lambda value: pickle.loads(pickle.dumps(value))]
)
def test_a_copied_cache_gives_identical_logits(copy_function, kv_cache, low_thresholds):
    enabled, _ = build_quantized_pair("gemma2", kv_cache)
    first = enabled.generate(**make_inputs(), **GREEDY)
    prompt = torch.cat([first.sequences, make_inputs(length=5)["input_ids"]], 1)
    model, cache = copy_function((enabled, first.cache))
    expected = enabled.generate(prompt, cache=first.cache, **GREEDY).logits
    torch.testing.assert_close(model.generate(prompt, cache=cache, **GREEDY).logits, expected, rtol=0, atol=0)


@pytest.mark.parametrize(("kv_cache", "max_fraction"), [("int8", 0.6), ("int4", 0.4)])
def test_cache_size_in_bytes(kv_cache, max_fraction):
    enabled, _ = build_quantized_pair("llama", kv_cache, head_dim=64, num_hidden_layers=1)
    cache = prefill_cache(enabled, input_ids=torch.ones(1, 4095, dtype=torch.long))
    for _ in range(2):
        assert cache.layers[0].nbytes <= max_fraction * 4096 * (2 * 2 * 64) * 2
        enabled(torch.ones(1, 1, dtype=torch.long), cache=cache)


@parametrize_formats
def test_a_sliding_layer_evicts_old_tokens(kv_cache, low_thresholds):
    enabled, _ = build_quantized_pair("mistral", kv_cache)
    cache = prefill_cache(enabled, **make_inputs())
    size = cache.layers[0].nbytes
    for count in 50, 1, 1:
        enabled(make_inputs(length=count)["input_ids"], cache=cache)
    assert cache.layers[0].nbytes <= 1.5 * size
    with pytest.raises(RuntimeError, match="activate_past_recording"):
        cache.crop(-1)


@pytest.mark.parametrize("undo", [enable, disable])
def test_quantization_can_be_disabled(undo):
    model = undo(build_quantized_pair("llama", "int8")[0])
    assert type(prefill_cache(model, **make_inputs()).layers[0]) is hf.DynamicLayer
    assert b"quantized" not in pickle.dumps(model) and b"cann_bench_kv_cache" not in pickle.dumps(model)


@pytest.mark.parametrize("change", [disable, enable, lambda model: enable(model, kv_cache="int4")])
def test_another_model_rejects_the_cache_and_leaves_it_unchanged(change, low_thresholds):
    enabled, _ = build_quantized_pair("llama", "int8")
    cache = prefill_cache(enabled, **make_inputs())
    with pytest.raises(ValueError, match="kv_cache='int8'"):
        change(enabled)(make_inputs()["input_ids"], cache=cache)
    assert [layer.get_seq_length() for layer in cache.layers] == [12, 12]


def test_unsupported_uses_are_rejected(low_thresholds):
    model = build_model("llama")
    with pytest.raises(ValueError, match="kv_cache must be None, 'int8' or 'int4', got 'fp8'"):
        enable(model, kv_cache="fp8")
    assert model.config._attn_implementation == "eager"
    enable(model, kv_cache="int8")
    with pytest.raises(ValueError, match="cannot quantize a StaticCache"):
        model.generate(**make_inputs(), **GREEDY, cache_implementation="static")
    with pytest.raises(ValueError, match="cannot quantize generate_batch"):
        model.generate_batch([[3, 4, 5]], generation_config=hf.GenerationConfig(max_new_tokens=1, eos_token_id=-1))
    with pytest.raises(ValueError, match="cannot carry gradients"), torch.enable_grad():
        prefill_cache(model, **make_inputs())
    with pytest.raises(ValueError, match="no keys and values to read"):
        list(prefill_cache(model, **make_inputs()))
    with pytest.raises(ValueError, match="outside attention"):
        prefill_cache(build_quantized_pair("doge", "int8")[0], **make_inputs())

    model, _ = build_quantized_pair("deepseek_v3", "int8")
    model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="kv_b_proj must be a plain"):
        prefill_cache(model, **make_inputs())

    layer = quantised_layer.QuantisedLayer("int8")
    with pytest.raises(ValueError, match="format version 2"):
        layer.__setstate__(layer.__getstate__() | {"version": 2})


def test_training_without_a_cache_is_unchanged():
    enabled, eager = build_quantized_pair("llama", "int4")
    with torch.enable_grad():
        for model in enabled, eager:
            model(**make_inputs(), labels=make_inputs()["input_ids"]).loss.backward()
    assert_close(*(model.model.embed_tokens.weight.grad for model in (enabled, eager)))


@parametrize_formats
@pytest.mark.parametrize("is_latent", [False, True])
def test_the_largest_float16_keys_and_values_give_finite_results(kv_cache, is_latent, low_thresholds):
    max_value = torch.finfo(torch.float16).max
    keys, values = torch.randn(2, 1, 1, 9, 32).half()
    keys[..., :16], values[..., :16] = max_value, -max_value
    if not is_latent:
        keys[:, :, -1] *= -1  # its difference from the mean is nearly twice the largest value
    layer = quantised_layer.QuantisedLayer(kv_cache)
    layer.is_update_allowed = True
    layer.update(keys[:, :, :-1], values[:, :, :-1])
    layer.start_quantizing(None, is_latent)
    view = layer.update(keys[:, :, -1:], values[:, :, -1:])[0].cache_view
    q = torch.zeros(1, 1, 1, 32, dtype=torch.float16)
    out = _attend_and_merge(view, {"q": q} | ({"q_rope": q} if is_latent else {}), Settings(), 8)
    assert_relative_error(
        out, (keys if is_latent else values).float().mean(2, keepdim=True), 0.15 if is_latent else 0.01
    )
