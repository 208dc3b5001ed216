# shellcheck shell=bash
# Sourced by the other scripts. Enters the checkout, and uses the active Python environment or
# else makes one in .venv.
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit
if [[ -z ${VIRTUAL_ENV:-} && ${CONDA_DEFAULT_ENV:-base} == base ]]; then
  [[ -x .venv/bin/pip ]] || "${PYTHON:-python3}" -m venv .venv
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH
  echo "Using $VIRTUAL_ENV. To use it yourself: source .venv/bin/activate"
fi
python -m pip --version >/dev/null 2>&1 || python -m ensurepip
# Kept objects make the next install take seconds.
export GRIDKIT_BUILD_DIR=${GRIDKIT_BUILD_DIR:-$PWD/build}
