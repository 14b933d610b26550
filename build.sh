#!/usr/bin/env bash
# Builds dist/cann_bench-*.whl with the installed setuptools (77 or later), so it needs no network.
set -euo pipefail
cd "$(dirname "$0")"
rm -rf build dist/cann_bench-*.whl
"${PYTHON:-python3}" -m pip wheel --no-deps --no-build-isolation --wheel-dir dist .
