"""The Triton back end, for NVIDIA and AMD GPUs and Ascend NPUs."""

from cann_bench.backends.triton.version import require_triton

require_triton()  # before any kernel is imported, since an older Triton fails there with an unrelated error
