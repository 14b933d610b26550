#!/usr/bin/env bash
# Runs tests on the oldest Triton that we support, which is Ascend's. Arguments go to pytest, and by default the tests
# are those of tests/backends/triton.
# It needs the environment of `scripts/setup.sh "[dev]"`, or an interpreter in PYTHON, and does not modify it.
set -euo pipefail
cd "$(dirname "$0")/.."
version=3.6.0
python=${PYTHON:-.venv/bin/python}
target=$PWD/.venv-triton/$version
[ -d "$target/triton" ] || "$python" -m pip install --quiet --no-deps --target "$target" "triton==$version"
PYTHONPATH=$target:$PWD/src "$python" -m pytest --quiet --override-ini testpaths=tests/backends/triton "$@"
