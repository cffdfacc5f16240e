"""A function with its arguments, of which `verify` makes a copy for each device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from truelap.backends import arrays, devices
from truelap.core.checks import reject_unstarted
from truelap.core.estimate import Estimate, estimate
from truelap.features.correctness.program_state import Call
from truelap.features.correctness.trials import Version
from truelap.introspect.copies import with_arrays_replaced, with_data_replaced
from truelap.measure.budget import Budget
from truelap.measure.host_clock import sample
from truelap.measure.warmup import warm_up, warmed
from truelap.measure.workload import Workload, first_call, on_idle_devices


@dataclass(frozen=True)
class Subject:
    fn: Callable[..., object]
    args: tuple[Any, ...]
    device_arg: str | None = None  # the keyword that tells `fn` its GPU, if it picks its own
    numpy_on_cpu: str = "numpy"  # the framework that NumPy and CuPy inputs become on the CPU
    numpy_on_gpu: str = "cupy"  # and the one that they become on a GPU
    with_jax: bool = False

    def computing_on(self, device: str, wide: bool = False) -> AbstractContextManager[None]:
        """Make `device` the frameworks' default. In this class, `wide` means in float64."""
        return arrays.computing_on(device, wide, self.with_jax)

    def on(self, device: str, wide: bool = False, resident: bool = False) -> Callable[[], object]:
        """The call on fresh copies. With `device_arg` they stay on the host, unless `resident`."""
        fn, args = self.copied_to(device, wide, resident)
        return partial(fn, *args)

    def copied_to(self, device: str, wide: bool = False, resident: bool = False) -> Call:
        home = device if resident or not self.device_arg else "cpu"
        with self.computing_on(device, wide):
            fn, args = self._copy((self.fn, self.args), home, wide)
        return self._with_device_arg(fn, device), args

    def version_on(self, device: str, wide: bool = False, gets_copies: bool = False) -> Version:
        fn, args = self.copied_to(device, wide)
        workload = Workload(fn, args, backend=devices.in_use())
        return Version(workload, partial(self.computing_on, device, wide), gets_copies)

    def result_on(self, device: str, wide: bool = False) -> object:
        with self.computing_on(device, wide):
            result = self.on(device, wide)()
        reject_unstarted(result)
        devices.in_use().wait()  # for side streams, and so that a fault is this call's
        return result

    def from_host(self, device: str) -> Callable[[], object]:
        """The call, including copying its arguments to the device and its results back."""
        home = "cpu" if self.device_arg else device
        fn = self._with_device_arg(self._copy(self.fn, home), device)
        args = self._copy(self.args, "cpu")

        def call() -> object:
            result = fn(*(args if home == "cpu" else self._copy(args, device)))
            return with_data_replaced(result, arrays.fetch)

        return call

    def _copy(self, value: Any, device: str, wide: bool = False) -> Any:
        numpy_as = self.numpy_on_cpu if device == "cpu" else self.numpy_on_gpu
        place = partial(arrays.placed, device=device, numpy_as=numpy_as, wide=wide)
        return with_arrays_replaced(value, place)

    def _with_device_arg(self, fn: Callable[..., object], device: str) -> Callable[..., object]:
        index = -1 if device == "cpu" else devices.index_of(device)
        return partial(fn, **{self.device_arg: index}) if self.device_arg else fn


def wall_time(call: Callable[[], object], device: str, budget: float) -> Estimate:
    workload, first = first_call(on_idle_devices(Workload(call)))
    workload = on_idle_devices(workload)
    if device == "cpu":
        workload = replace(workload, backend=workload.backend.host())
    plan = Budget(budget, workload.backend.asynchronous)
    warm = partial(warm_up, first_call=first, least=plan.shortest_pass, most=plan.warmup_limit)
    workload, warmup = warmed(workload, warm)
    samples = sample(workload, plan.sample_count(warmup.pilot), budget - plan.warmup_limit)
    return estimate(samples.wall)
