"""The error codes for invalid values that compiled code detects, and the exceptions that they become."""

from enum import IntEnum, auto

from cann_bench.backends.cpu.data.job import ErrorRecord
from cann_bench.spec.tensors import CAPTURED, Tensors


class ErrorCode(IntEnum):
    Q_START = auto()
    Q_ENTRY = auto()
    K_START = auto()
    K_ENTRY = auto()
    LENGTH = auto()
    MASK_LENGTH = auto()
    OFFSET = auto()
    PAGE = auto()
    INDEX = auto()
    POSITION = auto()
    K_SCALE = auto()
    V_SCALE = auto()
    CAPTURED_INDEX = auto()
    DIVISOR = auto()


_START_MESSAGE = " must start with 0, got {value}"
_ENTRY_MESSAGE = "[{index}] is {value}, but must be from the previous entry ({min_value}) to the {max_value} tokens"
_SCALE_MESSAGE = "[{index}] must be a finite number from 1.18e-38 to 3.4e+38"
_MESSAGES = {
    ErrorCode.Q_START: "{cu_seqlens}" + _START_MESSAGE,
    ErrorCode.Q_ENTRY: "{cu_seqlens}" + _ENTRY_MESSAGE,
    ErrorCode.K_START: "cu_seqlens_k" + _START_MESSAGE,
    ErrorCode.K_ENTRY: "cu_seqlens_k" + _ENTRY_MESSAGE,
    ErrorCode.LENGTH: "cache_seqlens[{index}] is {value}, but must be from 0 to the cache's capacity of {max_value}",
    ErrorCode.MASK_LENGTH: "mask covers {max_value} keys, but must cover cache_seqlens[{index}], which is {value}",
    ErrorCode.OFFSET: "q_offset[{index}] is {value}, but must be from {min_value} to {max_value}",
    ErrorCode.PAGE: "block_table[{index}] holds page {value}, but the cache's pages are 0 to {max_value}",
    ErrorCode.INDEX: "indices holds {value} for sequence {index}, but must hold -1 or a position up to {max_value}",
    ErrorCode.POSITION: "start_positions[{index}] is {value}, but must be from 0 to {max_value} for its tokens to fit",
    ErrorCode.K_SCALE: "k_scale" + _SCALE_MESSAGE,
    ErrorCode.V_SCALE: "v_scale" + _SCALE_MESSAGE,
}


def make_exception(error: ErrorRecord, tensors: Tensors) -> Exception:
    if error.code == ErrorCode.CAPTURED_INDEX:
        shape = list(tensors[CAPTURED[error.index]].shape)
        return IndexError(f"score_mod or mask_mod has an index that is out of range for its tensor of shape {shape}")
    if error.code == ErrorCode.DIVISOR:
        return ZeroDivisionError("score_mod or mask_mod divides an integer by zero")
    fields = {name: getattr(error, name) for name in ErrorRecord.fields}
    cu_seqlens = "cu_seqlens_q" if "q" in tensors else "cu_seqlens"
    return ValueError(_MESSAGES[ErrorCode(error.code)].format(cu_seqlens=cu_seqlens, **fields))
