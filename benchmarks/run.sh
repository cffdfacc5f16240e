#!/usr/bin/env bash
# On a machine with a GPU: runs the named parts, or all, each in its own process under a time limit.
# It installs nothing. docs/benchmarks.md lists what has to be there.
set -u
cd "$(dirname "$0")/.."
export PYTHONPATH="src${PYTHONPATH:+:$PYTHONPATH}" PYTHONUNBUFFERED=1
python=${PYTHON:-python3}
[ $# -gt 0 ] || set -- tests accuracy time_to_answer autotune repeatability aftermath overhead \
    verdicts graphs first_calls comparing gate planted watching prefetching tuning ranks reports

status=0
for part in "$@"; do
    echo "== $part (at $SECONDS s)"
    if [ "$part" = tests ]; then
        timeout 600 "$python" -m pytest -q --tb=short tests/gpu tests/loading \
            tests/watching/test_frameworks.py || status=1
    else
        timeout 600 "$python" -m "benchmarks.$part" || status=1
    fi
done
exit $status
