"""Implements one layer of a quantized cache. The names of this module and of `QuantisedLayer` are a stored format."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from cann_bench.integrations.transformers.quantized_kv import QUANT_CONFIGS, QuantizedKV, quantize_tokens

DISABLE_HINT = "call enable(model) without kv_cache"
disable_compilation = torch.compiler.disable(reason="a quantized cache changes shape: compile without fullgraph")

_FORMAT_VERSION = 1
_MIN_TOKENS = 64  # a shorter cache stays unquantized, since its mean would be a poor estimate
_CROPPED_POSITION = -1  # the `first_position` of a sequence whose first token was cropped


class QuantisedLayer(CacheLayerMixin):
    """Replaces a `DynamicLayer` or a `DynamicSlidingWindowLayer`.

    At first `tail` holds every token. After `start_quantizing`, `quantized` holds every token and `tail` is an
    unquantized copy of the last few, so cropping never has to restore a token.
    """

    is_croppable = True

    def __init__(self, kv_cache: str, sliding_window: int | None = None, record_past: bool = False) -> None:
        self.kv_cache, self.sliding_window, self.record_past = kv_cache, sliding_window, record_past
        self.is_update_allowed = False  # True only during an enabled model's forward pass
        self.reset()

    def reset(self) -> None:
        self.token_range = range(0)  # the positions of the cached tokens
        self.tail: tuple[Tensor, ...] = ()  # keys and values, `[B,H,T,X]`
        self.quantized: QuantizedKV | None = None

    @disable_compilation
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not self.is_update_allowed:
            raise ValueError(f"this cache is quantized, so its model needs enable(model, kv_cache={self.kv_cache!r})")
        new, new_count = (key_states, value_states), key_states.shape[2]
        kv_length, kv_offset = self.get_mask_sizes(new_count)
        if self.quantized is not None or self.tail:
            self._adapt_to_inputs(*new)
        tail = tuple(torch.cat(pair, 2) for pair in zip(self.tail, new, strict=True)) if self.tail else new
        if self.quantized is not None:
            self.quantized.reserve_slots(self.token_range, new_count)
            self.quantized.write_tokens(*new, self.token_range.stop)
            tail = tail if QUANT_CONFIGS[self.kv_cache].tail_length else ()
        view = CacheView(self, kv_offset, kv_length, _slice_last_tokens(tail, kv_length), self.quantized)
        self.tail, self.token_range = tail, range(self.token_range.start, self.token_range.stop + new_count)
        self._evict_tokens(apply_window=not self.record_past)
        return KVProxy(view, key_states), KVProxy(view, value_states)

    def _adapt_to_inputs(self, keys: Tensor, values: Tensor) -> None:
        """Check the batch size of `keys`, and cast to their dtype, since the cache may come from another model."""
        batch_size = len(self.tail[0] if self.quantized is None else self.quantized.slots["k"])
        if len(keys) != batch_size:
            raise ValueError(
                f"this cache has batch size {batch_size}, but the model's input has {len(keys)}. For beams or several "
                "samples of a cached prompt, call the cache's batch_repeat_interleave first"
            )
        self.tail = tuple(old.to(new.dtype) for old, new in zip(self.tail, (keys, values), strict=False))
        if self.quantized is not None:
            self.quantized.cast_unquantized(keys.dtype, values.dtype)

    @disable_compilation
    def start_quantizing(self, mask: Tensor | None, is_latent: bool) -> None:
        """Quantize `tail` if it has enough tokens. Attention calls this, since only its `mask` identifies padding."""
        if self.quantized is not None or self.token_range.stop < _MIN_TOKENS or not self.tail:
            return
        (keys, values), config = self.tail, QUANT_CONFIGS[self.kv_cache]
        is_real = _find_real_tokens(mask, keys)
        if is_real.any(1).all():
            self.quantized = quantize_tokens(config, keys, values, is_real, self.token_range.start, is_latent)
            self._evict_tokens(apply_window=False)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove must be minus the number of tokens to remove, got {tokens_to_remove}")
        length = max(self.token_range.stop + int(tokens_to_remove), 0)
        if self._get_window_start(length) < self.token_range.start:
            raise RuntimeError("crop needs tokens outside the sliding window: call activate_past_recording first")
        if length == 0:
            self.reset()
            return
        removed_count, self.token_range = self.token_range.stop - length, range(self.token_range.start, length)
        self.tail = tuple(tensor[:, :, : max(tensor.shape[2] - removed_count, 0)] for tensor in self.tail)
        if self.quantized is not None and (position := self.quantized.per_sequence.get("first_position")) is not None:
            self.quantized.per_sequence["first_position"] = position.where(position < length, _CROPPED_POSITION)
        self._evict_tokens(apply_window=True)

    def _evict_tokens(self, apply_window: bool) -> None:
        """Trim `tail` to its length limit, after dropping the tokens before the sliding window if `apply_window`."""
        if apply_window:
            self.token_range = range(self._get_window_start(self.token_range.stop), self.token_range.stop)
        tail_length = len(self.token_range)
        if self.quantized is not None:
            tail_length = min(tail_length, QUANT_CONFIGS[self.kv_cache].tail_length)
        if tail_length == 0:
            self.tail = ()
        elif self.tail and self.tail[0].shape[2] > tail_length:  # clone, since a view would keep a whole prompt alive
            self.tail = tuple(tensor.clone() for tensor in _slice_last_tokens(self.tail, tail_length))

    def _get_window_start(self, position: int) -> int:
        return 0 if self.sliding_window is None else max(position - self.sliding_window + 1, 0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._map_tensors(lambda tensor: tensor.index_select(0, beam_idx.to(tensor.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._map_tensors(lambda tensor: tensor.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._map_tensors(lambda tensor: tensor[indices])

    def _map_tensors(self, transform: Callable[[Tensor], Tensor]) -> None:
        self.tail = tuple(map(transform, self.tail))
        if (kv := self.quantized) is not None:
            kv.slots = {name: transform(tensor) for name, tensor in kv.slots.items()}
            kv.per_sequence = {name: transform(tensor) for name, tensor in kv.per_sequence.items()}

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Do nothing, since `start_quantizing` allocates the slots."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        kv_offset = self._get_window_start(self.token_range.stop)
        return self.token_range.stop + query_length - kv_offset, kv_offset

    def get_seq_length(self) -> int:
        return self.token_range.stop

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    @property
    def is_sliding(self) -> bool:
        return self.sliding_window is not None

    @property
    def is_initialized(self) -> bool:
        return self.token_range.stop > 0

    @property
    def keys(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(f"a cache with kv_cache={self.kv_cache!r} has no keys and values to read: {DISABLE_HINT}")

    values = keys

    @property
    def nbytes(self) -> int:
        """Return the size of all the layer's storage, including reserved capacity."""
        quantized = {} if self.quantized is None else self.quantized.slots | self.quantized.per_sequence
        return sum(tensor.untyped_storage().nbytes() for tensor in (*self.tail, *quantized.values()))

    def __getstate__(self) -> dict[str, Any]:
        """Return a state with no reserved capacity and no shared mutable tensor, so a shallow copy is independent."""
        return {
            "version": _FORMAT_VERSION,
            "kv_cache": self.kv_cache,
            "sliding_window": self.sliding_window,
            "record_past": self.record_past,
            "held": (self.token_range.start, self.token_range.stop),
            "recent": tuple(tensor.clone() for tensor in self.tail),
            "slots": self.quantized.copy_slots(self.token_range, len(self.token_range)) if self.quantized else {},
            "sequences": dict(self.quantized.per_sequence) if self.quantized else {},
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state["version"]) != _FORMAT_VERSION:
            raise ValueError(f"cache format version {version} is newer than {_FORMAT_VERSION}: upgrade cann_bench")
        QuantisedLayer.__init__(self, state["kv_cache"], state["sliding_window"], state["record_past"])
        self.token_range, self.tail = range(*state["held"]), state["recent"]
        if state["slots"]:
            self.quantized = QuantizedKV(state["slots"], self.token_range.start, state["sequences"])


class CacheView(NamedTuple):
    """Describes the tokens of `layer` that the queries of one call attend to."""

    layer: QuantisedLayer
    kv_offset: int  # the position of the mask's first key
    kv_length: int
    tail: tuple[Tensor, ...]  # the last keys and values, or all of them if `quantized` is None
    quantized: Any  # a `QuantizedKV`, or None


@dataclass(slots=True, eq=False)
class KVProxy:
    """Replaces the keys or values that `update` returns. A model may only read its shape and pass it to attention."""

    cache_view: CacheView
    new_states: Tensor

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.new_states.shape[:2], self.cache_view.kv_length, self.new_states.shape[3]))

    def to(self, *args: Any, **kwargs: Any) -> "KVProxy":
        """Return `self` if the conversion is a no-op. Layers that share keys move them to their own device."""
        return self if self.new_states.to(*args, **kwargs) is self.new_states else _raise_unreadable()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # `torch.compile` probes for private attributes
            raise AttributeError(name)
        if hasattr(Tensor, name) and name not in ("dtype", "device", "ndim"):
            _raise_unreadable()
        return getattr(self.new_states, name)

    def __getitem__(self, index: Any) -> NoReturn:
        _raise_unreadable()

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        _raise_unreadable()


def get_cache_view(keys: KVProxy, values: KVProxy) -> CacheView:
    return keys.cache_view if getattr(values, "cache_view", None) is keys.cache_view else _raise_unreadable()


def _raise_unreadable() -> NoReturn:
    raise ValueError(f"this model reads its cache outside attention, so the cache cannot be quantized: {DISABLE_HINT}")


def _slice_last_tokens(tensors: tuple[Tensor, ...], count: int) -> tuple[Tensor, ...]:
    return tuple(tensor[:, :, -count:] if tensor.shape[2] > count else tensor for tensor in tensors)


def _find_real_tokens(mask: Tensor | None, keys: Tensor) -> Tensor:
    """Return which `keys` the last query attends to, `[B,T]`. `mask` and `keys` are aligned at their last token."""
    batch_size, _, length, _ = keys.shape
    if mask is None:
        return keys.new_ones(batch_size, length, dtype=torch.bool)
    last_row = mask[:, :, -1, -length:].amax(1)
    is_real = last_row if mask.dtype == torch.bool else last_row > torch.finfo(mask.dtype).min / 2
    return torch.nn.functional.pad(is_real, (length - is_real.shape[1], 0)).expand(batch_size, -1)
