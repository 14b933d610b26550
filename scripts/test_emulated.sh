#!/usr/bin/env bash
# Runs tests on Windows under Wine, or on Arm Linux under QEMU: see docs/devices.md.
# The first run sets up that platform's Python in FOLDER/PLATFORM. Any checkout can then use it.
set -euo pipefail

exit_with_usage() {
    echo "usage: $0 [--folder FOLDER] windows|arm [pytest's arguments, by default tests/conformance]" >&2
    exit 2
}

require_command() {
    command -v "$1" >/dev/null || { echo "$0 needs $1: $2" >&2; exit 2; }
}

# install_python PLATFORM PACKAGE...
install_python() {
    require_command micromamba "https://mamba.readthedocs.io"
    rm -rf system
    micromamba create --quiet --yes --platform "$1" --override-channels --channel conda-forge \
        --root-prefix "$PWD/packages" --prefix "$PWD/system" "python=$python_version" "${@:2}"
    rm -rf packages
}

# install_wheels SITE_PACKAGES TORCH_VERSION PIP_OPTION...
install_wheels() {
    local pip=(python3 -m pip install --quiet --target "$1" --python-version "$python_version"
        --only-binary :all: "${@:3}")
    # pip evaluates environment markers for the host, which would add CUDA to PyTorch and omit colorama.
    "${pip[@]}" --no-deps "torch==$2"
    "${pip[@]}" --constraint "$repository/constraints.txt" filelock fsspec jinja2 networkx setuptools sympy \
        typing-extensions numba numpy rich colorama expecttest hypothesis pytest
}

repository=$(realpath "$(dirname "$0")/..")
python_version=$(<"$repository/.python-version")
cache_directory=$repository/.venv-emulated
if [[ ${1:-} == --folder && $# -ge 2 ]]; then
    cache_directory=$(realpath --canonicalize-missing "$2")
    shift 2
fi
[[ ${1:-} == windows || ${1:-} == arm ]] || exit_with_usage
platform_scripts=$repository/scripts/emulated/$1
environment=$cache_directory/$1
shift

if [[ ! -e $environment/ready ]]; then
    echo "Setting up $environment" >&2
    mkdir -p "$environment"
    install "$platform_scripts/python" "$environment/python"
    (cd "$environment" && source "$platform_scripts/setup.sh")
    "$environment/python" -c "import numba, pytest, torch"
    touch "$environment/ready"
fi

cd "$repository"
export PYTHONPATH=src
# Windows cannot fork, and QEMU 7.2 aborts when the child of a multithreaded process starts a thread.
exec "$environment/python" -m pytest --quiet --override-ini testpaths=tests/conformance \
    -m "not slow and not forks" "$@"
