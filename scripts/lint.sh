#!/usr/bin/env bash
# Runs every static check. The tools come with: pip install '.[test,lint]'
set -euo pipefail
source "$(dirname "$0")/environment.sh"
ruff check .
ruff format --check .
mypy
lint-imports
find csrc examples gridkit tests \( -name '*.h' -o -name '*.c' -o -name '*.cpp' -o -name '*.cu' \) \
  -exec clang-format --dry-run -Werror {} +
hadolint Dockerfile
shellcheck --external-sources --source-path=scripts scripts/*.sh .ci/run
