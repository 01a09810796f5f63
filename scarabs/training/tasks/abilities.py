"""For a task whose loss in one forward pass depends on what the model makes of the rest of the batch."""

from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from scarabs.training.world import World


@runtime_checkable
class SurveysBatch(Protocol):
    @property
    def needs_survey(self) -> bool:
        """Whether that is so for the model that the task last met."""

    def survey(
        self, model: Any, batches: Sequence[dict[str, Any]], stand_ins: Sequence[bool], terms: int, world: World
    ) -> list[dict[str, Any]]:
        """This worker's passes of a step, with what `loss` needs added. All workers call this together.

        No gradients are taken. `terms` is the number that the loop will divide the summed loss by.
        """
