"""Gradients and updates, on one worker or across several with DDP."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from scarabs.core.job import Train
from scarabs.models.base import TABLE, TabularModel
from scarabs.models.growing import RowOrigins
from scarabs.models.layers import Table
from scarabs.models.tensor_files import StoredTensors, TensorFile
from scarabs.training import hardware
from scarabs.training.engines.averaging import UNAVERAGED, WeightAverage
from scarabs.training.engines.embedding_updates import DenseUpdate, LazyUpdate, Prior, ReplicatedGradients, RowGradients
from scarabs.training.engines.engine import Engine, Shard
from scarabs.training.engines.muon import mark_layer_matrices, mark_matrix
from scarabs.training.engines.optimizers import build_optimizer, new_moments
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
        self.tables = self._table_updates()
        self.parameters = self._trained_parameters()
        self._average = None
        self.parameters |= {name: table.parameter for name, table in self.tables.items()}
        if train.average_weights:  # a table with lazy updates is too large to go through in every step
            with_tables = train.embedding_update != "lazy" and getattr(model, "averages_table", False)
            dense = {name: own for name, own in self.parameters.items() if with_tables or name not in self.tables}
            self._average = WeightAverage(dense, train.average_weights) if dense else None
        if isinstance(model, TabularModel) and train.optimizer == "muon":
            for matrix in model.hidden_matrices():
                mark_matrix(matrix, train.precision)
                matrix.rate_factor = model.muon_rate  # type: ignore[attr-defined]
            for table in self.tables.values():
                table.parameter.is_decayed = not train.embedding_l2  # type: ignore[attr-defined]
        elif train.optimizer == "muon":
            mark_layer_matrices(model, train.precision)
        if self._is_incremental:
            new = model.new_parameters()  # type: ignore[operator]
            for own in {self.parameters[name] for name in self.parameters.keys() - self.tables.keys()}:
                own.rate_factor = new.get(own, model.config.shared_rate)  # type: ignore[attr-defined, union-attr]
        self.optimizer = build_optimizer(list(self.parameters.values()), train)
        self.scaler = torch.amp.GradScaler(world.device.type, enabled=train.precision == "fp16")
        self._rounding = Rounding(model, train.precision)
        self._ddp = self._wrap(model) if world.size > 1 else None
        self._statistics = _statistics_in(model) if world.size > 1 else []

    def _trained_parameters(self) -> dict[str, Tensor]:
        return {name: parameter for name, parameter in self.model.named_parameters() if parameter.requires_grad}

    def _replicated_tables(self) -> dict[str, Table]:
        modules = self.model.named_modules()
        return {
            f"{name}.weight": part for name, part in modules if isinstance(part, Table) and part.weight.requires_grad
        }

    def _table_updates(self) -> dict[str, DenseUpdate]:
        ahead = hardware.host_runs_ahead(self.world.device)
        return {
            name: self._update_of(name, table, ReplicatedGradients(table, self.world, ahead), ahead)
            for name, table in self._replicated_tables().items()
        }

    def _update_of(self, name: str, table: Table, gradients: RowGradients, runs_ahead: bool) -> DenseUpdate:
        prior, weight = None, table.weight.detach()
        if self._is_incremental:
            prior = Prior(weight.clone(), weight.new_ones(len(weight), 1))
            if not self._loads_priors and name == TABLE:
                rows, firmness = self._own_rows(name), self.model.row_firmness
                prior.firmness[:, 0] = torch.tensor(firmness if rows is None else firmness[rows])  # type: ignore[index]
        if self.train.embedding_update == "lazy":
            return LazyUpdate(table, gradients, runs_ahead, prior, new_moments(weight, self.train, is_table=True))
        return DenseUpdate(table, gradients, runs_ahead, prior)

    def _own_rows(self, name: str) -> np.ndarray | None:
        """Of a parameter, unless this worker holds it whole."""
        return None

    def _wrap(self, model: nn.Module) -> DistributedDataParallel:
        tables = self._replicated_tables()
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, list(tables))
        for table in tables.values():  # a seed gives other numbers on another type of CPU
            self.world.copy_from_first(table.weight.detach())
        warnings.filterwarnings("ignore", ".*find_unused_parameters=True was specified.*")
        # Looking for unused parameters also keeps DDP from regrouping its buckets after the first step,
        # which would change the order of sums in a continued run.
        ddp = DistributedDataParallel(model, forward_sync_buffers=False, find_unused_parameters=True)
        ddp.register_comm_hook(ddp.process_group, _add_buckets)
        return ddp

    def begin_step(self) -> None:
        if self._average:
            self._average.put_in_model(False)
        super().begin_step()

    def update_average(self, steps: int) -> None:
        if self._average:
            self._average.update(steps)

    def use_average(self) -> None:
        if self._average:
            self._average.put_in_model(True)

    def backward(self, loss_of: Callable[[nn.Module], Tensor], is_last: bool) -> Tensor:
        """Workers exchange their gradients in the step's last backward pass."""
        self.begin_step()
        products = hardware.fast_products(self.train.precision, self.world.device)
        with self._ddp.no_sync() if self._ddp and not is_last else nullcontext(), products:
            with self.autocast(), self.running_model():
                loss = loss_of(self._ddp or self.model)
            self.scaler.scale(loss).backward()
        for table in self.tables.values():
            table.gradients.collect()
        return loss.detach()

    @torch.no_grad()
    def step(self, learning_rate: float) -> Tensor:
        self._rounding.restore()
        for table in self.tables.values():
            table.before_step(self.optimizer.state[table.parameter])
        self._unscale()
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

    def _unscale(self) -> None:
        self.scaler.unscale_(self.optimizer)

    def _norm(self, gradients: dict[str, Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients.values(), foreach=True)

    def _clip(self) -> Tensor:
        parameters, limit = list(self.parameters.values()), self.train.max_grad_norm
        gradients = {
            name: self.tables[name].each_row_once(parameter.grad) if name in self.tables else parameter.grad
            for name, parameter in self.parameters.items()
            if parameter.grad is not None
        }
        norm = self._norm(gradients)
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
        return tensors | (self._average.stored() if self._average else {})

    @torch.no_grad()
    def load_optimizer(self, stored: StoredTensors, origins: RowOrigins | None = None) -> bool:
        tensors, names = self.optimizer_tensors(), stored.names
        if not self._loads_priors:  # stored ones are those of the earlier model's own run
            tensors = {name: tensor for name, tensor in tensors.items() if _PRIOR not in name}
            names = {name for name in names if _PRIOR not in name}
        if origins:  # the fields that this run adds have no state yet
            tensors = {name: own for name, own in tensors.items() if name in names or "added_fields." not in name}
            # A new run starts from the earlier model itself, and begins an average of its own.
            tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(UNAVERAGED)}
            names = {name for name in names if not name.endswith(UNAVERAGED)}
        if names != tensors.keys():
            return False
        if self._average and not origins:
            self._average.note_loaded()
        for name, tensor in tensors.items():
            parameter = name.rpartition("/")[0]
            rows = self._own_rows(parameter)
            if tensor.ndim and origins and parameter in getattr(self.model, "row_tensors", ()):
                own = slice(None) if rows is None else rows
                stored.read_rows(name, origins.rows[own], into=tensor)
                tensor[torch.tensor(origins.is_new[own])] = 0
            elif tensor.ndim:
                stored.read_rows(name, np.arange(len(tensor)) if rows is None else rows, into=tensor)
            else:
                tensor.copy_(stored.whole(name))
        return True

    @torch.no_grad()
    def shard(self) -> Shard:
        trained = (self.tables[name].weight if name in self.tables else held for name, held in self.parameters.items())
        is_finite = all(torch.stack(weight.aminmax()).isfinite().all() for weight in trained if weight.numel())
        return Shard(TensorFile(self.optimizer_tensors()), is_finite)

    def close(self) -> None:
        super().close()
        self._ddp = None  # with its buckets of gradients
        self._average = None
        self.tables.clear()
        self.parameters.clear()
        self.optimizer.param_groups.clear()

    def loss_scaler_state(self) -> dict[str, Any]:
        return self.scaler.state_dict()

    def load_loss_scaler(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state)
