#!/usr/bin/env bash
# Builds a wheel that loads on any Linux with glibc 2.28 or later, and checks that with auditwheel.
# The argument is the folder for the wheel, by default dist. PYTHON names the interpreter that it is
# for. The install's settings apply, TORCH_CUDA_ARCH_LIST among them. See docs/portable-wheel.md.
set -euo pipefail

if [[ $# -gt 1 || ${1:-} == -* ]]; then
  echo "Usage: [PYTHON=python3.12] [TORCH_CUDA_ARCH_LIST='8.0;9.0'] $0 [FOLDER]" >&2
  exit 2
fi
checkout=$(realpath "$(dirname "$0")/..")
destination=${1:-$checkout/dist}
python=${PYTHON:-python3}
mkdir -p "$destination"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

"$python" -m pip install --quiet --target "$scratch/tools" auditwheel patchelf

# The fetched compiler links against its own glibc 2.28, and not against this machine's.
GRIDKIT_FETCH=1 GRIDKIT_CUDA=${GRIDKIT_CUDA:-1} \
  "$python" -m pip wheel --verbose --no-deps --no-cache-dir --wheel-dir "$scratch/built" "$checkout"

# This fails if a binary needs anything newer. The wheel carries libgomp already, and under another
# name, which auditwheel would give it, it would not share its threads with torch's.
PATH=$scratch/tools/bin:$PATH PYTHONPATH=$scratch/tools "$python" -m auditwheel repair \
  --plat "manylinux_2_28_$(uname -m)" --only-plat --exclude libgomp.so.1 \
  --wheel-dir "$destination" "$scratch"/built/*.whl
