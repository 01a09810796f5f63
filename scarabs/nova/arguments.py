"""The keys of a 0.1.2 job: its own, and those of transformers 4's `TrainingArguments`."""

import json
import os
from dataclasses import asdict, dataclass, field, make_dataclass
from typing import Any, Literal, get_type_hints

from pydantic import TypeAdapter, ValidationError

from scarabs.core.errors import InputError, quoted
from scarabs.core.settings.base import Count, NonNegative, Positive, Rate, Whole
from scarabs.core.storage import Place

Strategy = Literal["no", "steps", "epoch"]

# These tune machinery that the engine does not have. None changes what is learnt.
_WITHOUT_EFFECT: dict[str, Any] = {
    **dict.fromkeys(
        """overwrite_output_dir do_predict prediction_loss_only save_on_each_node use_mps_device jit_mode_eval use_ipex
        tpu_metrics_debug restore_callback_states_from_checkpoint dataloader_persistent_workers hub_always_push
        use_legacy_prediction_loop include_inputs_for_metrics full_determinism
        include_tokens_per_second include_num_input_tokens_seen batch_eval_metrics use_liger_kernel
        eval_use_gather_object average_tokens_across_devices""".split(),  # noqa: SIM905
        False,
    ),
    **dict.fromkeys(
        """log_on_each_node logging_nan_inf_filter remove_unused_columns dataloader_pin_memory skip_memory_metrics
        eval_do_concat_batches""".split(),  # noqa: SIM905
        True,
    ),
    **dict.fromkeys(
        """dataloader_prefetch_factor eval_accumulation_steps
        torch_empty_cache_steps log_level log_level_replica fp16_opt_level half_precision_backend fp16_backend tf32
        local_rank ddp_backend ddp_timeout ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers debug
        past_index run_name disable_tqdm length_column_name accelerator_config dispatch_batches split_batches
        fsdp_min_num_params fsdp_config fsdp_transformer_layer_cls_to_wrap hub_model_id hub_strategy hub_token
        hub_private_repo hub_revision push_to_hub_model_id push_to_hub_organization push_to_hub_token ray_scope
        gradient_checkpointing_kwargs include_for_metrics mp_parameters torch_compile_backend torch_compile_mode
        liger_kernel_config""".split()  # noqa: SIM905
    ),
}
# These would change the training or its output, and are not followed. Setting one gives a warning.
_NOT_FOLLOWED: dict[str, Any] = {
    **dict.fromkeys(
        """save_only_model logging_first_step bf16_full_eval fp16_full_eval dataloader_drop_last ignore_data_skip
        group_by_length push_to_hub auto_find_batch_size torch_compile eval_on_start""".split(),  # noqa: SIM905
        False,
    ),
    **dict.fromkeys(
        """logging_dir eval_delay tpu_num_cores fsdp deepspeed label_smoothing_factor optim_args torchdynamo
        neftune_noise_alpha optim_target_modules""".split()  # noqa: SIM905
    ),
}
_Accepted: Any = make_dataclass(
    "_Accepted",
    [
        (name, str | None if default is None else bool, field(default=default))
        for name, default in (_WITHOUT_EFFECT | _NOT_FOLLOWED).items()
    ],
    kw_only=True,
)


@dataclass(kw_only=True, repr=False)
class TaskArguments(_Accepted):
    """For `HfArgumentParser`. It stands alone, since transformers 5 has dropped many of these keys."""

    task_name_or_path: str = "encode"
    output_dir: str = "model"
    data_format: Literal["text", "csv", "json", "jsonl", "parquet"] | None = None
    train_file: str | None = None
    valid_file: str | None = None
    test_file: str | None = None
    label_names: list[str] | None = None
    preprocessing_num_workers: Whole | None = 2  # without effect, like the next: the engine chooses its threads
    dataloader_num_workers: Whole = 0
    load_resume_from_checkpoint: str | None = None
    incremental_resume_from_checkpoint: str | None = None
    resume_from_checkpoint: str | None = None

    # For language models.
    model_tokenizer_config_name_or_path: str | None = None
    max_seq_length: Count | None = None
    pretrain_concat_text: bool = False
    gradient_checkpointing: bool = False

    do_train: bool = False
    do_eval: bool = False
    seed: Whole = 42
    data_seed: Whole | None = None
    workers: Whole = 0  # processes on Ray. 0 trains in this one
    use_cpu: bool = False
    no_cuda: bool = False
    bf16: bool = False
    fp16: bool = False

    num_train_epochs: Positive = 3.0
    max_steps: int = -1
    per_device_train_batch_size: Count = 8
    per_device_eval_batch_size: Count = 8
    per_gpu_train_batch_size: Count | None = None
    per_gpu_eval_batch_size: Count | None = None
    gradient_accumulation_steps: Count = 1

    optim: Literal["adamw_torch", "adamw_torch_fused", "adamw_hf", "adagrad", "sgd", "lion_32bit"] = "adamw_torch"
    adafactor: Literal[False] = False
    learning_rate: NonNegative = 5e-5
    weight_decay: NonNegative = 0.0
    adam_beta1: Rate = 0.9
    adam_beta2: Rate = 0.999
    adam_epsilon: Positive = 1e-8
    max_grad_norm: NonNegative | None = 1.0
    lr_scheduler_type: Literal["linear", "cosine", "constant", "constant_with_warmup", "reduce_lr_on_plateau"] = (
        "linear"
    )
    lr_scheduler_kwargs: dict[str, Any] | str | None = None
    warmup_steps: Whole = 0
    warmup_ratio: NonNegative = 0.0

    eval_strategy: Strategy = "no"
    evaluation_strategy: Strategy | None = None
    eval_steps: Positive | None = None
    logging_strategy: Strategy = "steps"
    logging_steps: Positive = 500
    report_to: list[str] | None = None
    save_strategy: Literal["no", "steps", "epoch", "best"] = "steps"
    save_steps: Positive = 500
    save_total_limit: Whole | None = None
    save_safetensors: bool = True
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None
    early_stopping_patience: Whole = 20
    early_stopping_threshold: NonNegative = 1e-7

    def __post_init__(self) -> None:
        for name, kind in get_type_hints(TaskArguments, include_extras=True).items():
            if name not in _WITHOUT_EFFECT and name not in _NOT_FOLLOWED:
                setattr(self, name, _checked(name, kind, getattr(self, name)))
        if self.data_format is None:
            raise InputError("The arguments need data_format: text, csv, json, jsonl or parquet.")
        if isinstance(self.lr_scheduler_kwargs, str):  # from a command line
            self.lr_scheduler_kwargs = _checked("lr_scheduler_kwargs", dict[str, Any], self.lr_scheduler_kwargs, True)
        if self.bf16 and self.fp16:
            raise InputError("bf16 and fp16 are both true. Choose one.")
        self.eval_strategy = self.evaluation_strategy or self.eval_strategy
        self.do_eval = self.do_eval or self.eval_strategy != "no"

    @property
    def output_folder(self) -> Place:
        return Place.of(os.path.join(self.task_name_or_path, self.output_dir))

    @property
    def device_kind(self) -> Literal["cpu", "auto"]:
        return "cpu" if self.use_cpu or self.no_cuda else "auto"

    def not_followed(self) -> list[str]:
        """The keys that are set, and that training goes on without."""
        names = [name for name in _NOT_FOLLOWED if getattr(self, name)]
        if self.adam_epsilon != TaskArguments.adam_epsilon:
            names.append("adam_epsilon")
        if not self.save_safetensors:
            names.append("save_safetensors: false")
        return names + [
            f"report_to: {name}" for name in self.report_to or () if name not in ("all", "none", "tensorboard")
        ]

    def to_dict(self) -> dict[str, Any]:
        """As JSON values, and without secrets."""
        kept = {name: value for name, value in asdict(self).items() if not name.endswith("_token")}
        return json.loads(json.dumps(kept, default=str))

    def __repr__(self) -> str:
        shown = (f"{name}={getattr(self, name)!r}" for name in TaskArguments.__annotations__)
        return f"TaskArguments({', '.join(shown)})"


def _checked(name: str, kind: Any, value: Any, is_json: bool = False) -> Any:
    """YAML reads `1e-3` as text and `no` as false, so values are converted as well as checked."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else getattr(value, "value", value)
    if name.endswith("_strategy") and value is False:
        value = "no"
    elif name == "resume_from_checkpoint" and isinstance(value, bool):
        value = "true" if value else None
    elif name in ("report_to", "label_names") and isinstance(value, str):
        value = [value]
    try:
        return TypeAdapter(kind).validate_json(value) if is_json else TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").removeprefix("Input ")
        raise InputError(f"The argument {name} cannot be {quoted(value)}: {reason}.") from None
