"""Gradients and updates under DeepSpeed's ZeRO. Its state is saved by parameter, so any engine continues it."""

import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

from scarabs.core.errors import InputError, optional
from scarabs.core.job import Train
from scarabs.models.growing import RowOrigins
from scarabs.models.tensor_files import StoredTensors, TensorFile
from scarabs.training import hardware
from scarabs.training.engines.deepspeed_settings import deepspeed_settings
from scarabs.training.engines.engine import Engine, Shard
from scarabs.training.engines.optimizers import allocate_state, empty_optimizer, moment_names
from scarabs.training.engines.rounding import Rounding, is_from_transformers
from scarabs.training.engines.shapes import whole_size
from scarabs.training.world import World


@contextmanager
def _process_group(world: World) -> Iterator[None]:
    """DeepSpeed needs a process group even for one worker, and keeps its groups between runs."""
    os.environ["DS_ACCELERATOR"] = world.device.type
    if world.device.type == "cuda":  # DeepSpeed takes it for the number of the worker's GPU
        index = world.device.index
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device() if index is None else index)
    os.environ.setdefault("LOCAL_RANK", "0")
    if is_alone := not dist.is_initialized():
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        dist.init_process_group(
            "nccl" if world.device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
        )
    deepspeed = optional("deepspeed")
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    # It would take most of a minute to compile, and serves inference alone.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    try:
        deepspeed.init_distributed(dist.get_backend(), dist_init_required=False)
        yield
    finally:
        deepspeed.comm.comm.cdb = deepspeed.utils.groups._WORLD_GROUP = None
        if is_alone:
            dist.destroy_process_group()


class DeepSpeedEngine(Engine):
    in_lockstep = True
    may_shard = True
    can_score_in_fp32 = False  # it sends weights between the workers in half precision

    @staticmethod
    @contextmanager
    def environment(world: World) -> Iterator[None]:
        """The variables are put back afterwards, since a rank in them makes other libraries wait for workers."""
        with patch.dict(os.environ), _process_group(world):
            yield

    @staticmethod
    @contextmanager
    def sharded_loading(train: Train, world: World) -> Iterator[None]:
        # transformers shards what it loads for as long as this object lives, and only at stage 3.
        config = HfDeepSpeedConfig(deepspeed_settings(train, world.size))
        try:
            yield
        finally:
            del config
            unset_hf_deepspeed_config()

    @staticmethod
    def splits_layers(train: Train) -> bool:
        return deepspeed_settings(train, workers=1)["zero_optimization"]["stage"] == 3

    def __init__(self, model: nn.Module, train: Train, world: World) -> None:
        super().__init__(model, train, world)
        self._deepspeed, settings = optional("deepspeed"), deepspeed_settings(train, world.size)
        self._is_sharded = self.splits_layers(train)
        self.parameters = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
        device = torch.device("cpu") if train.offload else world.device
        self.optimizer = empty_optimizer(list(self.parameters.values()), train, device)
        try:
            self._engine, self._zero, *_ = self._deepspeed.initialize(
                model=model, optimizer=self.optimizer, config=settings
            )
        except (ValueError, AssertionError) as error:
            raise InputError(
                f"DeepSpeed refuses its settings: {' '.join(str(error).split())}. Check train.deepspeed."
            ) from None
        self._shards = (
            self._zero.fp32_partitioned_groups_flat if self._is_sharded else self._zero.single_partition_of_fp32_groups
        )
        # DeepSpeed would allocate the optimizer's state in the first step, which is too late to load it.
        allocate_state(self.optimizer, self._shards, train)
        if not self._is_sharded:
            self._zero._lazy_init_hp_params_optimizer_state()
        self._rounding = Rounding(model, train.precision, world.rank)

    def _release_gathered(self) -> None:
        """ZeRO-3 keeps some weights gathered between forward passes, in the precision that they were sent in."""
        if self._is_sharded:
            self._zero.empty_partition_cache()

    def _round(self, rounding: Rounding) -> None:
        if rounding.weights and not rounding.is_applied:
            self._release_gathered()
            rounding.apply()

    def begin_step(self) -> None:
        if self._is_sharded:
            super().begin_step()
        elif not self._rounding.is_applied:
            # Stages 1 and 2 overwrite the model's weights with the optimizer's own after each step.
            self._rounding.apply(is_reversible=False)

    def backward(self, loss_of: Callable[[nn.Module], Tensor], is_last: bool) -> Tensor:
        self.begin_step()
        with hardware.fast_products(self.train.precision, self.world.device):
            loss = loss_of(self._engine)
            self._engine.backward(loss * self.world.size, scale_wrt_gas=False)  # it averages over the workers
        return loss.detach()

    def step(self, learning_rate: float) -> Tensor:
        self._rounding.restore()
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate
        self._engine.step()
        return torch.as_tensor(self._engine.get_global_grad_norm() or 0.0)

    @torch.no_grad()
    def load_optimizer(self, stored: StoredTensors, origins: RowOrigins | None = None) -> bool:
        moments, counts_steps = moment_names(self.train), "step" in self.optimizer.state[self._shards[0]]
        keys = [*moments, "step"] if counts_steps else moments
        if stored.names != {f"{name}/{key}" for name in self.parameters for key in keys}:
            return False
        for name, parameter in self.parameters.items():
            size = whole_size(parameter)
            if any(math.prod(stored.shape(f"{name}/{key}")) != size for key in moments):
                return False
        for name, parameter in self.parameters.items():
            for key in moments:
                self._load_own_part(parameter, key, partial(stored.flat, f"{name}/{key}"))
        if counts_steps:
            step = stored.whole(f"{next(iter(self.parameters))}/step")  # the same for every parameter
            for shard in self._shards:
                self.optimizer.state[shard]["step"].copy_(step)
        return True

    def _load_own_part(self, parameter: Any, key: str, read: Callable[[int, int], Tensor]) -> None:
        """A worker holds one range of a flattened moment, and reads no more."""
        if self._is_sharded:
            size = parameter.ds_tensor.ds_numel
            start = size * dist.get_rank(parameter.ds_process_group)
            own = read(start, start + size)
            padded = nn.functional.pad(own, (0, size - len(own)))  # the last ranges may reach past the end
            self._deepspeed.utils.safe_set_local_optimizer_state(parameter, padded, key)
        elif fragment := parameter._hp_mapping:
            address = fragment.lp_fragment_address
            fragment.get_hp_fragment(key).copy_(read(address.start, address.start + address.numel))

    def _savers(self) -> dict[int, int]:
        """The worker that saves each parameter, by its `id`. Each gets about as many bytes.

        A block such as a layer's attention stays together, since transformers may store its weights as one tensor.
        """
        blocks = defaultdict[str, list[nn.Parameter]](list)
        for name, parameter in self.model.named_parameters():
            blocks[name.rsplit(".", 2)[0]].append(parameter)
        savers, loads = dict[int, int](), [0] * self.world.size
        for parameters in blocks.values():
            saver = loads.index(min(loads))
            loads[saver] += sum(whole_size(parameter) for parameter in parameters)
            savers |= dict.fromkeys(map(id, parameters), saver)
        return savers

    @torch.no_grad()
    def shard(self) -> Shard:
        """One tensor at a time is gathered, and one worker keeps it in its host's memory."""
        self._release_gathered()
        rank, savers = self.world.rank, self._savers()
        is_adapter = hasattr(self.model, "peft_config")
        # Only transformers' own loader reads weights from several files.
        spreads_weights = self.world.size > 1 and is_from_transformers(self.model)
        kept, is_finite = dict[int, Tensor](), True
        for parameter in self.model.parameters():
            if parameter.requires_grad or not is_adapter:
                weight = self._full_weight(parameter)
                is_finite = is_finite and bool(weight.isfinite().all())
                if rank == (savers[id(parameter)] if spreads_weights else 0):
                    kept[id(parameter)] = weight.to("cpu", parameter.dtype, copy=True)
        weights = {}
        for name, held in self.model.state_dict(keep_vars=True).items():
            if id(held) in kept:
                weights[name] = kept[id(held)]
            elif self.world.is_first and id(held) not in savers:  # a buffer
                weights[name] = held.detach().to("cpu", copy=True)
            elif self.world.is_first and is_adapter:  # frozen, and so never written
                weights[name] = held.detach()
        optimizer = TensorFile(self._optimizer_tensors(savers))
        return Shard(optimizer, is_finite, weights, None, spreads_weights, self.world.size > 1, is_a_copy=True)

    def _optimizer_tensors(self, savers: Mapping[int, int]) -> dict[str, Tensor]:
        tensors, step = {}, self.optimizer.state[self._shards[0]].get("step")
        for name, parameter in self.parameters.items():
            is_own = savers[id(parameter)] == self.world.rank
            for key in moment_names(self.train):
                moment = self._deepspeed.utils.safe_get_full_optimizer_state(parameter, key)
                if is_own:
                    tensors[f"{name}/{key}"] = moment.to("cpu", copy=True)
            if is_own and step is not None:
                tensors[f"{name}/step"] = step.to("cpu", copy=True)
        return tensors

    def _full_weight(self, parameter: nn.Parameter) -> Tensor:
        """A trained weight as the optimizer has it, since the copy that forward passes read may be rounded."""
        if parameter.requires_grad:
            return self._deepspeed.utils.safe_get_full_fp32_param(parameter)
        with self._deepspeed.zero.GatheredParameters(parameter) if self._is_sharded else nullcontext():
            return parameter.clone()

    def close(self) -> None:
        """DeepSpeed's optimizer keeps its flat buffers when it is destroyed, and hooks keep it alive."""
        self._engine.destroy()
        super().close()
        self._engine.optimizer, self._shards = None, []
        self.optimizer.param_groups.clear()
        vars(self._zero).clear()
