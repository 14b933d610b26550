"""Defines the ops that only programs exported by earlier releases contain, in terms of the current ones."""

from typing import Any

from torch import Tensor

from cann_bench.runtime.library import INPUTS, OpSignature, call_backward_op, select_present
from cann_bench.runtime.registration import define_op
from cann_bench.spec.tensors import QKV_INPUTS

_ARGUMENTS = f"Tensor grad_out, Tensor grad_lse, Tensor out, Tensor lse, Tensor lse_residual, bool grad_mask, {INPUTS}"
_SIGNATURE = OpSignature(_ARGUMENTS, "")


def _run_attention_backward(*arguments: Any) -> list[Tensor]:
    """Return the gradients that release 0.1.0 did. That of the mask is not summed over the batch or the heads."""
    tensors, settings = _SIGNATURE.unpack_call(arguments)
    with_mask = arguments[_SIGNATURE.arguments.index("grad_mask")]
    names = [*(f"grad_{name}" for name in select_present(QKV_INPUTS, tensors)), "delta"]
    if with_mask and "mask" in tensors:
        tensors["mask"] = tensors["mask"].expand(*tensors["lse"].shape[:2], *(1, 1, *tensors["mask"].shape)[-2:])
        names.append("grad_mask")
    grads = call_backward_op(tensors, settings, with_mask)
    return [grads[name] for name in names]


define_op(f"attention_backward({_ARGUMENTS}) -> Tensor[]", CompositeImplicitAutograd=_run_attention_backward)
