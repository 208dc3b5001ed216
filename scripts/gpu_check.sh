#!/usr/bin/env bash
set -uo pipefail

usage() {
  cat <<'TEXT'
Usage: scripts/gpu_check.sh [--steps LIST] [--wheels DIR] [--scans DIR] [--report DIR] [--plan]

Runs the checks that need a GPU, offline, and goes on after a failed one. A call ends within
$GPU_CHECK_SECONDS (570), and three calls cover everything:

  --steps tests   selftest, gpu_tests
  --steps speed   wrong_architecture, tile_sweep, benchmark
  --steps stress  sanitizer, large_gpu_tests

Each call first installs gridkit into an environment of its own, on top of $PYTHON (python3),
which must have torch. That environment stays under $TMPDIR for the next call.

  --steps LIST  groups, steps or "all", separated by commas (all if it fits, else tests)
  --wheels DIR  wheels of the dependencies that this Python lacks
  --scans DIR   point clouds as .npy files, for the tile sweep and the benchmark
  --report DIR  where summary.txt and logs.tar.gz go, or are added to (gpu-report)
  --plan        print the steps and the seconds that each is sure of, and run nothing

To fill the wheels folder on a machine with a network and the same Python:
  pip download -d DIR pip 'setuptools>=77' pybind11 ninja pyelftools nvidia-ml-py rich \
      packaging webencodings ijson cloudpickle pytest hypothesis nvidia-cuda-sanitizer-api
  pip download -d DIR --no-deps spconv-triton
TEXT
}

# The seconds that each step is sure of. It also gets what the steps before it did not use.
declare -A SHARE=(
  [prepare]=60 [install]=150
  [selftest]=110 [gpu_tests]=240
  [wrong_architecture]=90 [tile_sweep]=70 [benchmark]=190
  [sanitizer]=175 [large_gpu_tests]=175
)
declare -A GROUP=(
  [tests]="selftest gpu_tests"
  [speed]="wrong_architecture tile_sweep benchmark"
  [stress]="sanitizer large_gpu_tests"
)
GROUP[all]="${GROUP[tests]} ${GROUP[speed]} ${GROUP[stress]}"
OVERHEAD=10 # Seconds for the summary's heading and the archive.
GRACE=3     # Seconds of a step's share between SIGTERM and SIGKILL.
export NOT_RUN=77 # A step's exit status if it cannot run here. Its last line says why.

# ---- The steps. Each runs in a shell of its own, which stops at the first error. ----

prepare() {
  make_environment
  install_dependencies
  python -c 'import torch
if not torch.cuda.is_available():
    raise SystemExit(f"Expected a GPU, and torch {torch.__version__} finds none. Run: gridkit doctor")'
  python -m gridkit arch --json >"$logs/arch.json"
}

make_environment() {
  local parent site
  parent=$(cd / && "$PYTHON" -c 'import sys; print(*filter(None, sys.path), sep="\n")')
  if [[ $(cat "$work/parent" 2>/dev/null) != "$parent" || ! -x $work/env/bin/python ]]; then
    rm -f "$work/parent" "$work/installed"
    "$PYTHON" -m venv --clear --without-pip "$work/env"
    # A .pth file and not --system-site-packages, as $PYTHON may itself be in an environment.
    site=$("$work/env/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
    echo "$parent" >"$site/parent.pth"
    echo "$parent" >"$work/parent"
  fi
  python -m pip --version || python -m ensurepip ||
    python "$(echo "$wheels"/pip-*.whl)/pip" install -f "$wheels" pip ||
    stop_for_lack_of pip
}

pip_install() {
  python -m pip install --quiet ${wheels:+-f "$wheels"} "$@"
}

install_dependencies() {
  local name missing=()
  local needed=('setuptools>=77' 'pybind11>=2.13,<4' ninja numpy pyelftools nvidia-ml-py rich filelock
    packaging webencodings ijson cloudpickle pytest hypothesis)
  # pip names only the first package that it lacks, so after a failure each is tried alone.
  if ! pip_install "${needed[@]}" 2>/dev/null; then
    for name in "${needed[@]}"; do
      pip_install "$name" || missing+=("$name")
    done
  fi
  if ! command -v ninja && [[ " ${missing[*]} " != *" ninja "* ]]; then
    pip_install --ignore-installed ninja || missing+=(ninja)
  fi
  python -c 'import importlib.util as u; raise SystemExit(not u.find_spec("torch"))' ||
    missing+=(torch)
  ((${#missing[@]} == 0)) || stop_for_lack_of "${missing[@]}"

  if [[ -n $wheels ]]; then
    pip_install nvidia-cuda-sanitizer-api || echo "compute-sanitizer must come from the toolkit."
    pip_install --no-deps spconv-triton || echo "The benchmark will leave spconv-triton out."
  fi
}

stop_for_lack_of() {
  local version
  version=$(python -c 'import platform; print(platform.python_version())')
  {
    echo "Missing from $PYTHON${wheels:+ and $wheels}, or lacking a dependency: $*"
    echo "On a machine with a network, run this, and then pass the folder with --wheels:"
    echo "pip download -d wheels --only-binary=:all: --python-version $version ${*@Q}"
  } | tee "$logs/prepare.advice"
  return 1
}

# All that decides whether an earlier call's install still serves.
fingerprint() {
  {
    find csrc gridkit pyproject.toml setup.py -type f -not -name '*.pyc' -print0 |
      sort -z | xargs -0 sha256sum
    cat "$logs/arch.json"
    echo "$simulated ${CXX:-} ${CUDAHOSTCXX:-}"
  } | sha256sum
}

is_installed() {
  compgen -G "$work/env/lib/*/site-packages/gridkit_torch-*.dist-info" >/dev/null
}

install() {
  local wanted
  wanted=$(fingerprint)
  if is_installed && [[ $(cat "$work/installed" 2>/dev/null) == "$wanted" ]]; then
    cat "$work/install.log"
    echo "kept from an earlier call" >"$logs/install.note"
    return
  fi
  # Or the other steps would test the old build if this one fails.
  rm -f "$work/installed"
  ! is_installed || python -m pip uninstall --yes gridkit-torch
  if python -m pip install -v --no-build-isolation --no-deps . 2>&1 | tee "$work/install.log"; then
    echo "$wanted" >"$work/installed"
    return
  fi
  echo "Installing without the self-test, so that the other steps can say more."
  GRIDKIT_SELFTEST=0 python -m pip install --no-build-isolation --no-deps . || true
  grep -A 8 'so nothing was installed' "$work/install.log"
  return 1
}

selftest() {
  local status=0
  python -m gridkit.selftest --require-gpu --json >"$logs/selftest.json" || status=1
  python -m gridkit.selftest --require-gpu --thorough
  return $status
}

# Side streams, CUDA graphs and other devices are among these.
gpu_tests() {
  python -m pytest -q -m 'gpu and not slow' --require-gpu --tb=short -rfEs -p no:cacheprovider
}

large_gpu_tests() {
  python -m pytest -q -m 'gpu and slow' --slow --require-gpu --tb=short -rfEs -p no:cacheprovider
}

# Sets `clouds`. Without any, the measuring scripts take their own, which is too large to emulate.
find_clouds() {
  shopt -s nullglob
  clouds=(${scans:+"$scans"/*.npy})
  if [[ -n $simulated && -z $scans ]]; then
    # Long and thin: batch normalisation over fewer sites would amplify the rounding errors.
    python -c 'import sys, numpy
numpy.save(sys.argv[1], numpy.random.default_rng(0).random((160, 3)) * [96, 3, 2])' "$work/small.npy"
    clouds=("$work/small.npy:1")
  fi
}

tile_sweep() {
  find_clouds
  python scripts/sweep.py ${simulated:+--repeats 1} "${clouds[@]}"
}

benchmark() {
  find_clouds
  python scripts/benchmark.py --device cuda --only gridding,cached,gradients,unet --no-memory \
    --json "$logs/benchmark.json" ${simulated:+--rounds 2} "${clouds[@]}"
}

sanitizer() {
  if [[ -n $simulated ]]; then
    echo "compute-sanitizer needs real hardware"
    return "$NOT_RUN"
  fi
  local tool status=0 program
  local check='from gridkit.selftest import without_torch; from gridkit.toolchain import driver
report = without_torch.run(driver.detect()); print(report.message, *report.errors, sep="\n")
raise SystemExit(report.cuda != "verified")'
  PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin:$(echo "$work"/env/lib/*/site-packages/nvidia/cu*/bin)
  if ! program=$(command -v compute-sanitizer); then
    echo "compute-sanitizer was not found. Put nvidia-cuda-sanitizer-api among the --wheels."
    return 1
  fi
  for tool in memcheck racecheck synccheck; do
    "$program" --tool $tool --error-exitcode 1 --target-processes application-only \
      python -c "$check" || status=1
  done
  return $status
}

wrong_architecture() {
  local other=8.0
  ! grep -q '"capability": "8\.' "$logs/arch.json" || other=7.5
  if TORCH_CUDA_ARCH_LIST=$other python -m pip wheel --no-build-isolation --no-deps \
    -w "$work/wrong" . >"$work/wrong.log" 2>&1; then
    echo "A build for $other alone was accepted." && return 1
  fi
  tail -n 30 "$work/wrong.log"
  grep -q "needs code for .*, and the binary holds cubins for $other and no PTX" "$work/wrong.log"
}

# ---- Choosing the steps, running them and reporting. ----

refuse() {
  printf '%s\n' "$@" >&2
  exit 2
}

# choose LIST: sets `steps` to the set-up and then those named, the most telling first.
choose() {
  local names name wanted=""
  read -ra names <<<"${1//,/ }"
  ((${#names[@]})) || refuse "Expected a group or a step after --steps, found none."
  for name in "${names[@]}"; do
    [[ ${GROUP[$name]:-}${SHARE[$name]:-} ]] ||
      refuse "Expected tests, speed, stress, all or a step, found: $name" "The steps: ${GROUP[all]}"
    wanted+=" ${GROUP[$name]:-$name} "
  done
  steps=(prepare install) others=()
  for name in ${GROUP[all]}; do
    if [[ $wanted == *" $name "* ]]; then steps+=("$name"); else others+=("$name"); fi
  done
}

seconds_for() {
  local name total=$OVERHEAD
  for name in "$@"; do
    total=$((total + ${SHARE[$name]}))
  done
  echo "$total"
}

say() {
  printf '%s\n' "$*" | tee -a "$report/summary.txt"
}

# record STEP VERDICT SECONDS NOTE
record() {
  say "$(printf '%-20s %-12s %4d s%s' "$1" "$2" "$3" "${4:+  $4}")"
}

# run_step STEP LATER_STEPS...: fails if the step does. It leaves the later ones their shares.
run_step() {
  local name=$1 log=$logs/$1.log started=$SECONDS limit status verdict note
  limit=$((budget - SECONDS - $(seconds_for "${@:2}") - GRACE))
  limit=$((limit > 1 ? limit : 1)) # To `timeout`, 0 means no limit.
  rm -f "$logs/$name".*
  # In the background, as a signal does not interrupt bash's wait for a foreground command.
  timeout --kill-after=$GRACE "$limit" bash -euo pipefail -c "$name" >"$log" 2>&1 9>&- &
  running=$!
  wait "$running"
  status=$? running=""

  note=$(cat "$logs/$name.note" 2>/dev/null)
  if ((status == 0)); then
    verdict=ok
  elif ((status == NOT_RUN)); then
    verdict="not run" note=$(tail -n 1 "$log")
  elif ((SECONDS - started >= limit)); then
    verdict="OUT OF TIME"
  else
    verdict=FAILED
  fi
  record "$name" "$verdict" $((SECONDS - started)) "$note"
  ((status != 0 && status != NOT_RUN)) || return 0
  if [[ -f $logs/$name.advice ]]; then
    say "$(sed 's/^/    /' "$logs/$name.advice")"
  else
    say "$(tail -n 12 "$log" | cut -c1-200 | sed 's/^/    /')"
  fi
  return 1
}

# Few files come back from some machines, so all but the summary go into one.
pack_logs() {
  if [[ -n $running ]]; then
    kill "$running"
    say "Interrupted."
  fi
  tar -czf "$report/logs.tar.gz" -C "$work" logs
}

list="" wheels="" scans="" report=gpu-report only_plan="" running=""
while (($#)); do
  case $1 in
    -h | --help) usage && exit 0 ;;
    --plan) only_plan=1 && shift ;;
    --steps | --wheels | --scans | --report)
      [[ -n ${2:-} ]] || refuse "Expected a value after $1, found none."
      if [[ $1 == --steps ]]; then list+=,$2; else printf -v "${1#--}" %s "$(realpath -m "$2")"; fi
      shift 2
      ;;
    *) refuse "Expected an option, found: $1" "$(usage)" ;;
  esac
done
for folder in "$wheels" "$scans"; do
  [[ -z $folder || -d $folder ]] || refuse "Expected a folder, found none at $folder"
done
[[ -z $scans ]] || ls "$scans"/*.npy >/dev/null 2>&1 ||
  refuse "Expected .npy files in $scans, found none."
budget=${GPU_CHECK_SECONDS:-570}
[[ $budget =~ ^[1-9][0-9]{0,8}$ ]] || refuse "Expected seconds in GPU_CHECK_SECONDS, found: $budget"

choose "${list:-all}"
if [[ -z $list ]] && (($(seconds_for "${steps[@]}") > budget)); then
  choose tests
fi
total=$(seconds_for "${steps[@]}")
((total <= budget)) || refuse \
  "Expected steps that fit into $budget s, found that these need $total s: ${steps[*]}" \
  "Run them in several calls with --steps, or set GPU_CHECK_SECONDS=$total."
if [[ -n $only_plan ]]; then
  for name in "${steps[@]}"; do
    printf '%-20s %4d s\n' "$name" "${SHARE[$name]}"
  done
  printf '%-20s %4d s\n' report "$OVERHEAD"
  exit 0
fi

PYTHON=$(command -v "${PYTHON:-python3}") || refuse "Expected a Python in \$PYTHON, found none."
PYTHON=$(realpath --no-symlinks "$PYTHON")
# compute-sanitizer cannot preload from a path with a space.
[[ ${TMPDIR:-} != *" "* ]] || unset TMPDIR
work=$(realpath -m "${TMPDIR:-/tmp}")/gridkit-gpu-check-$UID
[[ -e $work ]] || mkdir -m 700 "$work"
# Anyone can foresee that name, and the programs in the folder get run.
[[ -O $work && ! -L $work ]] || refuse "Expected a folder of your own at $work. Set another TMPDIR."
exec 9>"$work/lock"
flock --nonblock 9 || refuse "Another call is using $work. Wait for it, or set another TMPDIR."

mkdir -p "$report" && report=$(realpath "$report") && cd "$(dirname "$0")/.." || exit 2
logs=$work/logs
rm -rf "$logs" && mkdir "$logs" || exit 2
[[ ! -f $report/logs.tar.gz ]] || tar -xzf "$report/logs.tar.gz" -C "$work" logs
trap pack_logs EXIT
trap 'exit 1' INT TERM

simulated=""
[[ ${GRIDKIT_SIMULATED_GPU:-} != 1 ]] || simulated=1
unset TORCH_CUDA_ARCH_LIST GRIDKIT_SELFTEST GRIDKIT_CUDA
export PIP_NO_INDEX=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PYTHONUNBUFFERED=1
export GRIDKIT_BUILD_DIR=${GRIDKIT_BUILD_DIR:-$work/objects}
# The parent environment's programs come last, for its ninja.
export PATH=$work/env/bin:$PATH:${PYTHON%/*}
export PYTHON wheels scans logs work simulated
for name in $(compgen -A function); do
  export -f "${name?}"
done

say "commit $(git describe --always --dirty 2>/dev/null || echo unknown), $(date -u +%F)"
if [[ -n $simulated ]]; then
  say "SIMULATED GPU: nothing here ran on hardware, and the times mean nothing."
else
  say "$(timeout 5 nvidia-smi --query-gpu=name,driver_version --format=csv,noheader 2>&1)"
fi

failures=0 obstacle=""
for index in "${!steps[@]}"; do
  name=${steps[index]}
  if [[ -n $obstacle ]]; then
    record "$name" "not run" 0 "$obstacle"
  elif ! run_step "${steps[@]:index}"; then
    failures=$((failures + 1))
    if [[ $name == prepare ]] || ! is_installed; then
      obstacle="$name failed"
    fi
  fi
done
((${#others[@]} == 0)) || say "Not part of this call: ${others[*]}"
say "$failures failed${simulated:+, on a simulated GPU}."
echo "The logs are in $report/logs.tar.gz"
((failures == 0))
