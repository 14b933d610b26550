"""Tests that kernels write only within their buffers, and that their memory use is bounded."""

import ctypes
from types import SimpleNamespace

import pytest
import torch
from conformance.cases import BF16, F32, INT4, INT8, PATH_CASES, Case, parametrize_by_id

from cann_bench.backends.cpu import backend as cpu
from cann_bench.backends.cpu import launch, scratch
from cann_bench.backends.cpu.data.job import Job
from cann_bench.backends.cpu.data.worker import Worker
from cann_bench.backends.cpu.prefetch_tuning import CANDIDATE_CONFIGS
from cann_bench.runtime import plan_cache

pytestmark = pytest.mark.backend("cpu")
CANARY = 0xFF  # NaN as a float, so a result also shows whether anything was read before it was written
ALL_OPTIONS = ["softcap", "alibi", "sinks", "dropout", "window_left"]


@pytest.fixture
def launches(monkeypatch):
    """Record each launch's job and workspace afterwards. The workspace is filled with `CANARY` beforehand."""
    launches, get_real_entry_point = [], launch.get_entry_point

    def get_recording_entry_point(kernel):
        def call_and_record(address):
            memory = launch.workspace.memory[launch.workspace.address - launch.workspace.memory.data_ptr() :]
            memory.fill_(CANARY)
            status = get_real_entry_point(kernel)(address)
            if status == 0:
                job = Job.from_buffer_copy(ctypes.string_at(address, ctypes.sizeof(Job)))
                launches.append(SimpleNamespace(job=job, memory=memory.clone()))
            return status

        return call_and_record

    monkeypatch.setattr(launch, "get_entry_point", get_recording_entry_point)
    monkeypatch.setattr(plan_cache, "cached_plans", {})
    launch.workspace.resize(4096)
    return launches


def find_overruns(launch_record):
    """Return the names of the buffers whose guard bytes were overwritten."""
    job, schedule, overruns = launch_record.job, launch_record.job.schedule, []
    ends = {"worker": ctypes.sizeof(Worker)}
    for offsets, buffers in scratch.get_buffers(job):
        for name, buffer in buffers.items():
            start = getattr(offsets, name)
            ends[f"{type(offsets).__name__}.{name}"] = getattr(start, "data", start) + buffer.bytes
    scratch_offset = schedule.scratch - schedule.workspace
    for thread in range(schedule.num_threads):
        thread_memory = launch_record.memory[scratch_offset + thread * schedule.scratch_bytes :]
        overruns += [name for name, end in ends.items() if (thread_memory[end : end + 64] != CANARY).any()]
    beyond = launch_record.memory[scratch_offset + schedule.num_threads * schedule.scratch_bytes :]
    return overruns + ["workspace"] * bool((beyond != CANARY).any())


CASES = PATH_CASES | {
    "every_option": Case(
        70, 260, [*ALL_OPTIONS, "mask_additive"], BF16, num_heads=3, rope_dim=5, head_dim=65, head_dim_v=129
    ),
    "full_row_blocks": Case(512, 640, ["mask_bool"], batch_size=1, num_heads=1, head_dim=64),
    "many_decode_heads": Case(
        1, 257, ["mask_rows"], batch_size=1, num_heads=70, num_kv_heads=70, head_dim=8, rope_dim=64
    ),
    "deepest_tree": Case(15, 16_500, batch_size=1, num_heads=1, head_dim=4),
    "widest": Case(17, 130, batch_size=1, head_dim=1024, rope_dim=1024),
    "stored_scales": Case(
        (1, 20),
        (300, 130),
        num_heads=9,
        num_kv_heads=9,
        page_size=16,
        cache_dtypes=(INT8, INT4),
        head_dim=96,
        num_scale_groups=3,
    ),
    "top_k": Case(2, (300, 9), ["mask_bool"], num_heads=20, page_size=16, top_k=129, is_fp8=True),
}


@parametrize_by_id("case", CASES)
def test_nothing_is_written_past_a_buffer(backend, launches, case):
    call = case.make_call(backend)
    call.check_outputs()
    if case.page_size is None:
        call.check_gradients()
    assert launches and [name for launch_record in launches for name in find_overruns(launch_record)] == []


@pytest.mark.parametrize("q_len", [3, 512])
def test_score_mod_and_mask_mod_write_within_buffers(backend, launches, q_len):
    gains = torch.rand(700, requires_grad=True)
    functions = {"score_mod": lambda s, b, h, q, kv: s * gains[kv], "mask_mod": lambda b, h, q, kv: (q + kv) % 5 > 0}
    call = Case(q_len, 641, batch_size=1, num_heads=1).make_call(backend, **functions)
    call.check_outputs()[0].sum().backward()
    assert (
        gains.grad.isfinite().all()
        and len(launches) == 2
        and [name for launch_record in launches for name in find_overruns(launch_record)] == []
    )


@pytest.mark.parametrize("config", CANDIDATE_CONFIGS)
@pytest.mark.parametrize(("heads", "width"), [(1, 1), (1, 72), (9, 72), (64, 8)])
def test_every_prefetch_config_writes_within_buffers(backend, launches, config, heads, width, monkeypatch):
    monkeypatch.setattr(cpu, "select_prefetch_config", lambda *_: config)
    Case(1, 300, batch_size=1, num_heads=heads, num_kv_heads=heads, head_dim=width).make_call(backend).check_outputs()
    assert find_overruns(launches[0]) == []


def test_an_undersized_buffer_is_detected(backend, launches, monkeypatch):
    get_buffers = scratch.get_common_buffers
    monkeypatch.setattr(
        scratch, "get_common_buffers", lambda job: get_buffers(job) | {"vector_key_ends": scratch.Buffer(8)}
    )
    PATH_CASES["prefill"].make_call(backend).run()
    assert set(find_overruns(launches[0])) == {"Scratch.vector_key_ends"}


def test_a_buffer_without_a_size_is_an_error(backend, launches, monkeypatch):
    get_buffers = scratch.get_common_buffers
    monkeypatch.setattr(scratch, "get_common_buffers", lambda job: dict(list(get_buffers(job).items())[1:]))
    with pytest.raises(LookupError, match="token_idx"):
        PATH_CASES["prefill"].make_call(backend).run()


def measure_allocated_bytes(call):
    """Return the bytes that PyTorch allocates during `call`, including a new workspace."""
    launch.workspace.resize(4096)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    return sum(max(event.nbytes(), 0) for event in profile.profiler.kineto_results.events())


@parametrize_by_id(
    "case",
    {
        "grouped_rope": Case(64, 32768, batch_size=1, num_heads=4, rope_dim=32),
        "decode": Case(1, 32768, num_heads=8, page_size=16),
    },
)
def test_no_input_is_copied_and_no_scores_are_stored(backend, case, set_threads):
    set_threads(2)
    call = (
        case._replace(head_dim=128).make_call(backend).map_tensors(lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]])
    )
    call.run()  # the first call on a machine tunes prefetching
    assert (
        0 < measure_allocated_bytes(call.run) < 32768 * 128 * 2
    )  # the bytes of one sequence's keys; its scores would take more


@parametrize_by_id(
    "case",
    {
        "few_queries": Case(16, 100_000, batch_size=1, num_heads=1),
        "many_heads": Case(520, 20_000, ["window_left"], batch_size=1, num_heads=16, num_kv_heads=16),
        "ragged": Case((520, *[20] * 70), (100_000, *[200] * 70), ["window_left"], num_heads=1),
    },
)
def test_the_backward_pass_needs_about_its_gradients_on_any_thread_count(backend, case, set_threads):
    call, leaves = case._replace(dtype=F32, head_dim=64).make_call(backend).make_leaves()
    out, _ = call.run()
    set_threads(64)
    gradients, scratch_bytes = sum(leaf.nbytes for leaf in leaves.values()), 64 * (2 << 20)
    assert gradients < measure_allocated_bytes(out.sum().backward) < 2.5 * gradients + scratch_bytes


def test_the_gradient_of_a_shared_bias_takes_little_more_than_the_bias(backend, set_threads):
    set_threads(2)
    call, leaves = (
        Case(256, 256, dtype=F32, batch_size=32, num_heads=8, num_kv_heads=8, head_dim=4)
        .make_call(backend, mask=torch.randn(8, 256, 256))
        .make_leaves()
    )
    out, _ = call.run()
    assert measure_allocated_bytes(out.sum().backward) < 8 * leaves["mask"].nbytes  # one for each sequence would be 32
