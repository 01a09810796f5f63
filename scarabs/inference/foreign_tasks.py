"""The tasks of models that have no preprocessing.json, put together from their config and their tokenizer."""

import copy
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from scarabs.core.settings.base import Count, Settings, parse
from scarabs.data.labels.outputs import AnyOf, OneOf, Outputs, Score
from scarabs.data.source import Source
from scarabs.pretrained.causal.chats.formats import all_names, is_chat_format, layouts_in
from scarabs.pretrained.causal.chats.template import INSTRUCTION_TEMPLATE
from scarabs.pretrained.causal.parts import DEFAULT_LENGTH
from scarabs.pretrained.causal.pretrain import PretrainTask
from scarabs.pretrained.causal.sft import SftTask
from scarabs.pretrained.named import Named, longest_sequence, settled_length
from scarabs.pretrained.text.text_classification import TextClassificationTask
from scarabs.pretrained.tokens import Tokens
from scarabs.training.tasks.task import Task

_WITHOUT_A_LIMIT = 1 << 20  # tokens, for a model that states none


class _Options(Settings):
    """What a job would have said of the data."""

    columns: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    max_length: Count | None = None


def _options_in(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options.pop(key) for key in _Options.model_fields if key in options}


class ForeignLanguageModel(SftTask):
    """Answers prompts, and is scored as `sft` or `pretrain` would score it before their first step."""

    stated_length: int | None = None

    @classmethod
    def of(cls, named: Named) -> Self:
        config = named.config({})
        tokenizer = named.tokenizer()
        task = cls(Tokens(tokenizer, []), {}, longest_sequence(config) or _WITHOUT_A_LIMIT, "", False)
        task.prompter.is_chat, task.prompter.limit = bool(tokenizer.chat_template), longest_sequence(config)
        return task

    def with_options(self, options: dict[str, Any]) -> Self:
        given, task = parse(_Options, _options_in(options), "data"), super().with_options(options)
        task.names, task.stated_length = {**self.names, **given.columns}, given.max_length or self.stated_length
        task.max_length = settled_length(task.stated_length, self.prompter.limit, self.max_length, "the model")
        return task

    def for_rows(self, sources: Sequence[Source]) -> Task:
        """The task that these rows call for."""
        for source in sources:
            source.adopt([*self.names.values(), *all_names("sft")])
        layouts = [layout for source in sources for layout in layouts_in(source.columns, "sft", self.names, ())]
        if all("text" in layout for layout in layouts):
            length = self.stated_length or min(self.max_length, DEFAULT_LENGTH)
            documents = PretrainTask(self.tokens, {"text": "text", **self.names}, length, "", is_chat=False)
            documents.check_sources(sources, labelled=True)
            return documents
        task, chat = self.with_options({}), self.prompter.settings.chat
        task.is_all_chat = any(map(is_chat_format, layouts)) if chat is None else chat
        are_texts = not any("messages" in layout for layout in layouts)
        if task.is_all_chat and are_texts and not self.tokens.tokenizer.chat_template:
            return task._with_template(INSTRUCTION_TEMPLATE)
        return task

    def _with_template(self, template: str) -> Self:
        tokenizer = copy.deepcopy(self.tokens.tokenizer)  # later calls must find the model's own as it was
        tokenizer.chat_template = template
        task = type(self)(Tokens(tokenizer, []), dict(self.names), self.max_length, "", is_chat=True)
        task.is_all_chat = True
        return task


class ForeignClassifier(TextClassificationTask):
    @classmethod
    def of(cls, named: Named) -> Self:
        config, task = named.config({}), cls({"text": "text", "label": "label"})
        tokenizer, outputs = named.tokenizer(), _outputs_of(config)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.unk_token or tokenizer.eos_token
        task.tokens, task.label = Tokens(tokenizer, []), {"kind": outputs.kind, **asdict(outputs)}
        task.max_length = min(cls.longest(config) or cls.default_length, tokenizer.model_max_length)
        has_room = getattr(config.get_text_config(), "type_vocab_size", 0) > 1
        task.has_types = has_room and "token_type_ids" in tokenizer.model_input_names
        task.counts_ends = config.is_encoder_decoder
        task._set_truncation()
        return task

    def load_model(self, folder: Path) -> Any:
        model = super().load_model(folder)
        model.config.pad_token_id = self.tokens.tokenizer.pad_token_id  # a decoder looks for it
        return model

    def with_options(self, options: dict[str, Any]) -> Self:
        task = super().with_options(options)
        if "columns" in options:
            task.names = self.names | parse(_Options, {"columns": options.pop("columns")}, "data").columns
        return task


def _outputs_of(config: Any) -> Outputs:
    names = [str(config.id2label[row]) for row in range(config.num_labels)]
    if len(names) == 1:
        return Score(["label"], names, 0.0, 1.0, 0.0, 1.0)
    kind = AnyOf if config.problem_type == AnyOf.problem_type else OneOf
    numbers = [str(row) for row in range(len(names))]  # a label may be a class's name or its number
    return kind(["label"], numbers, names, [0] * len(names), 0)
