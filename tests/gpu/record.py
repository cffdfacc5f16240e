"""Records CUPTI's raw buffers for the tests that run without a GPU.

python -m tests.gpu.record tests/data/activity-cuda13.json [path/to/libcupti.so]
"""

import base64
import ctypes
import json
import sys
import zlib
from ctypes import c_size_t, c_uint64, c_void_p
from pathlib import Path
from unittest.mock import patch

from truelap.backends.cuda import cupti, driver, kernels, tracer


def record(path):
    driver.start()
    context = driver.open_context(0)
    with context:
        left, right = (driver.fetch(c_void_p, "cuStreamCreate", 1) for _ in range(2))
        memory = c_uint64(driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(1 << 20)))

    def with_memory_and_a_wait():
        with context:
            driver.call("cuMemsetD8Async", memory, 1, c_size_t(1 << 20), None)
            driver.call("cuStreamSynchronize", None)
            driver.read(memory.value, 1 << 20)

    long_spin = kernels.spin(context, 1e-3)
    calls = [
        lambda: kernels.spin(context, 100e-6)(),
        lambda: (long_spin(left), long_spin(right)),
        with_memory_and_a_wait,
        lambda: None,
    ]
    buffers, names = [], {}
    completed_buffers, name_at = cupti.completed_buffers, cupti.name_at

    def keep_buffers():
        for content, offsets in completed_buffers():
            buffers.append([base64.b64encode(zlib.compress(content)).decode(), offsets])
            yield content, offsets

    with (
        patch.object(cupti, "completed_buffers", keep_buffers),
        patch.object(cupti, "name_at", lambda at: names.setdefault(at, name_at(at))),
        tracer.trace({context: [0]}, "waits") as traced,
    ):
        for call in calls:
            kernels.spin(context, 50e-6)()  # between calls, so it belongs to none
            context.synchronize()
            traced.begin_call()
            call()
            traced.call_returned()
            traced.result_ready()
            context.synchronize()
            traced.end_call()
    on_host, first = traced.on_host, traced.calls[0]
    tick = first.host / (on_host[0][1] - on_host[0][0])
    recorded = {"gpu": driver.properties(0).name, "cupti": cupti.version(), "tick": tick}
    recorded |= {"on_host": on_host, "names": names, "buffers": buffers}
    Path(path).write_text(json.dumps(recorded) + "\n")


if __name__ == "__main__":
    for library in sys.argv[2:]:
        ctypes.CDLL(library)
    record(sys.argv[1])
