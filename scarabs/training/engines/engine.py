"""What the loop asks of an engine: gradients, updates, and saving and loading what it trains."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from scarabs.core.errors import InputError, TrainingError
from scarabs.core.job import Train
from scarabs.models.loading import save_model
from scarabs.training import hardware
from scarabs.training.engines.rounding import Rounding
from scarabs.training.model_folder import OPTIMIZER_FILE
from scarabs.training.world import World

if TYPE_CHECKING:
    from scarabs.training.tasks.abilities import Carry


class NonFiniteWeights(TrainingError):
    """Every worker raises this instead of saving a model that has diverged."""


class FullState(NamedTuple):
    """In the same form under every engine and at any worker count, so that any of them can continue a run."""

    weights: dict[str, Tensor] | None  # `None` if the model holds them in full
    optimizer: dict[str, Tensor]  # by `parameter/name`
    is_finite: bool


class Engine(ABC):
    """Each worker has one. Its methods may exchange tensors, so all workers call them together."""

    in_lockstep = False  # every worker must make as many forward passes as the others
    may_shard = False  # the model may be too large for one worker's device
    can_score_in_fp32 = True  # whatever `train.precision` is

    optimizer: torch.optim.Optimizer
    _rounding: Rounding

    def __init__(self, model: nn.Module, train: Train, world: World) -> None:
        self.model, self.train, self.world = model, train, world

    @staticmethod
    def environment(world: World) -> AbstractContextManager[None]:
        """Engines of this kind are built, used and closed within it."""
        return nullcontext()

    @staticmethod
    def sharded_loading(train: Train, world: World) -> AbstractContextManager[None]:
        """A transformers model that is loaded within it may be spread over the workers, layer by layer."""
        return nullcontext()

    @abstractmethod
    def backward(self, loss_of: Callable[[nn.Module], Tensor], is_last: bool) -> Tensor:
        """Add the gradients of one forward pass to the step's, and return its loss."""

    @abstractmethod
    def step(self, learning_rate: float) -> Tensor:
        """Update the weights, and return the gradient's norm before clipping."""

    def begin_step(self) -> None:
        """Round the weights for a step's forward passes, unless that has been done."""
        self._round(self._rounding)

    def _round(self, rounding: Rounding) -> None:
        if not rounding.is_applied:
            rounding.apply()

    def autocast(self) -> torch.autocast:
        precision = self.train.precision
        return torch.autocast(self.world.device.type, hardware.DTYPES.get(precision), enabled=precision != "fp32")

    @contextmanager
    def as_in_training(self, model: nn.Module) -> Iterator[None]:
        """For forward passes without gradients, in training's precision. `model` need not be the engine's own."""
        precision = self.train.precision
        rounding = self._rounding if model is self.model else Rounding(model, precision, self.world.rank)
        is_within_step = rounding.is_applied
        self._round(rounding)
        try:
            with torch.no_grad(), hardware.emulation(precision, self.world.device), self.autocast():
                yield
        finally:
            if not is_within_step:
                rounding.restore()

    def save(self, folder: Path, with_optimizer: bool = True) -> None:
        """Write the model and the optimizer's state. If a file cannot be written, every worker raises the error."""
        state = self._full_state()
        if not state.is_finite:
            raise NonFiniteWeights("The model has weights that are NaN or infinite, so it is not saved.")

        def write() -> None:
            try:
                save_model(self.model, folder, state.weights)
                if with_optimizer:
                    save_file(state.optimizer, folder / OPTIMIZER_FILE)
            except SafetensorError as error:
                raise OSError(str(error)) from None

        self.world.run_on_first(write)

    @torch.no_grad()
    def load(self, folder: Path, carry: "Carry" = lambda name, tensor: tensor) -> bool:
        """Restore the optimizer's state; False if it is another optimizer's. The weights came with the model."""
        try:
            with safe_open(folder / OPTIMIZER_FILE, "pt") as file:

                def read(name: str) -> Tensor:
                    return carry(name.rpartition("/")[0], file.get_tensor(name))

                return self._load_optimizer({name: partial(read, name) for name in file.keys()})  # noqa: SIM118
        except SafetensorError as error:
            raise InputError(
                f"{folder / OPTIMIZER_FILE} is damaged: {error}. Remove or restore that checkpoint."
            ) from None

    @abstractmethod
    def _full_state(self) -> FullState:
        """Only the first worker's need hold the tensors."""

    @abstractmethod
    def _load_optimizer(self, stored: Mapping[str, Callable[[], Tensor]]) -> bool:
        """`stored` reads each tensor when it is called, so that they are never all in memory."""

    def loss_scaler_state(self) -> dict[str, Any]:
        """Of fp16 training. A checkpoint keeps it as JSON, with the run's progress."""
        return {}

    def load_loss_scaler(self, state: dict[str, Any]) -> None:  # noqa: B027
        pass

    def close(self) -> None:
        """Free the optimizer's memory."""
        self.optimizer.state.clear()
