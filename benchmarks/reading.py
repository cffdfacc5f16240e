"""Does `read_trace` read torch.profiler's files rightly, and how fast?

    python -m benchmarks.reading FOLDER [known] [peer] [large]
    python -m benchmarks.reading live

docs/benchmarks.md says where the folder's public traces come from. "peer" needs
HolisticTraceAnalysis, "large" 2 GB of temporary space, and "live" a GPU.
"""

import gzip
import json
import logging
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

import truelap
from benchmarks.common import print_table, print_target, seconds_for

# Microseconds in which the GPU is busy in a step, by the tests of each file's source.
UPSTREAM = {
    "bert-small-h100.json.gz": 309.438,
    "qwen-h100.json.gz": 31_905.483,
    "vllm-graph.json.gz": 10_717.697,
    "gpu-only-mi210.json.gz": 5_343.37,
    "resnet50-no-workers-2021.json.gz": 98_589 + 1_915,
    "training-mi250.json.gz": 149.042,
}
NO_WORKERS, EIGHT_RANKS = "resnet50-no-workers-2021.json.gz", "dlrm-8-ranks"
TO_REPEAT = "nccl-a100.json.gz"  # of all the files, it has the most events for its size
MATTERS = 0.01  # share of the step, from which on a module is held to the target
IN_A_CHILD = """
import resource, sys, time, truelap
began = time.perf_counter()
found = truelap.read_trace(sys.argv[1])
print(time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
print(found.total * found.steps)
"""


def known(folder: Path) -> None:
    read = {name: truelap.read_trace(folder / name) for name in UPSTREAM}
    errors = {name: read[name].total * 1e6 / UPSTREAM[name] - 1 for name in UPSTREAM}
    rows = [(n, UPSTREAM[n], f"{read[n].total * 1e6:.3f}", read[n].verdict) for n in UPSTREAM]
    print_table(("File", "Upstream, µs", "truelap, µs", "Verdict"), rows)
    worst = max(map(abs, errors.values()))
    print_target("GPU-busy time against upstream", f"within {worst:.3%}", worst <= 0.005)
    loading = read[NO_WORKERS]
    said = f"{loading.verdict}, {loading.phases['data'].idle * 1e6:,.0f} µs a step"
    print_target("the ResNet without workers", said, loading.verdict == "data-bound")
    straggler = truelap.read_trace(folder / EIGHT_RANKS).straggler
    print_target("the straggler of eight ranks", f"rank {straggler}", straggler == 7)


def peer(folder: Path) -> None:
    """The peer only loads the files and splits the GPU's time, which is the least that it does."""
    from hta.trace_analysis import TraceAnalysis

    def with_peer(own: Path) -> None:
        TraceAnalysis(trace_dir=str(own)).get_temporal_breakdown(visualize=False)

    logging.disable()
    rows, times = [], []
    for path in [*sorted(folder.glob("*.json.gz")), folder / EIGHT_RANKS]:
        with tempfile.TemporaryDirectory() as alone:
            own = path if path.is_dir() else Path(shutil.copy(path, alone)).parent
            try:
                pairs = [
                    [seconds_for(f, own) for f in (truelap.read_trace, with_peer)] for _ in range(5)
                ]
            except Exception as error:
                rows.append((path.name, "", f"fails: {type(error).__name__}", ""))
                continue
        ours, theirs = map(median, zip(*pairs, strict=True))
        times.append((ours, theirs))
        rows.append((path.name, f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x"))
    print_table(("File", "truelap, s", "HolisticTraceAnalysis, s", "Ratio"), rows)
    ratios, (ours, theirs) = [b / a for a, b in times], map(sum, zip(*times, strict=True))
    figure = (
        f"{min(ratios):.1f}x to {max(ratios):.1f}x; {theirs / ours:.1f}x for all files together"
    )
    print_target("against the peer", figure, min(ratios) >= 3)


def write_repeated(source: Path, target: Path, size: float, marks_steps: bool) -> tuple[int, int]:
    """A trace of a longer run, with new times and ids. Returns its copies and its events."""
    content = json.loads(gzip.decompress(source.read_bytes()))
    events = [e for e in content.pop("traceEvents") if marks_steps or "Step#" not in e["name"]]
    period = max(e["ts"] + e.get("dur", 0) for e in events) - min(e["ts"] for e in events)
    copies = 0
    with target.open("w") as file:
        file.write(json.dumps(content)[:-1] + ', "traceEvents": [{}')
        while file.tell() < size:
            file.write(",\n" + json.dumps(events)[1:-1])
            copies += 1
            for event in events:
                event["ts"] = round(event["ts"] + period, 3)
                if event["name"].startswith("ProfilerStep#"):
                    event["name"] = f"ProfilerStep#{int(event['name'][13:]) + 1000}"
                for key in event.get("args", {}).keys() & {"correlation", "Sequence number"}:
                    event["args"][key] += 1_000_000
        file.write("]}")
    return copies, copies * len(events)


def large(folder: Path) -> None:
    rows, once = [], truelap.read_trace(folder / TO_REPEAT)
    for size, marks_steps in ((0.25e9, True), (0.5e9, True), (2e9, True), (2e9, False)):
        with tempfile.TemporaryDirectory() as scratch:
            path = Path(scratch, "large.json")
            copies, events = write_repeated(folder / TO_REPEAT, path, size, marks_steps)
            said = subprocess.check_output([sys.executable, "-c", IN_A_CHILD, path], text=True)
        seconds, memory, busy = map(float, said.split())
        if abs(busy / (copies * once.total * once.steps) - 1) > 0.005:
            sys.exit(f"the GPU's time in {copies} copies is not {copies} times that of one")
        figures = f"{events:,}", f"{seconds:.1f}", f"{memory / 1e6:.0f}"
        rows.append((f"{size / 1e9:g} GB", marks_steps, *figures, f"{seconds / events * 1e6:.1f}"))
        if size == 2e9:
            figure = f"{seconds:.0f} s and {memory / 1e6:.0f} MB"
            print_target("2 GB", figure, seconds < 60 and memory < 1e9)
    print_table(("Size", "Has steps", "Events", "Seconds", "Peak MB", "µs an event"), rows)


def live() -> None:
    """Both models are profiled live first, since torch.profiler keeps CUPTI once it has run."""
    from benchmarks.profiled_models import real_model, step_of
    from tests.gpu.record_traces import export, names_by_first_call

    steps = {}
    for name in ("ResNet-50", "GPT-2"):
        model, loss_of = real_model(name)
        step = step_of(model, lambda model=model, loss_of=loss_of: loss_of(model))
        steps[name] = step, names_by_first_call(model, step), [truelap.profile(step) for _ in "12"]
    for name, (step, order, (first, again)) in steps.items():
        with tempfile.TemporaryDirectory() as folder:
            export(Path(folder, "trace.json.gz"), step, with_stack=True, record_shapes=True)
            read = truelap.read_trace(folder)
        exported = dict(zip(order, read.modules.values(), strict=True))
        large_ones = [each for each in order if first.modules[each].time > MATTERS * first.total]
        off, noise = (
            sorted(abs(costs[each].time / first.modules[each].time - 1) for each in large_ones)
            for costs in (exported, again.modules)
        )
        figure = f"total {read.total / first.total - 1:+.2%}; of {len(off)} modules, the median "
        figure += f"{median(off):.1%} and the worst {off[-1]:.1%} (live twice: {noise[-1]:.1%})"
        print_target(f"{name}, exported against live", figure, off[-1] <= 0.03)


if __name__ == "__main__":
    if sys.argv[1:] == ["live"]:
        live()
    elif sys.argv[1:]:
        for part in sys.argv[2:] or ("known", "peer", "large"):
            {"known": known, "peer": peer, "large": large}[part](Path(sys.argv[1]))
    else:
        sys.exit(__doc__)
