"""Whether `compare` stops every wrong candidate and no honest one, and what its check costs.

Run as `python -m benchmarks.checks [cpu] [WORD]`, where WORD picks pairs by their names.
"""

import sys
from importlib import import_module
from statistics import median

import numpy as np
import torch

import truelap
from benchmarks.common import print_table, print_target, seconds_for
from benchmarks.honest_pairs import HONEST
from benchmarks.wrong_pairs import WRONG, Code, Pair
from truelap.features.comparison import api
from truelap.features.comparison.result import Comparison

OF_THE_CHECK = {"outputs-differ", "lower-precision", "cached-result", "partly-checked"}


def compared(make: Code, device: str, budget: float = 0.3) -> Comparison:
    torch.manual_seed(0)
    np.random.seed(0)
    pair: Pair = make(device)
    candidates = {"first": pair.first, "second": pair.second}
    return truelap.compare(candidates, *pair.args, budget=budget, **pair.options)


def flags(result: Comparison) -> list[str]:
    return [finding.code for finding in result.findings if finding.code in OF_THE_CHECK]


def judge(pairs: dict[str, Code], device: str, are_honest: bool) -> int:
    """Print each pair's outcome, and return how many were misjudged."""
    rows, misjudged = [], 0
    for name, make in pairs.items():
        result = compared(make, device)
        passes = result.outputs == "agree" and not flags(result)
        if not (passes if are_honest else not result.ok):
            misjudged += 1
            print(f"{name}:\n{result}")
        rows.append((name, result.outputs, result.ok, ", ".join(flags(result))))
    print_table(["pair", "outputs", "ok", "findings"], rows)
    return misjudged


def cost_of_checking() -> float:
    """The seconds that saving the inputs, checking and putting them back take in one comparison."""
    spent: list[float] = []

    def timed(fn: Code) -> Code:
        def call(*args: object) -> object:
            made = []
            spent.append(seconds_for(lambda: (made.append(fn(*args)), torch.cuda.synchronize())))
            return made[0]

        return call

    api.ProgramState.restore = timed(api.ProgramState.restore)
    api.ProgramState, api.check_outputs = timed(api.ProgramState), timed(api.check_outputs)
    x, totals = torch.randn(8192, 8192, device="cuda"), []
    for _ in range(3):
        spent.clear()
        result = truelap.compare({"a": lambda x: x * x.sigmoid(), "b": torch.nn.SiLU()}, x)
        assert result.outputs == "agree"
        totals.append(sum(spent))
    print(f"checking took {', '.join(f'{total:.2f}' for total in totals)} s")
    return max(totals[0], median(totals))


def main(words: list[str]) -> None:
    device = "cpu" if "cpu" in words else "cuda"
    word = next((word for word in words if word != "cpu"), "")
    if device == "cuda":
        import_module("benchmarks.gpu_pairs")
    for pairs, are_honest in ((WRONG, False), (HONEST, True)):
        chosen = {name: make for name, make in pairs.items() if word in name}
        misjudged = judge(chosen, device, are_honest)
        what = "honest pairs that are flagged" if are_honest else "wrong candidates that pass"
        print_target(what, f"{misjudged} of {len(chosen)}", not misjudged)
    if device == "cuda" and word in "cost":
        seconds = cost_of_checking()
        print_target("checking 67 million elements, at most 1 s", f"{seconds:.2f} s", seconds <= 1)


if __name__ == "__main__":
    main(sys.argv[1:])
