"""Which engine trains a job."""

from importlib.util import find_spec

from scarabs.core.job import Job
from scarabs.training.engines.ddp import DdpEngine
from scarabs.training.engines.deepspeed_settings import uses_deepspeed
from scarabs.training.engines.engine import Engine
from scarabs.training.engines.sharded_table import ShardedTableEngine
from scarabs.training.world import World


def choose_engine(job: Job, world: World) -> type[Engine]:
    on_several_gpus = world.device.type == "cuda" and world.size > 1
    needs_ddp = job.train.precision == "fp16" or job.train.optimizer == "muon"
    suits_deepspeed = job.is_language and on_several_gpus and not needs_ddp
    if uses_deepspeed(job.train) or (job.train.engine == "auto" and suits_deepspeed and find_spec("deepspeed")):
        from scarabs.training.engines.deepspeed import DeepSpeedEngine

        return DeepSpeedEngine
    if job.train.embedding_sharding == "rows" and world.size > 1:
        return ShardedTableEngine
    return DdpEngine
