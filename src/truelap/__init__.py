"""How long GPU code really takes, why, and whether another version is really faster."""

from importlib import import_module
from typing import TYPE_CHECKING

from truelap._version import VERSION

if TYPE_CHECKING:
    from truelap.catalog import load as load
    from truelap.core.estimate import Estimate as Estimate
    from truelap.features.cold.api import cold_start as cold_start
    from truelap.features.comparison.api import compare as compare
    from truelap.features.correctness.api import verify as verify
    from truelap.features.loaders.api import tune_loader as tune_loader
    from truelap.features.loaders.prefetch import prefetch as prefetch
    from truelap.features.optimization.api import apply as apply
    from truelap.features.optimization.api import optimize as optimize
    from truelap.features.profiling.api import profile as profile
    from truelap.features.profiling.traces.api import read_trace as read_trace
    from truelap.features.sweeps.api import sweep as sweep
    from truelap.features.timers.api import methods as methods
    from truelap.features.timing.api import bench as bench
    from truelap.features.timing.do_bench import do_bench as do_bench
    from truelap.features.timing.result import Timing as Timing
    from truelap.features.training.api import watch as watch
    from truelap.results.export import save as save
    from truelap.results.findings import Finding as Finding
    from truelap.trace.kernel_table import Kernel as Kernel
    from truelap.watching.lap import lap as lap

# Each name loads on first use, so that `import truelap` costs next to nothing.
_MODULE_OF = {
    "bench": "features.timing.api",
    "do_bench": "features.timing.do_bench",
    "cold_start": "features.cold.api",
    "methods": "features.timers.api",
    "compare": "features.comparison.api",
    "sweep": "features.sweeps.api",
    "verify": "features.correctness.api",
    "profile": "features.profiling.api",
    "read_trace": "features.profiling.traces.api",
    "optimize": "features.optimization.api",
    "apply": "features.optimization.api",
    "watch": "features.training.api",
    "tune_loader": "features.loaders.api",
    "lap": "watching.lap",
    "prefetch": "features.loaders.prefetch",
    "save": "results.export",
    "load": "catalog",
    "Estimate": "core.estimate",
    "Finding": "results.findings",
    "Kernel": "trace.kernel_table",
    "Timing": "features.timing.result",
}
__version__ = VERSION

if not TYPE_CHECKING:  # so that type checkers still reject a misspelt name
    __all__ = sorted(_MODULE_OF)

    def __getattr__(name: str) -> object:
        if name not in _MODULE_OF:
            raise AttributeError(f"module 'truelap' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"truelap.{_MODULE_OF[name]}"), name)
        return globals()[name]


def __dir__() -> list[str]:
    return [*_MODULE_OF, "__version__"]


def load_ipython_extension(shell: object) -> None:
    """Add the `%truelap` magics. IPython calls this on `%load_ext truelap`."""
    from truelap.cli.magics import register

    register(shell)
