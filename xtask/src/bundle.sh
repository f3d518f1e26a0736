#!/bin/sh
# Runs infermem's GPU tests and benchmarks. It needs an NVIDIA driver and fails without a GPU.
cd "$(dirname "$0")" || exit 1
export @GPU_VARIABLE@=1
passed=0
failed=0

run() {
    echo "== $1"
    program=$1
    shift
    if timeout 240 "./$program" "$@"; then passed=$((passed + 1)); else failed=$((failed + 1)); fi
}

finish() {
    echo "programs: $passed passed, $failed failed"
    [ "$failed" -eq 0 ]
}

if command -v nvidia-smi >/dev/null; then
    nvidia-smi --query-gpu=name,driver_version,memory.total --format=csv
fi
