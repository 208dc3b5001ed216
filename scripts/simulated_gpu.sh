#!/usr/bin/env bash
set -euo pipefail

usage() {
  cat <<'TEXT'
Usage: scripts/simulated_gpu.sh COMMAND...

Runs a command of the active environment with two simulated GPUs. gridkit's CUDA kernels run in
the emulator, on the CPU. It needs g++, and gridkit installed with CUDA. For example:
  scripts/simulated_gpu.sh python -m gridkit.selftest --require-gpu
  scripts/simulated_gpu.sh python -m pytest -m gpu
TEXT
}

case ${1:-} in
  -h | --help) usage && exit 0 ;;
  "") echo "Expected a command, found none." >&2 && usage >&2 && exit 2 ;;
esac

# has MODULE...: whether this Python could import them all.
has() {
  python -c 'import importlib.util as u, sys; sys.exit(not all(map(u.find_spec, sys.argv[1:])))' \
    "$@" 2>/dev/null
}

called_from=$PWD
scripts=$(realpath "$(dirname "$0")")
has torch _gridkit_native || source "$scripts/environment.sh" >&2
if ! has torch _gridkit_native; then
  echo "Expected gridkit and torch in $(command -v python). Run scripts/install.sh first." >&2
  exit 2
fi
has ninja pybind11 yaml || python -m pip install ninja 'pybind11>=2.13,<4' pyyaml >&2

cd "$scripts/.."
exec python -m tests.simulated_gpu "$called_from" "$@"
