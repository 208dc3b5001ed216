#!/usr/bin/env bash
# Installs gridkit and runs its self-test. Arguments go to the self-test.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
python -m pip install .
python -m gridkit.selftest "$@"
