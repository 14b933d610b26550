"""Records the operations of `score_mod` and `mask_mod` by calling them on proxies, at every attention call.

Recording computes nothing, so it takes microseconds, and captured scalars and tensors are never stale. The result is a
text of scalar instructions in SSA form, such as

    Tensor.__sub__(v3,v4);small();Tensor.__le__(v5,v6);mask_mod(v7)

`v0` to `v4` are the score and the four indices, and instruction n defines `v<n+5>`. Exported programs store these
texts, so their meaning, which `replay` defines, must never change.
"""

from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from cann_bench.spec.scores import decompositions, indexing, unrolling
from cann_bench.spec.scores.dtypes import check_dtype
from cann_bench.spec.scores.expressions import INDEX_BITS
from cann_bench.spec.scores.proxies import OPERATORS, ArrayProxy, CapturedProxy, Proxy, ScalarProxy
from cann_bench.spec.scores.replay import INPUT_DTYPES, INPUT_TYPES, NAMESPACES, check_instruction_count, extend_types

# If the left operand is a real tensor, `__torch_function__` receives an operator under either of these names.
_OPERATOR_METHODS = {pattern.format(name): f"__{name}__" for name in OPERATORS for pattern in ("{}", "__{}__")}
_IN_PLACE_METHODS = {f"__i{name}__": f"__{name}__" for name in OPERATORS}
# These accept a tensor in place of a Python scalar, so it is lifted to a run-time argument. Other ops inline it.
_SCALAR_LIFTING_OPS = frozenset(
    (
        *OPERATORS,
        *("subtract", "multiply", "div", "divide", "true_divide", "floor_divide", "remainder", "fmod"),
        *("where", "clamp", "clip", "clamp_min", "clamp_max", "masked_fill"),
        *("less", "less_equal", "greater", "greater_equal", "not_equal"),
        *("bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift", "bitwise_right_shift"),
    )
)
_OPERAND_KEYWORDS = "input", "other", "min", "max", "value"
_EMBEDDING_OPTIONS = "padding_idx", "max_norm"
_SMALL_LIMIT = 1 << INDEX_BITS - 1


def call_mod(mod_name: str, function: Any, inputs: list[Any]) -> Any:
    """Return the result of `function` as "score_mod" or "mask_mod", for `inputs`: the score and the four indices."""
    if not callable(function):
        raise TypeError(f"{mod_name} must be a function or None, got {type(function).__name__}")
    result = function(*(inputs if mod_name == "score_mod" else inputs[1:]))
    if not isinstance(result, (Proxy, Tensor, Real)):
        raise TypeError(f"{mod_name} must return a tensor of one element, got {type(result).__name__}")
    return result


class Recording:
    """The instructions of one call's `score_mod` and `mask_mod`, and the scalars and tensors that they read."""

    def __init__(self, device: torch.device, score_mod: Any = None, mask_mod: Any = None) -> None:
        self.device, self._was_grad_enabled = device, torch.is_grad_enabled()
        self.instructions: list[str] = []
        self.integers: list[int] = []
        self.floats: list[float] = []
        self.captured: list[Tensor] = []  # indexed by slot
        self._names_by_instruction: dict[str, str] = {}
        self._types = list(INPUT_TYPES)  # extended only when a dtype is read
        for mod_name, function in ("score_mod", score_mod), ("mask_mod", mask_mod):
            if function is not None:
                self.add_output(mod_name, call_mod(mod_name, function, self.make_inputs()))

    @property
    def text(self) -> str:
        return ";".join(self.instructions)

    def make_inputs(self) -> list[ScalarProxy]:
        return [ScalarProxy(self, f"v{index}", dtype) for index, dtype in enumerate(INPUT_DTYPES)]

    def add_output(self, mod_name: str, result: Any) -> None:
        self.add_instruction(f"{mod_name}({self._add_operand(result)})")

    def add_torch_function(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Record a call that PyTorch forwarded to `Proxy.__torch_function__`, and return its result."""
        name = function.__name__.removeprefix("special_").replace("log_sigmoid", "logsigmoid")
        if name == "__getitem__":
            return CapturedProxy(self, arguments[0])[arguments[1]]
        if name == "embedding" and all(x is None for x in (*arguments[2:4], *map(keywords.get, _EMBEDDING_OPTIONS))):
            return CapturedProxy(self, arguments[1])[arguments[0]]
        if function is Tensor.__matmul__:
            return self.add_call("Tensor", "matmul", arguments, keywords)
        if name in decompositions.TABLE and getattr(torch.linalg, name.removeprefix("linalg_"), None) is function:
            return self.add_call("torch", name, arguments, keywords)
        if (name in _OPERATOR_METHODS or name in _IN_PLACE_METHODS) and not keywords:
            return self.add_call("Tensor", _OPERATOR_METHODS.get(name, name), arguments, {})
        for namespace, module in NAMESPACES.items():
            if getattr(module, name, None) is function:
                return self.add_call(namespace, name, arguments, keywords)
        raise NotImplementedError(f"score_mod and mask_mod cannot use {function}")

    add_indexing = staticmethod(indexing.apply_index)  # `proxies` cannot import `indexing`, which imports it

    def add_call(self, namespace: str, name: str, arguments: Any, keywords: dict[str, Any]) -> Any:
        """Record a call of the function `name` in `NAMESPACES[namespace]`, and return its result."""
        if name in _IN_PLACE_METHODS or (name[-1] == "_" != name[0] and hasattr(Tensor, name[:-1])):
            value = self.add_call("Tensor", _IN_PLACE_METHODS.get(name, name[:-1]), arguments, keywords)
            return self._assign_in_place(arguments[0], value)
        if name.endswith("_") and not name.endswith("__"):
            raise NotImplementedError(f"score_mod and mask_mod cannot use {name}, which works in place")
        if self._was_grad_enabled and not torch.is_grad_enabled():
            raise NotImplementedError("score_mod and mask_mod cannot use autograd.Function or no_grad: use detach()")
        if name in decompositions.TABLE:
            return decompositions.call_decomposition(self, name, arguments, keywords)
        if name in ("to", "type_as"):  # these read only the dtype of a second tensor
            name, arguments = "to", [arguments[0], *[getattr(x, "dtype", x) for x in arguments[1:]]]
        if any(getattr(x, "ndim", 0) for x in (*arguments, *keywords.values())):
            return unrolling.map_elements(self, namespace, name, arguments, keywords)
        lift = name.strip("_") in _SCALAR_LIFTING_OPS
        if name.strip("_") == "pow" and len(arguments) == 2 and isinstance(arguments[1], Real):
            lift = 2 * arguments[1] not in range(-8, 9)  # a constant exponent lowers to products and a square root
        texts = [self._format_argument(x, lift) for x in arguments]
        texts += [f"{key}={self._format_argument(x, lift and key in _OPERAND_KEYWORDS)}" for key, x in keywords.items()]
        return ScalarProxy(self, self.add_instruction(f"{namespace}.{name}({','.join(texts)})"))

    def _assign_in_place(self, target: Any, value: Any) -> Any:
        if not isinstance(target, (ScalarProxy, ArrayProxy)):  # later uses of a real tensor would not be recorded
            raise NotImplementedError(
                "score_mod and mask_mod cannot modify a tensor in place unless it derives from their arguments: "
                "write total = total + x for total += x"
            )
        if not torch.can_cast(value.dtype, target.dtype):
            raise TypeError(f"score_mod and mask_mod cannot write a {value.dtype} into a {target.dtype} in place")
        if isinstance(target, ScalarProxy):
            target.name = self._add_operand(value if value.dtype == target.dtype else value.to(target.dtype))
        else:
            values = unrolling.unroll_tensor(self, value).reshape(target.shape)
            for element, new_element in zip(target.elements.flat, values.flat, strict=True):
                self._assign_in_place(element, new_element)
        return target

    def add_constant(self, value: int) -> ScalarProxy:
        return ScalarProxy(self, self._add_instruction_once(f"constant({value})"), torch.int64)

    def add_load(self, tensor: Tensor, indices: list[Any]) -> Any:
        if 0 in tensor.shape:
            raise IndexError(f"score_mod and mask_mod cannot index an empty tensor of shape {list(tensor.shape)}")
        slots = [slot for slot, captured in enumerate(self.captured) if captured is tensor]
        if not slots:
            slots = [len(self.captured)]
            self.captured.append(tensor)
        dtype, index_text = check_dtype(tensor.dtype), "".join([f",{self._add_operand(index)}" for index in indices])
        return ScalarProxy(self, self._add_instruction_once(f"load({slots[0]},{dtype}{index_text})"), dtype)

    def infer_dtype(self, value_name: str) -> torch.dtype:
        extend_types(self._types, self.instructions[len(self._types) - len(INPUT_TYPES) :])
        return self._types[int(value_name[1:])].dtype

    def _add_operand(self, x: Any) -> str:
        """Return the value name of `x`, after adding any instruction that defines it."""
        if isinstance(x, ScalarProxy):
            return x.name
        if isinstance(x, (Tensor, Proxy)):
            return unrolling.to_scalar(self, x).name
        if isinstance(x, bool):
            return self.add_instruction(f"constant({x})")
        if isinstance(x, (int, torch.SymInt, Integral)):
            self.integers.append(torch.sym_int(x))
            return self.add_instruction("small()" if -_SMALL_LIMIT < self.integers[-1] < _SMALL_LIMIT else "long()")
        if isinstance(x, torch.SymFloat):  # as an op argument, each new value would make `torch.compile` recompile
            dtype = torch.float32 if self.device.type == "npu" else torch.float64  # Ascend has no float64
            tensor = torch.ones((), dtype=dtype, device=self.device) * x
            return self.add_instruction(f"weak({self._add_operand(tensor)})")
        if isinstance(x, Real):
            self.floats.append(float(x))
            return self.add_instruction("float()")
        raise TypeError(f"score_mod and mask_mod cannot compute with a {type(x).__name__}")

    def _format_argument(self, x: Any, lift_scalar: bool) -> str:
        if isinstance(x, (tuple, list)):
            return "(" + "".join([f"{self._format_argument(item, False)}," for item in x]) + ")"
        if isinstance(x, torch.device) or (isinstance(x, str) and x.partition(":")[0] == self.device.type):
            return "None"
        if x is None or isinstance(x, (str, torch.dtype)) or (isinstance(x, bool) and not lift_scalar):
            return repr(x)
        if isinstance(x, Real) and not lift_scalar:
            return str(int(x) if isinstance(x, Integral) else float(x))
        return self._add_operand(x)

    def _add_instruction_once(self, text: str) -> str:
        if text not in self._names_by_instruction:  # a repeated load would add a scatter-add to the backward pass
            self._names_by_instruction[text] = self.add_instruction(text)
        return self._names_by_instruction[text]

    def add_instruction(self, text: str) -> str:
        """Append the instruction `text`, and return the name of its value."""
        self.instructions.append(text)
        check_instruction_count(len(self.instructions))
        return f"v{len(self.instructions) + 4}"
