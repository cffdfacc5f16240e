import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"


def codes(result):
    return {finding.code for finding in result.findings}


def run_python(code, *, launcher=(), timeout=120, **variables):
    """Run code in a fresh process, under a watchdog. Returns what it printed; it must succeed."""
    path = os.pathsep.join([str(ROOT / "src"), str(ROOT), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [*launcher, sys.executable, "-c", textwrap.dedent(code)],
        env={**os.environ, "PYTHONPATH": path, **variables},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def words(value):
    """Its text on one line, however the report has wrapped it."""
    return " ".join(str(value).split())


def start_truelap(*arguments, **options):
    path = os.pathsep.join([str(ROOT / "src"), os.environ.get("PYTHONPATH", "")])
    variables = {**os.environ, "PYTHONPATH": path, **options.pop("env", {})}
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "truelap", *map(str, arguments)]
    return subprocess.Popen(command, env=variables, text=True, **pipes, **options)


def run_truelap(*arguments, stdin="", **options):
    """The exit status, standard output and standard error."""
    with start_truelap(*arguments, **options) as process:
        try:
            out, err = process.communicate(stdin, timeout=200)
        finally:
            process.kill()
    return process.returncode, out, err


def survivors(marker):
    """Live processes whose environment or command line holds the marker."""
    import psutil

    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            text = " ".join([*process.cmdline(), *process.environ().values()])
            if str(marker) in text and process.pid != os.getpid():
                found.append(process)
    return found
