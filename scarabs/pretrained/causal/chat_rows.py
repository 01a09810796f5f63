"""What a task reads of chats, and which examples it makes of a row. Each task gives its `ChatEncoder` one of these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import pyarrow as pa

from scarabs.core.job import Job
from scarabs.data.source import BadValue, Chunk, Source
from scarabs.pretrained.causal.chats.examples import Answers
from scarabs.pretrained.causal.chats.formats import Reader, Row
from scarabs.pretrained.causal.packing import split_answer, token_column
from scarabs.pretrained.causal.questions import Questions
from scarabs.training.tasks.encoder import Findings, Roles, Tallies, Use, with_tally

if TYPE_CHECKING:
    from scarabs.pretrained.causal.chat_encoder import ChatEncoder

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


@dataclass(frozen=True)
class ChatRows:
    """As it is, it serves `sft` and `dpo`. It keeps nothing: what is fitted belongs to the encoder."""

    formats: str  # names those of `chats.formats` that are read, as "sft"
    roles: ChatRoles
    token_columns: Sequence[str]
    row_examples: RowExamples

    answers_class: ClassVar[type[Answers]] = Answers
    has_answers_to_learn: ClassVar[bool] = True
    # Set where the model scores answers instead of writing them: the formats that `predict` then reads, by `encode`.
    scored_formats: ClassVar[str | None] = None

    def further_columns(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        """Those that it reads beside the format's."""
        return []

    def is_chat_model(self, encoder: ChatEncoder, job: Job) -> bool:
        """Whether plain text should go through the template of the job's model: here, if scarabs trained it so."""
        return bool(encoder.model_source.start(job).record().get("is_chat"))

    def finish_fitting(self, encoder: ChatEncoder, job: Job) -> None:
        """Called before any row is encoded."""

    def review_tallies(self, encoder: ChatEncoder, tallies: Tallies, findings: Findings) -> None:
        """As `Encoder.review_tallies`, for what it has counted itself."""

    def encode(self, encoder: ChatEncoder, chunk: Chunk, use: Use) -> pa.Table:
        answers = self.answers_class(encoder.prompter.writer, encoder.max_length, encoder.is_all_chat)
        rows = list(Reader(chunk.table, self.formats, encoder.names, encoder.ignored))
        by_row = [self.row_examples(answers, row) for row in rows]
        kept = [example for examples in by_row for example in examples]
        columns = self.example_columns(encoder, kept, answers)
        if encoder.grading and use == "score":
            questions = Questions(encoder.grading, chunk, encoder.ignored, encoder.tokens.tokenizer)
            for row, examples in zip(rows, by_row, strict=True):
                self._ask(encoder, questions, row, len(examples))
            columns |= questions.columns()
        tally = {**answers.tally, "kept": len(kept), "rows_skipped": sum(not examples for examples in by_row)}
        return with_tally(pa.table(columns), tally)

    def example_columns(
        self, encoder: ChatEncoder, examples: Sequence[Sequence[np.ndarray]], answers: Answers
    ) -> dict[str, pa.Array]:
        return {name: token_column([one[at] for one in examples]) for at, name in enumerate(self.token_columns)}

    def _ask(self, encoder: ChatEncoder, questions: Questions, row: Row, examples: int) -> None:
        """A row with this many examples is asked once, for its last answer, and only if that is one to learn."""
        uncut = Answers(encoder.prompter.writer, WITHOUT_A_LIMIT, encoder.is_all_chat)
        if not (examples and (learnt := self.wanted_answers(self.row_examples(uncut, row)))):
            return questions.skip(examples)
        if "text" in row.layout and isinstance(row.get("text"), str):
            problem = "a whole text has no prompt to generate an answer for. Give prompts and answers, or messages."
            raise BadValue(row.number, problem, row.layout["text"])
        question = uncut.question(row)
        with row.blame(next(iter(row.layout))):
            prompt = encoder.prompter.question_tokens(question, uncut.has_reasoning(row))
        if len(prompt) >= encoder.max_length:
            return questions.skip(examples)
        if isinstance(question, str):  # whose last letters may share a token with the answer's first
            answer = row.get("chosen" if "chosen" in row.layout else "completion")
        else:
            answer = encoder.tokens.tokenizer.backend_tokenizer.decode(split_answer(learnt[-1])[1].tolist(), False)
        stop = next(filter(answer.endswith, encoder.prompter.writer.stops), "")
        questions.skip(examples - 1)
        questions.add(row, prompt, question, answer.removesuffix(stop))

    def wanted_answers(self, examples: Sequence[Sequence[np.ndarray]]) -> list[np.ndarray]:
        """The sequences of a row's examples that the model should write."""
        return [example[0] for example in examples]
