"""The encoder of the tasks on chats: prompts, answers and conversations in any format, through the chat template."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.core.storage import Place
from scarabs.data.source import BadValue, Chunk, Source
from scarabs.data.splits import Mapper, Share
from scarabs.pretrained.causal.chats.examples import Answers, length_needed, notes_of, warnings_of
from scarabs.pretrained.causal.chats.formats import Layout, Reader, Row, all_names, is_chat_format, layouts_in
from scarabs.pretrained.causal.chats.template import INSTRUCTION_TEMPLATE
from scarabs.pretrained.causal.encoder import DEFAULT_LENGTH, CausalEncoder
from scarabs.pretrained.causal.grading import Grading
from scarabs.pretrained.causal.packing import split_answer, token_column
from scarabs.pretrained.causal.questions import Questions
from scarabs.pretrained.named import Named, longest_sequence
from scarabs.training.preparation.origin import Origin
from scarabs.training.tasks.encoder import Findings, Roles, Tallies, Use, with_tally

WITHOUT_A_LIMIT = 1 << 20  # tokens, for a model that states none
_ANSWER_COLUMNS = ("output", "response", "answer")  # the other names of a `completion`

# The examples that a row gives. Each has a sequence of tokens for each of the encoder's `token_columns`.
RowExamples = Callable[[Answers, Row], list[Sequence[np.ndarray]]]


class ChatRoles(Roles):
    def columns(self, job: Job, source: Source) -> dict[str, str]:
        """Only those that the job names, since each file's format decides the others."""
        return dict(job.data.columns)

    def label_columns(self, job: Job, source: Source) -> list[str]:
        first = self.labels[0] if self.labels else "answer"
        names = [job.data.columns.get(first, first), *(_ANSWER_COLUMNS if first == "completion" else ())]
        return [name for name in names if not source.lacks([name])]


class ChatEncoder(CausalEncoder):
    key_groups = (*CausalEncoder.key_groups, "chats", "ignore")
    answers_class = Answers
    is_all_chat = False  # whether prompts and answers in plain text go through the template too
    grading: Grading | None = None  # of generated answers, if any are to be scored
    stated_answer_length: int | None = None  # by a call, in place of the grading's
    _first_layout: Mapping[str, str] = {}  # of the training files
    _fits_length = False  # whether `max_length` is still the model's limit, and is to be lowered to the data's

    def __init__(self, formats: str, roles: ChatRoles, token_columns: Sequence[str], row_examples: RowExamples) -> None:
        """`formats` names those of `chats.formats` that are read, as "sft"."""
        self.formats, self.roles, self.token_columns, self.row_examples = formats, roles, token_columns, row_examples

    # Fitting

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        kinds = [role for role in ("messages", "prompt", "text") if role in job.data.columns]
        if len(kinds) > 1:
            raise InputError(
                f"data.columns names both {kinds[0]} and {kinds[1]}, and a row is read by one. Remove the other."
            )

    @property
    def usual_roles(self) -> Sequence[str]:
        """Those that a file is asked for if it is in no known format."""
        return (*self.roles.inputs, *self.roles.labels)

    def _layouts(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[Layout]:
        source.adopt([*names.values(), *all_names(self.formats)])
        if not (layouts := layouts_in(source.columns, self.formats, names, ignored)):
            self.require_roles([source], [names.get(role, role) for role in self.usual_roles])
            raise InputError(f"data.columns and data.ignore leave no prompt and answer in {source.name}. Correct them.")
        return layouts

    def columns_in(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        read = [name for layout in self._layouts(source, names, ignored) for name in layout.values()]
        return list(dict.fromkeys([*read, *(self.grading.columns_in(source, ignored) if self.grading else ())]))

    def check_input(self, job: Job, sources: Mapping[str, Sequence[Source]], origin: Origin | None) -> None:
        super().check_input(job, sources, origin)
        if grading := Grading.of(job):
            for source in chain.from_iterable(sources.values()):
                grading.columns_in(source, job.data.ignore)

    def fit(self, job: Job, shares: Sequence[Share], mapper: Mapper, findings: Findings) -> None:
        self.fit_tokenizer(job, shares, mapper, findings)
        if not self.model_source.is_trained:
            findings.warnings.append(
                f"{self.model_source.start(job).name} has no weights, so this run starts from random ones."
            )
        self.ignored, self.grading = job.data.ignore, Grading.of(job)
        sources = {id(share.piece.source): share.piece.source for share in shares}.values()
        layouts = [layout for source in sources for layout in self._layouts(source, self.names, self.ignored)]
        self._first_layout = layouts[0]
        has_chats = any(map(is_chat_format, layouts))
        if job.data.chat is None:
            self.is_all_chat = has_chats or self.is_chat_model(job) or any(mapper(self._has_messages, shares))
        else:
            self.is_all_chat = job.data.chat
        tokenizer, are_texts = self.tokens.tokenizer, not any("messages" in layout for layout in layouts)
        if self.is_all_chat and (has_chats or job.data.chat) and are_texts and not tokenizer.chat_template:
            tokenizer.chat_template = INSTRUCTION_TEMPLATE
            findings.notes.append("The model has no chat template, so it gets one with Alpaca's headings.")
        if job.model.lora:
            self.untrained_markers = self._untrained_markers(self.model_source.start(job))
        if job.data.max_length is None:
            self.max_length = longest_sequence(self.model_source.start_config(job)) or WITHOUT_A_LIMIT
            self._fits_length = True

    def is_chat_model(self, job: Job) -> bool:
        """Whether plain text should go through the template of the job's model: here, if scarabs trained it so."""
        return bool(self.model_source.start(job).record().get("is_chat"))

    def _has_messages(self, share: Share) -> bool:
        for _, chunk in share.chunks(self.labelled_columns(share.piece.source)):
            with chunk.blame():
                for row in Reader(chunk.table, self.formats, self.names, self.ignored):
                    if any(isinstance(row.get(role), list | dict) for role in ("prompt", *self.usual_roles)):
                        return True
        return False

    def _untrained_markers(self, start: Named) -> list[int]:
        """A base model stops at the end of a document, and has never written the token that ends a turn."""
        writer, tokenizer = self.prompter.writer, self.tokens.tokenizer
        known = set(start.stop_tokens() or [tokenizer.eos_token_id])
        if not start.record().get("is_chat", True):  # it lists the template's stops, but was trained on plain text
            known = {tokenizer.eos_token_id}
        if tokenizer.convert_tokens_to_ids(writer.stops[0]) in known:
            return []
        markers = tokenizer.convert_tokens_to_ids([*writer.template.turn_tokens, *writer.stops])
        return sorted(set(markers) - known - {tokenizer.bos_token_id})

    # Encoding

    def encode_examples(self, chunk: Chunk, use: Use) -> pa.Table:
        answers = self.answers_class(self.prompter.writer, self.max_length, self.is_all_chat)
        rows = list(Reader(chunk.table, self.formats, self.names, self.ignored))
        by_row = [self.row_examples(answers, row) for row in rows]
        kept = [example for examples in by_row for example in examples]
        columns = self.example_columns(kept, answers)
        if self.grading and use == "score":
            questions = Questions(self.grading, chunk, self.ignored, self.tokens.tokenizer)
            for row, examples in zip(rows, by_row, strict=True):
                self._ask(questions, row, len(examples))
            columns |= questions.columns()
        tally = {**answers.tally, "kept": len(kept), "rows_skipped": sum(not examples for examples in by_row)}
        return with_tally(pa.table(columns), tally)

    def example_columns(self, examples: Sequence[Sequence[np.ndarray]], answers: Answers) -> dict[str, pa.Array]:
        return {name: token_column([one[at] for one in examples]) for at, name in enumerate(self.token_columns)}

    def _ask(self, questions: Questions, row: Row, examples: int) -> None:
        """A row with this many examples is asked once, for its last answer, and only if that is one to learn."""
        uncut = Answers(self.prompter.writer, WITHOUT_A_LIMIT, self.is_all_chat)
        if not (examples and (learnt := self.wanted_answers(self.row_examples(uncut, row)))):
            return questions.skip(examples)
        if "text" in row.layout and isinstance(row.get("text"), str):
            problem = "a whole text has no prompt to generate an answer for. Give prompts and answers, or messages."
            raise BadValue(row.number, problem, row.layout["text"])
        question = uncut.question(row)
        with row.blame(next(iter(row.layout))):
            prompt = self.prompter.question_tokens(question, uncut.has_reasoning(row))
        if len(prompt) >= self.max_length:
            return questions.skip(examples)
        if isinstance(question, str):  # whose last letters may share a token with the answer's first
            answer = row.get("chosen" if "chosen" in row.layout else "completion")
        else:
            answer = self.tokens.tokenizer.backend_tokenizer.decode(split_answer(learnt[-1])[1].tolist(), False)
        stop = next(filter(answer.endswith, self.prompter.writer.stops), "")
        questions.skip(examples - 1)
        questions.add(row, prompt, question, answer.removesuffix(stop))

    def wanted_answers(self, examples: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """The sequences of a row's examples that the model should write."""
        return [example[0] for example in examples]

    def take_options(self, options: dict[str, Any]) -> None:
        self.grading = Grading.with_options(self.grading, options)
        is_length_stated = "max_new_tokens" in options
        super().take_options(options)
        if is_length_stated:
            self.stated_answer_length = self.prompter.settings.max_new_tokens

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        findings.warnings.extend(problems := warnings_of(tallies, self.max_length))
        if empty := [split for split, tally in tallies.items() if not tally["kept"]]:
            raise InputError(f"None of the {empty[0]} rows is left to use. {' '.join(problems)}")
        # So that `predict` finds its prompts in a file like the first.
        asked = {role: name for role, name in self._first_layout.items() if role in ("messages", "prompt", "input")}
        self.names = {**asked, **self.names}
        if self._fits_length:
            self.max_length = min(max(length_needed(tallies), DEFAULT_LENGTH), self.max_length)
            findings.table[-1][-1] = f"{self.max_length:,}"
        if tally := tallies.get("train"):
            self.prompter.is_chat = tally["chats"] >= tally["plain"]
            self.untrained_markers = self.untrained_markers if tally["chats"] else ()
            self.prompter.thinks = 2 * tally["reasoned"] > tally["chats"]
            findings.notes.extend(notes_of(tally))
            if not self.prompter.is_chat and self.tokens.tokenizer.chat_template:
                findings.notes.append(
                    "Plain text is learnt as it is. To put it in the chat template, set data.chat=true."
                )

    # Storing

    def fitted(self) -> dict[str, Any]:
        own = {"is_all_chat": self.is_all_chat, "thinks": self.prompter.thinks, "ignored": list(self.ignored)}
        return super().fitted() | own | {"untrained_markers": list(self.untrained_markers)}

    def describe(self, folder: Place) -> dict[str, Any]:
        """The grading is no part of the identity, since a run may continue with other metrics."""
        return super().describe(folder) | ({"grading": asdict(self.grading)} if self.grading else {})

    def restore(self, described: Mapping[str, Any], folder: Place) -> None:
        super().restore(described, folder)
        self.grading = Grading(**described["grading"]) if "grading" in described else None
        self.is_all_chat, self.prompter.thinks = described.get("is_all_chat", False), described.get("thinks", False)
        self.ignored, self.untrained_markers = described.get("ignored", ()), described.get("untrained_markers", ())
