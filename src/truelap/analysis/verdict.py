"""What sets a call's pace: the GPU or the host."""

from truelap.analysis.work import Work

_BUSY = 0.75
_WORTH_OVERLAPPING = 0.2
# Frameworks spend 5 to 50 µs on the host for each launch. More than this is other work.
_MOST_FOR_A_LAUNCH = 100e-6


def verdict(work: Work, device: float, host: float, pipelined: float | None) -> str:
    """`device` is a mean, as a share is. `pipelined` is None if calls could not overlap."""
    busy = device / (max(host, device) if pipelined is None else pipelined)
    if busy >= _BUSY:
        transfers = sum(k.time for k in work.kernels if k.kind == "transfer")
        in_all = sum(k.time for k in work.kernels)
        return "transfer-bound" if transfers > in_all / 2 else "device-bound"
    launches = sum(k.count for k in work.kernels)
    if not launches:  # events do not count them
        return "unknown"
    if work.waits and busy >= _WORTH_OVERLAPPING:
        return "sync-bound"
    return "launch-bound" if host / launches <= _MOST_FOR_A_LAUNCH else "host-bound"
