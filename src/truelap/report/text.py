"""Results as plain text, 80 columns wide: a body, the findings, and a verdict in one sentence."""

from truelap.report import checkup, cold, methods, timing
from truelap.report.layout import wrap
from truelap.results.base import Result

_REPORTS = {"bench": timing, "doctor": checkup, "cold": cold, "methods": methods}


def render(result: Result) -> str:
    report = _REPORTS[result.kind]
    lines = list(report.lines(result))
    for finding in result.findings:
        lines += wrap("! ", f"{finding.code}: {finding.message} {finding.remedy}")
    return "\n".join([*lines, *wrap("", report.conclusion(result))])
