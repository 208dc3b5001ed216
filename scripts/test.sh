#!/usr/bin/env bash
# Installs gridkit with its test tools and runs the tests. Arguments go to pytest; try --slow.
set -euo pipefail
source "$(dirname "$0")/environment.sh"
python -m pip install '.[test]'
python -m pytest "$@"
