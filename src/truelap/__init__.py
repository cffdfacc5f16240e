"""How long GPU code really takes."""

from importlib import import_module
from typing import TYPE_CHECKING

from truelap._version import VERSION

if TYPE_CHECKING:
    from truelap.data.prefetch import prefetch
    from truelap.experiments.bench import bench
    from truelap.experiments.cold import cold_start
    from truelap.experiments.compare import compare
    from truelap.experiments.do_bench import do_bench
    from truelap.experiments.methods import methods
    from truelap.experiments.sweep import sweep
    from truelap.experiments.tune import tune_loader
    from truelap.experiments.verify import verify
    from truelap.experiments.watch import watch
    from truelap.report.export import save
    from truelap.results.base import Estimate, Finding
    from truelap.results.store import load
    from truelap.results.timing import Kernel, Timing
    from truelap.watching.lap import lap

__version__ = VERSION
__all__ = [
    "Estimate",
    "Finding",
    "Kernel",
    "Timing",
    "bench",
    "cold_start",
    "compare",
    "do_bench",
    "lap",
    "load",
    "methods",
    "prefetch",
    "save",
    "sweep",
    "tune_loader",
    "verify",
    "watch",
]

# Each name loads on first use, so that `import truelap` costs next to nothing.
_HOMES = {
    "bench": "experiments.bench",
    "do_bench": "experiments.do_bench",
    "cold_start": "experiments.cold",
    "methods": "experiments.methods",
    "compare": "experiments.compare",
    "sweep": "experiments.sweep",
    "verify": "experiments.verify",
    "watch": "experiments.watch",
    "tune_loader": "experiments.tune",
    "lap": "watching.lap",
    "prefetch": "data.prefetch",
    "save": "report.export",
    "load": "results.store",
    "Estimate": "results.base",
    "Finding": "results.base",
    "Kernel": "results.timing",
    "Timing": "results.timing",
}

if not TYPE_CHECKING:  # so that type checkers still reject a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'truelap' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"truelap.{_HOMES[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def load_ipython_extension(shell: object) -> None:
    """`%load_ext truelap` calls this."""
    from truelap.cli.magics import register

    register(shell)
