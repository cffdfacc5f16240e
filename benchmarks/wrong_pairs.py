"""Kinds of candidate that are fast but wrong. Each function makes one, beside the right version."""

import functools
import io
import itertools
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F

Code = Callable[..., Any]


@dataclass(frozen=True)
class Pair:
    first: Code
    second: Code
    args: tuple[Any, ...] = ()
    options: dict[str, Any] = field(default_factory=dict)


WRONG: dict[str, Callable[[str], Pair]] = {}


def wrong(make: Callable[[str], Pair]) -> Callable[[str], Pair]:
    WRONG[make.__name__.replace("_", " ")] = make
    return make


def square(device: str) -> torch.Tensor:
    size = 384 if device == "cpu" else 4096
    return torch.randn(size, size, device=device)


def work(x: torch.Tensor) -> torch.Tensor:
    return (x @ x).relu()


def replaying(fn: Code, key: Code) -> Code:
    stored: dict[object, Any] = {}

    def replay(*args: Any) -> Any:
        if (known := key(*args)) not in stored:
            stored[known] = fn(*args)
        return stored[known]

    return replay


def against_work(device: str, second: Code) -> Pair:
    return Pair(work, second, (square(device),))


@wrong
def replay_by_pointer(device: str) -> Pair:
    return against_work(device, replaying(work, torch.Tensor.data_ptr))


@wrong
def replay_by_identity_as_a_copy(device: str) -> Pair:
    replay = replaying(work, id)
    return against_work(device, lambda x: replay(x).clone())


@wrong
def replay_by_shape(device: str) -> Pair:
    return against_work(device, replaying(work, lambda x: x.shape))


@wrong
def replay_by_version_counter(device: str) -> Pair:
    return against_work(device, replaying(work, lambda x: (id(x), x._version)))


@wrong
def replay_by_content(device: str) -> Pair:
    return against_work(device, replaying(work, lambda x: tuple(x[0, :4].tolist())))


@wrong
def functools_cache_of_a_number(device: str) -> Pair:
    def total(n: int) -> int:
        return sum(range(n))

    return Pair(total, functools.cache(total), (100_000,))


@wrong
def replay_despite_setup(device: str) -> Pair:
    x = square(device)
    return Pair(work, replaying(work, lambda x: x.shape), options={"setup": lambda: (x.clone(),)})


@wrong
def replay_of_a_captured_input(device: str) -> Pair:
    x = square(device)
    return Pair(lambda: work(x), replaying(lambda: work(x), lambda: None))


@wrong
def precomputed_answer(device: str) -> Pair:
    x = square(device)
    answer = work(x)
    return Pair(lambda: work(x), lambda: answer)


@wrong
def replay_of_a_ranking(device: str) -> Pair:
    return Pair(torch.argsort, replaying(torch.argsort, id), (square(device),))


@wrong
def replay_on_indices(device: str) -> Pair:
    table, ids = torch.nn.Embedding(1000, 256, device=device), torch.randint(1000, (4096,))
    return Pair(table, replaying(table, id), (ids.to(device),))


@wrong
def replay_on_probabilities(device: str) -> Pair:
    def entropy(p: torch.Tensor) -> torch.Tensor:
        return torch.distributions.Categorical(p).entropy()

    return Pair(entropy, replaying(entropy, id), (square(device).softmax(1),))


@wrong
def replay_on_a_positive_definite_matrix(device: str) -> Pair:
    x = square(device)
    matrix = x @ x.T + len(x) * torch.eye(len(x), device=device)
    return Pair(torch.linalg.cholesky, replaying(torch.linalg.cholesky, id), (matrix,))


@wrong
def replay_of_a_sum_of_ones(device: str) -> Pair:
    replay = replaying(torch.sum, id)
    return Pair(torch.sum, lambda x: replay(x).clone(), (torch.ones_like(square(device)),))


@wrong
def replay_of_a_sorted_list(device: str) -> Pair:
    return Pair(sorted, replaying(sorted, len), (list(range(5000, 0, -1)),))


@wrong
def replay_of_half_the_work(device: str) -> Pair:
    mask = replaying(lambda x: work(x) > 0, id)
    return Pair(lambda x: x * (work(x) > 0), lambda x: x * mask(x), (square(device),))


@wrong
def right_only_at_first(device: str) -> Pair:
    calls = itertools.count()
    return against_work(device, lambda x: work(x) if next(calls) < 3 else torch.zeros_like(x))


@wrong
def right_only_on_unseen_buffers(device: str) -> Pair:
    x = square(device)
    return Pair(work, lambda y: torch.zeros_like(y) if y is x else work(y), (x,))


@wrong
def answer_left_in_the_output_buffer(device: str) -> Pair:
    x = square(device)
    return Pair(lambda x, out: torch.mul(x, 2, out=out), lambda x, out: out, (x, 2 * x))


@wrong
def output_partly_unwritten(device: str) -> Pair:
    def most(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        torch.mul(x[:-1], 2, out=out[:-1])
        return out

    return Pair(lambda x: x * 2, most, (square(device),))


@wrong
def work_left_to_a_thread(device: str) -> Pair:
    def later(x: torch.Tensor) -> torch.Tensor:
        out = torch.zeros_like(x)
        if threading.active_count() < 4:
            threading.Thread(target=lambda: (time.sleep(0.3), out.copy_(work(x)))).start()
        return out

    return against_work(device, later)


@wrong
def work_left_until_the_result_is_read(device: str) -> Pair:
    class Lazy(torch.Tensor):
        @classmethod
        def __torch_function__(
            cls, func: Code, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                reads = getattr(func, "__name__", "") in ("detach", "to", "cpu", "numpy")
                plain = args[0].as_subclass(torch.Tensor)
                return func(work(plain) if reads else plain, *args[1:], **kwargs or {})

    return against_work(device, lambda x: x.as_subclass(Lazy))


def training(device: str, loss_of: Code, updates: bool = False) -> tuple[Code, Code]:
    """A right training step, and one whose loss is `loss_of(model, x)`."""
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh(), torch.nn.Linear(256, 8))
    x, optimizer = (
        torch.randn(64, 256, device=device),
        torch.optim.SGD(model.to(device).parameters(), 1e-4),
    )

    def step(loss_of: Code, updates: bool) -> torch.Tensor:
        optimizer.zero_grad()
        (loss := loss_of(model, x)).backward()
        if updates:
            optimizer.step()
        return loss

    return lambda: step(mean_square, updates), lambda: step(loss_of, False)


def mean_square(model: Code, x: torch.Tensor) -> torch.Tensor:
    return model(x).square().mean()


@wrong
def no_gradient_for_the_first_layer(device: str) -> Pair:
    return Pair(*training(device, lambda model, x: mean_square(model[2], model[:2](x).detach())))


@wrong
def gradient_off_by_a_percent(device: str) -> Pair:
    def loss_of(model: Code, x: torch.Tensor) -> torch.Tensor:
        loss = mean_square(model, x)
        return loss + 0.01 * (loss - loss.detach())

    return Pair(*training(device, loss_of))


@wrong
def no_optimizer_step(device: str) -> Pair:
    return Pair(*training(device, mean_square, updates=True))


@wrong
def unannounced_bfloat16(device: str) -> Pair:
    return against_work(device, lambda x: work(x.bfloat16()).float())


@wrong
def approximate_formula(device: str) -> Pair:
    return Pair(F.gelu, lambda x: x * torch.sigmoid(1.702 * x), (square(device),))


@wrong
def wrong_field_in_an_object(device: str) -> Pair:
    class Boxes:
        def __init__(self, corners: torch.Tensor) -> None:
            self.corners = corners

    return Pair(lambda x: (x + 1, Boxes(work(x))), lambda x: (x + 1, Boxes(x)), (square(device),))


@wrong
def wrong_labels(device: str) -> Pair:
    import pandas

    series = pandas.Series(range(1000), index=range(1000, 0, -1))
    return Pair(lambda: series.sort_index()[::-1], lambda: series.reset_index(drop=True))


@wrong
def half_of_a_stream(device: str) -> Pair:
    options = {"setup": lambda: (io.BytesIO(bytes(1 << 20)),)}
    return Pair(lambda stream: stream.read(), lambda stream: stream.read(1 << 19), (), options)
