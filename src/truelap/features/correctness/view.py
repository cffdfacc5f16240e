"""The report of `verify`."""

from truelap.core.units import duration, plural
from truelap.features.correctness.result import OWN_RESULT, RAISES, DeviceRow, Verification
from truelap.render.grid import Grid, Row
from truelap.results.base import Estimate


def grid(verification: Verification) -> Grid:
    header = ["", "mean error", "largest", "tolerance", "host data", "resident", "result"]
    footer = [("reference", verification.reference)]
    footer += [(device, f"not tried: {why}") for device, why in verification.skipped.items()]
    gpus = verification.environment.get("gpus")
    names = (
        [str(gpu.get("name")) for gpu in gpus.values() if isinstance(gpu, dict)]
        if isinstance(gpus, dict)
        else []
    )
    hardware = ", ".join(dict.fromkeys([str(verification.environment.get("cpu")), *names]))
    return Grid(verification.name, hardware, header, list(map(_row, verification.rows)), footer)


def conclusion(verification: Verification) -> str:
    def devices(ok: bool, random: bool = False) -> str:
        rows = (row for row in verification.rows if row.ok == ok)
        return ", ".join(row.device for row in rows if (row.cause == "random") == random)

    raising = [row.device for row in verification.rows if (row.problem or "").startswith(RAISES)]
    if (wrong := devices(ok=False)) == ", ".join(raising) != "":
        agrees = f", but agrees with the reference on {right}" if (right := devices(True)) else ""
        return f"Failed: {RAISES} on {wrong}{agrees}."
    if wrong:
        return f"Failed: no agreement with the reference on {wrong}."
    if varying := devices(ok=False, random=True):
        return f"Not verified: the result changes from call to call on {varying}."
    if verification.reference.startswith(OWN_RESULT) and devices(ok=True) == "cpu":
        return "Nothing to check: only the CPU ran, and its own result is the reference."
    tf32 = ", as far as TF32 allows" if any(row.cause for row in verification.rows) else ""
    return f"Verified: agrees with the reference on {devices(ok=True)}{tf32}."


def _row(row: DeviceRow) -> Row:
    errors = map(_error, (row.relative_error, row.largest_error))
    tolerance = "exact" if row.tolerance == 0 else _error(row.tolerance)
    outcome = row.cause or ("ok" if row.ok else "FAILED")
    notes = [row.problem, row.worst and f"{'least exact' if row.ok else 'worst'}: {row.worst}"]
    if row.nan_mismatches:
        notes.append(
            f"NaN or infinity on one side only, in {plural(row.nan_mismatches, 'element')}"
        )
    cells = [
        row.device,
        *errors,
        tolerance,
        _time(row.host_time),
        _time(row.resident_time),
        outcome,
    ]
    return Row(cells, "; ".join(filter(None, notes)))


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}" if error else "0"


def _time(time: Estimate | None) -> str:
    return duration(time.median) if time else "-"
