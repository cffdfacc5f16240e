"""Whether two results agree, as far as their precision lets them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from truelap.backends.array_values import library_of
from truelap.backends.arrays import REAL_DTYPES
from truelap.features.correctness.relative_error import compare_numbers
from truelap.features.correctness.result import Agreement
from truelap.introspect.outputs import FIELD, LABELS, UNKNOWN, Output, Outputs
from truelap.results.findings import FOR_ONE_ELEMENT

# Mean relative error allowed. 16-bit types lose an ulp or two; wider ones pile up many roundings.
TOLERANCES = {
    "float64": 1e-10,
    "float32": 2e-5,
    "float16": 2e-3,
    "TF32": 2e-3,  # it has float16's mantissa
    "bfloat16": 1.6e-2,
    "float8": 0.15,
    "quantized int8": 0.05,
}
_OUTPUTS_NAMED = 5  # in a message about results of different structure

Allowance = Callable[[Output, Output], float]  # the mean error allowed, by expected and actual


@dataclass
class Match:
    """How two results agree, output by output."""

    parts: dict[str, Agreement] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)  # why each could not be compared

    @property
    def failing(self) -> dict[str, Agreement]:
        return {name: part for name, part in self.parts.items() if not part.ok}

    @property
    def worst(self) -> Agreement:
        """The output that agrees least."""
        worst = max(self.parts.values(), key=_badness, default=Agreement(ok=True))
        return replace(worst, nan_mismatches=sum(p.nan_mismatches for p in self.parts.values()))

    def leave_out(self, name: str, why: str) -> None:
        self.parts.pop(name, None)
        self.unchecked[name] = why


def precision_of(dtype: str) -> str | None:
    """The key in TOLERANCES for a floating type; None for any other type."""
    name = REAL_DTYPES.get(dtype, dtype.partition("_")[0])
    return name if name in TOLERANCES else None


def tolerance_of(dtypes: Iterable[str]) -> float:
    """The tolerance of the most precise floating type among `dtypes`; 0 if there is none."""
    return min((TOLERANCES[name] for name in map(precision_of, dtypes) if name), default=0.0)


def tolerance_needed(found: Agreement) -> float:
    """The least tolerance that accepts an output; infinite if none does."""
    if found.relative_error is None or found.largest_error is None or found.nan_mismatches:
        return math.inf
    return max(found.relative_error, found.largest_error / FOR_ONE_ELEMENT)


def has_finite_values(outputs: Outputs) -> bool:
    """Whether there is anything to compare: results that are all NaN agree, but prove nothing."""
    return any(
        not output.numeric
        or 0 in output.values.shape
        or library_of(output.values).isfinite(output.values).any()
        for output in outputs.values()
    )


def match(expected: Outputs, actual: Outputs, allowed: Allowance) -> Match:
    """Compare two results. What cannot be compared is listed, and decides nothing."""
    expected, actual = _split_like(expected, actual), _split_like(actual, expected)
    found, both = Match(), expected | actual
    unknown = [n for side in (expected, actual) for n in side if side[n].dtype == UNKNOWN]
    for name in unknown:
        mark = actual[name] if name in actual and actual[name].dtype == UNKNOWN else expected[name]
        found.unchecked[name] = f"is {mark.values}"
    names = [name for name in both if not any(_is_within(name, place) for place in unknown)]
    for name in names:
        if name in expected and name in actual:
            _add(found, name, expected[name], actual[name], allowed)
        elif both[name].owner and both[name].owner != FIELD:
            found.unchecked[name] = "is in only one of the results"
    lone = [
        n
        for n in names
        if n not in found.parts and n not in found.unchecked and both[n].owner != FIELD
    ]
    # An object on one side may hold what the other side returns in the open.
    objects = [name[len("type(") : -1] for name in found.unchecked if name.startswith("type(")]
    if any(not any(_is_within(name, place) for place in objects) for name in lone):
        got, wanted = (_listed(side) for side in (actual, expected))
        found.parts["result"] = Agreement(ok=False, problem=f"it returns {got}, not {wanted}")
    return found


def _add(found: Match, name: str, expected: Output, actual: Output, allowed: Allowance) -> None:
    part = _compare_output(name, expected, actual, allowed(expected, actual))
    # Of an object's attributes only the arrays are taken for content, and not its ids or times.
    is_array = expected.numeric and actual.numeric and len(expected.values.shape) > 0
    is_content = expected.owner == actual.owner and (is_array or expected.owner in (LABELS, FIELD))
    if part.ok or is_content or not (expected.owner or actual.owner):
        found.parts[name] = part
    else:
        found.unchecked[name] = "differs, but may not be part of the object's content"


def _is_within(name: str, place: str) -> bool:
    name = name.removeprefix("type(").removesuffix(")")
    return name == place or name.startswith((f"{place}.", f"{place}["))


def _listed(outputs: Outputs) -> str:
    outputs = {name: output for name, output in outputs.items() if output.owner != FIELD}
    names = ", ".join(list(outputs)[:_OUTPUTS_NAMED])
    return f"{len(outputs)} output{'s' * (len(outputs) > 1)} ({names})" if outputs else "nothing"


def _split_like(own: Outputs, other: Outputs) -> Outputs:
    """`own` with a list of numbers taken apart where `other` has a tuple of them."""
    split: Outputs = {}
    for name, output in own.items():
        if output.numeric and len(output.values.shape) == 1 and name not in other:
            first, last = f"{name}[0]", f"{name}[{len(output.values) - 1}]"
            if first in other and last in other:
                for i in range(len(output.values)):
                    split[f"{name}[{i}]"] = output._replace(
                        values=output.values[i : i + 1].reshape(())
                    )
                continue
        split[name] = output
    return split


def _badness(part: Agreement) -> tuple[bool, bool, float, bool]:
    error = tolerance_needed(part) / (part.tolerance or 1)
    return not part.ok, bool(part.problem), error, bool(part.trace)


def _compare_output(name: str, expected: Output, actual: Output, tolerance: float) -> Agreement:
    if not (expected.numeric and actual.numeric):
        if expected.numeric == actual.numeric and expected.values == actual.values:
            return Agreement(ok=True, relative_error=0.0, largest_error=0.0, tolerance=0.0)
        problem = f"{name} is {actual.values!r:.40}, not {expected.values!r:.40}"
        return Agreement(ok=False, problem=problem)
    shape, got = tuple(expected.values.shape), tuple(actual.values.shape)
    if shape != got:
        return Agreement(ok=False, problem=f"{name} has shape {got}, not {shape}")
    if 0 in shape:
        return Agreement(ok=True, relative_error=0.0, largest_error=0.0, tolerance=tolerance)
    return compare_numbers(name, expected.values, actual.values, tolerance)
