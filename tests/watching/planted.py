"""Pieces of a training loop that call back, so that a test can plant its delays."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Samples(Dataset):
    def __init__(self, count, fetch=bool):
        self.count, self.fetch = count, fetch

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.fetch()
        return torch.full((2,), float(index % 7))


def loader(batches, fetch=bool, **options):
    return DataLoader(Samples(batches, fetch), **options)


class Model(nn.Module):
    def __init__(self, forward=bool, backward=bool):
        super().__init__()
        self.layer, self.on_forward, self.on_backward = nn.Linear(2, 2), forward, backward

    def forward(self, x):
        self.on_forward()
        y = self.layer(x)
        if y.requires_grad:
            y.register_hook(lambda _: (self.on_backward(), None)[1])
        return y.square().mean()


class Optimizer(torch.optim.SGD):
    def __init__(self, model, step=bool):
        super().__init__(model.parameters(), lr=1e-3)
        self.on_step = step

    def step(self, closure=None):
        self.on_step()
        return super().step(closure)


def split(run):
    assert sum(run.phases.values()) == pytest.approx(run.step.mean)
    return {phase: round(time * 1e3, 2) for phase, time in run.phases.items() if time > 5e-6}


def apart(run):
    return {name: group.count for name, group in run.apart.items() if name != "between epochs"}


def train(model, optimizer, batches, after=bool):
    for x in batches:
        optimizer.zero_grad()
        model(x).backward()
        optimizer.step()
        after()
