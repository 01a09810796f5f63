"""The rows of `grpo`: prompts, each with whatever its rewards need."""

from collections.abc import Mapping, Sequence
from datetime import date
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core.job import Job
from scarabs.data.source import BadValue, Chunk, Source, column_of, python_values
from scarabs.pretrained.causal.chat_encoder import ChatEncoder
from scarabs.pretrained.causal.chat_rows import ChatRoles, ChatRows
from scarabs.pretrained.causal.chats.examples import Answers
from scarabs.pretrained.causal.chats.formats import Reader, Row
from scarabs.pretrained.causal.chats.messages import Chat
from scarabs.pretrained.causal.packing import token_column
from scarabs.pretrained.causal.questions import Questions
from scarabs.training.tasks.encoder import Findings, Tallies, Use, with_tally

_ROLES = ChatRoles(["prompt"], [], optional=["answer", "messages", "text", "input", "system", "history", "tools"])
_ANSWER_COLUMNS = ("answer", "ground_truth", "solution", "completion", "output", "response", "target", "label")


def prompt_encoder() -> ChatEncoder:
    return ChatEncoder(PromptRows("grpo", _ROLES, token_columns=["tokens"], row_examples=lambda answers, row: []))


class PromptRows(ChatRows):
    has_answers_to_learn = False

    def further_columns(self, source: Source, names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
        source.adopt([names["answer"]] if "answer" in names else _ANSWER_COLUMNS)
        return _answer_columns(source.columns, names, ignored)

    def is_chat_model(self, encoder: ChatEncoder, job: Job) -> bool:
        """No answers show that a prompt is to be continued, so a model from elsewhere is asked as `generate` does."""
        return bool(encoder.model_source.start(job).record().get("is_chat", encoder.tokens.tokenizer.chat_template))

    def finish_fitting(self, encoder: ChatEncoder, job: Job) -> None:
        encoder.prompter.thinks = bool(encoder.model_source.start(job).record().get("thinks"))

    def encode(self, encoder: ChatEncoder, chunk: Chunk, use: Use) -> pa.Table:
        """`tokens` has the prompt. The right answer is not among them, so it follows as text."""
        assert encoder.grading
        answers = Answers(encoder.prompter.writer, encoder.max_length, encoder.is_all_chat)
        questions, prompts, expected = (
            Questions(encoder.grading, chunk, encoder.ignored, encoder.tokens.tokenizer),
            [],
            [],
        )
        names = _answer_columns(chunk.table.column_names, encoder.names, encoder.ignored)
        cells = {name: python_values(column_of(chunk.table, name)) for name in names}
        for row in Reader(chunk.table, self.formats, encoder.names, encoder.ignored):
            question = answers.question(row)
            if (tokens := self._prompt(encoder, answers, row, question)) is None:
                continue
            column = next((name for name in names if cells[name][row.number] not in (None, "")), None)
            if column:
                answer, is_message = _as_text(row, column, cells[column][row.number])
            else:
                answer, is_message = _answer_after(question, answers.conversation(row)), True
            prompts.append(~tokens)
            expected.append(answer)
            questions.add(row, tokens, question, answer, None if is_message else column)
        columns = {"tokens": token_column(prompts), "answer": pa.array(expected, pa.large_string())}
        tally = {**answers.tally, "kept": len(prompts), "rows_skipped": len(chunk) - len(prompts)}
        return with_tally(pa.table(columns | questions.columns()), tally)

    def _prompt(self, encoder: ChatEncoder, answers: Answers, row: Row, question: Chat | str) -> np.ndarray | None:
        """`None` if it is empty, or leaves no room for an answer."""
        is_plain = isinstance(question, str)
        if not (question.strip() if isinstance(question, str) else any(one["content"] for one in question.messages)):
            answers.tally["no prompt"] += 1
            return None
        with row.blame(next(iter(row.layout))):
            tokens = encoder.prompter.question_tokens(question, encoder.prompter.thinks)
        if len(tokens) >= encoder.max_length:
            answers.tally["cut off"] += 1
            return None
        answers.tally["plain" if is_plain else "chats"] += 1
        answers.tally["reasoned"] += encoder.prompter.thinks
        answers.note_length(len(tokens) + 1)
        return tokens

    def review_tallies(self, encoder: ChatEncoder, tallies: Tallies, findings: Findings) -> None:
        for split, tally in tallies.items():
            if tally["no prompt"]:
                findings.warnings.append(
                    f"Of the {split} rows, {tally['no prompt']:,} were left out for an empty prompt."
                )


def _answer_columns(columns: Sequence[str], names: Mapping[str, str], ignored: Sequence[str]) -> list[str]:
    """A row's right answer is in the first of these that it has filled in."""
    usual = [name for name in _ANSWER_COLUMNS if name not in (*ignored, *names.values())]
    return [name for name in ([names["answer"]] if "answer" in names else usual) if name in columns]


def _answer_after(question: Chat | str, whole: Chat | str) -> str | None:
    """A conversation may end with the right answer."""
    if isinstance(question, str) or isinstance(whole, str) or len(whole.messages) == len(question.messages):
        return None
    return whole.messages[len(question.messages)]["content"]


def _as_text(row: Row, column: str, cell: Any) -> tuple[str | None, bool]:
    """Also whether the cell holds messages, of which the last counts. Other objects are for the user's rewards."""
    if isinstance(cell, Decimal | date):
        return str(cell), False
    row = Row(row.number, {"answer": column}, {"answer": cell}, row.reader)
    try:
        if isinstance(answer := row.get("answer"), str):
            return answer, False
        return row.messages("answer", "assistant")[-1]["content"], True
    except (BadValue, IndexError):
        return None, False
