#!/bin/bash
# VNN-COMP: run_instance.sh v1 BENCHMARK NETWORK QUERY RESULTS TIMEOUT
# Every benchmark gets the same settings. BOUNDPROP_DEVICE=cuda moves the work to a GPU.
set -euo pipefail
[[ $# -eq 6 && $1 == v1 ]] || {
    echo "usage: $0 v1 BENCHMARK NETWORK QUERY RESULTS TIMEOUT" >&2
    exit 2
}

PATH=$(dirname "$0")/../../.venv/bin:$PATH
exec boundprop-vnnlib compete --timeout "$6" --device "${BOUNDPROP_DEVICE:-cpu}" -- "$3" "$4" "$5"
