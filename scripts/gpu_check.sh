#!/usr/bin/env bash
set -uo pipefail

usage() {
  cat <<'TEXT'
Usage: scripts/gpu_check.sh [--wheels DIR] [--scans DIR] [--report DIR]

Runs every check that needs a real GPU, offline, within 10 minutes, and goes on after a failure.
It installs into a temporary environment on top of $PYTHON (python3), which must have torch.

  --wheels DIR  wheels of the dependencies that this Python lacks
  --scans DIR   point clouds as .npy files, for the tile sweep and the benchmark
  --report DIR  where the logs and summary.txt go (gpu-report)

To fill the wheels folder on a machine with a network:
  pip download -d DIR pip 'setuptools>=77' pybind11 ninja pyelftools nvidia-ml-py rich \
      cloudpickle pytest hypothesis nvidia-cuda-sanitizer-api
  pip download -d DIR --no-deps spconv-triton
TEXT
}

wheels="" scans="" report=gpu-report
while (($#)); do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --wheels | --scans | --report) (($# > 1)) && printf -v "${1#--}" %s "$(realpath -m "$2")" && shift 2 ;;
    *) false ;;
  esac || { echo "Expected an option and its folder, found: $*" >&2 && usage >&2 && exit 2; }
done
for folder in "$wheels" "$scans"; do
  [[ -z $folder || -d $folder ]] || { echo "Expected a folder, found none at $folder" >&2 && exit 2; }
done
# compute-sanitizer cannot preload from a path with a space.
[[ ${TMPDIR:-} != *" "* ]] || unset TMPDIR
mkdir -p "$report" && report=$(realpath "$report") && work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")/.." || exit 2

unset TORCH_CUDA_ARCH_LIST GRIDKIT_SELFTEST GRIDKIT_CUDA
export PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1 GRIDKIT_BUILD_DIR=$work/objects
export PYTHON=${PYTHON:-python3} wheels scans report work
budget=${GPU_CHECK_SECONDS:-570} failures=0

# step FUNCTION SECONDS: runs it with a time limit, and logs it under its own name.
step() {
  local name=$1 limit=$2 started=$SECONDS verdict=ok status=124
  ((limit < budget - SECONDS)) || limit=$((budget - SECONDS))
  export -f "${name?}"
  if ((limit > 0)); then
    timeout --kill-after=3 "$limit" bash -euo pipefail -c "$name" >"$report/$name.log" 2>&1
    status=$?
  fi
  ((status == 0)) || { verdict=FAILED && failures=$((failures + 1)); }
  ((status != 124)) || verdict="OUT OF TIME"
  printf '%-20s %-12s %4d s\n' "$name" "$verdict" $((SECONDS - started)) | tee -a "$report/summary.txt"
  ((status == 0 || limit <= 0)) || tail -n 12 "$report/$name.log" | cut -c1-200 | sed 's/^/    /'
}

prepare() {
  # A .pth file and not --system-site-packages, as $PYTHON may itself be in an environment.
  "$PYTHON" -m venv --without-pip "$work/env"
  local site
  site=$("$work/env/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
  (cd / && "$PYTHON" -c 'import sys; print(*filter(None, sys.path), sep="\n")') >"$site/parent.pth"
  hash -r
  if ! python -m pip --version; then
    python -m ensurepip || python "$(echo "$wheels"/pip-*.whl)/pip" install -f "$wheels" pip
  fi
  local status=0 name
  for name in 'setuptools>=77' 'pybind11>=2.13' ninja numpy pyelftools nvidia-ml-py rich cloudpickle pytest hypothesis; do
    python -m pip install ${wheels:+-f "$wheels"} "$name" || status=1
  done
  command -v ninja || python -m pip install ${wheels:+-f "$wheels"} --ignore-installed ninja
  python -m pip install ${wheels:+-f "$wheels"} nvidia-cuda-sanitizer-api || true
  python -m pip install ${wheels:+-f "$wheels"} --no-deps spconv-triton || true
  return $status
}

install() {
  python -m gridkit arch --json | tee "$report/arch.json"
  python -m pip install -v --no-build-isolation --no-deps . 2>&1 | tee "$work/install.log" && return
  echo "Installing without the self-test, so that the other steps can say more."
  GRIDKIT_SELFTEST=0 python -m pip install --no-build-isolation --no-deps . || true
  grep -A 8 'so nothing was installed' "$work/install.log"
  return 1
}

selftest() {
  python -m gridkit.selftest --require-gpu --json >"$report/selftest.json" || true
  python -m gridkit.selftest --require-gpu --thorough
}

# Side streams, CUDA graphs and other devices are among these.
gpu_tests() {
  python -m pytest -q -m 'gpu and not slow' --require-gpu --tb=short -p no:cacheprovider
}

large_gpu_tests() {
  python -m pytest -q -m 'gpu and slow' --slow --require-gpu --tb=short -p no:cacheprovider
}

tile_sweep() {
  shopt -s nullglob
  python scripts/sweep.py ${scans:+"$scans"/*.npy}
}

benchmark() {
  shopt -s nullglob
  python scripts/benchmark.py --device cuda --only gridding,cached,gradients,unet --no-memory \
    --json "$report/benchmark.json" ${scans:+"$scans"/*.npy}
}

sanitizer() {
  local tool status=0 program
  local check='from gridkit.selftest import install; from gridkit.toolchain import driver
report = install.run(driver.detect()); print(report.message, *report.errors, sep="\n")
raise SystemExit(report.cuda != "verified")'
  PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:$(echo "$work"/env/lib/*/site-packages/nvidia/cu*/bin)
  program=$(command -v compute-sanitizer) || { echo "compute-sanitizer was not found" && return 1; }
  for tool in memcheck racecheck synccheck; do
    "$program" --tool $tool --error-exitcode 1 --target-processes application-only \
      python -c "$check" || status=1
  done
  return $status
}

wrong_architecture() {
  local other=8.0
  ! grep -q '"capability": "8\.' "$report/arch.json" || other=7.5
  if TORCH_CUDA_ARCH_LIST=$other python -m pip wheel --no-build-isolation --no-deps \
    -w "$work/wrong" . >"$work/wrong.log" 2>&1; then
    echo "A build for $other alone was accepted." && return 1
  fi
  tail -n 30 "$work/wrong.log"
  grep -q "needs code for .*, and the binary holds cubins for $other and no PTX" "$work/wrong.log"
}

{
  echo "commit $(git describe --always --dirty 2>/dev/null || echo unknown), $(date -u +%F)"
  timeout 20 nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>&1 || true
} | tee "$report/summary.txt"
PYTHON=$(command -v "$PYTHON") || { echo "Expected a Python in \$PYTHON, found none" >&2 && exit 2; }
export PATH=$work/env/bin:$PATH

# The most telling steps come first, in case time runs out.
step prepare 90
step install 240
step selftest 180
step gpu_tests 180
step wrong_architecture 120
step tile_sweep 45
step benchmark 180
step sanitizer 150
step large_gpu_tests 150
echo "$failures failed. The logs are in $report"
((failures == 0))
