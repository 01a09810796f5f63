"""A causal language model of transformers, trained or new."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.pretrained.causal.encoder import CausalEncoder
from scarabs.pretrained.causal.other_models import check_frozen, other_models
from scarabs.pretrained.heads import CAUSAL, Head
from scarabs.pretrained.model_source import Transformers, prepare_for_training
from scarabs.pretrained.named import Named
from scarabs.training.engines.deepspeed_settings import uses_deepspeed
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.model_source import Reasons

if TYPE_CHECKING:
    from scarabs.pretrained.frozen import Frozen

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Its norm and its rotary base are those that llama2.c has built in.
SMALL_LLAMA = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 6,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
}
# Found for `SMALL_LLAMA`. Muon's step has a norm that grows with the width, so wider models get a lower rate.
MUON_RATE = 4e-3


@dataclass
class CausalModel(Transformers):
    head: Head = CAUSAL
    default_model: str = CHAT_MODEL  # or "llama", for a new `SMALL_LLAMA`
    new_rate: float = 2e-3
    adapter_factor: float = 10
    # Whether the loss compares probabilities, of two answers or under two models. Dropout would blur that.
    compares: bool = False
    has_reference: Callable[[Job], bool] = lambda job: False  # whether one of the models is the job's first

    key_groups = Transformers.key_groups | {"causal", "deepspeed"}
    stored = ()
    encoder: CausalEncoder = field(init=False, repr=False)

    def model_of(self, job: Job) -> tuple[str, dict[str, Any]]:
        if job.model.name or self.default_model != "llama":
            return super().model_of(job)
        longest = max(job.data.max_length or 0, SMALL_LLAMA["max_position_embeddings"])
        return "llama", SMALL_LLAMA | {"max_position_embeddings": longest} | job.model.config

    def check_input(self, job: Job, origin: Origin | None) -> None:
        super().check_input(job, origin)
        if self.compares and not (named := self.named(job)).has_weights:
            raise InputError(
                f"{job.task} tunes a trained model, and {named.name} has no weights. Train it with sft first."
            )
        for others in other_models(job).values():
            for other in others:
                check_frozen(other)

    def start_identity(self, job: Job) -> dict[str, str]:
        """A run continues only with the teacher and the reward models that it began with."""
        others = other_models(job).items()
        versions = {key: " ".join(one.hub_commit() or one.identity() for one in named) for key, named in others}
        return super().start_identity(job) | versions

    def cache_settings(self, job: Job) -> Any:
        """A new model takes its teacher's tokenizer."""
        own = super().cache_settings(job)
        return [own, Named(job.model.teacher).stamp(job)] if job.model.teacher else own

    def ineffective_keys(self, job: Job, origin: Origin | None, filled: Job | None) -> Reasons:
        yield from super().ineffective_keys(job, origin, filled)
        for key, rate in job.model.config.items():
            if self.compares and rate and key.endswith(("dropout", "pdrop", "layerdrop")):
                yield f"model.config.{key}", f"{job.task} turns the model's dropout off"

    def default_optimizer(self, job: Job, examples: int, origin: Origin | None) -> str:
        """Muon learns more from each token, but a model that may need DeepSpeed cannot have it."""
        is_small_llama = self.default_model == "llama" and not job.model.name and not self.is_large
        return "muon" if is_small_llama and not uses_deepspeed(job.train) else "adamw"

    def fill_defaults(self, job: Job, examples: int, origin: Origin | None, defaults: Mapping[str, Any]) -> Job:
        if job.train.optimizer == "muon" and not self.is_trained:
            width = getattr(self.start_config(job).get_text_config(), "hidden_size", 1024)
            rate = MUON_RATE * min(SMALL_LLAMA["hidden_size"] / width, 1) ** 0.5
            job = job.updated(train=job.train.unset_among({"learning_rate": float(f"{rate:.2g}"), "schedule": "wsd"}))
        return super().fill_defaults(job, examples, origin, defaults)

    def _pace(self, job: Job, examples: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {"warmup_steps": 0 if self.is_trained and not job.model.lora else 20}

    def needs_start(self, job: Job) -> bool:
        return self.has_reference(job) or super().needs_start(job)

    def tokens_to_train(self) -> list[int]:
        return sorted({*self.encoder.new_tokens(), *self.encoder.untrained_markers})

    def base_storage(self, job: Job) -> "Frozen | None":
        """Rounded as autocast would round it, since validation too is in training's precision."""
        frozen = super().base_storage(job)
        return frozen and frozen.for_passes_in(job.train.precision, frozen.quantize)

    def loads_in_shards(self, job: Job, continues: bool) -> bool:
        """A new model is drawn whole, to start alike on any engine. peft needs whole weights to fold or add rows."""
        from scarabs.pretrained.tying import says_tied

        if continues and not job.model.lora:
            return True
        if job.model.lora and job.model.lora.targets and says_tied(self.start_config(job)):
            return False  # it may have to be untied
        named = self.start(job)
        return named.has_weights and not named.adapted() and not (job.model.lora and self.tokens_to_train())

    def configure(self, model: Any, job: Job | None) -> None:
        if job:
            prepare_for_training(model, job)
        if self.compares:
            turn_dropout_off(model)


def turn_dropout_off(model: Any) -> None:
    import torch

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Dropout) and "lora_dropout" not in name:
            module.p = 0.0
        for key, rate in vars(module).items():
            if isinstance(rate, float) and key.endswith(("dropout", "layerdrop")):
                setattr(module, key, 0.0)
