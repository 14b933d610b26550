"""Stores exported programs and a float8 cache, with what the installed cann_bench computes from them.

Run it once for a release: PYTHONPATH=src python tests/stored/make_programs.py
"""

from importlib.metadata import version
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cann_bench

OUTPUT_DIRECTORY = Path(__file__).with_name(version("cann_bench"))


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def mha(q, k, v):
    return torch.ops.cann_bench.mha(q, k, v, 0.3, True), cann_bench.mha(q, k, v)


def mla(q, q_rope, k, k_rope, v):
    arguments = q, q_rope, k, k_rope, v, 2, -1.0, "BNSD"
    return torch.ops.cann_bench.mla(*arguments, True), cann_bench.mla(*arguments)


def options(q, k, v, mask, sinks, slopes):
    settings = {"causal": True, "window_size": (4, 0), "q_offset": 1, "softmax_scale": 0.4, "softcap": 3.0}
    tensors = {"mask": mask, "sinks": sinks, "alibi_slopes": slopes.detach()}
    return cann_bench.attention(q, k, v, dropout_p=0.25, return_lse=True, **settings, **tensors)


def sdpa(q, k, v, mask):
    return (cann_bench.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True),)


def paged(q, k, v, k_cache, v_cache, table, starts, k_scale):
    cann_bench.append_kv(k_cache, v_cache, k, v, starts, table, k_scale=k_scale, v_scale=0.25)
    lengths = starts + k.shape[1]
    out = cann_bench.paged_attention(q, k_cache, v_cache, lengths, table, k_scale=k_scale, v_scale=0.25, causal=True)
    return out, k_cache.view(torch.uint8), v_cache.view(torch.uint8)


def decomposed(q, k, v):
    return (torch.ops.cann_bench.mha(q, k, v, is_causal=True) + cann_bench.attention(q, k, v, window_size=(1, 2)),)


def decomposed_paged(*inputs):
    return paged(*inputs)


def backward(output_grads, *inputs):
    q, k, v, mask = inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(cann_bench.attention(q, k, v, mask=mask, causal=True), inputs, output_grads)


def make_random(*shapes, dtype=torch.float32):
    return tuple(torch.randn(shape).to(dtype) for shape in shapes)


def clone_all(tensors):
    return tuple(tensor.clone() for tensor in tensors)


def export_program(function, inputs):
    traced = make_fx(function)(*inputs) if function is backward else function
    program = torch.export.export(Program(traced), clone_all(inputs))
    if function in (decomposed, decomposed_paged):
        program = program.run_decompositions()
    for node in program.graph.nodes:  # the rest names this machine's files
        node.meta = {"val": node.meta["val"]} if "val" in node.meta else {}
    program.example_inputs = None
    return program


def compute_expected(function, inputs):
    torch.manual_seed(0)
    if function in (paged, decomposed_paged, backward):
        return {"inputs": inputs, "results": function(*clone_all(inputs))}
    leaves = [tensor.requires_grad_(tensor.is_floating_point()) for tensor in clone_all(inputs)]
    results = function(*leaves)
    output_grads = [torch.randn_like(result) for result in results]
    torch.autograd.backward(results, output_grads)
    gradients = {"upstream": output_grads, "gradients": [leaf.grad for leaf in leaves]}
    return {"inputs": inputs, "results": tuple(result.detach() for result in results)} | gradients


def make_float8_cache():
    q, k, v = make_random((2, 1, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8), dtype=torch.float16)
    k[0, 0, 0, :3] = torch.tensor([1e4, -1e4, 1e-3])  # beyond the format's range, and subnormal in it
    k_cache, v_cache = (torch.zeros(4, 4, 2, 8, dtype=torch.float8_e4m3fn) for _ in range(2))
    table, scales = torch.tensor([[2, 0], [1, 3]]), {"k_scale": torch.tensor([0.5, 0.03]), "v_scale": 0.1}
    cann_bench.append_kv(k_cache, v_cache, k, v, torch.tensor([0, 0]), table, **scales)
    call = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "cache_seqlens": torch.tensor([7, 5]), "block_table": table}
    return {"k": k, "v": v, "call": call, "scales": scales, "result": cann_bench.paged_attention(**call, **scales)}


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir()
    torch.manual_seed(1)
    q, kv, grouped = (2, 3, 4, 8), (2, 5, 4, 8), (2, 5, 2, 8)
    new = make_random((2, 2, 4, 8), (2, 2, 2, 8), (2, 2, 2, 8), dtype=torch.bfloat16)
    caches = make_random((4, 4, 2, 8), (4, 4, 2, 8), dtype=torch.float8_e4m3fn)
    examples = {
        mha: make_random(q, kv, kv, dtype=torch.float16),
        mla: make_random((1, 4, 3, 8), (1, 4, 3, 4), (1, 2, 5, 8), (1, 2, 5, 4), (1, 2, 5, 8), dtype=torch.bfloat16),
        options: (*make_random(q, grouped, grouped, (4, 3, 5), (4,)), torch.rand(4)),
        sdpa: (*make_random((2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 8)), torch.rand(3, 5) < 0.7),
        paged: (*new, *caches, torch.tensor([[2, 0], [1, 3]]), torch.tensor([3, 5]), torch.tensor([0.5, 2.0])),
        decomposed: make_random(q, kv, kv),
        backward: make_random(q, q, grouped, grouped, (4, 3, 5)),
    }
    examples[decomposed_paged] = examples[paged]
    torch.save(make_float8_cache(), OUTPUT_DIRECTORY / "float8_cache.pt")
    for function, inputs in examples.items():
        torch.export.save(export_program(function, inputs), OUTPUT_DIRECTORY / f"{function.__name__}.pt2")
    torch.save(
        {function.__name__: compute_expected(function, inputs) for function, inputs in examples.items()},
        OUTPUT_DIRECTORY / "expected.pt",
    )
