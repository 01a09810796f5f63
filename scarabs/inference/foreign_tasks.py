"""The tasks of models that have no preprocessing.json, put together from their config and their tokenizer."""

from collections.abc import Sequence
from copy import copy, deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any

from scarabs.core.settings.base import Count, Settings, parse
from scarabs.data.labels.classes import ClassLabel
from scarabs.data.labels.finding import RowLabel
from scarabs.data.labels.number import NumberLabel
from scarabs.data.labels.sets import SetLabel
from scarabs.data.source import Source
from scarabs.pretrained import classifier
from scarabs.pretrained.causal.chat_encoder import ChatEncoder
from scarabs.pretrained.causal.chat_rows import WITHOUT_A_LIMIT
from scarabs.pretrained.causal.chats.formats import Layout, all_names, is_chat_format, layouts_in
from scarabs.pretrained.causal.chats.template import INSTRUCTION_TEMPLATE
from scarabs.pretrained.causal.encoder import DEFAULT_LENGTH
from scarabs.pretrained.causal.grpo import grpo
from scarabs.pretrained.causal.pretrain import DocumentEncoder, pretrain
from scarabs.pretrained.causal.sft import sft
from scarabs.pretrained.heads import CAUSAL, TEXTS
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.named import Named, longest_sequence, settled_length
from scarabs.pretrained.text.text_classification import ClassifierEncoder, text_classification
from scarabs.pretrained.tokens import Tokens
from scarabs.training.tasks.abilities import GradesAnswers
from scarabs.training.tasks.task import Task


class _Options(Settings):
    """What a job would have said of the data."""

    columns: dict[str, str] = {}  # noqa: RUF012 (pydantic copies it)
    max_length: Count | None = None


def foreign_language_model(named: Named) -> Task:
    """Answers prompts, and is scored as `sft` or `pretrain` would score it before their first step."""
    task = replace(sft(), model_source=ForeignLanguageModel(CAUSAL, named.name))
    assert isinstance(task.encoder, ChatEncoder)
    limit, tokenizer = longest_sequence(named.config({})), named.tokenizer()
    task.encoder.use_tokenizer(Tokens(tokenizer, []), limit or WITHOUT_A_LIMIT, bool(tokenizer.chat_template))
    task.encoder.prompter.limit = limit
    return task


class ForeignLanguageModel(Transformers):
    encoder: ChatEncoder
    stated_length: int | None = None

    def take_options(self, options: dict[str, Any]) -> None:
        super().take_options(options)
        given = parse(_Options, {key: options.pop(key) for key in _Options.model_fields if key in options}, "data")
        encoder, self.stated_length = self.encoder, given.max_length or self.stated_length
        encoder.names = encoder.names | given.columns
        encoder.max_length = settled_length(self.stated_length, encoder.prompter.limit, encoder.max_length, "the model")


def task_for_rows(task: Task, sources: Sequence[Source], metrics: Sequence[str] = ()) -> Task:
    """The task by which these labelled rows are scored, with these further `metrics`."""
    task = _suited_to_rows(suited_to_prompts(task, sources), sources)
    if isinstance((task := task.copy()).encoder, GradesAnswers):
        task.encoder.ask_for_metrics(metrics)
    return task


def suited_to_prompts(task: Task, sources: Sequence[Source]) -> Task:
    """Given rewards and rows with nothing to learn from, any chat model is asked as `grpo` would ask it."""
    own = task.encoder
    if not (isinstance(own, ChatEncoder) and own.rewards() and own.rows.has_answers_to_learn):
        return task
    for source in sources:
        source.adopt([*own.names.values(), *all_names(own.formats), *all_names("grpo")])
    if any(layouts_in(source.columns, own.formats, own.names, own.ignored) for source in sources):
        return task
    asking = replace(grpo(), model_source=copy(task.model_source))
    encoder = asking.encoder
    assert isinstance(encoder, ChatEncoder)
    encoder.names = {role: name for role, name in own.names.items() if not any(one.lacks([name]) for one in sources)}
    encoder.tokens, encoder.max_length, encoder.prompter = own.tokens, own.max_length, own.prompter
    encoder.grading, encoder.stated_answer_length, encoder.ignored = own.grading, own.stated_answer_length, own.ignored
    layouts = [one for source in sources for one in layouts_in(source.columns, "grpo", encoder.names, own.ignored)]
    _choose_template(encoder, layouts, own.prompter.is_chat)
    return asking


def _suited_to_rows(task: Task, sources: Sequence[Source]) -> Task:
    """Another's language model was trained for no task of ours, so the rows decide how it is scored."""
    model = task.model_source
    if not (isinstance(model, ForeignLanguageModel) and model.encoder.rows.has_answers_to_learn):
        return task
    names, stated_length = task.encoder.names, model.stated_length
    for source in sources:
        source.adopt([*names.values(), *all_names("sft")])
    layouts = [layout for source in sources for layout in layouts_in(source.columns, "sft", names, ())]
    task = task.with_options({})
    encoder = task.encoder
    assert isinstance(encoder, ChatEncoder)
    if all("text" in layout for layout in layouts):
        documents = pretrain()
        assert isinstance(documents.encoder, DocumentEncoder)
        documents.encoder.names = {"text": "text", **names}
        length = stated_length or min(encoder.max_length, DEFAULT_LENGTH)
        documents.encoder.use_tokenizer(encoder.tokens, length, is_chat=False)
        documents.encoder.check_sources(sources, labelled=True)
        return documents
    _choose_template(encoder, layouts, is_chat_model=False)
    return task


def _choose_template(encoder: ChatEncoder, layouts: Sequence[Layout], is_chat_model: bool) -> None:
    """As a job would."""
    chat = encoder.prompter.settings.chat
    encoder.is_all_chat = (is_chat_model or any(map(is_chat_format, layouts))) if chat is None else chat
    are_texts = not any("messages" in layout for layout in layouts)
    if encoder.is_all_chat and are_texts and not encoder.tokens.tokenizer.chat_template:
        tokenizer = deepcopy(encoder.tokens.tokenizer)  # later calls must find the model's own as it was
        tokenizer.chat_template = INSTRUCTION_TEMPLATE
        encoder.use_tokenizer(Tokens(tokenizer, []), encoder.max_length, is_chat=True)


def foreign_classifier(named: Named) -> Task:
    task = replace(text_classification(), model_source=ForeignClassifier(TEXTS, named.name))
    encoder, config, tokenizer = task.encoder, named.config({}), named.tokenizer()
    assert isinstance(encoder, ClassifierEncoder)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.unk_token or tokenizer.eos_token
    encoder.names, encoder.tokens = {"text": "text", "label": "label"}, Tokens(tokenizer, [])
    classifier.set_labels(encoder, _label_of(config))
    encoder.max_length = min(encoder.longest(config) or encoder.default_length, tokenizer.model_max_length)
    has_room = getattr(config.get_text_config(), "type_vocab_size", 0) > 1
    encoder.has_types = has_room and "token_type_ids" in tokenizer.model_input_names
    encoder.counts_ends = config.is_encoder_decoder
    encoder.set_truncation()
    return task


class ForeignClassifier(Transformers):
    encoder: ClassifierEncoder

    def load_model(self, folder: Path) -> Any:
        model = super().load_model(folder)
        model.config.pad_token_id = self.encoder.tokens.tokenizer.pad_token_id  # a decoder looks for it
        return model

    def take_options(self, options: dict[str, Any]) -> None:
        super().take_options(options)
        if "columns" in options:
            given = parse(_Options, {"columns": options.pop("columns")}, "data")
            self.encoder.names = self.encoder.names | given.columns


def _label_of(config: Any) -> RowLabel:
    names = [str(config.id2label[row]) for row in range(config.num_labels)]
    if len(names) == 1:
        return NumberLabel(names[0], mean=0.0, deviation=1.0, roles=["label"])
    kind = SetLabel if config.problem_type == SetLabel.problem_type else ClassLabel
    numbers = [str(row) for row in range(len(names))]  # a label may be a class's name or its number
    return kind("label", classes=numbers, counts=[0] * len(names), values=names, roles=["label"])
