import pytest

from truelap.backends.cuda.graphs import obstacle
from truelap.trace.model import Activity, HostCall, Trace

KERNEL = Activity("kernel", "k", "cuda:0", 13, 0, 1)
HARMLESS = ("cudaLaunchKernel", "cudaMemcpyAsync", "cudaStreamIsCapturing", "cudaMallocAsync")


def calls(*names):
    return tuple(HostCall(name, 0, 1) for name in names)


def test_plain_launches_can_be_captured():
    assert obstacle([Trace((KERNEL,), 0, 1, api_calls=calls(*HARMLESS))], {7}) is None


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (Trace((KERNEL,), 0, 1, waits=(HostCall("wait", 0, 1),)), "waits"),
        (Trace((KERNEL._replace(kind="transfer"),), 0, 1), "host"),
        (Trace((KERNEL._replace(stream=7),), 0, 1), "outside"),
        (Trace((KERNEL, KERNEL._replace(stream=14)), 0, 1), "outside"),
        *(
            (Trace((KERNEL,), 0, 1, api_calls=calls(*HARMLESS, name)), name)
            for name in ("cudaEventQuery", "cudaMalloc", "cuMemFree", "cudaGraphLaunch")
        ),
    ],
)
def test_what_would_break_a_capture_is_named(call, reason):
    assert reason in obstacle([call], {7})
