"""Each drop-in under each of PyTorch's modes, transforms, checkpointing policies and exporters.

A cell either agrees with PyTorch's math kernel, or is listed in `UNSUPPORTED`, where PyTorch's original must fail too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from itertools import product
from typing import NamedTuple

import pytest
import torch
from runtime.exporting import Calling, exported
from torch import func
from torch.autograd import forward_ad, graph
from torch.autograd import functional as autograd_functional
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as pytorch_flex
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import cann_bench

pytestmark = pytest.mark.filterwarnings(
    "ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning"
)

HEAD_COUNT, TOKEN_COUNT, HEAD_DIM = 2, 7, 4
NEGLIGIBLE_DROPOUT_P = 1e-9  # takes the dropout path and drops nothing, since no two generators agree


def make_inputs(batch_size=3, token_count=TOKEN_COUNT):
    """Return a query, a key, a value and a bias table."""
    generator = torch.Generator().manual_seed(batch_size)
    shapes = *[(batch_size, HEAD_COUNT, token_count, HEAD_DIM)] * 3, (HEAD_COUNT, 16)
    return tuple(torch.randn(shape, generator=generator) for shape in shapes)


def get_device_type(tensor):
    return "cpu" if isinstance(tensor, torch.fx.Proxy) else tensor.device.type


def call_causal(sdpa, q, k, v, table):
    return sdpa(q, k, v + table[0, 0], is_causal=True)


def call_with_bias_and_dropout(sdpa, q, k, v, table):
    return sdpa(q, k, v, table[:, None, : k.shape[2]], NEGLIGIBLE_DROPOUT_P)


def call_with_score_mod(flex, q, k, v, table):
    return flex(q, k, v, lambda score, b, h, q_idx, kv_idx: score + table[h, kv_idx])


def is_causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


BLOCK_MASKS = {"cpu": pytorch_flex.create_block_mask(is_causal, None, None, TOKEN_COUNT, TOKEN_COUNT, "cpu", 4)}
BLOCK_MASKS["meta"] = BLOCK_MASKS["cpu"].to("meta")


def call_with_block_mask(flex, q, k, v, table):
    return flex(q, k, v + table[0, 0], block_mask=BLOCK_MASKS[get_device_type(q)])


def make_identity_layer(device):
    """Return a `MultiheadAttention` whose projections are identities. Without gradients it takes its fast path."""
    layer = torch.nn.MultiheadAttention(HEAD_COUNT * HEAD_DIM, HEAD_COUNT, batch_first=True).requires_grad_(False)
    layer.in_proj_weight.copy_(torch.nn.init.eye_(layer.out_proj.weight).repeat(3, 1))
    return layer.eval().to(device)


LAYERS = {device: make_identity_layer(device) for device in ("cpu", "meta")}


def call_layer(_, q, k, v, table):
    x = (q + k * v * table[0, 0]).transpose(1, 2).flatten(2)
    out, _ = LAYERS[get_device_type(x)](x, x, x, need_weights=False)
    return out.reshape(x.shape[0], -1, HEAD_COUNT, HEAD_DIM).transpose(1, 2)


def call_self_attention(sdpa, q, k, v, table):
    x = q + k * v * table[0, 0]
    return sdpa(x, x, x)


def attend_unfused(*arguments, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return functional.scaled_dot_product_attention(*arguments, **options)


class Subject(NamedTuple):
    call: Callable  # of an attention function and `make_inputs()`
    equivalent_call: Callable  # the same computation as a call of `scaled_dot_product_attention`
    drop_in: Callable
    original: Callable
    context: Callable[[], AbstractContextManager] = nullcontext


SDPA = cann_bench.scaled_dot_product_attention, functional.scaled_dot_product_attention
FLEX = cann_bench.flex_attention, pytorch_flex.flex_attention
ACTIVATED = functional.scaled_dot_product_attention, functional.scaled_dot_product_attention, cann_bench.activate
SUBJECTS = {
    "sdpa": Subject(call_causal, call_causal, *SDPA),
    "sdpa_dropout": Subject(call_with_bias_and_dropout, call_with_bias_and_dropout, *SDPA),
    "flex": Subject(call_with_score_mod, call_with_bias_and_dropout, *FLEX),
    "flex_block_mask": Subject(call_with_block_mask, call_causal, *FLEX),
    "activate": Subject(call_causal, call_causal, *ACTIVATED),
    "activate_dropout": Subject(call_with_bias_and_dropout, call_with_bias_and_dropout, *ACTIVATED),
    "activate_layer": Subject(call_layer, call_self_attention, *ACTIVATED),
}


def run_inference(function, inputs):
    return function(*inputs)


def run_training(function, inputs):
    """Return the output and the gradients. Reentrant checkpointing needs `backward`, not `grad`."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    out.sin().sum().backward()
    return out, [leaf.grad for leaf in leaves]


def run_inference_and_training(function, inputs):
    return run_inference(function, inputs), run_training(function, inputs)


class Scenario(NamedTuple):
    run: Callable  # of a function and its inputs
    run_expected: Callable  # gives the same results without the mode or the exporter
    tolerance: float | None = None


# Modes


def import_name(module, name):
    """Return a name that the oldest supported PyTorch may lack, or skip the test."""
    try:
        return getattr(import_module(module), name)
    except (ImportError, AttributeError):
        pytest.skip(f"this PyTorch has no {module}.{name}")


def make_lazy_mode(module, name, *arguments, **options):
    return lambda: import_name(module, name)(*arguments, **options)


@contextmanager
def override_setting(set_value, value, default):
    set_value(value)
    try:
        yield
    finally:
        set_value(default)


@contextmanager
def debug_with_tensor_hashes():
    debug_mode = import_name("torch.utils._debug_mode", "DebugMode")
    with debug_mode(record_torchfunction=True) as mode, debug_mode.log_tensor_hashes(hash_inputs=True):
        yield
    assert mode.debug_string()


MODES = {
    "eager": nullcontext,
    "anomaly_detection": torch.autograd.detect_anomaly,
    "deterministic": partial(override_setting, torch.use_deterministic_algorithms, True, False),
    "default_float64": partial(override_setting, torch.set_default_dtype, torch.float64, torch.float32),
    "default_bfloat16": partial(override_setting, torch.set_default_dtype, torch.bfloat16, torch.float32),
    "default_device": partial(torch.device, "meta"),
    "flop_counter": partial(FlopCounterMode, display=False),
    "dispatch_mode": make_lazy_mode("torch.utils._python_dispatch", "BaseTorchDispatchMode"),
    "function_mode": torch.overrides.BaseTorchFunctionMode,
    "debug_mode": debug_with_tensor_hashes,
    "schema_check": make_lazy_mode("torch._subclasses.schema_check_mode", "SchemaCheckMode"),
    "fake_cross_reference": make_lazy_mode("torch._subclasses.fake_utils", "CrossRefFakeMode"),
    "python_dispatcher": make_lazy_mode("torch._dispatch.python", "enable_python_dispatcher"),
    "logging_tensor": make_lazy_mode("torch.testing._internal.logging_tensor", "capture_logs_with_logging_tensor_mode"),
    "memory_tracker": make_lazy_mode("torch.distributed._tools.mem_tracker", "MemTracker"),
    "communication_debug": make_lazy_mode("torch.distributed.tensor.debug", "CommDebugMode"),
    "profiler": partial(torch.profiler.profile, record_shapes=True, profile_memory=True, with_flops=True),
    "saved_tensor_hooks": partial(graph.saved_tensors_hooks, lambda x: x.detach().numpy().copy(), torch.from_numpy),
    "saved_tensor_copies": partial(graph.saved_tensors_hooks, torch.Tensor.contiguous, torch.clone),
    "save_on_cpu": graph.save_on_cpu,
    "allow_mutation": graph.allow_mutation_on_saved_tensors,
    "dual_level": forward_ad.dual_level,
    "math_backend": partial(sdpa_kernel, SDPBackend.MATH),
}


def run_in_mode(mode, run, function, inputs):
    with mode():
        return run(function, inputs)


def run_in_inference_mode(function, inputs):
    with torch.inference_mode():
        return function(*[x.clone() for x in inputs])


def get_result_metadata(function, inputs):
    out, grads = run_training(function, inputs)
    return [(*x.shape, x.itemsize) for x in (out, run_inference(function, inputs), *grads)]


def run_on_fake_tensors(function, inputs):
    with import_name("torch._subclasses", "FakeTensorMode")(allow_non_fake_inputs=True) as mode:
        return get_result_metadata(function, [mode.from_tensor(x) for x in inputs])


class TensorSubclass(torch.Tensor):
    pass


def run_on_subclass(function, inputs):
    out = function(*[x.as_subclass(TensorSubclass) for x in inputs])
    return out.as_subclass(torch.Tensor), isinstance(out, TensorSubclass)


def run_on_wrapper_subclass(function, inputs):
    two_tensor = import_name("torch.testing._internal.two_tensor", "TwoTensor")
    out, grads = run_training(function, [two_tensor(x, x.clone()) for x in inputs])
    return out.b, [grad.b for grad in grads]


def train_and_mutate(function, inputs):
    def mutate(*leaves):
        copies = [leaf.clone() for leaf in leaves]
        out = function(*copies).mul_(2)
        for copy in copies:
            copy.detach().zero_()
        return out

    return run_training(mutate, inputs)


AUTOCAST = partial(run_in_mode, partial(torch.autocast, "cpu"), run_inference_and_training)
MUTATE = partial(run_in_mode, graph.allow_mutation_on_saved_tensors, train_and_mutate)
SCENARIOS = {
    name: Scenario(partial(run_in_mode, mode, run_inference_and_training), run_inference_and_training)
    for name, mode in MODES.items()
}
SCENARIOS |= {
    "inference_mode": Scenario(run_in_inference_mode, run_inference),
    "autocast": Scenario(AUTOCAST, AUTOCAST, tolerance=0.05),
    "allow_mutation_and_mutate": Scenario(MUTATE, MUTATE),
    "fake_tensors": Scenario(run_on_fake_tensors, get_result_metadata),
    "meta": Scenario(lambda f, inputs: get_result_metadata(f, [x.to("meta") for x in inputs]), get_result_metadata),
    "subclass": Scenario(run_on_subclass, run_on_subclass),
    "wrapper_subclass": Scenario(run_on_wrapper_subclass, run_training),
}


# Transforms and derivatives


def get_loss(function):
    return lambda *inputs: function(*inputs).sin().sum()


def stack_samples(inputs):
    return [torch.stack([x, x.flip(0)]) for x in inputs]


def differentiate_penalty(function, inputs):
    leaves = [x.detach().requires_grad_() for x in inputs]
    grads = torch.autograd.grad(get_loss(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(sum(grad.norm() for grad in grads), leaves)


def differentiate_three_times(function, inputs):
    result = get_loss(function)(q := inputs[0].detach().requires_grad_(), q, q, inputs[3])
    for _ in range(3):
        (result,) = torch.autograd.grad(result.sin().mean(), q, create_graph=True)
    return result


def push_forward_duals(function, inputs):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(*[forward_ad.make_dual(x, x.cos()) for x in inputs])))


def push_forward_through_backward(function, inputs):
    """Return the tangent of a gradient, of a call whose own inputs have no tangents."""
    out = function(q := inputs[0].detach().requires_grad_(), *inputs[1:])
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(torch.autograd.grad(out, q, forward_ad.make_dual(*inputs[1:3]))[0]).tangent


def bind_table(transform):
    """Return a scenario's `run` that applies `transform` to the loss as a function of the bias table."""
    return lambda function, inputs: transform(partial(get_loss(function), *inputs[:3]))(inputs[3])


ALL_INPUTS = 0, 1, 2, 3
vmap = partial(func.vmap, randomness="same")
TRANSFORMS = {
    "grad": lambda f, inputs: func.grad(get_loss(f), ALL_INPUTS)(*inputs),
    "vjp": lambda f, inputs: func.vjp(f, *inputs)[1](inputs[0]),
    "jacrev": lambda f, inputs: func.jacrev(f, 3)(*inputs),
    "vmap": lambda f, inputs: vmap(f)(*stack_samples(inputs)),
    "vmap_different_randomness": lambda f, inputs: func.vmap(f, randomness="different")(*stack_samples(inputs)),
    "vmap_of_grad": lambda f, inputs: vmap(func.grad(get_loss(f), ALL_INPUTS))(*stack_samples(inputs)),
    "backward_of_vmap": lambda f, inputs: run_training(vmap(f), stack_samples(inputs)),
    "functionalize": lambda f, inputs: run_inference_and_training(func.functionalize(f), inputs),
    "functionalize_of_grad": lambda f, inputs: func.functionalize(func.grad(get_loss(f)))(*inputs),
    "jvp": lambda f, inputs: func.jvp(f, inputs, inputs),
    "jacfwd": bind_table(partial(func.jacfwd, randomness="same")),
    "linearize": lambda f, inputs: func.linearize(f, *inputs)[1](*inputs),
    "jacfwd_of_jacrev": bind_table(lambda loss: func.jacfwd(func.jacrev(loss), randomness="same")),
    "jacrev_of_jacrev": bind_table(lambda loss: func.jacrev(func.jacrev(loss))),
    "backward_of_grad": lambda f, inputs: run_training(func.grad(get_loss(f)), inputs),
    "batched_gradients": bind_table(lambda loss: partial(autograd_functional.jacobian, loss, vectorize=True)),
    "batched_hessian": bind_table(lambda loss: partial(autograd_functional.hessian, loss, vectorize=True)),
    "hvp": lambda f, inputs: autograd_functional.hvp(get_loss(f), inputs, inputs),
    "gradient_penalty": differentiate_penalty,
    "gradient_penalty_on_cpu": partial(run_in_mode, graph.save_on_cpu, differentiate_penalty),
    "gradient_penalty_in_checkpoint": lambda f, inputs: differentiate_penalty(
        partial(checkpoint, f, use_reentrant=False), inputs
    ),
    "third_derivative": differentiate_three_times,
    "dual_tensors": push_forward_duals,
    "dual_output_gradient": push_forward_through_backward,
}
SCENARIOS |= {name: Scenario(run, run, tolerance=1e-4) for name, run in TRANSFORMS.items()}


# Checkpointing


def make_selective_options(policy):
    contexts = partial(create_selective_checkpoint_contexts, lambda *_, **__: policy)
    return {"use_reentrant": False, "context_fn": contexts}


CHECKPOINT_OPTIONS = {
    "checkpoint_reentrant": {"use_reentrant": True},
    "checkpoint": {"use_reentrant": False},
    "checkpoint_debug": {"use_reentrant": False, "debug": True},
    **{f"checkpoint_{policy.name.lower()}": make_selective_options(policy) for policy in CheckpointPolicy},
}


def train_in_checkpoint(options, function, inputs):
    return run_training(partial(checkpoint, function, **options), inputs)


SCENARIOS |= {
    name: Scenario(partial(train_in_checkpoint, options), run_training) for name, options in CHECKPOINT_OPTIONS.items()
}


# Exporters. Each returns a function, given one, its example inputs and the names of each input's dynamic axes.


def export_program(function, inputs, axes, strict=False):
    shapes = (tuple(dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC) for dynamic in axes),)
    return torch.export.export(Calling(function), inputs, dynamic_shapes=shapes, strict=strict)


def trace_with_torchscript(function, inputs, axes):
    return import_name("torch.jit._trace", "trace")(Calling(function), inputs)  # PyTorch 2.16 has no public name for it


def trace_with_make_fx(function, inputs, axes, **options):
    mode = "symbolic" if any(axes) else "real"
    return make_fx(lambda *x: function(*x), tracing_mode=mode, _allow_non_fake_inputs=True, **options)(*inputs)


def compile_graph(function, inputs, axes):
    torch.compiler.reset()
    return torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=any(axes))


def export_to_onnx(how, function, inputs, axes):
    run = exported(Calling(function), inputs, axes, how)
    return lambda *tensors: run(*tensors)[0]


EXPORTERS = {
    "export": (lambda *arguments: export_program(*arguments).module(), run_inference_and_training),
    "export_strict": (lambda *arguments: export_program(*arguments, strict=True).module(), run_inference_and_training),
    "run_decompositions": (lambda *arguments: export_program(*arguments).run_decompositions().module(), run_inference),
    "jit_trace": (trace_with_torchscript, run_inference_and_training),
    "fx": (lambda function, *_: torch.fx.symbolic_trace(lambda q, k, v, table: function(q, k, v, table)), run_training),
    "make_fx": (trace_with_make_fx, run_inference_and_training),
    "make_fx_pre_dispatch": (partial(trace_with_make_fx, pre_dispatch=True), run_inference),
    "compile": (compile_graph, run_training),
    "onnx_torchscript": (partial(export_to_onnx, "torchscript"), run_inference),
    "onnx_dynamo": (partial(export_to_onnx, "dynamo"), run_inference),
}


def make_export_scenario(export, run, is_dynamic):
    """Return a scenario that runs the exported function on other inputs. A `BlockMask` fixes the token count."""

    def run_on_other_inputs(exported_function, has_fixed_length):
        sizes = (5, TOKEN_COUNT if has_fixed_length else 11) if is_dynamic else ()
        return run(exported_function, tuple(-x for x in make_inputs(*sizes)))

    def run_exported(function, inputs):
        axes = {} if not is_dynamic else {0: "batch"} if function.has_fixed_length else {0: "batch", 2: "tokens"}
        return run_on_other_inputs(export(function, inputs, [axes] * 3 + [{}]), function.has_fixed_length)

    return Scenario(run_exported, lambda function, _: run_on_other_inputs(function, function.has_fixed_length))


SCENARIOS |= {
    f"{name}_{'dynamic' if is_dynamic else 'static'}": make_export_scenario(export, run, is_dynamic)
    for name, (export, run) in EXPORTERS.items()
    for is_dynamic in (False, True)
}


# The matrix

FORWARD_MODE = "jvp", "jacfwd", "linearize", "dual_tensors", "jacfwd_of_jacrev"
UNSUPPORTED = {
    # `activate` leaves these to PyTorch, whose fused kernel has no forward-mode or second derivative.
    *product((*FORWARD_MODE, "jacrev_of_jacrev", "backward_of_grad"), ("activate", "activate_layer")),
    # PyTorch's unfused kernel modifies a tensor that these policies cache.
    *product(("checkpoint_must_save", "checkpoint_prefer_save"), ("activate_dropout",)),
    *product(("fx_static", "fx_dynamic"), ("flex", "flex_block_mask", "activate_layer")),
    # The fast path's op has no derivative and no TorchScript translation, and these modes fail on it or its layer.
    *product(("backward_of_vmap", "functionalize", "fake_cross_reference", "memory_tracker"), ("activate_layer",)),
    *product(("onnx_torchscript_static", "onnx_torchscript_dynamic"), ("activate_layer",)),
    *product(("jit_trace_static", "jit_trace_dynamic"), ("activate_layer",)),
}
PYTORCH_ERRORS = (
    "forward AD|not implemented|has been mutated|control flow|not installed as a submodule|mismatched number|"
    "cannot register a hook|to ONNX opset"
)
SLOW_EXPORTERS = "export_strict", "run_decompositions", "compile", "onnx_dynamo"
SLOW_EXPORTER_SUBJECTS = "sdpa_dropout", "flex_block_mask", "activate"


def pytest_generate_tests(metafunc):
    """Without `--exhaustive`, a slow exporter takes only dynamic shapes and one subject for each drop-in."""

    def is_selected(scenario, subject):
        if metafunc.config.getoption("exhaustive") or not scenario.startswith(SLOW_EXPORTERS):
            return True
        return scenario.endswith("_dynamic") and subject in SLOW_EXPORTER_SUBJECTS

    if metafunc.function is test_agrees_with_pytorch:
        cells = [cell for cell in product(SCENARIOS, SUBJECTS) if cell not in UNSUPPORTED and is_selected(*cell)]
        metafunc.parametrize(("scenario_name", "subject_name"), cells)


def bind_call(subject, call, attention):
    """Return `call` as a function of `make_inputs()`."""

    def function(q, k, v, table):
        return call(attention, q, k, v, table)

    function.has_fixed_length = subject.call is call_with_block_mask
    return function


def test_agrees_with_pytorch(scenario_name, subject_name):
    scenario, subject = SCENARIOS[scenario_name], SUBJECTS[subject_name]
    expected = scenario.run_expected(bind_call(subject, subject.equivalent_call, attend_unfused), make_inputs())
    with subject.context():
        actual = scenario.run(bind_call(subject, subject.call, subject.drop_in), make_inputs())
    torch.testing.assert_close(actual, expected, rtol=scenario.tolerance, atol=scenario.tolerance)


@pytest.mark.parametrize(("scenario_name", "subject_name"), sorted(UNSUPPORTED))
def test_pytorch_fails_in_each_unsupported_cell(scenario_name, subject_name):
    subject = SUBJECTS[subject_name]
    with pytest.raises(Exception, match=PYTORCH_ERRORS):
        SCENARIOS[scenario_name].run(bind_call(subject, subject.call, subject.original), make_inputs())


@pytest.mark.parametrize("subject_name", ["sdpa", "flex"])
def test_flop_counts_are_those_of_pytorchs_fused_attention(subject_name):
    subject = SUBJECTS[subject_name]
    with FlopCounterMode(display=False) as counter:
        run_training(bind_call(subject, subject.call, subject.drop_in), inputs := make_inputs())
    shape = inputs[0].shape
    assert counter.get_total_flops() == sdpa_flop_count(*[shape] * 3) + sdpa_backward_flop_count(*[shape] * 4)
