#!/bin/bash
# VNN-COMP: prepare_instance.sh v1 BENCHMARK NETWORK QUERY
# Does no analysis. It loads the libraries once, so that the timed run finds them in the disk cache.
set -euo pipefail
[[ $# -eq 4 && $1 == v1 ]] || { echo "usage: $0 v1 BENCHMARK NETWORK QUERY" >&2; exit 2; }

PATH=$(dirname "$0")/../../.venv/bin:$PATH
boundprop-vnnlib supports --onnx-operators > /dev/null
