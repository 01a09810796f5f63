"""The end of a run: its best checkpoint is checked, merged, proved, and made the run's model."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from scarabs.core import checksums
from scarabs.core.errors import RecoverableError
from scarabs.core.storage import Place
from scarabs.models.tensor_files import merge_weights
from scarabs.training.checkpoints import Checkpoints
from scarabs.training.model_folder import complete_merged, has_shards, is_optimizer_file, scratch_model
from scarabs.training.plan import Outcome, Plan
from scarabs.training.proof import prove
from scarabs.training.shared_checksums import SharedChecksums
from scarabs.training.world import World


def deliver(plan: Plan, world: World, outcome: Outcome) -> None:
    """All workers call this together."""
    patient, step = world.for_saving(), outcome.report["best_step"]
    best = plan.folder.best(step)
    is_in_shards = patient.run_on_first(lambda: has_shards(best))
    # Whole weights in an object store are checked once the proof has downloaded them.
    if damaged := damage_in_model(best, world, with_weights=is_in_shards or best.is_local):
        raise RecoverableError(str(checksums.refusal(damaged)))
    with ExitStack() as stack:
        merged = stack.enter_context(_merged(best, plan.folder.place, patient)) if is_in_shards else None
        prove(plan, world, outcome, best, merged)
        patient.run_on_first(lambda: Checkpoints(plan).export(step, not plan.awaits_refit, merged))


def damage_in_model(folder: Place, world: World, with_weights: bool = True) -> Place | None:
    """As `checksums.damaged_file`, by all workers together."""
    shared = SharedChecksums(world)
    if with_weights:
        shared.read(folder, lambda name: not is_optimizer_file(name))
    return shared.world.run_on_first(lambda: checksums.damaged_file(folder, with_weights, shared.of))


@contextmanager
def _merged(checkpoint: Place, near: Place, world: World) -> Iterator[Place]:
    """The workers share the new files. For a run in an object store, these lie on the first one's disk."""
    with ExitStack() as stack:
        whole = world.run_on_first(lambda: stack.enter_context(scratch_model(near)))
        writers = world.size if near.is_local else 1
        own = world.run_on_each(
            lambda: merge_weights(checkpoint, whole, world.rank, writers) if world.rank < writers else {}
        )
        written = world.merge(own)
        world.run_on_first(lambda: complete_merged(checkpoint, whole, written))
        yield whole
