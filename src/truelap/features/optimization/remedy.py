"""What a file in remedies/ defines, and what it is told about the program."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from truelap.introspect.patching import Function


@dataclass
class Survey:
    """What the first step of the original program showed."""

    is_script: bool
    device: str = "cpu"  # the type of device that the weights or arguments are on
    has_bfloat16: bool = True  # whether that device computes in it natively
    precision: str = "float32"  # the lowest that the program itself computes in
    operators: set[str] = field(default_factory=set)  # empty if they could not be seen
    trains: bool = False  # whether it runs a backward pass
    records_graph: bool = False  # whether its results need gradients
    in_training_mode: bool = False
    generates: bool = False  # whether it calls transformers' `generate`
    is_compiled: bool = False
    is_random: bool = False
    has_dropout: bool = False
    optimizers: int = 0
    fusable: int = 0  # of those, how many have a fused form
    fused: int = 0  # and how many use it
    loader_workers: int | None = None  # None without a DataLoader over an indexable dataset
    dataset_has_state: bool = False  # whether loading changes the dataset
    pins_memory: bool = False
    threads: int = 1
    cores: int = 1
    uses_tf32: bool = False  # in matrix products
    cudnn_searches: bool = False
    debug_modes: tuple[str, ...] = ()
    wraps_models: bool = True  # whether remedies go around each model, or else around the callable
    modules: int = 0  # in all of the models
    model_classes: tuple[str, ...] = ()
    # For each model, and each optimizer, how the user's code refers to it; None if it does not.
    model_names: tuple[str | None, ...] = ()
    optimizer_names: tuple[str | None, ...] = ()
    causes: dict[str, float] = field(default_factory=dict)  # the diagnosis: shares of the run

    def runs(self, *words: str) -> bool:
        """Whether an operator with one of these words in its name may run."""
        return not self.operators or any(w in name for name in self.operators for w in words)

    def may_suffer_from(self, cause: str) -> bool:
        return not self.causes or cause in self.causes


@dataclass(frozen=True)
class Target:
    """What a remedy wraps: one model's calls, or those of a whole function."""

    modules: tuple[Any, ...]
    device: Any
    trains: bool = False
    optimizers: tuple[Any, ...] = ()
    given: Any = None  # the user's own callable, if that is what is wrapped


@dataclass(frozen=True)
class Spelling:
    """The user's names, for the lines to paste."""

    calls: tuple[str, ...]  # what to wrap, such as `model.forward` or `predict`
    models: tuple[str, ...]
    optimizers: tuple[str, ...]
    survey: Survey

    def wrapped(self, decorator: str) -> list[str]:
        return [f"{call} = {decorator}({call})" for call in self.calls]


Wrap = Callable[[Function, Target], Function]


@dataclass(frozen=True)
class Remedy:
    """A way to make a program faster. Its `setting`, `wrap` or both apply it."""

    name: str  # in plans and results, so it never changes
    obstacles: Callable[[Survey], Mapping[str, object]]  # reasons not to try it, and which hold
    # Plain PyTorch that does the same. Without any, `truelap.apply` is pasted.
    lines: Callable[[Spelling], list[str]] = lambda spelling: []
    # Makes a process-wide change, which leaving the context undoes. It is called once for each
    # program, and its result for each entry.
    setting: Callable[..., Callable[[], AbstractContextManager[object]]] | None = None
    picks_models: bool = False  # whether `setting` is also given the classes that it may change
    is_flag: bool = False  # whether a script may set the same thing itself, before its first step
    wrap: Wrap | None = None
    wraps_step: bool = False  # whether `wrap` goes around a whole step, and not its models
    precision: str | None = None  # the lower precision that it computes in
    slots: frozenset[str] = frozenset()  # remedies that share a slot exclude each other
    needs: tuple[str, ...] = ()  # remedies that come with it, where they apply
    compiles: float = 0.0  # a guess at its seconds of compiling for a small model
    after_graphs: bool = False  # whether it speeds up kernels, which a slow host would hide
    may_slow: bool = False  # whether it is as likely to lose as to gain, and so has to gain
    mends: tuple[str, ...] = ()  # causes in a diagnosis that have it tried sooner

    def obstacle(self, survey: Survey) -> str | None:
        return next((reason for reason, holds in self.obstacles(survey).items() if holds), None)


NO_GPU = "it needs an NVIDIA GPU"
