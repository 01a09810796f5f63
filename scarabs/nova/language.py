"""The task factory for language models, and the classes by which a program names its kind of training."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

import scarabs
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.job import Generation, Reading
from scarabs.core.job_paths import located
from scarabs.core.settings.base import parse
from scarabs.core.storage import Place
from scarabs.data.inputs import open_sources
from scarabs.data.source import Piece, Source, column_of
from scarabs.models.loading import save_model
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.jobs import reading_of, rows_of
from scarabs.nova.log import logger
from scarabs.nova.runs import Call
from scarabs.nova.training import Training, open_task
from scarabs.pretrained.building import loaded
from scarabs.pretrained.causal.chats.turns import ChatWriter
from scarabs.pretrained.causal.prompts import Prompter
from scarabs.pretrained.libraries import import_peft
from scarabs.pretrained.named import ADAPTER_FILE, ADAPTER_WEIGHTS, CHANGED_BASE, Named, explained, longest_sequence
from scarabs.training.hardware import choose_device

_CHAT_COLUMNS = ("messages", "prompt", "completion", "tools")
# The keys of a `LoraConfig` that a job takes, or that do not bear on training.
_LORA_KEYS = {"r", "lora_alpha", "lora_dropout", "target_modules", "task_type", "inference_mode", "fan_in_fan_out"}
_LORA_KEYS |= {"base_model_name_or_path", "revision", "peft_version"}


class TrainerFactoryWithLLMPretrain:
    """Tells `train` to learn every token of each `text`."""


class TrainerFactoryWithLLMSFT:
    """Tells `train` to learn the answers in conversations."""


class DataFactoryWithLLMPretrain:
    """Gives each split as a list of rows with their `text`, which `train` takes as `ds_train` or `ds_eval`."""

    def __init__(self, args: TaskArguments, tokenizer: Any = None) -> None:
        self.args, self.tokenizer = args, tokenizer

    def _rows(self, split: str) -> list[dict[str, Any]]:
        return _read(self.args, rows_of(self.args, split), split).to_pylist()

    def prepare_train_dataset(self) -> list[dict[str, Any]]:
        return self._rows("train")

    def prepare_valid_dataset(self) -> list[dict[str, Any]]:
        return self._rows("valid")

    def prepare_test_dataset(self) -> list[dict[str, Any]]:
        return self._rows("test")


def _sources(args: TaskArguments, rows: Any, split: str) -> list[Source]:
    return open_sources(rows, f"{split}_file", Reading(**reading_of(args, rows)), "documents")


def _read(args: TaskArguments, rows: Any, split: str) -> pa.Table:
    """In plain text, each line is a row."""
    chunks = [chunk.table for source in _sources(args, rows, split) for chunk in Piece(source).chunks()]
    table = pa.concat_tables(chunks, promote_options="permissive").replace_schema_metadata()
    if args.data_format != "text" or not isinstance(rows, str):
        return table
    lines = pc.utf8_rtrim(pc.split_pattern(column_of(table, "text"), "\n").flatten(), "\r")
    return pa.table({"text": lines.filter(pc.not_equal(pc.utf8_trim_whitespace(lines), ""))})


class TaskFactoryWithLLM:
    def __init__(self, args: TaskArguments | None = None) -> None:
        self.args = args
        if args is not None:
            self.task_name_or_path = args.task_name_or_path
            open_task(args)

    def train(
        self,
        TrainFunc: type,
        model: Any = None,
        tokenizer: Any = None,
        ds_train: Any = None,
        ds_eval: Any = None,
        data_collator: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        **others: Any,
    ) -> None:
        """Train `model` in place if `do_train`, and evaluate it if `do_eval`."""
        if not isinstance(args := self.args, TaskArguments):
            raise InputError("train needs TaskFactoryWithLLM(args).")
        if TrainFunc not in (TrainerFactoryWithLLMPretrain, TrainerFactoryWithLLMSFT):
            raise InputError(f"TrainFunc is {quoted(TrainFunc)}. Pass TrainerFactoryWithLLMPretrain or ...WithLLMSFT.")
        others["data_collator"] = data_collator
        if given := [name for name, value in others.items() if value not in (None, (None, None))]:
            raise InputError(f"train cannot take {listed(given)}, which is for transformers' Trainer. Leave it out.")
        if hasattr(model, "peft_config"):
            raise InputError("`model` has an adapter already. Pass its base, and the LoraConfig as peft_config.")
        args.__post_init__()  # a program may have assigned to them
        is_pretraining = TrainFunc is TrainerFactoryWithLLMPretrain
        training = LanguageTraining(args, ds_train, ds_eval, is_pretraining, model, tokenizer)
        training.peft_config, training.formatting = peft_config, formatting_func
        if training.train_and_evaluate() and hasattr(model, "load_state_dict"):
            model.eval().load_state_dict(scarabs.load(str(args.output_folder)).model.state_dict())

    def inference_with_load_model(
        self, model_tokenizer_config_name_or_path: str, model_func: Any, peft_name_or_path: str | None = None
    ) -> None:
        named = Named(located(str(model_tokenizer_config_name_or_path)))
        adapter = None if peft_name_or_path is None else Named(located(str(peft_name_or_path)))
        if adapter and not (settings := adapter.file(ADAPTER_FILE)):
            raise InputError(f"{adapter.name} has no {ADAPTER_FILE}. Name the folder of an adapter.")
        self.tokenizer = named.tokenizer()
        if adapter and settings:
            base = str(settings.read_json().get("base_model_name_or_path"))
            if CHANGED_BASE.fullmatch(base.rpartition("/")[2]):  # it went on from an adapter, which is folded in there
                named = Named(base)
        with named.located(with_weights=True) as location, explained(f"the model {named.name}"):
            self.model = model_func.from_pretrained(location, use_safetensors=True, dtype="float32")
        if adapter:
            if not (adapter.has_weights and adapter.file(ADAPTER_WEIGHTS)):  # peft would fall back to a pickle
                raise InputError(f"{adapter.name} has no adapter_model.safetensors. Name the folder of an adapter.")
            with adapter.located(with_weights=True) as location, explained(f"the adapter {adapter.name}"):
                self.model = import_peft().PeftModel.from_pretrained(self.model, location)
        self.device = choose_device(self.args.device_kind if self.args else "auto")
        self.model.to(self.device).eval()

    def inference(self, X: str, max_tokens: int = 128) -> str:
        """The likeliest continuation of a text, up to the end token. No chat template is applied."""
        if not hasattr(self, "model"):
            raise InputError("No model is loaded. Call inference_with_load_model first.")
        prompter = Prompter(ChatWriter(self.tokenizer), is_chat=False)
        prompter.settings = parse(Generation, {"max_new_tokens": max_tokens, "temperature": 0})
        return prompter.continued(self.model, [self.tokenizer.encode(X) or [self.tokenizer.eos_token_id]])[0]


class LanguageTraining(Training):
    peft_config: Any = None
    formatting: Callable[[dict[str, Any]], str] | None = None

    def __init__(
        self, args: TaskArguments, ds_train: Any, ds_eval: Any, is_pretraining: bool, model: Any, tokenizer: Any
    ) -> None:
        super().__init__(args, ds_train, ds_eval)
        self.is_pretraining, self.tokenizer = is_pretraining, tokenizer
        self.model: Any = args.model_tokenizer_config_name_or_path if model is None else model
        if self.model is None:
            raise InputError("train needs a model, or the argument model_tokenizer_config_name_or_path.")

    def rows(self, split: str) -> Any:
        rows = super().rows(split)
        columns = _sources(self.args, rows, split)[0].columns
        if "input_ids" in columns and not {"text", *_CHAT_COLUMNS}.intersection(columns):
            raise InputError(f"The {split} rows are tokenized. Give their text instead: train tokenizes it.")
        if self.formatting:
            return pa.table({"text": [self.formatting(row) for row in _read(self.args, rows, split).to_pylist()]})
        return _read(self.args, rows, split) if self.args.data_format == "text" else rows

    def start_folder(self, call: Call, scratch: Place) -> str:
        if call.start:
            return call.start
        if isinstance(self.model, str) and self.tokenizer is None:
            return located(self.model)
        model = loaded(Named(located(self.model)), {}) if isinstance(self.model, str) else self.model
        name = model.name_or_path or self.args.model_tokenizer_config_name_or_path
        if self.tokenizer is None and not name:
            raise InputError("train needs a tokenizer, since the model came from no folder.")
        if not all(parameter.requires_grad for parameter in model.parameters()) and not self.peft_config:
            logger.warning("Frozen weights are trained too. To train only a few, pass peft_config")
        save_model(model, Path(scratch.path))
        tokenizer = Named(located(str(name))).tokenizer() if self.tokenizer is None else self.tokenizer
        tokenizer.save_pretrained(scratch.path)
        return str(scratch)

    def complete(self, job: dict[str, Any], start: str | None, call: Call) -> None:
        args, data, config = self.args, job["data"], Named(str(start)).config({})
        joins_texts = self.is_pretraining and args.pretrain_concat_text
        job["task"] = "pretrain" if joins_texts else "sft"  # which learns a `text` whole, as an example of its own
        lora = _lora(self.peft_config, config.model_type) if self.peft_config else None
        job["model"] = {"name": start, "lora": lora}
        job["train"]["micro_batch_size"] = args.per_gpu_train_batch_size or args.per_device_train_batch_size
        job["train"]["gradient_checkpointing"] = args.gradient_checkpointing
        limit = longest_sequence(config)
        if args.max_seq_length and limit and args.max_seq_length > limit:
            logger.warning(f"max_seq_length is {args.max_seq_length:,}, and the model takes {limit:,}, which is used")
            data["max_length"] = limit
        else:
            data["max_length"] = args.max_seq_length
        if not joins_texts:
            columns = _sources(args, data["train"], "train")[0].columns
            is_chat = not self.is_pretraining and {"messages", "prompt"}.intersection(columns)
            data["ignore"] = [name for name in columns if name not in (_CHAT_COLUMNS if is_chat else ["text"])]


def _lora(config: Any, model_type: str) -> dict[str, Any]:
    peft = import_peft()
    if not isinstance(config, peft.LoraConfig):
        raise InputError(f"peft_config is {quoted(type(config))}. Pass a LoraConfig.")
    usual, targets = peft.LoraConfig(), config.target_modules
    others = [key.name for key in fields(config) if key.name not in _LORA_KEYS]
    if changed := [key for key in others if getattr(config, key) != getattr(usual, key)]:
        raise InputError(f"train cannot follow {listed(changed)} of peft_config. Leave it out.")
    if isinstance(targets, str) and targets != "all-linear":
        raise InputError("target_modules of peft_config must be all-linear or a list of names, and not a pattern.")
    targets = targets or peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING.get(model_type, "all-linear")
    targets = None if targets == "all-linear" else sorted(targets)
    return {"rank": config.r, "alpha": config.lora_alpha, "dropout": config.lora_dropout, "targets": targets}
