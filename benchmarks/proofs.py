"""Whether `optimize` passes only right versions, and refuses no right one.

Each remedy is tried alone, whatever its speed. What passes then runs beside the original for more
calls, on random inputs and in full, and must stay close to it.
"""

import random
import sys
import warnings
from contextlib import ExitStack
from functools import partial
from importlib.util import find_spec

import torch

import truelap
from benchmarks import fragile_programs
from benchmarks.common import print_table, print_target
from truelap.features.optimization import remedies
from truelap.features.optimization.investigation import Investigation
from truelap.features.optimization.trials import launching
from truelap.features.optimization.trials.standby import Standby
from truelap.introspect import portable

CALLS, WRONG = 20, 0.05  # a relative error above which a result is wrong
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def verdicts(fn, args, names=None) -> dict[str, object]:
    """The trial of each remedy that applies, or else of each of `names`."""
    with launching.private_folder() as folder, ExitStack() as undo:
        is_packed = portable.packed_unless_forkable((fn, args), (fn, args), folder / "call", None)
        load = partial(portable.unpack, folder / "call") if is_packed else lambda: (fn, args)
        launch = undo.enter_context(Standby(partial(launching.CallProcess, load, not is_packed)))
        search = Investigation(launch, 3600, False, 0.05)
        if not search.measure_original():
            raise RuntimeError("the original was not measured")
        applicable = {remedy.name for remedy in search.applicable()}
        if names is None:  # float16 is meant for older GPUs, and autotuning only takes longer
            names = sorted(applicable - {"compile-autotune"} | {"float16"})
        found = {}
        for name in names:
            stack = frozenset(name.split())
            stack |= {
                need for each in stack for need in remedies.CATALOGUE[each].needs
            } & applicable
            search.attempt(stack)
            found[name] = search.trials[stack]
        return found


def results(make, names) -> list[torch.Tensor]:
    torch.manual_seed(0)
    random.seed(0)
    fn, arguments = make(DEVICE)
    fn = truelap.apply(names, fn)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [fn(*arguments(n)).detach() for n in range(CALLS)]


def error(make, names) -> float:
    pairs = zip(results(make, []), results(make, names), strict=True)
    return max(((new - old).norm() / old.norm()).nan_to_num(9).item() for old, new in pairs)


def programs() -> None:
    rows, passed_wrong, refused_right = [], 0, 0
    for make in (*fragile_programs.FRAGILE, *fragile_programs.SOUND):
        torch.manual_seed(0)
        fn, arguments = make(DEVICE)
        trials = verdicts(fn, arguments(0))
        errors = {name: error(make, trial.remedies) for name, trial in trials.items() if trial.ok}
        refused = {name: trial.reason for name, trial in trials.items() if not trial.ok}
        passed_wrong += sum(each > WRONG for each in errors.values())
        refused_right += len(refused) * (make in fragile_programs.SOUND)
        print(make.__name__, *(f"  {name}: {why}" for name, why in refused.items()), sep="\n")
        rows.append([make.__name__, len(errors), f"{max(errors.values()):.1e}", ", ".join(refused)])
    print_table(["program", "passed", "their largest error", "refused"], rows)
    print_target("no wrong version passes", passed_wrong, not passed_wrong)
    print_target("no remedy is refused for a sound program", refused_right, not refused_right)


def resnet() -> None:
    from torchvision.models import resnet50

    torch.manual_seed(0)
    model, (batch, side) = resnet50().to(DEVICE), (64, 224) if DEVICE == "cuda" else (8, 64)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(x, y):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        return loss

    args = torch.randn(batch, 3, side, side).to(DEVICE), torch.randint(1000, (batch,)).to(DEVICE)
    right = [
        "channels-last",
        "bfloat16",
        "fused-optimizer",
        "channels-last bfloat16 fused-optimizer",
    ]
    trials = verdicts(step, args, right + ["tf32", "cuda-graph"] * (DEVICE == "cuda"))
    print_table(["ResNet-50", "check"], [[name, trial.reason] for name, trial in trials.items()])
    passed = sum(trial.ok for trial in trials.values())
    print_target(
        "ResNet-50 keeps its remedies", f"{passed} of {len(trials)}", passed == len(trials)
    )


if __name__ == "__main__":
    for part in sys.argv[1:] or ["programs", *["resnet"] * bool(find_spec("torchvision"))]:
        globals()[part]()
