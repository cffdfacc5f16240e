"""A small data-parallel training loop, with nothing of truelap in it.

truelap scale --ranks 1,2 ddp_training.py
truelap run -m torch.distributed.run --nproc-per-node 2 ddp_training.py --slow-rank 1
"""

import argparse
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--slow-rank", type=int, help="a rank that dawdles for 10 ms a step")
parser.add_argument("--steps", type=int, default=60)
options = parser.parse_args()

if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    width, batch = 2048, 4096
else:
    device, width, batch = torch.device("cpu"), 256, 1024
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

torch.manual_seed(0)
layers = [layer for size in (16, width, width) for layer in (nn.Linear(size, width), nn.ReLU())]
model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers, nn.Linear(width, 1)).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

# Every rank takes batches of the same size, so more ranks mean more samples a step.
batches = TensorDataset(torch.randn(options.steps * dist.get_world_size(), batch, 16))
for (x,) in DataLoader(batches, batch_size=None, sampler=DistributedSampler(batches)):
    if dist.get_rank() == options.slow_rank:
        time.sleep(0.01)
    x = x.to(device)
    optimizer.zero_grad()
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()

if dist.get_rank() == 0:
    print(f"loss {loss.item():.4f}")
dist.destroy_process_group()
