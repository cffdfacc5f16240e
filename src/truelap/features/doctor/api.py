"""`truelap doctor`: describe this machine, and check that known durations are measured right."""

import time
from collections.abc import Callable, Iterator
from ctypes import c_void_p
from functools import partial
from typing import NamedTuple

from truelap.backends.cuda import cupti, driver, kernels
from truelap.backends.cuda.nvidia import CudaBackend
from truelap.core.errors import Unavailable
from truelap.core.log import progress, stage
from truelap.features.doctor.result import Check, Checkup
from truelap.features.timing.api import bench
from truelap.results.findings import ABOUT_THE_MACHINE, Finding
from truelap.system import environment, nvml

_NON_BLOCKING = 1  # cuda.h: CU_STREAM_NON_BLOCKING
_SLACK_TRACED = 1.5e-6  # seconds allowed for each kernel, since a spin ends up to 1 µs late
_SLACK_EVENTS = 6e-6  # the same when timing with events, which add a few µs


class _KnownWork(NamedTuple):
    name: str
    fn: Callable[[], object]
    seconds: float
    kernels: int = 1


def doctor() -> Checkup:
    with stage("checking the CPU clock"):
        checks = list(_cpu_checks())
    facts, found = _host_facts(), dict[str, Finding]()
    machine = environment.describe({})
    ceilings = {}
    gpu_count = driver.start()
    for index in range(gpu_count):
        device = f"cuda:{index}"
        try:
            context = driver.open_context(index)
            for known in _gpu_workloads(context):
                name = f"{device} {known.name}"
                with stage(f"checking {name}"):
                    timing = bench(known.fn, device=device)
                slack = (_SLACK_TRACED if timing.kernels else _SLACK_EVENTS) * known.kernels
                tolerance = 0.02 * known.seconds + slack
                measured = timing.device.median if timing.device else None
                how = timing.methods["device"]
                checks.append(Check(name, known.seconds, tolerance, measured, how))
                machine = timing.environment
                for finding in timing.findings:
                    if finding.code in ABOUT_THE_MACHINE:
                        found.setdefault(f"{device} {finding.code}", finding)
            facts[device] = _gpu_facts(index)
            progress(f"measuring the ceilings of {device}")
            try:
                ceilings[device] = CudaBackend((context,)).ceilings(device, afresh=True)
            except Unavailable as error:
                facts[f"{device} ceilings"] = f"not measured: {error}"
        except (driver.CudaError, Unavailable) as error:
            facts[device] = f"{driver.properties(index).name}, not usable"
            checks.append(Check(f"{device} self-check", 0.0, 0.0, None, str(error)))
    if gpu_count:
        facts |= {"CUDA driver": driver.cuda_version(), "CUPTI": _cupti_facts()}
    else:
        facts["GPU"] = "no NVIDIA GPU, or no driver for it"
    return Checkup(
        name="doctor",
        facts=facts,
        checks=tuple(checks),
        ceilings=ceilings,
        findings=tuple(found.values()),
        environment=machine,
    )


def _busy_wait(seconds: float) -> None:
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        pass


def _cpu_checks() -> Iterator[Check]:
    for name, fn, seconds, tolerance in (
        ("cpu empty function", lambda: None, 0.0, 1e-6),
        ("cpu busy wait", lambda: _busy_wait(200e-6), 200e-6, 20e-6),
    ):
        timing = bench(fn, device="cpu", budget=0.3)
        yield Check(name, seconds, tolerance, timing.wall.median, timing.methods["wall"])


def _gpu_workloads(context: driver.Context) -> list[_KnownWork]:
    with context:
        side = driver.fetch(c_void_p, "cuStreamCreate", _NON_BLOCKING)

    short = kernels.spin(context, 20e-6)

    def with_gap() -> None:
        short()
        _busy_wait(300e-6)
        short()

    return [
        _KnownWork("short kernel", short, 20e-6),
        _KnownWork("long kernel", kernels.spin(context, 2e-3), 2e-3),
        _KnownWork("two kernels, host between", with_gap, 40e-6, kernels=2),
        _KnownWork("kernel on a side stream", partial(kernels.spin(context, 500e-6), side), 500e-6),
    ]


def _host_facts() -> dict[str, str]:
    host, clock = environment.describe({}), time.get_clock_info("perf_counter")
    return {
        "truelap": f"{host['truelap']} on Python {host['python']}, {host['system']}",
        "CPU": f"{host['cpu']}, {host['cores']} usable cores",
        "host clock": f"{clock.implementation}, resolution {clock.resolution * 1e9:.0f} ns",
    }


def _gpu_facts(index: int) -> str:
    card = driver.properties(index)
    state = nvml.health(card.uuid)
    clock = "clock not measured: NVML is missing"
    if state.clock_mhz:
        clock = f"SM clock {state.clock_mhz} of {state.top_clock_mhz} MHz"
    return f"{card.name}, {card.memory_bytes >> 30} GiB, L2 {card.l2_bytes >> 20} MiB, {clock}"


def _cupti_facts() -> str:
    try:
        return f"API version {cupti.version()}"
    except Unavailable as error:
        return str(error)
