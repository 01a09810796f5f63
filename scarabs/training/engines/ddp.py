"""Gradients and updates, on one worker or across several with DDP."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from scarabs.core.job import Train
from scarabs.models.base import TabularModel
from scarabs.models.layers import Table
from scarabs.training import hardware
from scarabs.training.engines.embedding_updates import DenseUpdate, LazyUpdate, Prior
from scarabs.training.engines.engine import Engine, FullState
from scarabs.training.engines.optimizers import build_optimizer, moment_names
from scarabs.training.engines.rounding import Rounding
from scarabs.training.world import World

_PRIOR = "/prior_"


def _add_buckets(
    group: torch.distributed.ProcessGroup, bucket: torch.distributed.GradBucket
) -> torch.futures.Future[Tensor]:
    """DDP would average. Losses are already divided by the whole batch's count, so their gradients add."""
    work = torch.distributed.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])


def _statistics_in(model: nn.Module) -> list[str]:
    """Such as batch norm's. One with a row for each id is too large to send, and its model keeps it alike."""
    saved = model.state_dict().keys() - set(getattr(model, "row_tensors", ()))
    return [name for name, buffer in model.named_buffers() if name in saved and buffer.is_floating_point()]


class DdpEngine(Engine):
    def __init__(self, model: nn.Module, train: Train, world: World) -> None:
        super().__init__(model.to(world.device), train, world)
        self._is_incremental = isinstance(model, TabularModel) and model.is_incremental
        # A run that starts brings its priors with the model. One that continues finds them with the optimizer's state.
        self._loads_priors = self._is_incremental and getattr(model, "row_firmness", None) is None
        trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        self.tables = {
            f"{name}.weight": self._update_of(module)
            for name, module in model.named_modules()
            if isinstance(module, Table) and f"{name}.weight" in trained
        }
        self.parameters: dict[str, Tensor] = {
            name: self.tables[name].parameter if name in self.tables else parameter
            for name, parameter in trained.items()
        }
        if self._is_incremental:
            for name in self.parameters.keys() - self.tables.keys():
                self.parameters[name].rate_factor = model.config.shared_rate  # type: ignore[attr-defined, union-attr]
        self.optimizer = build_optimizer(list(self.parameters.values()), train)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=train.precision == "fp16")
        self._rounding = Rounding(model, train.precision)
        self._ddp = self._wrap(model) if world.size > 1 else None
        self._statistics = _statistics_in(model) if world.size > 1 else []

    def _update_of(self, table: Table) -> DenseUpdate:
        ahead, prior = hardware.host_runs_ahead(self.world.device), None
        if self._is_incremental:
            prior = Prior(table.weight.detach().clone(), table.weight.new_ones(len(table.weight), 1))
            if not self._loads_priors and table is self.model.get_submodule("embedding.table"):
                prior.firmness[:, 0] = self.model.row_firmness  # type: ignore[assignment]
        if self.train.embedding_update == "lazy":
            return LazyUpdate(table, ahead, prior, moment_names(self.train))
        return DenseUpdate(table, ahead, prior)

    def _wrap(self, model: nn.Module) -> DistributedDataParallel:
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(self.tables))
        for table in self.tables.values():  # a seed gives other numbers on another type of CPU
            self.world.copy_from_first(table.weight.detach())
        warnings.filterwarnings("ignore", ".*find_unused_parameters=True was specified.*")
        # Looking for unused parameters also keeps DDP from regrouping its buckets after the first step,
        # which would change the order of sums in a continued run.
        ddp = DistributedDataParallel(model, forward_sync_buffers=False, find_unused_parameters=True)
        ddp.register_comm_hook(ddp.process_group, _add_buckets)
        return ddp

    def backward(self, loss_of: Callable[[nn.Module], Tensor], is_last: bool) -> Tensor:
        """Workers exchange their gradients in the step's last backward pass."""
        self.begin_step()
        products = hardware.fast_products(self.train.precision, self.world.device)
        with self._ddp.no_sync() if self._ddp and not is_last else nullcontext(), products:
            with self.autocast():
                loss = loss_of(self._ddp or self.model)
            self.scaler.scale(loss).backward()
        for table in self.tables.values():
            table.collect()
        return loss.detach()

    @torch.no_grad()
    def step(self, learning_rate: float) -> Tensor:
        self._rounding.restore()
        for table in self.tables.values():
            table.before_step(self.world, self.optimizer.state[table.parameter])
        self.scaler.unscale_(self.optimizer)
        if self.train.embedding_l2:
            for table in self.tables.values():
                table.penalise(self.train.embedding_l2)
        norm = self._clip()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * group["rate_factor"]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        for table in self.tables.values():
            table.after_step(self.optimizer.state[table.parameter])
        self.optimizer.zero_grad()
        if self._statistics:
            self._sync_statistics()
        return norm

    def _clip(self) -> Tensor:
        parameters, limit = list(self.parameters.values()), self.train.max_grad_norm
        gradients = [
            self.tables[name].each_row_once(parameter.grad) if name in self.tables else parameter.grad
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
        ]
        norm = nn.utils.get_total_norm(gradients, foreach=True)
        # On a GPU, reading the norm would cost more than scaling by one.
        if limit and (hardware.host_runs_ahead(norm.device) or norm > limit):
            nn.utils.clip_grads_with_norm_(parameters, limit, norm, foreach=True)
        return norm

    def _sync_statistics(self) -> None:
        """Only the first worker's are saved, so no later pass may depend on another's."""
        buffers = list(map(self.model.get_buffer, self._statistics))
        joined = torch.cat([buffer.flatten() for buffer in buffers])
        self.world.copy_from_first(joined)
        for buffer, values in zip(buffers, joined.split([buffer.numel() for buffer in buffers]), strict=True):
            buffer.copy_(values.view_as(buffer))

    def optimizer_tensors(self) -> dict[str, Tensor]:
        """The live state by `parameter/name`, which is the same for lazy and dense tables."""
        tensors: dict[str, Tensor] = {}
        for name, parameter in self.parameters.items():
            state = self.optimizer.state[parameter]
            state = self.tables[name].whole_state(state) if name in self.tables else state
            tensors |= {f"{name}/{key}": tensor for key, tensor in state.items()}
        for name, table in self.tables.items():
            if table.prior:
                tensors |= {f"{name}{_PRIOR}{key}": tensor for key, tensor in table.prior._asdict().items()}
        return tensors

    def _load_optimizer(self, stored: Mapping[str, Callable[[], Tensor]]) -> bool:
        tensors = self.optimizer_tensors()
        if not self._loads_priors:  # stored ones are those of the earlier model's own run
            tensors = {name: tensor for name, tensor in tensors.items() if _PRIOR not in name}
            stored = {name: read for name, read in stored.items() if _PRIOR not in name}
        if stored.keys() != tensors.keys():
            return False
        for name, tensor in tensors.items():
            tensor.copy_(stored[name]())
        return True

    @torch.no_grad()
    def _full_state(self) -> FullState:
        trained = (parameter for parameter in self.model.parameters() if parameter.requires_grad)
        is_finite = all(torch.stack(parameter.aminmax()).isfinite().all() for parameter in trained)
        return FullState(None, self.optimizer_tensors(), is_finite)

    def loss_scaler_state(self) -> dict[str, Any]:
        return self.scaler.state_dict()

    def load_loss_scaler(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state)
