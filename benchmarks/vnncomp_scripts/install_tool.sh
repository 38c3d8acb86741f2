#!/bin/bash
# VNN-COMP: install_tool.sh v1
# Installs boundprop into .venv at the top of the checkout. PYTHON names the interpreter.
set -euo pipefail
[[ $# -eq 1 && $1 == v1 ]] || { echo "usage: $0 v1" >&2; exit 2; }

root=$(cd "$(dirname "$0")/../.." && pwd)
"${PYTHON:-python3}" -m venv "$root/.venv"
"$root/.venv/bin/pip" install "$root"
