"""Traces in torch.profiler's format, with planted times in microseconds."""

import json
from itertools import count

GPU = {"id": 0, "name": "Planted", "computeMajor": 9, "warpSize": 32, "numSms": 100}
MAIN, AUTOGRAD = 1, 2
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL"


class Planted:
    def __init__(self, rank=None, size=None, zero=1_000_000, **header):
        self.events, self.zero, self.ids = [], zero, count(100)
        self.header = {"schemaVersion": 1, "deviceProperties": [GPU]} | header
        if size:
            self.header["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": size}

    def add(self, category, name, start, length, thread=MAIN, **arguments):
        event = {"ph": "X", "cat": category, "name": name, "pid": 7, "tid": thread}
        self.events.append(event | {"ts": self.zero + start, "dur": length, "args": arguments})
        return self

    def step(self, number, start, length):
        return self.add("user_annotation", f"ProfilerStep#{number}", start, length)

    def operator(self, name, start, length, thread=MAIN, number=None):
        arguments = {} if number is None else {"Sequence number": number, "Fwd thread id": 0}
        return self.add("cpu_op", name, start, length, thread, **arguments)

    def node(self, number, start, length, thread=AUTOGRAD):
        arguments = {"Sequence number": number, "Fwd thread id": 1}
        name = "autograd::engine::evaluate_function: MmBackward0"
        return self.add("cpu_op", name, start, length, thread, **arguments)

    def module(self, name, start, length, thread=MAIN):
        return self.add("python_function", f"nn.Module: {name}", start, length, thread)

    def launch(self, at, start, length, name="k", thread=MAIN, call=2, stream=7, **arguments):
        """The host launches it `at` one moment, and it runs from `start`."""
        number = next(self.ids)
        self.add("cuda_runtime", "cudaLaunchKernel", at, call, thread, correlation=number)
        arguments = {"device": 0, "stream": stream, "correlation": number} | arguments
        return self.add("kernel", name, start, length, stream, **arguments)

    def text(self):
        return json.dumps(self.header | {"traceEvents": self.events})

    def write(self, path):
        path.write_text(self.text())
        return path
