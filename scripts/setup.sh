#!/usr/bin/env bash
# Installs the checkout into .venv, at the versions in constraints.txt. An argument names extras, such as "[dev]".
# PYTHON names the interpreter. The default is the one that .venv already has, or else python3.
set -euo pipefail
cd "$(dirname "$0")/.."
get_base_interpreter() { "$1" -c 'import os, sys; print(os.path.realpath(sys.base_prefix), sys.version)'; }
if [ ! -x .venv/bin/pip ]; then
  "${PYTHON:-python3}" -m venv .venv
elif [ -n "${PYTHON:-}" ]; then
  requested=$(get_base_interpreter "$PYTHON")
  [ "$requested" = "$(get_base_interpreter .venv/bin/python)" ] || "$PYTHON" -m venv --clear .venv
fi
.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable ".${1:-}"
