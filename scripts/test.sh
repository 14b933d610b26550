#!/usr/bin/env bash
# Sets up, then runs ruff, mypy and the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE  # otherwise every process would recompile PyTorch's sources to bytecode
scripts/setup.sh "[dev]"
.venv/bin/ruff check
.venv/bin/ruff format --check
.venv/bin/mypy &
mypy_pid=$!
.venv/bin/cann-bench warmup
wait "$mypy_pid"
# The test processes share the cores, so their idle threads must not spin.
OMP_WAIT_POLICY=passive .venv/bin/pytest --quiet --numprocesses auto --dist worksteal "$@"
