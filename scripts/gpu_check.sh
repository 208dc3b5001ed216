#!/usr/bin/env bash
# The steps are called by name, which shellcheck cannot follow.
# shellcheck disable=SC2317,SC2329
set -uo pipefail

usage() {
  cat <<'TEXT'
Usage: scripts/gpu_check.sh [--steps LIST] [--wheels DIR] [--scans DIR] [--report DIR]

Installs gridkit into a disposable environment on top of $PYTHON (python3), which must have torch,
and runs the checks that need a GPU. It needs no network, and goes on after a failed step.

  --steps LIST  steps or groups, separated by commas (tests):
                  tests:  selftest, gpu_tests
                  speed:  wrong_architecture, tile_sweep, benchmark
                  stress: sanitizer, large_gpu_tests
                  all
  --wheels DIR  wheels of the dependencies that this Python lacks
  --scans DIR   point clouds as .npy files, for the tile sweep and the benchmark
  --report DIR  where summary.txt and each step's log go (gpu-report)
TEXT
}

prepare() {
  "$PYTHON" -m venv --without-pip "$work/env"
  # A .pth file and not --system-site-packages, as $PYTHON may itself be in an environment.
  (cd / && "$PYTHON" -c 'import sys; print(*filter(None, sys.path), sep="\n")') \
    >"$(python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/parent.pth"
  python -m pip --version || python -m ensurepip
  local name needed missing=()
  mapfile -t needed < <(python scripts/requirements.py)
  # pip names only the first package that it lacks, so after a failure each is tried alone.
  if ! python -m pip install --quiet "${needed[@]}"; then
    for name in "${needed[@]}"; do
      python -m pip install --quiet "$name" || missing+=("$name")
    done
  fi
  if ((${#missing[@]})); then
    echo "Run this on a machine with a network and the same Python, and pass --wheels:"
    echo "pip download -d wheels ${missing[*]@Q}"
    return 1
  fi
  python -c 'import torch; assert torch.cuda.is_available(), "No GPU. Run: gridkit doctor"'
}

install() { python -m pip install -v --no-build-isolation --no-deps .; }

selftest() { python -m gridkit.selftest --require-gpu --thorough; }

run_tests() {
  OMP_NUM_THREADS=1 python -m pytest -q -n 3 --require-gpu --tb=short -rfEs -p no:cacheprovider "$@"
}

gpu_tests() { run_tests -m 'gpu and not slow'; }

large_gpu_tests() { run_tests -m 'gpu and slow' --slow; }

wrong_architecture() {
  local other=8.0
  [[ $(python -m gridkit arch) != *8.* ]] || other=7.5
  TORCH_CUDA_ARCH_LIST=$other python -m pip wheel --no-build-isolation --no-deps -w "$work" . \
    2>&1 | tee "$work/wrong.log" && return 1
  grep -q "needs code for .*, and the binary holds cubins for $other and no PTX" "$work/wrong.log"
}

tile_sweep() { python scripts/benchmarks/sweep.py "${clouds[@]}"; }

benchmark() {
  python scripts/benchmarks/benchmark.py --device cuda --only gridding,cached,gradients,odd,operators,unet,segmenter,detector \
    --no-memory \
    --json "$report/benchmark.json" "${clouds[@]}"
}

sanitizer() {
  local tool check='from gridkit.build.check import without_torch; from gridkit.system.machine import driver
report = without_torch.run(driver.detect()); print(report.message, *report.errors, sep="\n")
raise SystemExit(report.cuda != "verified")'
  PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin
  for tool in memcheck racecheck synccheck initcheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 --target-processes application-only \
      python -c "$check"
  done
}

refuse() {
  printf '%s\n' "$@" >&2
  exit 2
}

say() { printf '%s\n' "$*" | tee -a "$report/summary.txt"; }

list=tests wheels="" scans="" report=gpu-report
while (($#)); do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --steps | --wheels | --scans | --report)
      [[ -n ${2:-} ]] || refuse "Expected a value after $1, found none."
      if [[ $1 == --steps ]]; then list=$2; else printf -v "${1#--}" %s "$(realpath -m "$2")"; fi
      shift 2
      ;;
    *) refuse "Expected an option, found: $1" "$(usage)" ;;
  esac
done

steps=(prepare install) clouds=(${scans:+"$scans"/*.npy})
read -ra names <<<"${list//,/ }"
[[ ${names[*]} != all ]] || names=(tests speed stress)
for name in "${names[@]}"; do
  case $name in
    tests) steps+=(selftest gpu_tests) ;;
    speed) steps+=(wrong_architecture tile_sweep benchmark) ;;
    stress) steps+=(sanitizer large_gpu_tests) ;;
    selftest | gpu_tests | wrong_architecture | tile_sweep | benchmark | sanitizer | large_gpu_tests)
      steps+=("$name") ;;
    *) refuse "Expected a step or a group, found: $name" "$(usage)" ;;
  esac
done
[[ -z $wheels || -d $wheels ]] || refuse "Expected a folder, found none at $wheels"
[[ -z $scans || -f ${clouds[0]} ]] || refuse "Expected .npy files in $scans, found none."
PYTHON=$(command -v "${PYTHON:-python3}") || refuse "Expected a Python in \$PYTHON, found none."
PYTHON=$(realpath --no-symlinks "$PYTHON")

mkdir -p "$report" && report=$(realpath "$report") && work=$(mktemp -d) || exit 2
trap 'rm -rf "$work"' EXIT
cd "$(dirname "$0")/.." || exit 2
unset TORCH_CUDA_ARCH_LIST GRIDKIT_SELFTEST GRIDKIT_CUDA
export PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
# As a URL, since pip splits this variable at spaces.
[[ -z $wheels ]] || export PIP_FIND_LINKS=file://${wheels// /%20}
export GRIDKIT_BUILD_DIR=${GRIDKIT_BUILD_DIR:-$work/objects}
export PATH=$work/env/bin:$PATH:${PYTHON%/*} # The last is for the parent environment's ninja.

say "commit $(git describe --always --dirty 2>/dev/null || echo unknown), $(date -u +%F)"
if [[ -n ${GRIDKIT_SIMULATED_GPU:-} ]]; then
  say "SIMULATED GPU: nothing here ran on hardware, and the times mean nothing."
else
  say "$(timeout 5 nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>&1)"
fi

failed=0
for step in "${steps[@]}"; do
  started=$SECONDS
  # Not as the condition of an `if`, under which `set -e` does nothing.
  (set -e; "$step") >"$report/$step.log" 2>&1
  # shellcheck disable=SC2181
  if (($? == 0)); then
    say "$step: ok, $((SECONDS - started)) s"
  else
    failed=1
    say "$step: FAILED, $((SECONDS - started)) s"
    say "$(tail -n 12 "$report/$step.log" | sed 's/^/    /')"
    [[ $step != prepare && $step != install ]] || break
  fi
done
exit $failed
