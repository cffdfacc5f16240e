"""Records torch.profiler's files, for the tests that run without a GPU.

python -m tests.gpu.record_traces tests/data/traces
"""

import gzip
import json
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile, record_function, schedule
from torch.utils.checkpoint import checkpoint

import truelap

WIDTH, ROWS = 2048, 4096


class Block(nn.Module):
    def __init__(self, is_checkpointed):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH)
        self.is_checkpointed = is_checkpointed

    def inner(self, x):
        return self.linear(self.norm(x)).relu()

    def forward(self, x):
        if self.is_checkpointed:
            return x + checkpoint(self.inner, x, use_reentrant=False)
        return x + self.inner(x)


def names_by_first_call(model, step):
    """The modules' names, in the order in which a trace lists its own."""
    names = {}
    hooks = [
        module.register_forward_pre_hook(lambda *_, name=name: names.setdefault(name))
        for name, module in model.named_modules()
    ]
    step()
    for hook in hooks:
        hook.remove()
    return list(names)


def export(path, step, calls=2, marks_steps=True, notes=None, **options):
    options |= (
        {"schedule": schedule(wait=0, warmup=1, active=calls, repeat=1)} if marks_steps else {}
    )
    with profile(**options) as profiler:
        for _ in range(calls + marks_steps):
            step()
            profiler.step()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        content = json.loads(Path(file.name).read_text())
    for private in ("traceName", "host_name"):
        content.pop(private, None)
    with gzip.open(path, "wt") as packed:
        json.dump(content | (notes or {}), packed)


def record(folder):
    folder.mkdir(parents=True, exist_ok=True)
    model = nn.Sequential(Block(False), Block(True), nn.Linear(WIDTH, 256)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    x, labels = torch.randn(ROWS, WIDTH).cuda(), torch.randint(256, (ROWS,)).cuda()

    def train():
        optimizer.zero_grad()
        with record_function("forward pass"):
            loss = nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()

    def stop_and_go():
        for _ in range(10):
            model[2](x).sum().item()

    long_rows, graph = torch.randn(4, 1 << 20).cuda(), torch.cuda.CUDAGraph()
    live = truelap.profile(train)
    rows = {"total": live.total} | {
        table: {name: (cost.forward, cost.backward, cost.flops) for name, cost in costs.items()}
        for table, costs in (("modules", live.modules), ("parts", live.parts))
    }
    in_full = {"with_stack": True, "record_shapes": True}
    export(folder / "training.json.gz", train, notes={"live profile": rows}, **in_full)
    export(folder / "no-stacks.json.gz", train)
    export(folder / "gpu-only.json.gz", train, activities=[ProfilerActivity.CUDA])
    export(folder / "no-steps.json.gz", lambda: long_rows.softmax(1), marks_steps=False)
    export(folder / "synchronizing.json.gz", stop_and_go)
    with torch.no_grad(), torch.cuda.graph(graph):
        model(x)
    export(folder / "graph.json.gz", graph.replay)


if __name__ == "__main__":
    record(Path(sys.argv[1]))
