"""Does `bench(explain=True)` name each kernel's limit, and leave healthy kernels alone?"""

from collections import Counter

import truelap
from benchmarks.common import print_table, print_target
from truelap.trace.limits import CEILINGS

# Vaguer than the known limit, but not wrong.
_VAGUE = {"arithmetic": ("fp32-pipe", "tensor-cores"), "memory-bandwidth": ("dram-", "l2-")}


def outcome(known: str | None, kernels: tuple[truelap.Kernel, ...]) -> str:
    if known is None:
        total = sum(kernel.time for kernel in kernels)
        limits = [each.limit for each in kernels if each.limit and each.time > total / 10]
        return "healthy" if set(limits) <= set(CEILINGS) else "blamed"
    if (named := kernels[0].limit) is None:
        return "not known"
    if named == known:
        return "right"
    return "vague" if known.startswith(_VAGUE.get(named, ())) else "wrong"


def main() -> None:
    from benchmarks.limited_kernels import every

    rows, counts = [], Counter[str]()
    for each in every():
        kernels = truelap.bench(each.call, explain=True, budget=0.1, **each.counts).kernels
        counts[found := outcome(each.limit, kernels)] += 1
        rows.append((each.name, each.limit or "", kernels[0].limit or "", found))
    print_table(("Kernel", "Known limit", "Named", "Outcome"), rows)
    print(dict(counts))
    print_target("named wrongly", str(counts["wrong"]), not counts["wrong"])
    print_target("healthy kernels that are blamed", str(counts["blamed"]), not counts["blamed"])


if __name__ == "__main__":
    main()
