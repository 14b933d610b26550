"""The `torch.library` ops, through which tracers, modes and tensor subclasses see a call.

Exported programs name these ops and list their arguments, so a schema never changes: a new need gets a new op.
A function that is registered for several ops takes the op's name as its first argument.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from cann_bench.runtime import composite, gradients, higher_derivatives, onnx, plans
from cann_bench.runtime.internals import add_flop_formula, is_exporting
from cann_bench.runtime.plan_cache import get_cached_plan
from cann_bench.runtime.registration import define_op
from cann_bench.runtime.transforms import make_transformable
from cann_bench.spec import dropout
from cann_bench.spec.outputs import TRAINING_OUTPUTS, OutputSpec, get_backward_specs, get_forward_specs, make_dense_spec
from cann_bench.spec.problem import Problem, Settings
from cann_bench.spec.tensors import APPEND_TARGETS, CAPTURED, INPUT_AXES, QKV_INPUTS, Tensors, resolve_scales_name
from cann_bench.spec.validation import build_append_problem, build_backward_problem, build_seeded_problem, make_window

INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? q_rope, Tensor? k_rope, Tensor? mask, Tensor? sinks, Tensor? alibi_slopes, "
    "Tensor? q_offsets, Tensor? cu_seqlens_q, Tensor? cu_seqlens_k, Tensor? cache_seqlens, Tensor? block_table, "
    "Tensor? indices, Tensor? k_scales, Tensor? v_scales, Tensor? seed, "
    "float? softmax_scale, float softcap, bool causal, SymInt window_left, SymInt window_right, SymInt? q_offset, "
    "float k_scale, float v_scale, float dropout_p, bool precise, ScalarType? out_dtype, bool return_lse, "
    "bool heads_first, SymInt? max_seqlen_q, SymInt? max_seqlen_k"
)
_TRAINING_INPUTS = f"{INPUTS}, bool transposed"
_MODS = f"str functions, SymInt[] integers, float[] floats, {', '.join(f'Tensor? {name}' for name in CAPTURED)}"
_STATE = "Tensor out, Tensor lse, Tensor lse_residual"
_SAVED = f"{_STATE}, Tensor? out_residual, {_TRAINING_INPUTS}"
_BACKWARD_INPUTS = f"bool with_mask, Tensor grad_out, Tensor? grad_lse, {_SAVED}"
_GRADS = (
    "Tensor grad_q, Tensor grad_k, Tensor grad_v, Tensor grad_q_rope, Tensor grad_k_rope, Tensor grad_mask, "
    "Tensor grad_sinks, Tensor delta"
)
_VARIANT_GRADS = f"{_GRADS}, {', '.join(f'Tensor grad_{name}' for name in CAPTURED)}"
_APPEND_INPUTS = (
    "Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor k, Tensor? v, Tensor start_positions, Tensor? block_table, "
    "Tensor? cu_seqlens, {}? k_scales, {}? v_scales, float k_scale, float v_scale"
)
# The `Settings` field of each op argument that has one
_FIELDS = {name: name for name in Settings._fields}
_FIELDS |= {"learned": "captured_grad_slots", "learns_alibi": "alibi_requires_grad"}


class OpSignature:
    """Converts between an op's positional arguments and outputs, and dictionaries keyed by their names."""

    def __init__(self, arguments: str, outputs: str) -> None:
        self.schema = f"({arguments}) -> ({outputs})"
        self.arguments = [argument.split()[-1] for argument in arguments.split(", ")]
        self.outputs = [output.split()[-1] for output in outputs.split(", ") if output]
        self._tensors = [argument.split()[-1] for argument in arguments.split(", ") if argument.startswith("Tensor")]

    def pack_arguments(self, tensors: Tensors, scalars: dict[str, Any]) -> list[Any]:
        """Return the op's positional arguments. One argument takes either kind of scales: see `resolve_scales_name`."""
        tensors = {name.replace("_stored_", "_"): tensor for name, tensor in tensors.items()}
        return [tensors.get(x) if x in self._tensors else scalars[_FIELDS.get(x, x)] for x in self.arguments]

    def unpack_arguments(self, arguments: Sequence[Any]) -> tuple[Tensors, dict[str, Any]]:
        """Return the tensors and the scalars among the op's positional `arguments`."""
        scalars = dict(zip(self.arguments, arguments, strict=True))
        tensors = {name: tensor for name in self._tensors if (tensor := scalars.pop(name)) is not None}
        return {resolve_scales_name(name, tensor): tensor for name, tensor in tensors.items()}, scalars

    def unpack_call(self, arguments: Sequence[Any]) -> tuple[Tensors, Settings]:
        tensors, scalars = self.unpack_arguments(arguments)
        window = make_window(scalars["causal"], scalars["window_left"], scalars["window_right"])
        fields: dict[str, Any] = {
            _FIELDS[name]: tuple(x) if isinstance(x, list) else x for name, x in scalars.items() if name in _FIELDS
        }
        return tensors, Settings(window=window, **fields)

    def pack_outputs(self, outputs: Tensors, like: Tensor) -> tuple[Tensor, ...]:
        """Return the op's outputs. An op cannot return None, so one that `outputs` lacks is an empty tensor."""
        return tuple(outputs[name] if name in outputs else like.new_empty(0) for name in self.outputs)


# The "variant" ops take a `score_mod` or `mask_mod`. "alibi_gradients" also differentiates `alibi_slopes`.
_SIGNATURES = {
    "attention": OpSignature(INPUTS, _STATE),
    "variant": OpSignature(f"{INPUTS}, {_MODS}", _STATE),
    "attention_for_training": OpSignature(_TRAINING_INPUTS, f"{_STATE}, Tensor out_residual"),
    "variant_for_training": OpSignature(f"{_TRAINING_INPUTS}, {_MODS}", f"{_STATE}, Tensor out_residual"),
    "attention_gradients": OpSignature(_BACKWARD_INPUTS, _GRADS),
    "variant_gradients": OpSignature(f"{_BACKWARD_INPUTS}, {_MODS}, int[] learned", _VARIANT_GRADS),
    "alibi_gradients": OpSignature(
        f"{_BACKWARD_INPUTS}, {_MODS}, int[] learned, bool learns_alibi", f"{_VARIANT_GRADS}, Tensor grad_alibi_slopes"
    ),
    "append_kv": OpSignature(_APPEND_INPUTS.format("Tensor", "Tensor"), ""),
    "append_kv_and_scales": OpSignature(_APPEND_INPUTS.format("Tensor(c!)", "Tensor(d!)"), ""),
}
_BACKWARD_OPS = "attention_gradients", "variant_gradients", "alibi_gradients"


def call_forward_op(problem: Problem, tensors: Tensors, is_training: bool = False) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE of `problem`. With `is_training`, the op saves residuals for the backward pass."""
    settings = problem.settings._replace(out_dtype=problem.out_dtype)  # the op is not given the `out` that may set it
    state = compute_attention_state(tensors, settings, is_training)
    return state["out"], state["lse"]


def compute_attention_state(tensors: Tensors, settings: Settings, is_training: bool = False) -> Tensors:
    """Return the outputs of a forward op by name. They include `out`, `lse` and `lse_residual`, which a merge needs."""
    name = "variant" if settings.functions else "attention"
    return _call_op(f"{name}_for_training" if is_training else name, tensors, settings)


def call_backward_op(tensors: Tensors, settings: Settings, with_mask: bool) -> Tensors:
    """Return the gradients under the names that `gradients.plan_gradients` gives them."""
    if higher_derivatives.requires_composite(tensors):
        names = select_present([*QKV_INPUTS, "sinks", *["mask"] * with_mask, *settings.score_mod_grad_inputs], tensors)
        grads = higher_derivatives.compute_gradients(tensors, settings, names)
        return {f"grad_{name}": grad for name, grad in grads.items()}
    prefix = "alibi" if settings.alibi_requires_grad else "variant" if settings.functions else "attention"
    return _call_op(f"{prefix}_gradients", tensors, settings, with_mask)


def _call_op(op_name: str, tensors: Tensors, settings: Settings, with_mask: bool = False) -> Tensors:
    add_flop_formula(getattr(torch.ops.cann_bench, op_name), partial(_count_flops, op_name))
    signature, (left, right) = _SIGNATURES[op_name], settings.window
    scalars = settings._asdict() | {"causal": False, "window_left": left, "window_right": right, "with_mask": with_mask}
    return dict(zip(signature.outputs, _OPS[op_name](*signature.pack_arguments(tensors, scalars)), strict=True))


def call_append_op(tensors: Tensors, k_scale: float, v_scale: float) -> None:
    if onnx.is_exporting_to_onnx():
        onnx.raise_unsupported("append_kv")
    op_name = "append_kv_and_scales" if "k_stored_scales" in tensors or "v_stored_scales" in tensors else "append_kv"
    arguments = _SIGNATURES[op_name].pack_arguments(tensors, {"k_scale": k_scale, "v_scale": v_scale})
    getattr(torch.ops.cann_bench, op_name)(*arguments)


def draw_seed(device: torch.device) -> Tensor:
    """Return a dropout seed that stays the same if `torch.compile` recomputes it in the backward pass.

    The compiler restores the generator's state only inside a checkpoint, and only if Inductor has not replaced the op
    with one of its own, as it does `randint`. A new empty argument prevents two draws from being merged into one.
    """
    if torch.compiler.is_dynamo_compiling() and torch.is_grad_enabled() and not is_exporting():
        return checkpoint(_call_seed_op, torch.empty(1, dtype=torch.int32, device=device), use_reentrant=False)
    return dropout.draw_seed(device)


def _call_seed_op(like: Tensor) -> Tensor:
    return torch.ops.cann_bench.draw_seed(like)


def _draw_seed(like: Tensor) -> Tensor:
    return dropout.draw_seed(like.device)


def select_present(names: Iterable[str], tensors: Tensors) -> list[str]:
    return [name for name in names if name in tensors]


def _allocate_outputs(op_name: str, specs: dict[str, OutputSpec], like: Tensor) -> tuple[Tensor, ...]:
    outputs = {name: like.new_empty_strided(x.shape, x.strides, dtype=x.dtype) for name, x in specs.items()}
    return _SIGNATURES[op_name].pack_outputs(outputs, like)


def _run_forward(op_name: str, *arguments: Any) -> tuple[Tensor, ...]:
    signature = _SIGNATURES[op_name]
    tensors, settings = signature.unpack_call(arguments)
    get_cached_plan(plans.plan_forward, tensors, build_seeded_problem, tuple(signature.outputs), settings).run(tensors)
    return signature.pack_outputs(tensors, tensors["q"])


def _run_fake_forward(op_name: str, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, settings = _SIGNATURES[op_name].unpack_call(arguments)
    specs = get_forward_specs(build_seeded_problem(tensors, settings), TRAINING_OUTPUTS)
    return _allocate_outputs(op_name, specs, tensors["q"])


def _count_flops(op_name: str, *arguments: Any, **_: Any) -> int:
    """Return an op's FLOPs by PyTorch's formula, which ignores masks, or 0 if tensors' values decide the key count."""
    tensors, settings = _SIGNATURES[op_name].unpack_call(arguments)
    problem = build_seeded_problem({name: t for name, t in tensors.items() if name in INPUT_AXES}, settings)
    if not composite.is_dense(problem, tensors):
        return 0
    qk_matmuls, pv_matmuls = (3, 2) if op_name in _BACKWARD_OPS else (1, 1)
    score_count = problem.batch_size * problem.num_q_heads * problem.seqlen_q * problem.seqlen_k
    return 2 * score_count * (qk_matmuls * (problem.head_dim + problem.rope_dim) + pv_matmuls * problem.head_dim_v)


def _trace_forward(op_name: str, mode: Any, op: Any, types: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Trace the op itself, or standard ops when `torch.onnx.export` retraces an exported program that contains it."""
    if not onnx.is_exporting_to_onnx():
        return mode.__torch_dispatch__(op, types, arguments, keywords)
    tensors, settings = _SIGNATURES[op_name].unpack_call(arguments)
    with mode:
        out, lse = onnx.compute_attention(build_seeded_problem(tensors, settings), tensors)
        return out, lse, torch.zeros_like(lse)


def _save_forward(op_name: str, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.signature = _SIGNATURES[op_name]
    tensors, ctx.settings = ctx.signature.unpack_call(inputs)
    outputs = dict(zip(ctx.signature.outputs, output, strict=True))
    ctx.mark_non_differentiable(*(outputs[name] for name in outputs if name.endswith("_residual")))
    if outputs["out"].dtype == torch.float32:
        outputs.pop("out_residual", None)
    gradients.save_tensors(ctx, tensors | outputs)


def _find_inputs_requiring_grad(ctx: Any, tensors: Tensors) -> list[str]:
    unused_inputs = gradients.find_unused_inputs(tensors, ctx.settings)
    return [name for name in compress(ctx.signature.arguments, ctx.needs_input_grad) if name not in unused_inputs]


def _differentiate_forward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = gradients.restore_tensors(ctx, *output_grads[:2])
    input_names = _find_inputs_requiring_grad(ctx, tensors)
    settings = gradients.select_score_mod_grads(ctx.settings, input_names)
    run_backward = partial(call_backward_op, settings=settings, with_mask="mask" in input_names)
    return tuple(map(gradients.compute_input_grads(run_backward, tensors, input_names).get, ctx.signature.arguments))


def _run_backward(op_name: str, with_mask: bool, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, settings = _SIGNATURES[op_name].unpack_call((with_mask, *arguments))
    run_backward = get_cached_plan(gradients.plan_gradients, tensors, settings, with_mask and "mask" in tensors)
    return _SIGNATURES[op_name].pack_outputs(run_backward(tensors), tensors["q"])


def _run_fake_backward(op_name: str, with_mask: bool, *arguments: Any) -> tuple[Tensor, ...]:
    tensors, settings = _SIGNATURES[op_name].unpack_call((with_mask, *arguments))
    specs = get_backward_specs(build_backward_problem(tensors, settings), tensors, with_mask=False)
    for name in select_present(["sinks", *["mask"] * with_mask, *settings.score_mod_grad_inputs], tensors):
        specs[f"grad_{name}"] = make_dense_spec(tensors[name].shape)
    return _allocate_outputs(op_name, specs, tensors["q"])


def _save_backward(op_name: str, ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.signature = _SIGNATURES[op_name]
    tensors, ctx.settings = ctx.signature.unpack_call(inputs)
    ctx.mark_non_differentiable(output[ctx.signature.outputs.index("delta")])
    gradients.save_tensors(ctx, tensors, higher_derivatives.GRADIENT_INPUTS)


def _differentiate_backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = dict(zip(ctx.names, ctx.saved_tensors, strict=True))
    cotangents = {
        name.removeprefix("grad_"): grad
        for name, grad in zip(ctx.signature.outputs, output_grads, strict=True)
        if grad is not None and name.removeprefix("grad_") in tensors
    }
    input_names, grads = select_present(_find_inputs_requiring_grad(ctx, tensors), tensors), {}
    if cotangents and input_names:
        grads = higher_derivatives.differentiate_gradients(tensors, ctx.settings, cotangents, input_names)
    return tuple(map(grads.get, ctx.signature.arguments))


def _run_append(op_name: str, *arguments: Any) -> None:
    tensors, scales = _SIGNATURES[op_name].unpack_arguments(arguments)
    get_cached_plan(plans.plan_append, tensors, *scales.values())(tensors)


def _run_fake_append(op_name: str, *arguments: Any) -> None:
    tensors, scales = _SIGNATURES[op_name].unpack_arguments(arguments)
    build_append_problem(tensors, **scales)


def _run_negated_append(op_name: str, *arguments: Any) -> None:
    """Resolve lazily negated views. PyTorch's own fallback fails on an op that mutates inputs and returns nothing."""
    tensors, scales = _SIGNATURES[op_name].unpack_arguments(arguments)
    for name in select_present(APPEND_TARGETS, tensors):
        if tensors[name].is_neg():
            raise ValueError(f"{name} is written to, so it must not be a lazily negated view: call resolve_neg() on it")
    call_append_op({name: tensor.resolve_neg() for name, tensor in tensors.items()}, **scales)


def _define_differentiable_op(name: str, kernel: Any, fake: Any, save: Any, backward: Any, trace: Any = None) -> Any:
    derivative, schema = (partial(save, name), backward), name + _SIGNATURES[name].schema
    trace = trace and partial(trace, name)
    define_op(schema, partial(fake, name), derivative, trace=trace, CompositeExplicitAutograd=partial(kernel, name))
    return make_transformable(getattr(torch.ops.cann_bench, name), *derivative)


_FORWARD = _run_forward, _run_fake_forward, _save_forward, _differentiate_forward
_BACKWARD = _run_backward, _run_fake_backward, _save_backward, _differentiate_backward
_OPS = {name: _define_differentiable_op(name, *_FORWARD, _trace_forward) for name in ("attention", "variant")}
_OPS |= {name: _define_differentiable_op(name, *_FORWARD) for name in _SIGNATURES if name.endswith("_for_training")}
_OPS |= {name: _define_differentiable_op(name, *_BACKWARD) for name in _BACKWARD_OPS}
for _name in "append_kv", "append_kv_and_scales":
    _fake, _kernel, _negated = (partial(f, _name) for f in (_run_fake_append, _run_append, _run_negated_append))
    define_op(_name + _SIGNATURES[_name].schema, _fake, CompositeExplicitAutograd=_kernel, Negative=_negated)
define_op(
    "draw_seed(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded], CompositeExplicitAutograd=_draw_seed
)
