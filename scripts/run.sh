#!/usr/bin/env bash
# Sets up, then runs both operators on the specification's examples.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
.venv/bin/cann-bench run "$@"
