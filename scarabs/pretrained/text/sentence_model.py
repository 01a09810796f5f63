"""The model of two towers: an encoder without a head, and any layers that sentence-transformers puts after it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from scarabs.core.job import Job
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.named import Named
from scarabs.pretrained.text.towers_encoder import TowersEncoder


class SentenceModel(Transformers):
    encoder: TowersEncoder

    def starts_trained(self, job: Job) -> bool:
        return self.is_trained

    def new_model(self, job: Job, adjust: Callable[[Any, Job], None]) -> Any:
        return self._with_layers(super().new_model(job, adjust), self.start(job))

    def load_model(self, folder: Path) -> Any:
        return self._with_layers(super().load_model(folder), Named(str(folder.resolve())))

    def continue_model(self, job: Job, folder: Path) -> Any:
        return self._with_layers(super().continue_model(job, folder), Named(str(folder.resolve())))

    def _with_layers(self, encoder: Any, source: Named) -> Any:
        from scarabs.pretrained.text.pooling import EncoderWithLayers

        return EncoderWithLayers(encoder, self.encoder.modules, source) if self.encoder.modules.layers else encoder

    def _with_head_rate(self, model: Any, job: Job) -> Any:
        return model

    def configure(self, model: Any, job: Job | None) -> None:
        super().configure(model.encoder if self.encoder.modules.layers else model, job)
