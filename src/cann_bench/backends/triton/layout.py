"""The strides of a call's tensors, and what compiled code may assume of them."""

from typing import NamedTuple

from torch import Tensor

from cann_bench.backends.triton.formats import get_encoding
from cann_bench.backends.triton.kernel import VECTOR_BYTES, TensorSpecialization
from cann_bench.backends.triton.targets import Target
from cann_bench.spec.tensors import ROW_TENSORS, Strides, Tensors, get_strides

VECTORIZED = ROW_TENSORS | {"mask"}
_MAX_INT32_TOKEN_STRIDE = 2**31 // 512 - 1  # offsets within the largest tile still fit 32 bits


class PointerAlignment(NamedTuple):
    """The inputs of a plan that only the tensors' addresses tell."""

    misaligned: frozenset[str] = frozenset()
    v_is_k: bool = False


class CallLayout(NamedTuple):
    strides: dict[str, Strides]
    specializations: dict[str, TensorSpecialization]

    @property
    def needs_int64_offsets(self) -> bool:
        return any(max(stride) >= 2**31 or stride.token > _MAX_INT32_TOKEN_STRIDE for stride in self.strides.values())


def get_layout(tensors: Tensors, alignment: PointerAlignment, target: Target, heads_first: bool = False) -> CallLayout:
    layout = CallLayout({name: get_strides(name, tensor, heads_first) for name, tensor in tensors.items()}, {})
    for name, tensor in tensors.items():
        is_aligned, const_strides = _specialize_strides(name, tensor, layout.strides[name], heads_first)
        is_aligned &= name not in alignment.misaligned
        encoding = get_encoding(tensor.dtype, target)
        layout.specializations[name] = TensorSpecialization(encoding, is_aligned, const_strides)
    return layout


def _specialize_strides(
    name: str, tensor: Tensor, stride: Strides, heads_first: bool
) -> tuple[bool, tuple[int | None, ...]]:
    """Return whether `stride` keeps the rows of `tensor` aligned, and its fields that are compiled in."""
    if name not in VECTORIZED or stride.column != 1:
        return False, (None,) * 4
    const_token = const_head = None
    stride_bits = stride.batch | stride.token | stride.head
    if name == "mask":  # its rows must also end on a vector boundary, since their length is not a constant
        stride_bits |= tensor.shape[-1]
    else:
        # Constant strides save arithmetic and registers, but a new length must not need a new kernel. So only the
        # token stride and smaller ones are compiled in: no length is a factor of those.
        token_stride, head_stride = tensor.stride()[-3:-1][:: -1 if heads_first else 1]
        if stride.token == 0 and token_stride * tensor.itemsize % VECTOR_BYTES:  # one token, whose stride is arbitrary
            token_stride = 0
        if not (0 < stride.batch < token_stride or token_stride > _MAX_INT32_TOKEN_STRIDE):
            const_token, const_head = token_stride, stride.head if head_stride < token_stride else None
    return stride_bits * tensor.itemsize % VECTOR_BYTES == 0, (None, const_token, const_head, 1)


def get_page_geometry(tensors: Tensors, cache_name: str) -> tuple[int, int]:
    """Return the page size and the page count of a cache, or zeros if the call has no block table."""
    cache = tensors[cache_name]
    return (max(cache.shape[1], 1), len(cache)) if "block_table" in tensors else (0, 0)


def count_scale_groups(tensors: Tensors, name: str) -> int:
    """Return the number of stored scales in a row of `name`, which is "k" or "v", or 1 if it has none."""
    return tensors[f"{name}_stored_scales"].shape[-1] if f"{name}_stored_scales" in tensors else 1
