"""The span of a context that answers a question, if one does (Devlin et al. 2019, 4.2 and 4.3)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict
from itertools import islice
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa

from scarabs.data.cache import Split
from scarabs.data.cells import Cells, written
from scarabs.errors import quoted
from scarabs.pretrained.heads import ANSWERS
from scarabs.tasks.base import Findings, Use
from scarabs.tasks.rows import Example
from scarabs.tasks.rules import TEXT_METRICS
from scarabs.tasks.supervised import as_numbers, columns_of, table_of
from scarabs.tasks.text import TextTask, model_inputs, padded, training_sizes
from scarabs.text.overlap import answer_scores
from scarabs.text.windows import Tokenized, Window
from scarabs.text.words import WORD, occurrences

if TYPE_CHECKING:
    import torch

    from scarabs.tasks.base import Batch

_FORM = '{"text": "Paris", "answer_start": 17}'
_GUESSED_WORDS = 3  # the mean length of SQuAD's answers


class QuestionAnsweringTask(TextTask):
    name, head, default_model = "question_answering", ANSWERS, "distilbert/distilbert-base-cased-distilled-squad"
    inputs, labels = ("question", "context"), ("answers",)
    metric_signs = TEXT_METRICS[name]
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 16, "learning_rate": 5e-5, "epochs": 2}
    stored = (*TextTask.stored, "longest_answer", "may_abstain")
    default_length = 384
    longest_answer, may_abstain = 30, False  # in tokens; and whether training had unanswerable questions

    def _answers(self, cells: Cells, context: str) -> list[tuple[str, int]]:
        """Each with its offset. One that is given as text alone is looked for."""
        cell = cells.nested("answers")
        plain = [cell] if isinstance(cell, str | int | float) else cell
        if isinstance(plain, list) and all(isinstance(item, str | int | float) for item in plain):
            given: list[dict[str, Any]] = [{"text": item} for item in plain]
        else:
            given = cells.objects("answers", _FORM)
        found = []
        for answer in given:
            if not isinstance(answer.get("text"), str | int | float):
                raise cells.bad("answers", f"{quoted(answer)} has no text. Write it as {_FORM}.")
            if not (text := written(answer["text"])).strip():
                continue
            start = cells.offset("answers", answer.get("answer_start", answer.get("start")))
            places = [] if start is not None and context.startswith(text, start) else occurrences(text, context)
            if start is not None and not context.startswith(text, start):
                fix = f"It is at {places[0][0]}" if places else "It is nowhere in the context"
                there = quoted(context[start : start + len(text)])
                raise cells.bad("answers", f"the context has {there} at {start}, not {quoted(text)}. {fix}.")
            if start is None and not places:
                raise cells.bad("answers", f"the context does not hold {quoted(text)}. Copy the answer from it.")
            found.append((text, places[0][0] if start is None else start))
        return found

    def examples(self, cells: Cells, use: Use) -> list[Example]:
        tokenizer, question, context = self.tokens.tokenizer, cells.text("question").lstrip(), cells.text("context")
        answers: Any = None if use == "predict" else self._answers(cells, context)
        asked, most = (
            tokenizer.backend_tokenizer.encode(question, add_special_tokens=False).offsets,
            self.max_length // 2,
        )
        cells.tally["long question"] += len(asked) > most
        whole = Tokenized.of(tokenizer, context, question[: asked[most][0]] if len(asked) > most else question)
        self.count_unknown(whole.tokens, cells.tally)
        if use != "train":
            about = {"whole": asdict(whole), "context": context, "answers": answers and [text for text, _ in answers]}
            return [self.example(whole, about=about)]
        span = whole.covering(answers[0][1], answers[0][1] + len(answers[0][0])) if answers else range(0)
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

    def conclude(self, tallies: Mapping[str, Counter[str]], findings: Findings) -> None:
        super().conclude(tallies, findings)
        if tally := tallies.get("train"):
            sizes = training_sizes(tallies, "answer") or {0: 1}
            usual = np.quantile(list(sizes), 0.99, weights=list(sizes.values()), method="inverted_cdf")
            self.longest_answer, self.may_abstain = max(int(usual), 30), tally["unanswerable"] > 0

    def outputs(self) -> dict[str, Any]:
        return {"names": ["LABEL_0", "LABEL_1"]}  # transformers' own, for the start and the end

    def training_batch(self, rows: list[Example]) -> Batch:
        return self.inputs_of(rows) | {"targets": padded([row["targets"] for row in rows], 0)}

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
        found = self.by_window(model, rows, lambda inputs, _: as_numbers(self._logits(model, inputs)))
        return columns_of(list(map(self._answered, rows, found)))

    def _answered(self, row: dict[str, Any], windows: list[tuple[Window, np.ndarray]]) -> dict[str, Any]:
        """The best span of any window, unless every window's first token, which stands for no answer, does better."""
        spans, abstentions = [], []
        for window, logits in windows:
            total = np.logaddexp.reduce(logits.astype(np.float64)).sum()
            abstentions.append((logits[0].sum(), total))
            if window.held:
                starts, ends = logits[window.shift + window.held.start :][: len(window.held)].T
                ends = np.append(ends, [-np.inf] * (self.longest_answer - 1))
                scores = starts[:, None] + np.lib.stride_tricks.sliding_window_view(ends, self.longest_answer)
                first, more = np.unravel_index(scores.argmax(), scores.shape)
                spans.append((scores.max(), total, window.held[first], window.held[first + more]))
        text, start, end, (score, total) = "", None, None, min(abstentions)
        if spans and not (self.may_abstain and score > max(spans)[0]):
            score, total, first, last = max(spans)
            start, end = row["whole"]["starts"][first], row["whole"]["ends"][last]
            text = row["context"][start:end]
        found = {"prediction": text, "probability": float(np.exp(score - total))}
        found |= {"prediction_start": start, "prediction_end": end}
        if row["answers"] is None:
            return found
        return found | {"scores": answer_scores(text, row["answers"]), "label": row["answers"]}

    def metrics(self, observed: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        return dict(zip(self.metric_signs, np.mean(observed["scores"].tolist(), 0).tolist(), strict=True))

    def baseline(self, train: Split, valid: Split) -> dict[str, float | None]:
        """No answer where the model may give none, and otherwise the context's first words."""
        scores = [
            answer_scores("" if self.may_abstain else _first_words(row["context"]), row["answers"])
            for row in self.scored_rows(valid)
        ]
        return self.metrics({"scores": np.array(scores)})

    def predictions(self, observed: Mapping[str, np.ndarray]) -> pa.Table:
        places = dict.fromkeys(("prediction_start", "prediction_end"), pa.int64())
        return table_of(observed, {"prediction": pa.string(), "probability": pa.float64(), **places})


def _first_words(text: str) -> str:
    ends = [word.end() for word in islice(WORD.finditer(text), _GUESSED_WORDS)]
    return text[: max(ends, default=0)]
