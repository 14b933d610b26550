"""The compiled Hopper kernels have no race or deadlock, and the checker notices each broken wait, arrival and fence."""

import pytest
from backends.triton.synchronization.checker import check_kernel
from backends.triton.synchronization.launches import compile_call
from backends.triton.synchronization.mutations import check_mutations
from backends.triton.synchronization.ptx import find_unsynchronized_arrivals

pytestmark = pytest.mark.slow

KERNELS = [
    ("training", "hopper_forward"),
    ("training", "hopper_backward_dq"),
    ("training", "hopper_backward_dkv"),
    ("chunked-precise", "hopper_forward"),
    ("top-k", "hopper_forward"),
    ("mla-latent", "hopper_forward_mla"),
    ("mla-precise", "hopper_forward_mla"),
    ("mla-top-k", "hopper_forward_mla"),
]


@pytest.fixture(scope="module", params=KERNELS, ids="-".join)
def kernel(request, worker):
    call_name, kernel_name = request.param
    return worker(compile_call, call_name)[kernel_name]


def test_kernel_has_no_synchronization_error(kernel):
    for arguments, grid_size in kernel.launches:
        assert check_kernel(kernel.ttgir, arguments, grid_size) == []


def test_every_mutation_is_detected_or_exempt(kernel):
    report = check_mutations(kernel.ttgir, kernel.launches)
    print(f"detected: {dict(report.detected)}\nexempt: {dict(report.exempt)}")
    assert report.undetected == []
    assert report.detected.keys() == {"remove_operation", "sink_wait", "hoist_arrival", "weaken_wgmma_wait"}


def test_warps_synchronize_before_each_arrival(kernel):
    assert find_unsynchronized_arrivals(kernel.ptx) == []
    assert find_unsynchronized_arrivals(kernel.ptx.replace("bar.sync", "")) != []
