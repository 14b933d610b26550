"""Builds calls of `append_kv`, and the cache contents that they must produce."""

from itertools import pairwise

import torch
from conformance.cases import F16, FP8, Call, assert_same_bits, get_slot_indices, make_block_table, make_cu_seqlens

import cann_bench


class AppendCall(Call):
    @classmethod
    def build(
        cls,
        backend,
        lengths,
        start_positions=(15, 0, 33),
        page_size=16,
        head_dims=(24, 8),
        dtype=F16,
        fp8_names=(),
        index_dtype=torch.int32,
    ):
        """Return a call that appends `lengths` tokens at `start_positions`. A tuple of `lengths` makes it varlen.

        A `page_size` of 0 selects a contiguous cache. `fp8_names` lists the float8 caches, out of "k" and "v".
        """
        is_varlen = isinstance(lengths, tuple)
        seqlens = lengths if is_varlen else [lengths] * len(start_positions)
        ends = [start + length for start, length in zip(start_positions, seqlens, strict=True)]
        arguments = {"start_positions": torch.tensor(start_positions, dtype=index_dtype), "v_cache": None, "v": None}
        shape = (len(start_positions), max(ends) + 3)
        if page_size:
            arguments["block_table"], page_count = make_block_table(ends, page_size, index_dtype)
            shape = (page_count, page_size)
        if is_varlen:
            arguments["cu_seqlens"] = make_cu_seqlens(lengths, index_dtype)
        token_shape = (sum(lengths),) if is_varlen else (len(start_positions), lengths)
        for name, head_dim in zip("kv", head_dims, strict=True):
            if head_dim is not None:
                arguments[name] = torch.randn(*token_shape, 2, head_dim).to(dtype)
                arguments[f"{name}_cache"] = torch.randn(*shape, 2, head_dim).to(FP8 if name in fp8_names else dtype)
        return cls(backend, {}).replace(**arguments)

    def run(self):
        assert cann_bench.append_kv(**self) is None

    def read_caches(self):
        return {name: self[f"{name}_cache"].cpu().double() for name in "kv" if self[name] is not None}

    def run_reference(self):
        caches, k_scale = self.read_caches(), self.get("k_scale", 1.0)
        block_table = self["block_table"].cpu() if "block_table" in self else None
        for name, cache in caches.items():
            new_tokens = self[name].cpu().float()
            if self[f"{name}_cache"].dtype == FP8:
                scale = torch.as_tensor(self.get(f"{name}_scale", k_scale)).cpu().float().view(-1, 1)
                new_tokens = (new_tokens / scale).clamp(-448, 448).to(FP8)
            if "cu_seqlens" in self:
                new_tokens = [new_tokens[start:end] for start, end in pairwise(self["cu_seqlens"].tolist())]
            for b, (start, rows) in enumerate(zip(self["start_positions"].tolist(), new_tokens, strict=True)):
                cache[get_slot_indices(block_table, cache.shape[1], b, start + torch.arange(len(rows)))] = rows.double()
        return caches

    def check_outputs(self):
        expected = self.run_reference()
        self.run()
        assert_same_bits(self.read_caches(), expected)
