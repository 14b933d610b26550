#!/usr/bin/env bash
# Runs tests on a GPU that PantheonSim simulates: test_simulated_gpu.sh LIBRARY_DIRECTORY [pytest arguments]
# The directory holds the simulator's libcuda, libcudart and cuBLAS. VGPU_GPU selects the GPU, by default an H100.
# It needs the environment of `scripts/setup.sh "[dev]"`, or an interpreter in PYTHON, with PyTorch for CUDA 13.
set -euo pipefail
libraries=$(realpath "${1:?the first argument is the directory of the libraries that PantheonSim built}")
shift
cd "$(dirname "$0")/.."
[ -e "$libraries/libcuda.so.1" ] || { echo "$libraries has no libcuda.so.1" >&2; exit 2; }
export VGPU_GPU=${VGPU_GPU:-nvidia/h100} LD_LIBRARY_PATH=$libraries TRITON_LIBCUDA_PATH=$libraries PYTHONPATH=$PWD/src
export TRITON_CACHE_DIR=$PWD/.venv-triton/simulated-cache  # a simulator's self-check verdicts must not serve a real GPU
LD_PRELOAD="$libraries/libcudart.so.13 $libraries/libcublas.so.13 $libraries/libcublasLt.so.13" \
    exec "${PYTHON:-.venv/bin/python}" -m pytest --quiet --device cuda -m "not large" \
    --override-ini "testpaths=tests/conformance tests/backends/triton/test_hopper.py" "$@"
