"""Lower every kernel of `calls` for the Ascend 910B, with no NPU and no CANN, and check that its tiles fit on chip.

    python tests/backends/triton/lower_for_ascend.py [CALL ...]

triton-ascend replaces the `triton` package, so the first run makes a virtual environment of its own. Its compiler
plans the on-chip buffers and then stops, because the last stage needs CANN: no binary is made, and nothing is run.
"""

import functools
import os
import platform
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[3]
ENVIRONMENT = ROOT / ".venv-ascend"
# Later releases of PyTorch on PyPI require another Triton than triton-ascend does.
PACKAGES = ["torch==2.11.0", "triton-ascend==3.6.0.post4", "numpy<2.4"]
BITS_PER_KIB = 8192


def rerun_in_ascend_environment():
    python = ENVIRONMENT / "bin" / "python"
    if not python.exists():
        venv.create(ENVIRONMENT, with_pip=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", *PACKAGES], check=True)
    with tempfile.TemporaryDirectory() as toolkit:
        # All that lowering reads of a CANN installation is its version.
        version_file = Path(toolkit, f"{platform.machine()}-linux", "ascend_toolkit_install.info")
        version_file.parent.mkdir()
        version_file.write_text("version=9.3.0\n")
        settings = {
            "ASCEND_HOME_PATH": toolkit,
            "ENABLE_PRINT_UB_BITS": "1",
            "TRITON_INTERPRET": "0",
            "PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT / "tests")]),
        }
        command = [python, "-P", Path(__file__).resolve(), *sys.argv[1:]]
        return subprocess.run(command, env=os.environ | settings, cwd=toolkit).returncode  # it leaves files there


def main():
    if Path(sys.prefix) != ENVIRONMENT:
        return rerun_in_ascend_environment()

    from backends.triton.calls import CALLS, get_tile, record_launches

    from cann_bench.backends.triton import kernel as kernel_module
    from cann_bench.backends.triton.portable import family
    from cann_bench.backends.triton.targets import KNOWN_TARGETS

    @functools.cache
    def find_resource_error(kernel):
        """Return what a device would, except that the missing last stage is a success. Raise any other failure."""
        try:
            with mock.patch.object(
                kernel_module, "load_kernel", lambda kernel, _: kernel_module.compile_kernel(kernel)
            ):
                resource_error, detail = kernel_module.find_resource_error(kernel, None), ""
        except Exception as error:
            if not isinstance(stage := error.__cause__, subprocess.CalledProcessError):
                raise
            log = (stage.stdout + stage.stderr).decode(errors="replace")
            usage = re.search(r"Allocated UB size = (\d+) bits", log)
            if not (usage and "Cannot find" in log and "Failed to compile BiShengLIR to binary" in log):
                raise
            resource_error, detail = None, f" in {int(usage[1]) // BITS_PER_KIB} KiB of UB"
        outcome = "overflows, so the plan takes a smaller tile" if resource_error else f"fits{detail}"
        block_m, block_n, *_ = get_tile(kernel)
        print(f"  {kernel.function.__name__} {block_m} x {block_n}: {outcome}", flush=True)
        return resource_error

    kernels = set()
    for name in sys.argv[1:] or CALLS:
        print(name)
        with mock.patch.object(family, "find_resource_error", lambda kernel, device: find_resource_error(kernel)):
            kernels |= {launch.kernel for launch in record_launches(CALLS[name], KNOWN_TARGETS["910B"])}
    num_fitting = sum(find_resource_error(kernel) is None for kernel in kernels)
    print(f"{num_fitting} of the {len(kernels)} kernels chosen lower for the 910B and fit its buffers")
    return num_fitting < len(kernels)


if __name__ == "__main__":
    sys.exit(main())
