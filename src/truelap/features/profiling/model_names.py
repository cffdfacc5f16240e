"""Finding the models that a step calls, and the names of their modules."""

from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch.landmarks import COMPILED_INSIDE, unwrapped
from truelap.introspect.objects import named_parts
from truelap.introspect.source_lines import USER, owner_of


class ModelNames:
    """Names are those of `named_modules`. With several models, each model's own name comes first.

    A step may call only the children of a model, so models are looked for among the variables of
    the functions that are running.
    """

    def __init__(self, reachable: object = None) -> None:
        self._optimizers: dict[int, Any] = {}
        self._variables = list(self._modules_in([("", reachable)]))
        self._models: list[tuple[str, Any]] = []
        self._paths: dict[int, list[tuple[int, str]]] = {}  # by id: the model's index, and a path
        self._known: dict[int, Any] = {}  # each module that was met, which keeps its id in use

    def knows(self, module: Any) -> bool:
        return id(module) in self._known

    def learn(self, module: Any, caller: Any, frame: FrameType | None) -> None:
        """Note a module that is being called, by the module `caller` or else by none."""
        self._known[id(module)] = module
        inner = unwrapped(module)
        # A module that another makes as it goes, or keeps in a plain list, is billed to that one.
        if id(inner) in self._paths or (
            caller is not None and id(unwrapped(caller)) in self._paths
        ):
            return
        holders = [
            (name, model)
            for name, model in (*self._modules_in(_variables(frame)), *self._variables)
            if any(part is inner for part in model.modules())
        ]
        # The outermost holder, and of its names a variable's before `self` or a long way to it.
        name, model = min(holders, key=_rank, default=("", inner))
        is_bare = next(model.parameters(), None) is None and next(model.children(), None) is None
        if is_bare and (self._models or type(model).__name__.endswith("Loss")):
            return
        self._add(name if name.isidentifier() and name != "self" else type(model).__name__, model)

    def _add(self, name: str, model: Any) -> None:
        taken, unique = {known for known, _ in self._models}, name
        while unique in taken:
            unique += "'"
        for path, part in model.named_modules(remove_duplicate=False):
            self._known[id(part)] = part
            path = ".".join(word for word in path.split(".") if word != COMPILED_INSIDE)
            self._paths.setdefault(id(part), []).append((len(self._models), path))
        self._models.append((unique, model))

    def name_of(self, module: Any, caller: str | None) -> str | None:
        """A module's name; of a shared module, that within the module `caller` if there is one."""
        names = [self._full(*found) for found in self._paths.get(id(unwrapped(module)), ())]
        within = (name for name in names if caller and name.startswith(f"{caller}."))
        return next(within, names[0] if names else caller)

    def _full(self, model: int, path: str) -> str:
        prefix = self._models[model][0] if len(self._models) > 1 else ""
        return ".".join(filter(None, (prefix, path)))

    def classes(self) -> dict[str, str]:
        """The class of every module of every model, by name, parents before their children."""
        return {
            self._full(*found): type(unwrapped(self._known[key])).__name__
            for key, paths in self._paths.items()
            for found in paths
        }

    def look_around(self, frame: FrameType) -> None:
        """Note the models among the variables of the functions that are running."""
        self._variables += self._modules_in(_variables(frame))

    def all_models(self) -> list[Any]:
        """Those that were called, or before any was, those that were seen."""
        return self.models() or [model for _, model in self._variables]

    def note_optimizer(self, optimizer: Any) -> None:
        self._optimizers[id(optimizer)] = optimizer

    def optimizers(self) -> list[Any]:
        return list(self._optimizers.values())

    def _modules_in(self, variables: Iterable[tuple[str, object]]) -> Iterator[tuple[str, Any]]:
        for name, value in variables:
            for place, part in named_parts(name, value):
                if pytorch.is_module(part):
                    yield place.removeprefix("self."), unwrapped(part)
                elif pytorch.is_optimizer(part):
                    self.note_optimizer(part)

    def models(self) -> list[Any]:
        return [model for _, model in self._models]


def _rank(holder: tuple[str, Any]) -> tuple[int, bool]:
    name, model = holder
    return -sum(1 for _ in model.modules()), name == "self" or not name.isidentifier()


def _variables(frame: FrameType | None) -> Iterator[tuple[str, object]]:
    """The variables of the user's functions that are running, the outermost first."""
    frames = []
    while frame:
        frames += [frame] if owner_of(frame.f_code.co_filename) == USER else []
        frame = frame.f_back
    for each in reversed(frames):
        used = each.f_globals.keys() & each.f_code.co_names
        for name, value in [
            *each.f_locals.items(),
            *((n, each.f_globals[n]) for n in sorted(used)),
        ]:
            if pytorch.is_module(value) or pytorch.is_optimizer(value) or name == "self":
                yield name, value
