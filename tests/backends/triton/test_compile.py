"""The kernels of `compile_matrix` compile for their GPUs, with their launches' arguments, and load. None is run."""

import pytest
from backends.triton import compile_matrix, compiler
from backends.triton.calls import COMMON, WORKLOADS

pytestmark = pytest.mark.slow

# The planner shrinks a tile until it fits, so a table's tile that is too large shows only as a smaller compiled one.
# These kernels may shrink, since their table entries also serve calls that the larger tile fits.
SHRUNK_KERNELS = {
    # These entries are for MLA's 576 columns. With 640 they exceed the 227 KiB of shared memory.
    ("sm_90", "max-head-dim", "attention_forward"),
    ("sm_90", "prefill_small-640", "attention_forward"),
    ("sm_90", "latent-640", "attention_forward"),
    # Three stages fit the narrower heads of this entry. With 256 columns they take 256 KiB.
    ("sm_90", "prefill_large-256", "attention_forward"),
    # All GPUs share the float32 table. This tile takes 109 KiB, and sm_86 has 99.
    ("sm_86", "backward-640-float32", "attention_backward_dkv"),
}
DEFAULT_CHECKS = set(compile_matrix.list_default_checks())  # other checks may need a smaller tile


@pytest.mark.parametrize("target,name,kernel_name", compile_matrix.list_checks())
def test_kernels_compile_and_fit(worker, target, name, kernel_name):
    reports = worker(compiler.report_kernels, name, target, None, kernel_name)
    assert reports
    for report in reports:
        if (target, name, kernel_name) in DEFAULT_CHECKS and (target, name, report.kernel_name) not in SHRUNK_KERNELS:
            assert report.tile == report.default_tile
        assert not report.uses_tf32
        if target == "sm_90" and name == "packed-training":
            assert report.async_copy_bytes == 16 and not report.has_serial_wgmma
        if target == "sm_90" and name in ("key-bias", "every-option"):  # the NaN fallback keeps the main loop pipelined
            assert report.async_copy_bytes == 16
        is_forward = "forward" in report.kernel_name
        if target == "sm_90" and name in ("stored-scales", "latent-656-bytes") and is_forward:
            assert report.async_copy_bytes == 16 and not report.has_serial_wgmma and not report.has_redundant_matmul
        if target == "sm_90" and name == "documents":  # block-sparse loops are pipelined too
            assert report.async_copy_bytes == 16 and not report.has_serial_wgmma
        if target == "sm_90" and name in WORKLOADS | COMMON and is_forward:
            assert report.async_copy_bytes == 16
            assert report.num_wgmma > 0 or report.tile.block_m < 64
            assert not report.has_serial_wgmma
            assert not report.has_redundant_matmul
        if report.kernel_name.startswith("hopper"):  # the widest tiles keep the columns' positions on the stack
            assert report.spill_size <= 256
        elif target == "sm_90" and name in WORKLOADS | COMMON and report.kernel_name != "attention_backward_dkv":
            assert report.spill_size == 0


@pytest.mark.parametrize("name", ["mha-10", "append-paged-fp8", "every-option", "documents"])
def test_launch_arguments_match_the_signature(worker, name):
    worker(compiler.check_launch_arguments, name, "sm_90")


def test_oversized_tile_falls_back_to_smaller_tile(worker):
    (report,) = worker(compiler.report_kernels, "mla-01", "sm_90", 150 * 1024, "attention_forward")
    assert report.tile != report.default_tile and 0 < report.shared_bytes <= 150 * 1024


def test_cpu_tensors_need_the_interpreter(worker):
    with pytest.raises(ValueError, match="TRITON_INTERPRET=1"):
        worker(compiler.run_with_cpu_tensors)
