"""The trainers, data factory and collators that a 0.1.2 program names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.nn.utils.rnn import pad_sequence

from scarabs.core.errors import InputError, listed, optional, quoted
from scarabs.core.job_paths import located
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.language.rows import Reader
from scarabs.nova.language.session import LanguageSession, ReportingBlocks, ReportingRows
from scarabs.nova.log import logger
from scarabs.pretrained.building import loaded
from scarabs.pretrained.causal.packing import sequences_in
from scarabs.pretrained.causal.parts import DEFAULT_LENGTH
from scarabs.pretrained.named import Named, longest_sequence
from scarabs.pretrained.tokens import Tokens


@dataclass
class CollatorFactoryWithLLMPretrain:
    """Pads tokenized rows for a program's own loop. Training itself packs them."""

    pad_id: int
    completion_only_loss: bool = True
    padding_free: bool = False
    return_position_ids: bool = True
    pad_to_multiple_of: int | None = None
    return_tensors: str = "pt"

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, torch.Tensor]:
        made = list(map(self._tensors, rows))
        if self.padding_free:
            return {name: torch.cat([row[name] for row in made])[None] for name in made[0]}
        extra = -max(len(row["input_ids"]) for row in made) % (self.pad_to_multiple_of or 1)
        fillers = {name: {"input_ids": self.pad_id, "labels": -100}.get(name, 0) for name in made[0]}
        padded = {name: pad_sequence([row[name] for row in made], True, fillers[name]) for name in fillers}
        return {name: torch.nn.functional.pad(rows, (0, extra), value=fillers[name]) for name, rows in padded.items()}

    def _tensors(self, row: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        tokens = torch.tensor(row["input_ids"])
        labels = torch.tensor(row.get("labels", row["input_ids"]))
        for mask in ["assistant_masks", *["completion_mask"] * self.completion_only_loss]:
            labels = labels.masked_fill(torch.tensor(row.get(mask, 1)) == 0, -100)
        positions = {"position_ids": torch.tensor(row.get("position_ids", range(len(tokens))))}
        found = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": labels}
        return found | (positions if self.return_position_ids else {})


class CollatorFactoryWithLLMSFT(CollatorFactoryWithLLMPretrain):
    def __init__(self, max_seq_length: int, pad_id: int, *others: Any, **keys: Any) -> None:
        super().__init__(pad_id, *others, **keys)
        self.max_seq_length = max_seq_length


def _reader(args: TaskArguments, tokenizer: Any, limit: int | None, is_pretraining: bool, joins: bool) -> Reader:
    if not hasattr(tokenizer, "backend_tokenizer") or tokenizer.eos_token_id is None:
        raise InputError(
            f"`tokenizer` is {quoted(type(tokenizer))}. Pass one from AutoTokenizer that has an end token."
        )
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    limit = min(limit or 1 << 20, tokenizer.model_max_length)
    length = args.max_seq_length or (limit if is_pretraining else min(limit, DEFAULT_LENGTH))
    if length > limit:
        logger.warning(f"🔔 max_seq_length is {length:,}, and the model takes {limit:,}, which is used instead")
    kind = ReportingBlocks if joins else ReportingRows
    names = {"text": "text"}
    return Reader(args, kind(Tokens(tokenizer, []), names, min(length, limit), "", is_chat=False), is_pretraining)


class DataFactoryWithLLMPretrain:
    """Gives each split as a list of rows with `input_ids`."""

    def __init__(self, args: TaskArguments, tokenizer: Any) -> None:
        self._reader = _reader(args, tokenizer, None, True, args.pretrain_concat_text)
        self.args, self.tokenizer, self.max_seq_length = args, tokenizer, self._reader.task.max_length
        self.pad_id = tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id

    def _rows(self, split: str) -> list[dict[str, list[int]]]:
        task, rows = self._reader.task, []
        for table in self._reader.examples(split, None):
            for tokens in sequences_in(task.examples_of(table), "tokens"):
                # A block starts with the token before it, and a text's own first token is never a target.
                rows.append({"input_ids": [max(token, ~token) for token in tokens[-task.max_length :].tolist()]})
        return rows

    def prepare_train_dataset(self) -> list[dict[str, list[int]]]:
        return self._rows("train")

    def prepare_valid_dataset(self) -> list[dict[str, list[int]]]:
        return self._rows("valid")

    def prepare_test_dataset(self) -> list[dict[str, list[int]]]:
        return self._rows("test")


class TrainerFactory:
    """Tells `TaskFactoryWithLLM.train` what to learn."""

    is_pretraining: ClassVar[bool]

    @classmethod
    def session(
        cls,
        args: TaskArguments,
        model: Any,
        tokenizer: Any,
        collator: Any,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], str] | None = None,
        **others: Any,
    ) -> LanguageSession:
        if given := [name for name, value in others.items() if value not in (None, (None, None))]:
            raise InputError(
                f"train cannot take {listed(given)}, which belongs to transformers' Trainer. Leave it out."
            )
        if not (collator is None or cls.is_pretraining or type(collator) is CollatorFactoryWithLLMSFT):
            raise InputError("data_collator must be a CollatorFactoryWithLLMSFT. Leave it out: examples are packed.")
        if not (model := model or args.model_tokenizer_config_name_or_path):
            raise InputError("train needs a model, or the argument model_tokenizer_config_name_or_path.")
        name = model if isinstance(model, str) else model.name_or_path or args.model_tokenizer_config_name_or_path
        if tokenizer is None and not name:
            raise InputError("train needs a tokenizer, since the model came from no folder.")
        tokenizer = Named(located(str(name))).tokenizer() if tokenizer is None else tokenizer
        model = loaded(Named(located(model)), {}) if isinstance(model, str) else model.float()
        config = model.config.get_text_config()
        if len(tokenizer) > config.vocab_size:
            raise InputError(
                f"The tokenizer has {len(tokenizer):,} tokens, but the model has rows for {config.vocab_size:,}. "
                "Raise vocab_size in its config, or call model.resize_token_embeddings."
            )
        if peft_config is not None:
            model = optional("peft").get_peft_model(model, peft_config)
            model.peft_config["default"].base_model_name_or_path = name
        joins = cls.is_pretraining and args.pretrain_concat_text
        reader = _reader(args, tokenizer, longest_sequence(config), cls.is_pretraining, joins)
        reader.formatting = formatting_func
        reader.learns_prompts = not (cls.is_pretraining or collator is None or collator.completion_only_loss)
        return LanguageSession(reader, model)


class TrainerFactoryWithLLMPretrain(TrainerFactory):
    is_pretraining = True


class TrainerFactoryWithLLMSFT(TrainerFactory):
    is_pretraining = False
