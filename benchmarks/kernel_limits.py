"""Does `bench(explain=True)` name each kernel's limit, and leave healthy kernels alone?"""

import os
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


def named(with_counters: bool) -> Counter[str]:
    """With counters, no kernel's FLOPs or bytes are given."""
    from benchmarks.limited_kernels import every

    os.environ["TRUELAP_NO_COUNTERS"] = str(int(not with_counters))
    rows, counts = [], Counter[str]()
    for each in every():
        given = {} if with_counters else each.counts
        timing = truelap.bench(each.call, explain=True, budget=0.1, **given)
        counts[found := outcome(each.limit, timing.kernels)] += 1
        row = each.name, each.limit or "", timing.kernels[0].limit or "", found
        rows.append((*row, timing.methods.get("counters", "") if with_counters else ""))
    print_table(("Kernel", "Known limit", "Named", "Outcome", "Counters"), rows)
    print(dict(counts))
    print_target("healthy kernels that are blamed", str(counts["blamed"]), not counts["blamed"])
    return counts


def main() -> None:
    wrong = named(with_counters=False)["wrong"]
    print_target("named wrongly without counters", str(wrong), not wrong)
    counts = named(with_counters=True)
    right, known = counts["right"], counts.total() - counts["healthy"] - counts["blamed"]
    print_target("named rightly with counters", f"{right} of {known}", right >= 19 / 20 * known)


if __name__ == "__main__":
    main()
