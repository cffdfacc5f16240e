"""Prints the GPU test files that a change can affect, since running them all takes minutes.

pytest $(python -m tests.gpu.affected [COMMIT])

It looks at all that differs from COMMIT, by default HEAD. With no file to run it prints a test that
needs no GPU, as pytest would otherwise run everything.
"""

import argparse
import subprocess
import sys
from fnmatch import fnmatch
from pathlib import Path

FOLDER = Path(__file__).parent
ALL = sorted(file.stem.removeprefix("test_") for file in FOLDER.glob("test_*.py"))
# The first pattern that matches a changed file decides. Source that none matches affects all.
RULES = {
    "src/truelap/render/*": [],
    "src/truelap/features/regression/*": [],
    "src/truelap/features/profiling/traces/*": [],
    "src/truelap/trace/exported/*": [],
    "src/truelap/cli/*": ["neighbours", "ranks"],
    "src/truelap/features/comparison/*": ["checking", "comparing"],
    "src/truelap/features/sweeps/*": ["comparing"],
    "src/truelap/features/correctness/*": ["checking", "comparing", "frameworks", "profiling"],
    "src/truelap/features/profiling/*": ["limits", "profiling"],
    "src/truelap/features/optimization/*": ["optimizing"],
    "src/truelap/features/kernels/*": ["explain", "limits"],
    "src/truelap/features/cold/*": ["explain"],
    "src/truelap/features/timers/*": ["explain"],
    "src/truelap/features/doctor/*": ["explain", "neighbours", "ranks"],
    "src/truelap/features/distributed/*": ["ranks"],
    "src/truelap/features/loaders/*": ["watching"],
    "src/truelap/features/causes/*": ["causes"],
    "src/truelap/features/training/*": ["causes", "ranks", "watching"],
    "src/truelap/watching/*": ["causes", "ranks", "watching"],
    "src/*": ALL,
    "tests/gpu/conftest.py": ALL,
    "benchmarks/workloads.py": ALL,
    **{f"tests/gpu/test_{name}.py": [name] for name in ALL},
    "*": [],
}


def affected(changed):
    rules = (
        next(RULES[pattern] for pattern in RULES if fnmatch(file, pattern)) for file in changed
    )
    return [f"tests/gpu/test_{name}.py" for name in sorted(set().union(*rules))]


def _git(*words):
    done = subprocess.run(["git", *words], cwd=FOLDER.parents[1], stdout=subprocess.PIPE, text=True)
    return sys.exit(done.returncode) if done.returncode else done.stdout.splitlines()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("commit", nargs="?", default="HEAD")
    changed = _git("diff", "--name-only", parser.parse_args().commit, "--")
    changed += _git("ls-files", "--others", "--exclude-standard")
    print(*affected(changed) or ["tests/backends/test_records.py"])
