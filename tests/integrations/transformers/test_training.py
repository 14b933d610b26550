"""Transformers models train as they do with eager attention."""

import pytest
import torch
from integrations.transformers.small_models import (
    DECODERS,
    assert_close,
    build_model,
    build_model_pair,
    make_inputs,
    mark_slow_except,
)

from cann_bench import accuracy
from cann_bench.integrations.transformers import enable


def make_batch(length=12):
    inputs = make_inputs("right", length)
    return inputs | {"labels": inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)}


def compute_gradients(model):
    torch.manual_seed(0)
    model.zero_grad()
    model(**make_batch()).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("name", mark_slow_except(["gpt_oss", "deepseek_v3", "t5"], [*DECODERS, "modernbert", "t5"]))
def test_parameter_gradients_match_eager(name):
    """Sinks and position biases are parameters too."""
    enabled, eager = map(compute_gradients, build_model_pair(name))
    assert enabled.keys() == eager.keys()
    for parameter in eager:
        error = accuracy.compute_gradient_error(enabled[parameter], eager[parameter].double())
        assert error <= accuracy.get_gradient_tolerance(torch.float32), parameter


@pytest.mark.slow
@pytest.mark.parametrize(("name", "overrides"), [("llama", {}), ("t5", {"dropout_rate": 0.0})])
def test_twenty_steps_follow_the_eager_loss_curve(name, overrides):
    def train_model(model):
        optimizer, losses = torch.optim.AdamW(model.train().parameters(), lr=3e-3), []
        for step in range(20):
            optimizer.zero_grad()
            loss = model(**make_batch(24 + step % 2)).loss
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        return torch.tensor(losses)

    enabled, eager = map(train_model, build_model_pair(name, **overrides))
    assert eager[-1] < 0.8 * eager[0]
    assert_close(enabled, eager)


def test_dropout_applies_only_in_training():
    model = enable(build_model("llama", attention_dropout=0.5))
    assert model(**make_batch()).loss == model(**make_batch()).loss
    model.train()
    assert model(**make_batch()).loss != model(**make_batch()).loss


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_redraws_the_same_dropout(reentrant):
    model = enable(build_model("mistral", attention_dropout=0.3, use_cache=False)).train()
    expected = compute_gradients(model)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(compute_gradients(model), expected)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4", "doge"])
def test_checkpointing_a_model_that_reads_its_mask(name):
    enabled, eager = (model.train() for model in build_model_pair(name, use_cache=False))
    enabled.gradient_checkpointing_enable()
    assert_close(compute_gradients(enabled), compute_gradients(eager))


def test_checkpointing_survives_a_later_read_of_the_mask():
    def read_mask(layer, args, kwargs):
        kwargs["attention_mask"].sum()

    enabled, eager = (model.train() for model in build_model_pair("llama", use_cache=False))
    enabled.model.layers[1].register_forward_pre_hook(read_mask, with_kwargs=True)
    enabled.gradient_checkpointing_enable()
    assert_close(compute_gradients(enabled), compute_gradients(eager))
