#!/usr/bin/env bash
# Runs the named parts, or all that this machine can, each in its own process under a time limit.
# It installs nothing. docs/benchmarks.md lists what has to be there.
set -u
cd "$(dirname "$0")/.."
export PYTHONPATH="src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python=${PYTHON:-python3}
if command -v nvidia-smi >/dev/null; then
    [ $# -gt 0 ] || set -- tests accuracy tracing time_to_answer autotune repeatability aftermath \
        verdicts kernel_limits beside_nsight "beside_nsight model" graphs first_calls comparing checks profiling "reading live" gate planted watching generating prefetching tuning \
        proofs "optimizing callables" "optimizing scripts"
else
    [ $# -gt 0 ] || set -- overhead "comparing cpu" "checks cpu" "profiling large host" "gate cpu" planted watching changes proofs \
        "optimizing callables" "optimizing scripts" ranks reports
fi

status=0
for part in "$@"; do
    echo "== $part (at $SECONDS s)"
    if [ "$part" = tests ]; then
        timeout 900 "$python" -m pytest -q --tb=short tests/gpu tests/features/loaders \
            tests/watching/test_frameworks.py || status=1
    else
        # Unquoted, as a part may bring an argument.
        timeout 2400 "$python" -m benchmarks.$part || status=1
    fi
done
exit $status
