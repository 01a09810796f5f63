"""The section `train`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from scarabs.errors import InputError
from scarabs.settings.base import Count, Names, NonNegative, Path, Positive, Rate, Settings, Whole

Interval = Count | Literal["epoch"]


class Train(Settings):
    epochs: Count | None = None
    max_steps: Whole | None = None
    batch_size: Count | None = None
    micro_batch_size: Count | None = None
    optimizer: Literal["adamw", "adagrad", "sgd", "lion"] = "adamw"
    learning_rate: NonNegative | None = None
    betas: tuple[Rate, Rate] | None = None
    momentum: Rate = 0.0
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative | None = None
    schedule: Literal["constant", "linear", "cosine", "plateau"] | None = None
    warmup_steps: Whole | None = None
    plateau_factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    plateau_patience: Count | None = None
    early_stopping: Whole | None = None
    min_gain: NonNegative = 0.0
    metric: str | None = None
    metrics: Names = Field(default_factory=list)
    callbacks: Names = Field(default_factory=list)
    loss: Literal["pairwise", "in_batch"] | None = None
    class_weights: Literal["balanced"] | dict[str, NonNegative] | None = None
    label_smoothing: Rate | None = None
    label_weights: dict[str, NonNegative] = Field(default_factory=dict)
    embedding_l2: NonNegative | None = None
    embedding_update: Literal["auto", "dense", "lazy"] = "auto"
    id_dropout: Rate | None = None
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    log_every: Interval = 50
    eval_every: Interval = "epoch"
    save_every: Interval = "epoch"
    keep_checkpoints: Count = 2
    report: bool = True
    mlflow: bool | Annotated[str, Field(min_length=1)] = False
    beta: Positive | None = None
    gradient_checkpointing: bool = False
    engine: Literal["auto", "ddp", "deepspeed"] = "auto"
    zero_stage: Annotated[Count, Field(le=3)] | None = None
    offload: Literal["optimizer", "all"] | None = None
    deepspeed: Path | dict[str, Any] | None = None

    @model_validator(mode="after")
    def _suits_the_optimizer(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise InputError(f"train.momentum belongs to sgd, and train.optimizer is {self.optimizer}. Remove it.")
        if self.betas and self.optimizer not in ("adamw", "lion"):
            raise InputError(f"train.betas belong to adamw and lion, not to {self.optimizer}. Remove them.")
        return self
