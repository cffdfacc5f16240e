"""Python state that a graph must not freeze, wherever a program keeps it."""

import argparse
import itertools
import random
import threading
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from tests.features.optimization.test_graphed_call import both_ways, graphs, trainer  # noqa: F401

FACTOR = 1.0


@dataclass(slots=True)
class Slotted:
    factor: float = 1.0


class Settings:
    factor = 1.0

    @property
    def from_a_global(self):
        return FACTOR


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(node, x):
        return x * FACTOR


@torch.no_grad()
def decorated(x):
    return x * FACTOR


def set_global(_):
    globals()["FACTOR"] = 3.0


def set_own(holder):
    holder.factor = 3.0


PLACES = {
    "a namespace": (lambda: argparse.Namespace(factor=1.0), lambda h, x: x * h.factor, set_own),
    "a slot": (Slotted, lambda h, x: x * h.factor, set_own),
    "a class": (Settings, lambda h, x: x * h.factor, lambda h: set_own(Settings)),
    "a property": (Settings, lambda h, x: x * h.from_a_global, set_global),
    "an autograd function": (bool, lambda h, x: Scaled.apply(x), set_global),
    "a decorated function": (bool, lambda h, x: decorated(x), set_global),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_is_seen(place, graphs, monkeypatch):  # noqa: F811
    make, use, change = PLACES[place]

    def program(wrap, device):
        monkeypatch.setitem(globals(), "FACTOR", 1.0)
        monkeypatch.setattr(Settings, "factor", 1.0)
        holder, x = make(), torch.ones(2, device=device)
        call = wrap(lambda x: use(holder, x))
        before = [call(x) for _ in range(6)]
        change(holder)
        return before, [call(x) for _ in range(6)]

    assert (both_ways(program, graphs), len(graphs.replays) >= 6) == ("", True)


@pytest.mark.parametrize(
    "source",
    [lambda: np.random.default_rng(0).random, lambda: random.Random(0).random, itertools.count],
)
def test_a_source_of_new_values_is_not_frozen(source, graphs):  # noqa: F811
    def program(wrap, device):
        own = source()
        call = wrap(lambda x: x * (own() if callable(own) else next(own)))
        return [call(torch.ones(2, device=device)) for _ in range(8)]

    assert "a change cannot be seen" in both_ways(program, graphs)


def test_a_write_to_an_argument_is_not_lost(graphs):  # noqa: F811
    def program(wrap, device):
        state, call = {"h": torch.ones(2, device=device)}, wrap(lambda s: s.update(h=s["h"] * 2))
        for _ in range(8):
            call(state)
        return state

    assert "changes Python state" in both_ways(program, graphs)


class Batch(Mapping):
    def __init__(self, x):
        self.held = {"x": x}

    def __getitem__(self, key):
        return self.held[key]

    def __iter__(self):
        return iter(self.held)

    def __len__(self):
        return 1


def test_a_mapping_of_the_programs_own_is_read_anew(graphs):  # noqa: F811
    def program(wrap, device):
        call = wrap(lambda batch, scale: batch["x"] * scale)
        scale = torch.ones(1, device=device)
        return [call(Batch(torch.randn(2).to(device)), scale) for _ in range(8)]

    both_ways(program, graphs)


def test_a_failed_capture_leaves_the_state_as_it_was(graphs):  # noqa: F811
    def program(wrap, device):
        pending = []

        def call(x):
            pending.append(x)
            count = len(pending) + x.sum().item()
            pending.pop()
            return x * count

        call = wrap(call)
        return [call(torch.ones(2, device=device)) for _ in range(8)]

    assert "cannot be captured" in both_ways(program, graphs)


def test_a_gradient_scaler_keeps_a_step_from_being_captured(graphs):  # noqa: F811
    def program(wrap, device):
        own, scaler = trainer(device, kind=torch.optim.SGD), torch.amp.GradScaler(device)

        def step(x):
            own.optimizer.zero_grad()
            scaler.scale(own.model(x).square().mean()).backward()
            scaler.step(own.optimizer)
            scaler.update()

        step = wrap(step)
        for _ in range(8):
            step(own.batch())
        return own.model.state_dict()

    assert "changes Python state" in both_ways(program, graphs)


@pytest.mark.parametrize("first_call", ["only evaluates", "only accumulates"])
def test_what_the_first_call_leaves_out_is_still_followed(first_call, graphs):  # noqa: F811
    def program(wrap, device):
        own = trainer(device, kind=torch.optim.SGD)

        def step(x, is_first):
            loss = own.model(x).square().mean()
            if not (is_first and first_call == "only evaluates"):
                loss.backward()
            if not is_first:
                own.optimizer.step()
            return loss.detach()

        step = wrap(step)
        for number in range(12):
            own.optimizer.param_groups[0]["lr"] = 0.1 * (number < 8)
            own.optimizer.zero_grad()
            step(own.batch(), number == 0)
        return [(weight.detach(), weight.grad) for weight in own.model.parameters()]

    both_ways(program, graphs)


def test_a_gradient_that_one_step_leaves_is_added_to_in_the_next(graphs):  # noqa: F811
    def program(wrap, device):
        own = trainer(device, kind=torch.optim.SGD)

        def step(x):  # as a GAN's second loss leaves one in the critic
            own.model(x).square().mean().backward()
            own.optimizer.step()
            own.optimizer.zero_grad()
            own.model(x).sum().backward()

        step = wrap(step)
        for _ in range(12):
            step(own.batch())
        return own.model.state_dict()

    assert (both_ways(program, graphs), len(graphs.replays) >= 8) == ("", True)


class Prompt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens = nn.Parameter(torch.ones(2))

    def forward(self, x):
        return x + 1, self.tokens


def test_a_weight_that_is_a_result_gets_its_gradient(graphs):  # noqa: F811
    def program(wrap, device):
        model = Prompt().to(device)
        call = wrap(model)
        for _ in range(8):
            torch.mul(*call(torch.randn(2).to(device))).sum().backward()
        return model.tokens.grad

    assert (both_ways(program, graphs), bool(graphs.replays)) == ("", True)


def test_a_backward_hook_goes_on_firing(graphs):  # noqa: F811
    def program(wrap, device):
        model, seen, counts = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device), [], []
        model[1].register_full_backward_hook(lambda *_: seen.append(1))
        call = wrap(model)
        for _ in range(8):
            call(torch.ones(2, device=device)).sum().backward()
            counts.append(len(seen))
            seen.clear()
        return counts

    assert "changes Python state" in both_ways(program, graphs)


def test_threads_get_their_own_answers(graphs):  # noqa: F811
    def program(wrap, device):
        call, answers = wrap(lambda x: (x + 1).sin() * 2), {}
        for _ in range(5):
            call(torch.zeros(1000, device=device))

        def serve(number):
            x = torch.full((1000,), float(number), device=device)
            answers[number] = [call(x) for _ in range(100)]

        threads = [threading.Thread(target=serve, args=(number,)) for number in range(4)]
        for act in (threading.Thread.start, threading.Thread.join):
            list(map(act, threads))
        return answers

    both_ways(program, graphs)
