"""Users' own tasks, models, metrics, rewards and callbacks: what they are written against, and the registry."""

import hashlib
import importlib.util
import inspect
import os
import re
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar, Literal, TypeVar

from scarabs.core import task_registry
from scarabs.core.errors import InputError, listed, quoted, suggestion

T = TypeVar("T")
Goal = Literal["max", "min"]
SIGNS = {"max": 1, "min": -1}


class Task:
    """A task of your own. See docs/extending.md."""

    inputs: ClassVar[Sequence[str]]  # the columns that every row has
    labels: ClassVar[Sequence[str]]  # and those that `predict` does without
    fields: ClassVar[Mapping[str, Any]]  # what `read` returns: each is int, float, list[int] or list[float]
    goals: ClassVar[Mapping[str, Goal]] = {"loss": "min"}  # of the metrics. The first is the headline.
    defaults: ClassVar[Mapping[str, Any]] = {}  # for a job's `train` section
    counts: Counter[str]  # of all that `count` gave for the training rows, most frequent first

    def count(self, row: dict[str, Any]) -> Iterable[str]:
        """What to count before any row is read, such as words for a vocabulary."""
        return ()

    def read(self, row: dict[str, Any]) -> dict[str, Any]:
        """A row as `fields`. An error is reported with the row's place."""
        raise NotImplementedError

    def build(self, **config: Any) -> Any:
        """A new `torch.nn.Module`, from the job's `model.config`."""
        raise NotImplementedError

    def loss(self, model: Any, batch: dict[str, Any]) -> Any:
        """One loss for each example."""
        raise NotImplementedError

    def predict(self, model: Any, batch: dict[str, Any]) -> dict[str, Any]:
        """The columns to add, each with a value for each example."""
        raise NotImplementedError

    def metrics(self, predicted: dict[str, Any], fields: dict[str, Any]) -> dict[str, float | None]:
        """Those of `goals` beside the loss, over a whole set."""
        return {}


@dataclass
class Run:
    """What a callback is shown."""

    step: int
    model: Any
    is_first: bool  # every worker calls its callbacks, so write files and send messages from the first alone
    output_dir: str
    state: dict[str, Any]  # this callback's own JSON values, which checkpoints keep
    is_stopping: bool = False

    def stop(self) -> None:
        """End the run after this step, as early stopping does."""
        self.is_stopping = True


class Callback:
    def on_start(self, run: Run) -> None:
        """Also when a run continues."""

    def on_step(self, run: Run) -> None:
        """After each update."""

    def on_log(self, run: Run, line: dict[str, Any]) -> None:
        """With the loss and the rates since the last line."""

    def on_validation(self, run: Run, metrics: dict[str, Any]) -> None:
        """Before that step's checkpoint."""


@dataclass(frozen=True)
class Metric:
    function: Callable[..., float | None]
    sign: int

    def of(self, columns: Mapping[str, Any]) -> float | None:
        """Its arguments are given by name. Any other columns go to its `**keys`."""
        wanted = inspect.signature(self.function).parameters
        takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in wanted.values())
        given = {name: column for name, column in columns.items() if takes_all or name in wanted}
        try:
            inspect.signature(self.function).bind(**given)
        except TypeError as error:
            raise InputError(
                f"The metric {self.function.__name__} is {error}. It may take {listed(columns)}."
            ) from None
        value = self.function(**given)
        return None if value is None or value != value else float(value)


TASKS: dict[str, type[Task]] = {}
MODELS: dict[str, tuple[type, dict[str, Any]]] = {}
METRICS: dict[str, Metric] = {}
REWARDS: dict[str, Callable[..., float]] = {}
BUILT_IN_REWARDS = ("exact_match", "number_match", "pattern_match")
# The other figures in a line of a run's log.
_BESIDE_REWARDS = (
    *("step", "epoch", "rows", "loss", "perplexity", "learning_rate", "grad_norm", "kl"),
    *("reward", "reward_model", "reward_accuracy", "reward_margin", "answer_length", "unfinished", "no_signal"),
)
CALLBACKS: dict[str, type[Callback]] = {}
IMPORTED: dict[str, bytes] = {}  # each file's content when it was run
_OWNERS: dict[tuple[str, str], Any] = {}


def claim(kind: str, name: str, owner: Any, taken: Collection[str]) -> None:
    """The same definition may run again, as in a notebook."""
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z][\w-]*", name)):
        raise InputError(f"{quoted(name)} cannot name a {kind}. Write @scarabs.register_{kind}('my_name').")
    before = _OWNERS.get((kind, name))
    is_taken = before.__qualname__ != owner.__qualname__ if before else name in taken
    if is_taken:
        raise InputError(f"There is a {kind} named {quoted(name)} already. Choose another name.")
    _OWNERS[kind, name] = owner


def register_task(name: str) -> Callable[[type[T]], type[T]]:
    """Makes a subclass of `scarabs.Task` a job's `task`."""

    def register(own: Any) -> Any:
        if absent := [key for key in ("inputs", "labels", "fields") if not hasattr(own, key)]:
            raise InputError(f"The task {name} needs the class attribute {absent[0]}.")
        if odd := [key for key, kind in own.fields.items() if kind not in (int, float, list[int], list[float])]:
            raise InputError(f"The field {quoted(odd[0])} of {name} must be int, float, list[int] or list[float].")
        if not own.goals or set(own.goals.values()) - SIGNS.keys():
            raise InputError(f"The goals of {name} must give each metric 'max' or 'min'.")
        claim("task", name, own, task_registry.TASKS)
        TASKS[name] = own
        return own

    return register


def register_metric(name: str, goal: Goal = "max") -> Callable[[T], T]:
    """Makes a function of `label`, `prediction` and the like one of a job's `train.metrics`."""

    def register(function: Any) -> Any:
        if goal not in SIGNS:
            raise InputError(f"The goal of the metric {name} is {quoted(goal)}. It is 'max' or 'min'.")
        claim("metric", name, function, ["rows", "loss"])
        METRICS[name] = Metric(function, SIGNS[goal])
        return function

    return register


def metrics_among(names: Iterable[str]) -> dict[str, Metric]:
    """The user's own, without those that a task computes itself when it is asked to."""
    return {name: METRICS[name] for name in names if name in METRICS}


def signs_of(names: Iterable[str]) -> dict[str, int]:
    return {name: metric.sign for name, metric in metrics_among(names).items()}


def register_reward(name: str) -> Callable[[T], T]:
    """Makes a function of `completion`, and of any of a row's columns by name, one of a job's `train.rewards`."""

    def register(function: Any) -> Any:
        arguments = inspect.signature(function).parameters
        if "completion" not in arguments:
            raise InputError(
                f"The reward {name} needs the argument completion. It is called with one answer as text, and returns "
                "one number."
            )
        if inspect.iscoroutinefunction(function):
            raise InputError(f"The reward {name} is async. Register a plain function that calls it with asyncio.run.")
        claim("reward", name, function, [*BUILT_IN_REWARDS, *_BESIDE_REWARDS])
        REWARDS[name] = function
        return function

    return register


def register_callback(name: str) -> Callable[[type[T]], type[T]]:
    """Makes a subclass of `scarabs.Callback` one of a job's `train.callbacks`."""

    def register(own: Any) -> Any:
        events = [key for key in vars(Callback) if key.startswith("on_")]
        if not (isinstance(own, type) and issubclass(own, Callback)):
            raise InputError(f"The callback {name} must be a subclass of scarabs.Callback.")
        if odd := [key for key in dir(own) if key.startswith("on_") and key not in events]:
            raise InputError(f"The callback {name} has {odd[0]}, which is never called. There are {listed(events)}.")
        claim("callback", name, own, [])
        CALLBACKS[name] = own
        return own

    return register


def own_modules() -> dict[str, Path]:
    """The loaded modules that registered something, and those in their folders, except any that are installed."""
    loaded = {name: vars(module) for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)}
    files = {name: module["__file__"] for name, module in loaded.items() if module.get("__file__")}
    installed = (
        *(sysconfig.get_path(key) + os.sep for key in ("stdlib", "platstdlib")),
        os.path.dirname(os.path.dirname(__file__)) + os.sep,  # scarabs itself
    )
    own = {name: file for name, file in files.items() if not (file.startswith(installed) or "-packages/" in file)}
    folders = tuple(
        os.path.dirname(own[name]) + os.sep for name in {x.__module__ for x in _OWNERS.values()} & own.keys()
    )
    return {name: Path(file) for name, file in own.items() if file.startswith(folders)}


def code_digests(owner: type) -> list[str] | None:
    """Of the files that a registered class comes from, or `None` if it has none, as in a notebook."""
    try:
        files = {inspect.getfile(kind) for kind in owner.__mro__[:-1]} | set(map(str, own_modules().values()))
        return sorted(hashlib.sha256(Path(file).read_bytes()).hexdigest() for file in files)
    except (OSError, TypeError):
        return None


def require(names: Iterable[str], registry: Mapping[str, Any], key: str) -> None:
    for name in names:
        if name not in registry:
            hint = suggestion(name, registry, "registered ones") if registry else "Name its file with code=FILE."
            raise InputError(f"{key} names {quoted(name)}, which is not registered. {hint}")


def import_code(files: Any) -> None:
    """Run each Python file once, with its folder on the path for the modules beside it."""
    for file in files if isinstance(files, list | tuple) else [files]:
        path = Path(os.path.abspath(os.path.expanduser(str(file))))
        if str(path) in IMPORTED and (not path.is_file() or IMPORTED[str(path)] == path.read_bytes()):
            continue  # a worker has its definitions, and may lack the file
        if not (path.is_file() and path.suffix == ".py"):
            raise InputError(f"code names {path}, which is not a Python file. Check the path.")
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))
        name, known = path.stem, sys.modules.get(path.stem)
        if (is_known := getattr(known, "__file__", None) == str(path)) and str(path) in IMPORTED:
            _run(path, name)
        elif not is_known:
            found = None if known or not name.isidentifier() else importlib.util.find_spec(name)
            _run(path, name if found and found.origin == str(path) else f"scarabs_code_{len(IMPORTED)}")
        IMPORTED[str(path)] = path.read_bytes()


def _run(path: Path, name: str) -> None:
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise InputError(f"{where}: {type(error).__name__}: {error}") from error
