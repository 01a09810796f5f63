"""The section `train`."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from scarabs.core.errors import InputError
from scarabs.core.settings.base import Count, Names, NonNegative, Path, Positive, Rate, Settings, Whole, as_list
from scarabs.core.settings.keys import MAY_CHANGE, Key

Interval = Count | Literal["epoch"]
Probability = Annotated[float, Field(gt=0, lt=1)]
Goal = Annotated[
    dict[Literal["precision", "recall"], Annotated[Positive, Field(le=1)]], Field(min_length=1, max_length=1)
]
Loss = Literal["squared", "quantile", "poisson", "tweedie", "pairwise", "in_batch", "sigmoid", "ipo", "simpo", "orpo"]
NUMBER_LOSSES = ("squared", "quantile", "poisson", "tweedie")


def _with_flags_as_text(weights: Any) -> Any:
    """A class may be true or false."""
    if not isinstance(weights, Mapping):
        return weights
    return {str(name).lower() if isinstance(name, bool) else name: weight for name, weight in weights.items()}


Quantiles = Annotated[
    list[Probability],
    Field(min_length=1, max_length=100),
    BeforeValidator(lambda given: [given] if isinstance(given, float) else as_list(given)),
    AfterValidator(lambda given: sorted(set(given))),
]
Rewards = Annotated[list[Path], BeforeValidator(as_list)]
Weights = Annotated[list[float], BeforeValidator(lambda given: [given] if isinstance(given, int | float) else given)]
ClassWeights = Annotated[dict[str, NonNegative], BeforeValidator(_with_flags_as_text)]


class Train(Settings):
    epochs: Annotated[Count | None, MAY_CHANGE] = None
    """The number of epochs. Unset: the task's default."""
    max_steps: Annotated[Whole | None, MAY_CHANGE] = None
    """The number of optimizer steps. It overrides `train.epochs`."""
    batch_size: Count | None = None
    """The global batch size, over all workers. Unset: the task's default."""
    micro_batch_size: Annotated[Count | None, MAY_CHANGE] = None
    """Examples per forward pass, for gradient accumulation. Unset: a worker's share of the batch, up to 4,096 tokens
    for language models and 8,192 for text."""
    optimizer: Literal["auto", "adamw", "adagrad", "rowwise_adagrad", "sgd", "lion", "muon"] = "auto"
    """The optimizer. `auto` is `adamw`, or [for some models `muon`](training.md#muon-and-averaged-weights). The default
    learning rate depends on it, except in a task of your own. `rowwise_adagrad` is Adagrad with one number of state for
    each embedding, for tables and retrieval."""
    learning_rate: NonNegative | None = None
    """The learning rate after warm-up. Unset: the task's default."""
    betas: tuple[Rate, Rate] | None = None
    """For `adamw`, `lion` and the AdamW in `muon`. Unset: (0.9, 0.999) for AdamW, or (0.9, 0.95) with Muon and on a new
    transformers model; (0.9, 0.99) for Lion."""
    momentum: Rate = 0.0
    """For `sgd`."""
    weight_decay: NonNegative | None = None
    """Applies to weight matrices and embeddings. It is decoupled in AdamW, Lion and Muon. Muon spares embeddings
    that have an L2 penalty. Unset: 0, except [for `tabm`](tables.md#defaults) and [the default click
    model](training.md#the-default-click-model)."""
    average_weights: Annotated[Rate | None, Key(used_by="features")] = None
    """Validates and saves a running average of the weights, over about this share of the steps so far. The embeddings
    of `tabm`, and any with lazy updates, are not averaged. 0 turns it off. Unset: 0, except [for
    `tabm`](tables.md#defaults) and [the default click model](training.md#the-default-click-model)."""
    max_grad_norm: NonNegative | None = None
    """Clips the gradient's norm. 0 turns it off. Unset: 10 for tables and retrieval, or else 1."""
    schedule: Literal["constant", "linear", "cosine", "wsd", "plateau"] | None = None
    """The learning rate schedule. `linear` and `cosine` decay to zero. `wsd` (warm-up, stable, decay) holds the rate
    for half of the run, and then decays linearly. Unset: `wsd` for a new language model under Muon; `linear` for other
    language models, text, images, `tabm`, next-item models and the default click model; otherwise `plateau`, or
    `constant` without a validation set."""
    warmup_steps: Whole | None = None
    """Steps of learning rate warm-up. Evaluations during them do not count towards any patience. Unset: the task's
    default, which is 0 for tables."""
    plateau_factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """What `plateau` multiplies the learning rate by."""
    plateau_patience: Count | None = None
    """`plateau` lowers the learning rate after this many evaluations without improvement. Unset: the evaluations in one
    epoch, and at most 5."""
    early_stopping: Whole | None = None
    """Stops after this many evaluations without improvement. 0 turns it off. Unset: 3, or more [for
    `tabm`](tables.md#defaults) or [with frequent evaluations](training.md#defaults). It is off for language models,
    text, images and next-item models, or if the job sets its length."""
    min_gain: NonNegative = 0.0
    """An improvement must exceed this to count for early stopping and `plateau`. The loss breaks ties."""
    metric: str | None = None
    """The validation metric that chooses the best model. Unset: the task's first metric, but `log_loss` where `tabm`
    predicts a class."""
    refit: bool | None = None
    """[Trains the delivered model on all rows](validation.md#refitting), including the held-out ones. Unset: on for
    tables that are split by time, and [for `tabm`](tables.md#defaults) on small ones."""
    calibrate: bool | None = None
    """[Calibrates a binary label's probabilities](validation.md#calibration) on the validation set. Unset: on."""
    metrics: Annotated[Names, MAY_CHANGE] = Field(default_factory=list)
    """[Your own metrics](extending.md#a-metric-and-a-callback), by name. In a task on chats they score [generated
    answers](post-training.md#scoring-generated-answers), as do `exact_match` and `number_match`. Not for `pretrain`,
    `reward` or `retrieval`."""
    callbacks: Annotated[Names, MAY_CHANGE] = Field(default_factory=list)
    """[Your own callbacks](extending.md#a-metric-and-a-callback), by name."""
    loss: Annotated[Loss | None, Key(used_by="losses")] = None
    """The first four are [for a table's numeric labels](labels.md#losses-for-numbers), the next two [for two
    towers](text.md#matching), and the rest [for `dpo`](post-training.md#pairs-of-answers). Unset: `squared`;
    `pairwise`, or `in_batch` for rows without a label; `sigmoid`."""
    quantiles: Annotated[Quantiles, Key(used_by="table labels")] = Field([0.5])
    """Those that `train.loss=quantile` predicts."""
    tweedie_power: Annotated[Annotated[float, Field(gt=1, le=2)], Key(used_by="table labels")] = 1.5
    """For `train.loss=tweedie`: the variance grows as the mean to this power. 2 is the gamma distribution."""
    class_weights: Annotated[Literal["balanced"] | ClassWeights | None, Key(used_by="classifier")] = None
    """Each class's weight in the loss, as in `{spam: 5}`, for [tables](labels.md#class-weights), for [texts and
    images](text.md#classification) and for [`kto`](post-training.md#good-and-bad-answers). Not for numbers or two
    towers."""
    threshold: Annotated[
        Probability | Literal["f1", "accuracy", "balanced_accuracy"] | Goal | None, Key(used_by="table labels")
    ] = None
    """[The least probability at which the positive class is predicted](labels.md#the-decision-threshold), or what to
    choose it by on the validation set, as in `f1` or `{precision: 0.9}`. Unset: 0.5, or what class weights imply."""
    label_smoothing: Annotated[Rate | None, Key(used_by="smoothing")] = None
    """Label smoothing. Not for regression or two towers. Unset: 0, or 0.1 for a new `seq2seq` model."""
    label_weights: Annotated[dict[str, NonNegative], Key(used_by="table labels")] = Field(default_factory=dict)
    """[Each label's weight in the loss](labels.md#several-labels); 1 for those left out."""
    embedding_l2: Annotated[NonNegative | None, Key(used_by="features")] = None
    """The L2 penalty on embeddings: λ in λ/2 · ‖E‖². The logged loss leaves it out. Unset: [depends on the number of
    rows](training.md#defaults)."""
    embedding_update: Annotated[Literal["auto", "dense", "lazy"], Key(used_by="features")] = "auto"
    """[Whether a step updates every embedding, or only those in its batch](training.md#large-embedding-tables)."""
    embedding_sharding: Annotated[Literal["auto", "replicated", "rows"], Key(used_by="features", may_change=True)] = (
        "auto"
    )
    """[Whether each worker holds the whole embedding table, or a share of its
    rows](training.md#large-embedding-tables)."""
    id_dropout: Annotated[Rate | None, Key(used_by="features")] = None
    """The base probability of [replacing an id with *unknown*](features.md#unknown-values). 0 turns all replacement
    off. Unset: 0.01."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """[The precision of the forward and backward passes](training.md#precision). `auto` is bf16 where the hardware has
    it, except for `tabm`, and else fp32."""
    log_every: Annotated[Interval | None, MAY_CHANGE] = None
    """Steps between logged lines. The last step is always logged, evaluated and saved. Unset: 50, or 1 for `grpo`."""
    eval_every: Annotated[Interval | None, MAY_CHANGE] = None
    """Steps between evaluations. Unset: `epoch`, and less often for a next-item model with many validation rows."""
    save_every: Annotated[Interval, MAY_CHANGE] = "epoch"
    """Steps between [checkpoints](resuming.md#checkpoints). A run also saves at each new best score, and about once a
    minute."""
    keep_checkpoints: Annotated[Count, MAY_CHANGE] = 2
    """How many of the newest checkpoints are kept, beside the best."""
    report: Annotated[bool, MAY_CHANGE] = True
    """Writes [`report.html`](reports.md#the-report)."""
    mlflow: Annotated[bool | Annotated[str, Field(min_length=1)], Key(may_change=True, location="uri")] = False
    """[A tracking URI](reports.md#tensorboard-and-mlflow), or `true` for MLflow's own settings."""
    beta: Annotated[NonNegative | None, Key(used_by="beta")] = None
    """The β of [the loss](post-training.md). Where that has a reference, a higher value keeps the model closer to it.
    Unset: 0.1; 2 for `simpo`; 0 for `grpo`, which then has no KL term."""
    simpo_gamma: Annotated[NonNegative, Key(used_by="dpo")] = 0.5
    """The margin by which `train.loss=simpo` wants the chosen answer to lead."""
    rewards: Annotated[Rewards, Key(used_by="answers", location="path or name")] = Field(default_factory=list)
    """[The rewards](post-training.md#rewards) that `grpo` learns from, and that score generated answers in validation:
    `exact_match`, `number_match`, `pattern_match`, the names of your own, or reward models' folders or Hub ids."""
    reward_weights: Annotated[Weights, Key(used_by="answers")] = Field(default_factory=list)
    """Each reward's weight in their sum, in the same order. Unset: 1 each."""
    pattern: Annotated[Annotated[str, Field(min_length=1)] | None, Key(used_by="answers")] = None
    """The regular expression that the reward `pattern_match` looks for in an answer."""
    max_new_tokens: Annotated[Count | None, Key(used_by="answers")] = None
    """The maximum length of an answer that is generated in training or validation. Unset: 256."""
    generations: Annotated[Annotated[Count, Field(ge=2, le=1024)], Key(used_by="grpo")] = 8
    """How many answers are sampled for each prompt. `train.batch_size` counts the prompts."""
    iterations: Annotated[Count, Key(used_by="grpo")] = 1
    """Updates on each step's sampled answers. From the second on, the probability ratio is clipped to 0.8 and 1.2."""
    temperature: Annotated[Positive, Key(used_by="temperature")] = 1.0
    """Divides the logits: those that `grpo` samples from, or both models' under `model.teacher`."""
    teacher_weight: Annotated[Annotated[Positive, Field(le=1)], Key(used_by="teacher")] = 1.0
    """The share of the loss that follows `model.teacher`. The rest is the usual loss on the text's own tokens."""
    gradient_checkpointing: Annotated[bool, Key(used_by="large models", may_change=True)] = False
    """Recomputes each layer in the backward pass instead of keeping its activations."""
    engine: Annotated[Literal["auto", "ddp", "deepspeed"], MAY_CHANGE] = "auto"
    """[DeepSpeed](language-models.md#deepspeed) is for language models and your own tasks. `auto` uses it if one of the
    next three keys is set, or for a language model on several GPUs if it is installed, except with `fp16` or
    `muon`."""
    zero_stage: Annotated[Annotated[Count, Field(le=3)] | None, Key(used_by="deepspeed", may_change=True)] = None
    """Shards the optimizer's state (1), the gradients too (2), or the weights too (3). Unset: the stage in
    `train.deepspeed`; else 2, or 3 with `train.offload=all`."""
    offload: Annotated[Literal["optimizer", "all"] | None, Key(used_by="deepspeed", may_change=True)] = None
    """Moves the optimizer's state to CPU memory. `all` moves the weights too, and needs stage 3."""
    deepspeed: Annotated[Path | dict[str, Any] | None, Key(used_by="deepspeed", may_change=True, location="path")] = (
        None
    )
    """Your own DeepSpeed config, or its file. Its `auto` values, batch sizes, optimizer, schedule, clipping and
    precision are ignored, because the job sets those."""

    @model_validator(mode="after")
    def _suits_the_optimizer(self) -> Self:
        if self.momentum and self.optimizer != "sgd":
            raise InputError(f"train.momentum belongs to sgd, and train.optimizer is {self.optimizer}. Remove it.")
        if self.betas and self.optimizer not in ("auto", "adamw", "lion", "muon"):
            raise InputError(f"train.betas belong to adamw, lion and muon, not to {self.optimizer}. Remove them.")
        return self

    def unset_among(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in defaults.items() if getattr(self, key) in (None, "auto")}
