import pytest
import torch
from conformance.append_calls import AppendCall
from conformance.cases import INT4, INT8, OPTIONS, PATH_CASES, add_required_options, parametrize_dtype

from cann_bench.backends.cpu import warmup
from cann_bench.backends.cpu.compiler.linker import Function
from cann_bench.runtime import plan_cache


@pytest.mark.backend("cpu")
@parametrize_dtype
def test_warmup_compiles_every_kernel_that_a_plan_selects(backend, dtype, monkeypatch):
    used, load = set(), Function.address.fget

    def record_and_load(function):
        used.add(function)
        return load(function)

    monkeypatch.setattr(Function, "address", property(record_and_load))
    monkeypatch.setattr(plan_cache, "cached_plans", {})
    warmup.warmup()
    warmed = used.copy()
    used.clear()

    for options in *map(add_required_options, OPTIONS), ["softcap", "alibi"], ["softcap", "mask_bool"]:
        for name in "decode", "prefill":
            call, _ = (
                PATH_CASES[name]._replace(dtype=dtype, rope_dim=8, options=options).make_call(backend).make_leaves()
            )
            call.run()[0].sum().backward()
    for fp8 in False, True:
        PATH_CASES["paged"]._replace(dtype=dtype, rope_dim=8, is_fp8=fp8).make_call(backend).run()
    PATH_CASES["paged"]._replace(dtype=dtype, cache_dtypes=(INT8, INT4), head_dim=64, num_scale_groups=2).make_call(
        backend
    ).run()
    AppendCall.build(backend, 3, dtype=dtype, fp8_names=("k",)).replace(k_scale=torch.ones(2, dtype=dtype)).run()
    assert used and used <= warmed
