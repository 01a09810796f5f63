"""The span of a context that answers a question, if one does (Devlin et al. 2019, 4.2 and 4.3)."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.data.cache import Split
from scarabs.data.cells import Cells
from scarabs.data.known import KnownColumns
from scarabs.data.source import Source
from scarabs.pretrained.heads import ANSWERS
from scarabs.pretrained.model_source import Transformers
from scarabs.pretrained.observations import as_numbers, columns_of, table_of
from scarabs.pretrained.text.batches import TextObjective, by_window, model_inputs
from scarabs.pretrained.text.encoder import MULTILINGUAL_ENCODER, TextEncoder, training_sizes
from scarabs.pretrained.text.spans.annotations import answers_in, marks_of_answers
from scarabs.pretrained.text.spans.offsets import settle_countings
from scarabs.pretrained.text.spans.overlap import answer_scores
from scarabs.pretrained.text.spans.windows import Tokenized, Window
from scarabs.pretrained.text.spans.words import WORD
from scarabs.training.tasks.encoder import Findings, Roles, Tallies, Use
from scarabs.training.tasks.objective import Batch, Metrics, Observed
from scarabs.training.tasks.rows import Example
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    import torch


DEFAULT_MODEL = "distilbert/distilbert-base-cased-distilled-squad"
_GUESSED_WORDS = 3  # the mean length of SQuAD's answers


def question_answering() -> Task:
    model_source = Transformers(ANSWERS, DEFAULT_MODEL, MULTILINGUAL_ENCODER)
    return Task("question_answering", QuestionEncoder(), model_source, AnswerObjective(), "question-answering")


class QuestionEncoder(TextEncoder):
    roles = Roles(inputs=("question", "context"), labels=("answers",))
    stored = (*TextEncoder.stored, "longest_answer", "may_abstain")
    default_length = 384
    longest_answer = 30  # in tokens
    may_abstain = False  # whether training had unanswerable questions

    def known_columns(self) -> KnownColumns:
        """The role's own name has nested files opened as SQuAD."""
        known = super().known_columns()
        return replace(known, names=[*known.names, "question"])

    def check_sources(self, sources: Sequence[Source], labelled: bool) -> None:
        super().check_sources(sources, labelled)
        if labelled:
            settle_countings(sources, self.names, marks_of_answers)

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        question, context = cells.text("question").lstrip(), cells.text("context")
        answers, first = (None, None) if use == "predict" else answers_in(cells, context)
        tokenizer, most = self.tokens.tokenizer, self.max_length // 2
        offsets = tokenizer.backend_tokenizer.encode(question, add_special_tokens=False).offsets
        cells.tally["long question"] += len(offsets) > most
        if len(offsets) > most:
            question = question[: offsets[most][0]]
        whole = Tokenized.of(tokenizer, context, question)
        self.count_unknown(whole.tokens, cells.tally)
        if use != "train":
            about = {"whole": asdict(whole), "context": context, "answers": answers}
            return [self.example(whole, about=about)]
        span = whole.covering(*first) if first else range(0)
        windows = whole.windows(self.max_length)
        holds = [bool(span) and span[0] in window.held and span[-1] in window.held for window in windows]
        cells.tally.update([f"answer of {len(span)}" if answers else "unanswerable"])
        if answers and not any(holds):
            cells.tally["unreachable"] += 1
            return []
        return [
            self.example(window, [window.shift + span[0], window.shift + span[-1]] if has_it else [0, 0])
            for window, has_it in zip(windows, holds, strict=True)
        ]

    def remarks(self) -> Mapping[str, str]:
        return {
            **super().remarks(),
            "long question": "questions are cut to half of data.max_length",
            "unreachable": f"answers fit no window of data.max_length ({self.max_length:,}), and are left out",
        }

    def review_tallies(self, tallies: Tallies, findings: Findings) -> None:
        super().review_tallies(tallies, findings)
        if tally := tallies.get("train"):
            sizes = training_sizes(tallies, "answer") or {0: 1}
            usual = np.quantile(list(sizes), 0.99, weights=list(sizes.values()), method="inverted_cdf")
            self.longest_answer = max(int(usual), 30)
            self.may_abstain = tally["unanswerable"] > 0

    def outputs(self) -> dict[str, Any]:
        return {"names": ["LABEL_0", "LABEL_1"]}  # transformers' own, for the start and the end


class AnswerObjective(TextObjective):
    encoder: QuestionEncoder
    metric_signs: Mapping[str, int] = {"f1": 1, "exact_match": 1}
    defaults: Mapping[str, Any] = {"batch_size": 16, "learning_rate": 5e-5, "epochs": 2}

    def _logits(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        """(windows, places, 2). Padding is left out of the softmax, or a loss would depend on its batch."""
        import torch

        found = model(**model_inputs(batch))
        logits = torch.stack([found.start_logits, found.end_logits], 2).float()
        return logits.masked_fill(batch["attention_mask"][..., None] == 0, -1e9)

    def loss(self, model: Callable[..., Any], batch: Batch) -> torch.Tensor:
        from torch.nn.functional import cross_entropy

        return cross_entropy(self._logits(model, batch), batch["targets"], reduction="sum") / 2

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        rows = [row["about"] for row in batch["rows"]]
        found = by_window(self.encoder, model, rows, lambda inputs, _: as_numbers(self._logits(model, inputs)))
        return columns_of(list(map(self._answered, rows, found)))

    def _answered(self, row: dict[str, Any], windows: list[tuple[Window, np.ndarray]]) -> dict[str, Any]:
        """The best span of any window, unless every window's first token, which stands for no answer, does better."""
        spans, abstentions = [], []
        for window, logits in windows:
            total = np.logaddexp.reduce(logits.astype(np.float64)).sum()
            abstentions.append((logits[0].sum(), total))
            if window.held:
                starts, ends = logits[window.shift + window.held.start :][: len(window.held)].T
                ends = np.append(ends, [-np.inf] * (self.encoder.longest_answer - 1))
                scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, self.encoder.longest_answer)
                first, more = np.unravel_index(scores.argmax(), scores.shape)
                spans.append((scores.max(), total, window.held[first], window.held[first + more]))
        text, start, end = "", None, None
        score, total = min(abstentions)
        if spans and not (self.encoder.may_abstain and score > max(spans)[0]):
            score, total, first, last = max(spans)
            start, end = row["whole"]["starts"][first], row["whole"]["ends"][last]
            text = row["context"][start:end]
        found = {"prediction": text, "probability": float(np.exp(score - total))}
        found |= {"prediction_start": start, "prediction_end": end}
        if row["answers"] is None:
            return found
        return found | {"scores": answer_scores(text, row["answers"]), "label": row["answers"]}

    def metrics(self, observed: Observed) -> Metrics:
        return dict(zip(self.metric_signs, np.mean(observed["scores"].tolist(), 0).tolist(), strict=True))

    def baseline(self, train: Split, valid: Split) -> Metrics:
        """No answer where the model may give none, and otherwise the context's first words."""
        scores = [
            answer_scores("" if self.encoder.may_abstain else _first_words(row["context"]), row["answers"])
            for row in self.encoder.scored_rows(valid)
        ]
        return self.metrics({"scores": np.array(scores)})

    def predictions(self, observed: Observed) -> pa.Table:
        places = dict.fromkeys(("prediction_start", "prediction_end"), pa.int64())
        return table_of(observed, {"prediction": pa.string(), "probability": pa.float64(), **places})


def _first_words(text: str) -> str:
    ends = [word.end() for word in islice(WORD.finditer(text), _GUESSED_WORDS)]
    return text[: max(ends, default=0)]
