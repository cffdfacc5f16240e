"""Results as CSV: a row for each clock or check, in seconds."""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict

from truelap.features.cold.result import ColdStart
from truelap.features.comparison.result import Comparison
from truelap.features.correctness.result import Verification
from truelap.features.distributed.job.result import Job, Scaling
from truelap.features.doctor.result import Checkup
from truelap.features.loaders.result import Tuning
from truelap.features.regression.result import Diff
from truelap.features.sweeps.result import Sweep
from truelap.features.sweeps.view import records
from truelap.features.timers.result import Methods
from truelap.features.timing.result import CLOCKS, Timing
from truelap.features.training.result import Run
from truelap.render.layout import printable
from truelap.results.base import Estimate, Result

_COLUMNS = (
    *("name", "clock", "median_s", "mean_s", "low_s", "high_s", "samples"),
    *("method", "hardware", "cache", "verdict", "findings"),
)
_VERIFIED = ("device", "relative_error", "largest_error", "tolerance", "nan_mismatches", "worst")
_OF_A_JOB = ("compute", "communication", "waiting", "process_start", "group_setup", "first_step")
_IN_TRIAL = {
    "step": "mean_s",
    "batches": "samples",
    "error": "method",
    "memory": "memory_bytes",
    **{figure: f"{figure}_s" for figure in ("wait", "compute", "queued", "startup")},
}
_IN_DIFF = {
    "status": "verdict",
    "note": "method",
    "old": "old_s",
    "new": "median_s",
    "low": "ratio_low",
    "high": "ratio_high",
}


def to_csv(results: Sequence[Result]) -> str:
    rows = []
    for result in results:
        shared = {"name": result.name, "findings": " ".join(f.code for f in result.findings)}
        rows += [{_inert(k): _inert(v) for k, v in (shared | row).items()} for row in _rows(result)]
    # What only some kinds have comes after the columns that all share.
    columns = dict.fromkeys([*_COLUMNS, *(column for row in rows for column in row)])
    text = io.StringIO()
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _rows(result: Result) -> Iterator[dict[str, object]]:
    if isinstance(result, Checkup):
        for check in result.checks:
            outcome = "" if check.measured is None else "wrong" if check.failed else "ok"
            row = {"name": check.name, "median_s": check.measured, "method": check.method}
            yield {**row, "verdict": outcome}
        for row in map(asdict, result.all_reduce):
            yield {"name": "all-reduce", "clock": "pipelined", "median_s": row.pop("time"), **row}
    if isinstance(result, Timing):
        shared = {"hardware": result.hardware, "cache": result.cache, "verdict": result.verdict}
        yield from ({**shared, **row} for row in _timing_rows(result))
    if isinstance(result, Methods):
        for reading in result.rows:
            yield {
                "hardware": result.timing.hardware,
                **_clock(reading.name, reading.time, reading.note),
            }
    if isinstance(result, Comparison):
        yield from _comparison_rows(result)
    if isinstance(result, Sweep):
        for point, record in zip(result.rows, records(result, _COLUMNS), strict=True):
            timed = _clock(result.clock, point.time, point.error or "")
            own = {
                key: value for key, value in record.items() if key not in ("time", "low", "high")
            }
            yield {**timed, "hardware": point.hardware, "cache": result.cache, **own}
    if isinstance(result, Verification):
        for found in result.rows:
            own = {key: getattr(found, key) for key in _VERIFIED}
            own["verdict"] = found.cause or ("ok" if found.ok else "failed")
            for name, clock in (("host data", found.host_time), ("resident", found.resident_time)):
                yield {**_clock(f"wall, {name}", clock, found.problem or ""), **own}
    if isinstance(result, Diff):
        for change in map(asdict, result.rows):
            yield {_IN_DIFF.get(key, key): value for key, value in change.items()}
    if isinstance(result, Run):
        shared = {"hardware": result.hardware, "verdict": result.verdict}
        yield from ({**shared, **row} for row in _run_rows(result))
    if isinstance(result, Job):
        yield from _job_rows(result)
    if isinstance(result, Scaling):
        for size in result.rows:
            own = {key: getattr(size, key) for key in ("throughput", "speedup", "efficiency")}
            own |= {f"lost_{cause}": share for cause, share in size.lost.items()}
            whole, *members = _job_rows(size.job)
            yield from (whole | own | {"method": size.error or result.scaling}, *members)
    if isinstance(result, Tuning):
        for trial in result.trials:
            own = {_IN_TRIAL.get(key, key): value for key, value in asdict(trial).items()}
            best = "best" if trial == result.winner else ""
            yield {"clock": "step", "hardware": result.hardware, "verdict": best, **own}
        yield {"clock": "floor", "mean_s": result.floor}
        yield from _means("stage", result.stages)
    if isinstance(result, ColdStart):
        times = {"python start": result.startup, "setup": result.setup.time}
        times |= {f"setup: {cause}": time for cause, time in result.setup.causes.items()}
        times["first_call"] = result.first_call
        times |= {f"first_call: {cause}": time for cause, time in result.causes.items()}
        times |= {f"call {i}": call.time for i, call in enumerate(result.calls[1:], 2)}
        shared = {"hardware": result.hardware, "cache": result.caches, "method": result.method}
        for name, time in (times | {"steady": result.steady}).items():
            yield {**shared, "clock": name, "median_s": time}


def _run_rows(run: Run) -> Iterator[dict[str, object]]:
    yield _clock("step", run.step, run.methods.get("step", "no step was seen"))
    for row, phase in zip(_means("host", run.phases), run.phases, strict=True):
        yield row | {"method": run.methods.get(phase, "")}
    if run.device:
        method = {"method": run.methods.get("device", "")}
        times = run.device.phases | {"busy": run.device.busy}
        yield from (row | method for row in _means("GPU", times))
    yield from _means("line", {line.place: line.time for line in run.lines})
    yield from _means("stage", run.stages)
    for clock, laps in (("lap", run.laps), ("GPU lap", run.device_laps)):
        yield from (_clock(f"{clock}: {name}", time, "") for name, time in laps.items())
    for name, apart in run.apart.items():
        yield {"clock": f"apart: {name}", "samples": apart.count, "total_s": apart.time}


def _job_rows(job: Job) -> Iterator[dict[str, object]]:
    shared = {"hardware": job.hardware, "ranks": job.ranks}
    times = {f"{key}_s": getattr(job, key) for key in _OF_A_JOB}
    yield _clock("job", job.latency, "") | shared | times | {"straggler": job.straggler}
    for member in job.members:
        own = {"rank": member.rank, "samples": member.steps, "blocked_s": member.blocked}
        yield {"clock": "rank", "mean_s": member.latency, **shared, **own}


def _means(group: str, times: Mapping[str, float | None]) -> Iterator[dict[str, object]]:
    return ({"clock": f"{group}: {name}", "mean_s": time} for name, time in times.items())


def _comparison_rows(comparison: Comparison) -> Iterator[dict[str, object]]:
    for candidate in comparison.candidates:
        timing = candidate.timing
        shared = {"candidate": candidate.name, "hardware": timing.hardware, "cache": timing.cache}
        for clock, judged in candidate.clocks.items():
            row = _clock(clock, judged.time, "paired rounds") | shared
            row["verdict"] = "outputs differ" if candidate.outputs_differ else judged.verdict
            if candidate is comparison.candidates[0]:
                row["verdict"] = "baseline"
            ratio = judged.ratio
            yield row | {"ratio": ratio.median, "ratio_low": ratio.low, "ratio_high": ratio.high}


def _timing_rows(timing: Timing) -> Iterator[dict[str, object]]:
    def method(key: str) -> str:
        return timing.methods.get(key, "")

    for name in CLOCKS:
        yield _clock(name, getattr(timing, name), method(name))
    yield {"clock": "first_call", "median_s": timing.first_call, "samples": 1}
    for own in timing.ranks:
        yield _clock(f"wall, rank {own.rank}", own.wall, method("wall"))
    if timing.graph:
        yield _clock("graph wall", timing.graph.wall, method("graph"))
        yield _clock("graph pipelined", timing.graph.pipelined, method("graph"))
    for name, load in (("burst", timing.burst), ("sustained", timing.sustained)):
        if load:
            yield _clock(name, load.time, method("sustained"))
    if threaded := timing.threaded:
        yield _clock(f"latency, {threaded.count} threads", threaded.latency, method("threaded"))


def _clock(name: str, time: Estimate | None, method: str) -> dict[str, object]:
    if time is None:
        return {"clock": name, "method": f"not measured: {method}"}
    figures = (name, time.median, time.mean, time.low, time.high, len(time.samples), method)
    return dict(zip(_COLUMNS[1:], figures, strict=False))


def _inert(value: object) -> object:
    """Spreadsheets run a cell that starts like a formula, unless an apostrophe comes first."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
