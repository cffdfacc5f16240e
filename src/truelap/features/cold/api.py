"""`cold_start`: where a statement's first call goes, in a new process."""

import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from truelap.core.checks import require_amount, require_count, require_name
from truelap.core.errors import PACKAGE
from truelap.core.log import progress
from truelap.core.units import duration
from truelap.features.cold import analysis, child
from truelap.features.cold.caches import redirect
from truelap.features.cold.messages import ColdRecord, Request
from truelap.features.cold.result import CACHES, ColdStart
from truelap.introspect.statement import Program, one_line
from truelap.results import findings
from truelap.system import environment
from truelap.system.children import ChildError, ChildRaised, ChildTimeout, call_in_child

_GRACE = 0.5  # seconds beyond the timeout, for the child to write where it hangs
_LAST_OUTPUT = 2000  # characters of the child's output in an error: about a screenful


def cold_start(
    stmt: str,
    setup: str = "",
    *,
    name: str | None = None,
    caches: str = "current",
    calls: int = 5,
    timeout: float = 600.0,
) -> ColdStart:
    """Run `setup` and then `stmt` in a new process, and split the time to the first result.

    Args:
        caches: The compile caches that the process starts with: a copy of the "current" ones,
            "empty" ones, or a copy that one earlier run of the same code has "filled".
        calls: How many calls to time one by one.
        timeout: Seconds after which the process is ended, and TimeoutError raised.

    If the code raises or crashes, RuntimeError has its traceback.
    """
    return run(Request(stmt, setup, None, calls, timeout), name, caches)


def run(request: Request, name: str | None, caches: str) -> ColdStart:
    _check_arguments(request, name, caches)
    with tempfile.TemporaryDirectory(prefix="truelap-", ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary)
        progress("preparing compile caches")
        variables = redirect(folder, empty=caches == "empty")
        if caches == "filled":
            _run_child(request, folder / "filling", variables)
        progress("running in a new process")
        record, spawned = _run_child(request, folder / "timed", variables)
    setup, calls = analysis.split(record)
    machine = record.environment
    return ColdStart(
        name=one_line(request.statement) if name is None else name,
        startup=max(0.0, record.python_started - spawned),
        setup=setup,
        calls=tuple(calls),
        steady=median(record.steady),
        result_bytes=record.result_bytes,
        caches=caches,
        hardware=environment.hardware(machine),
        method=f"one process; only imports and compilers were watched: {record.unsampled}"
        if record.unsampled
        else "one process; imports and compilers are timed, and the native stack is sampled",
        findings=(findings.preloaded(modules=list(record.preloaded)),) if record.preloaded else (),
        environment=machine,
    )


def _run_child(
    request: Request, folder: Path, variables: dict[str, str]
) -> tuple[ColdRecord, float]:
    """The child's record, and the moment at which it was started. `folder` must not exist yet."""

    def text(name: str) -> str:
        return path.read_text("utf-8", "replace") if (path := folder / name).exists() else ""

    folder.mkdir()
    try:
        with open(folder / "output.txt", "wb") as output:
            spawned, main = time.monotonic(), partial(child.main, request, folder)
            limit = request.timeout + _GRACE
            return call_in_child(main, limit, variables=variables, output=output), spawned
    except ChildError as error:
        problem, evidence = f"the code {error.problem}", text(child.STACK_FILE)
        if isinstance(error, ChildRaised):
            problem, evidence = "the code failed", error.evidence or error.problem
        elif isinstance(error, ChildTimeout):
            problem = f"the code had not finished after {duration(request.timeout)}"
        problem += "".join(f", in {stage}" for stage in text(child.STAGE_FILE).splitlines()[-1:])
        printed = text("output.txt").strip()[-_LAST_OUTPUT:]
        lines = [f"Its last output:\n{printed}"] if printed else []
        lines += [line for line in evidence.splitlines() if PACKAGE not in line]
        raise type(error)(problem, "\n".join(lines)) from None


def _check_arguments(request: Request, name: str | None, caches: str) -> None:
    for role, code in (("stmt", request.statement), ("setup", request.setup)):
        if not isinstance(code, str):
            raise TypeError(
                f"{role} must be Python source in a string, not {type(code).__name__}: "
                "it runs in a new process"
            )
    Program(request.setup, request.before_each).add(request.statement)
    require_name(name)
    require_count("calls", request.calls)
    require_amount("timeout", request.timeout, "seconds", positive=True)
    if caches not in CACHES:
        raise ValueError(f"caches must be one of {', '.join(CACHES)}, not {caches!r}")
