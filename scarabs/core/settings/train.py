"""The section `train`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names, NonNegative, Path, Positive, Rate, Settings, Whole
from scarabs.core.settings.keys import MAY_CHANGE, Key

Interval = Count | Literal["epoch"]


class Train(Settings):
    epochs: Annotated[Count | None, MAY_CHANGE] = None
    """The run's length, in passes over the training rows. Unset: by the task."""
    max_steps: Annotated[Whole | None, MAY_CHANGE] = None
    """The run's length in steps. It wins over `train.epochs`."""
    batch_size: Count | None = None
    """Examples in a step, over all workers. Unset: by the task."""
    micro_batch_size: Annotated[Count | None, MAY_CHANGE] = None
    """Examples in a forward pass; the rest is accumulated. Unset: a worker's share, or as much of it as 4,096 tokens
    hold for a language model and 8,192 for text."""
    optimizer: Literal["adamw", "adagrad", "sgd", "lion"] = "adamw"
    """The default learning rate follows it, except in a task of your own."""
    learning_rate: NonNegative | None = None
    """The rate after warm-up. Unset: by the task."""
    betas: tuple[Rate, Rate] | None = None
    """For `adamw` and `lion`. Unset: 0.9 and 0.999 for AdamW, or 0.9 and 0.95 for a new model of transformers; 0.9 and
    0.99 for Lion."""
    momentum: Rate = 0.0
    """For `sgd`."""
    weight_decay: NonNegative = 0.0
    """On matrices and tables; decoupled in AdamW and Lion."""
    max_grad_norm: NonNegative | None = None
    """Clips the norm of the whole gradient; 0 turns it off. Unset: 10 for tables and retrieval, else 1."""
    schedule: Literal["constant", "linear", "cosine", "plateau"] | None = None
    """`linear` and `cosine` fall to zero. Unset: `linear` for language models, text and images; else `plateau`, or
    `constant` without validation rows."""
    warmup_steps: Whole | None = None
    """Steps over which the rate rises, under any schedule. No evaluation in them counts towards a cut or a stop. Unset:
    by the task for language models, text and images, else 0."""
    plateau_factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """What `plateau` multiplies the rate by."""
    plateau_patience: Count | None = None
    """`plateau` cuts the rate after each so many evaluations in a row without a gain. Unset: an epoch's evaluations,
    and at most 5."""
    early_stopping: Whole | None = None
    """Stops after so many evaluations in a row without a gain; 0 turns it off. Unset: three times the default patience;
    but off for language models, text and images, and if the job gives its length."""
    min_gain: NonNegative = 0.0
    """A gain must be larger than this, for early stopping and `plateau`. In a tie, the loss decides."""
    metric: str | None = None
    """The metric that chooses the best model, and says what a gain is. Unset: the task's headline."""
    refit: bool | None = None
    """[Trains again on all rows](validation.md#learning-the-held-out-rows), the held-out ones too, for the model that
    is delivered. Unset: on for tables whose latest rows are held out."""
    calibrate: bool | None = None
    """[Fits a binary label's probabilities](validation.md#calibration) to the validation rows. Unset: on where there
    are such a label and such rows."""
    metrics: Annotated[Names, MAY_CHANGE] = Field(default_factory=list)
    """[Your own metrics](extending.md#a-metric-and-a-callback), by name. Not for language models or `retrieval`."""
    callbacks: Annotated[Names, MAY_CHANGE] = Field(default_factory=list)
    """[Your own callbacks](extending.md#a-metric-and-a-callback), by name."""
    loss: Annotated[Literal["pairwise", "in_batch"] | None, Key(used_by="text_matching")] = None
    """[What two towers learn](text.md#matching). Unset: `pairwise`, or `in_batch` for rows without a label."""
    class_weights: Annotated[Literal["balanced"] | dict[str, NonNegative] | None, Key(used_by="classifier")] = None
    """[Each class's weight in the loss](text.md#classification), as in `{spam: 5}`. Not for scores or two towers."""
    label_smoothing: Annotated[Rate | None, Key(used_by="smoothing")] = None
    """The share of a target that is spread over all classes or tokens. Not for scores or two towers. Unset: 0, or 0.1
    for a new `seq2seq` model."""
    label_weights: Annotated[dict[str, NonNegative], Key(used_by="table labels")] = Field(default_factory=dict)
    """[Each label's weight in the loss](labels.md#several-labels); 1 for those left out."""
    embedding_l2: Annotated[NonNegative | None, Key(used_by="features")] = None
    """λ in λ/2 · ‖tables‖², added to the mean loss but not to the logged one. Unset: [by the number of
    rows](training.md#defaults)."""
    embedding_update: Annotated[Literal["auto", "dense", "lazy"], Key(used_by="features")] = "auto"
    """[Whether a step updates every row, or only those in its batch](training.md#large-tables)."""
    id_dropout: Annotated[Rate | None, Key(used_by="features")] = None
    """[Trains the unknown rows](features.md#unknown-values); 0 turns it off. Unset: 0.01."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """[The precision of the forward and backward passes](training.md#precision). `auto` is bf16 where the hardware has
    it, else fp32."""
    log_every: Annotated[Interval, MAY_CHANGE] = 50
    """Steps between logged lines. The last step is always logged, evaluated and saved."""
    eval_every: Annotated[Interval, MAY_CHANGE] = "epoch"
    """Steps between evaluations."""
    save_every: Annotated[Interval, MAY_CHANGE] = "epoch"
    """Steps between [checkpoints](resuming.md#checkpoints). A new best is always saved, and the run also saves by the
    clock."""
    keep_checkpoints: Annotated[Count, MAY_CHANGE] = 2
    """How many of the newest checkpoints are kept, beside the best."""
    report: Annotated[bool, MAY_CHANGE] = True
    """Writes [`report.html`](reports.md#the-report)."""
    mlflow: Annotated[bool | Annotated[str, Field(min_length=1)], Key(may_change=True, location="uri")] = False
    """[A tracking URI](reports.md#tensorboard-and-mlflow), or `true` for MLflow's own settings."""
    beta: Annotated[Positive | None, Key(used_by="dpo")] = None
    """How strongly DPO holds the model to the one that it started from. Unset: 0.1."""
    gradient_checkpointing: Annotated[bool, Key(used_by="large models", may_change=True)] = False
    """Recomputes each layer in the backward pass instead of keeping its activations."""
    engine: Annotated[Literal["auto", "ddp", "deepspeed"], MAY_CHANGE] = "auto"
    """[DeepSpeed](language-models.md#deepspeed) is for language models and tasks of your own. `auto` takes it wherever
    one of the next three keys is set; and for a language model on several GPUs, if it is installed and the precision
    is not `fp16`."""
    zero_stage: Annotated[Annotated[Count, Field(le=3)] | None, Key(used_by="deepspeed", may_change=True)] = None
    """Shards the optimizer's state (1), the gradients too (2), or the weights too (3). Unset: the stage in
    `train.deepspeed`; else 2, or 3 with `train.offload=all`."""
    offload: Annotated[Literal["optimizer", "all"] | None, Key(used_by="deepspeed", may_change=True)] = None
    """Moves the optimizer's state to the host, or under stage 3 the weights too."""
    deepspeed: Annotated[Path | dict[str, Any] | None, Key(used_by="deepspeed", may_change=True, location="path")] = (
        None
    )
    """Your own DeepSpeed JSON, or its file. `auto` values are left out. So are the batch sizes, optimizer, schedule,
    clipping and precision, with a warning: the job decides those."""

    @model_validator(mode="after")
    def _suits_the_optimizer(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise InputError(f"train.momentum belongs to sgd, and train.optimizer is {self.optimizer}. Remove it.")
        if self.betas and self.optimizer not in ("adamw", "lion"):
            raise InputError(f"train.betas belong to adamw and lion, not to {self.optimizer}. Remove them.")
        return self

    def unset_among(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in defaults.items() if getattr(self, key) in (None, "auto")}
