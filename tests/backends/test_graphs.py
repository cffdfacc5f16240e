import pytest

from truelap.backends.backend import Activity, TracedCall
from truelap.backends.cuda.graphs import obstacle

KERNEL = Activity("kernel", "k", "cuda:0", 13, 0, 1)
HARMLESS = ("cudaLaunchKernel", "cudaMemcpyAsync", "cudaStreamIsCapturing", "cudaMallocAsync")


def test_plain_launches_can_be_captured():
    assert obstacle([TracedCall((KERNEL,), 1, api_calls=HARMLESS)], {7}) is None


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (TracedCall((KERNEL,), 1, waits=((0, 1),)), "waits"),
        (TracedCall((KERNEL._replace(kind="transfer"),), 1), "host"),
        (TracedCall((KERNEL._replace(stream=7),), 1), "outside"),
        (TracedCall((KERNEL, KERNEL._replace(stream=14)), 1), "outside"),
        *(
            (TracedCall((KERNEL,), 1, api_calls=(*HARMLESS, name)), name)
            for name in ("cudaEventQuery", "cudaMalloc", "cuMemFree", "cudaGraphLaunch")
        ),
    ],
)
def test_what_would_break_a_capture_is_named(call, reason):
    assert reason in obstacle([call], {7})
