"""How long GPU code really takes."""

from importlib import import_module
from typing import TYPE_CHECKING

from truelap._version import VERSION

if TYPE_CHECKING:
    from truelap.catalog import load
    from truelap.features.cold.api import cold_start
    from truelap.features.comparison.api import compare
    from truelap.features.correctness.api import verify
    from truelap.features.loaders.api import tune_loader
    from truelap.features.loaders.prefetch import prefetch
    from truelap.features.sweeps.api import sweep
    from truelap.features.timers.api import methods
    from truelap.features.timing.api import bench
    from truelap.features.timing.do_bench import do_bench
    from truelap.features.timing.result import Kernel, Timing
    from truelap.features.training.api import watch
    from truelap.results.base import Estimate, Finding
    from truelap.results.export import save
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
    "bench": "features.timing.api",
    "do_bench": "features.timing.do_bench",
    "cold_start": "features.cold.api",
    "methods": "features.timers.api",
    "compare": "features.comparison.api",
    "sweep": "features.sweeps.api",
    "verify": "features.correctness.api",
    "watch": "features.training.api",
    "tune_loader": "features.loaders.api",
    "lap": "watching.lap",
    "prefetch": "features.loaders.prefetch",
    "save": "results.export",
    "load": "catalog",
    "Estimate": "results.base",
    "Finding": "results.base",
    "Kernel": "features.timing.result",
    "Timing": "features.timing.result",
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
