# Installs conda-forge's Python for Arm Linux into ./system. Sourced by test_emulated.sh.
require_command qemu-aarch64 "apt-get install qemu-user"

CONDA_OVERRIDE_GLIBC=2.28 install_python linux-aarch64 libstdcxx sysroot_linux-aarch64=2.28

# The oldest PyTorch that we support, whose Arm wheel needs no CUDA.
install_wheels "system/lib/python$python_version/site-packages" 2.10.0 \
    --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64
