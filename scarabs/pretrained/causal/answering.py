"""What the objectives on chats share: validation that generates answers and scores them, where a job asks for it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.pretrained.causal.chat_encoder import ChatEncoder
from scarabs.pretrained.causal.grader import Grader
from scarabs.pretrained.causal.grading import MATCHES, Grading
from scarabs.pretrained.causal.objective import NextTokens
from scarabs.pretrained.causal.questions import Question, questions_in
from scarabs.training.tasks.objective import Batch, Metrics, Observed

if TYPE_CHECKING:
    from scarabs.pretrained.causal.decoding import Decoder, Group

_QUESTIONS_AT_ONCE = 64
_OF_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty"}


class Answering(NextTokens):
    encoder: ChatEncoder
    key_groups: Collection[str] = ("answers",)
    takes_own_metrics = True
    _precision = "fp32"  # of the run, for the models that it only reads
    _micro_batch_size: int | None = None
    _grader: Grader | None = None
    _decoder: Decoder | None = None

    @property
    def metric_signs(self) -> Mapping[str, int]:  # type: ignore[override]
        """What a job asks to have measured on the answers comes first, and so chooses the best model."""
        return {**_signs(self.encoder.grading), **super().metric_signs}

    @property
    def scoring_batch_size(self) -> int:  # type: ignore[override]
        return _QUESTIONS_AT_ONCE if self.encoder.grading else NextTokens.scoring_batch_size

    def possible_metrics(self, job: Job) -> Collection[str]:
        return [*_signs(Grading.of(job)), *super().possible_metrics(job), *MATCHES]

    def optional_metrics(self) -> Collection[str]:
        return MATCHES

    def ask_for_metrics(self, names: Sequence[str]) -> None:
        encoder, settings = self.encoder, self.encoder.prompter.settings
        if not (names or encoder.grading):
            return
        sampling = settings.model_dump(include=_OF_SAMPLING, exclude_none=True)
        if odd := [key for key, value in sampling.items() if (key, value) != ("temperature", 0)]:
            raise InputError(f"Answers are scored as greedy search gives them, so {odd[0]} has no effect. Remove it.")
        encoder.grading = (encoder.grading or Grading()).with_metrics(names)
        if encoder.stated_answer_length:
            encoder.grading = replace(encoder.grading, max_new_tokens=encoder.stated_answer_length)

    def rewards(self) -> Sequence[str]:
        return self.encoder.grading.rewards if self.encoder.grading else ()

    def check_job(self, job: Job) -> None:
        super().check_job(job)
        if Grading.of(job):
            is_scored = job.data.valid is not None or job.data.holds_out or job.data.test is not None
            if job.train.rewards and not is_scored and job.task != "grpo":
                raise InputError("train.rewards has no effect: there are no validation or test rows. Remove it.")
            return
        for key in ("train.max_new_tokens", "train.pattern", "train.reward_weights"):
            if not job.is_default(key):
                raise InputError(f"{key} has no effect: neither train.rewards nor train.metrics is set. Remove it.")

    def cache_settings(self, job: Job) -> Any:
        return asdict(grading) if (grading := Grading.of(job)) else None

    def train_defaults(self, job: Job) -> Mapping[str, Any]:
        if Grading.of(job) and not self.encoder.grading:  # the run has the preprocessing that it began with
            raise InputError(
                "A run that an earlier release began cannot score generated answers. Remove train.metrics."
            )
        return super().train_defaults(job)

    def configure(self, model: Any, job: Job | None) -> None:
        super().configure(model, job)
        self._decoder = None
        if job:
            self._precision, self._micro_batch_size = job.train.precision, job.train.micro_batch_size
            self.model_source.is_trusted = job.model.trust_remote_code

    def collate(self, table: pa.Table, reads_last_tokens: bool = False) -> Batch:
        batch = super().collate(table, reads_last_tokens)
        return batch | {"questions": questions} if (questions := questions_in(table)) else batch

    # Generating and scoring

    def grader(self, model: Any) -> Grader:
        grading = self.encoder.grading
        assert grading
        if not (self._grader and self._grader.grading == grading):
            self._grader = Grader(grading, model, self._precision, self.model_source.is_trusted)
        return self._grader

    def answers(
        self,
        model: Any,
        questions: Sequence[Question],
        size: int = 1,
        temperature: float = 0.0,
        seeds: Sequence[Sequence[int]] = (),
    ) -> tuple[list[Group], list[list[str]]]:
        """For each question its group, and the texts of that."""
        from scarabs.pretrained.causal.decoding import Decoder, Group
        from scarabs.pretrained.causal.generation import answer_text
        from scarabs.pretrained.causal.sampling import answer

        assert self.encoder.grading
        self._decoder = self._decoder or Decoder(model)
        groups, stops = [Group(question.tokens, size) for question in questions], self.encoder.prompter.stops(model)
        answer(self._decoder, groups, stops, self.encoder.grading.max_new_tokens, temperature, seeds)
        tokenizer = self.encoder.tokens.tokenizer
        return groups, [[answer_text(tokenizer, one.prompt, own, stops) for own in one.answers] for one in groups]

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        observed = super().observe(model, batch)
        return observed | self.observe_answers(model, batch["questions"]) if "questions" in batch else observed

    def observe_answers(self, model: Any, questions: Sequence[Question | None]) -> dict[str, np.ndarray]:
        """An example that is not asked has the length 0."""
        grader, stops, count = self.grader(model), self.encoder.prompter.stops(model), len(questions)
        asked = {at: question for at, question in enumerate(questions) if question}
        observed = {
            "texts": np.full(count, "", object),
            "labels": np.full(count, None, object),
            "scores": np.zeros((count, len(grader.rewards))),
            "lengths": np.zeros(count, int),
            "unfinished": np.zeros(count, bool),
        }
        for (at, question), group, texts in zip(asked.items(), *self.answers(model, list(asked.values())), strict=True):
            observed["texts"][at], observed["labels"][at] = texts[0], question.answer
            observed["scores"][at] = grader.scores(question, texts)[0]
            observed["lengths"][at] = len(group.answers[0])
            observed["unfinished"][at] = group.answers[0][-1] not in stops
        return observed

    def metrics(self, observed: Observed) -> Metrics:
        return self._answer_metrics(observed) | self.usual_metrics(observed)

    def usual_metrics(self, observed: Observed) -> Metrics:
        return super().metrics(observed)

    def _answer_metrics(self, observed: Observed) -> Metrics:
        if not ("lengths" in observed and (grading := self.encoder.grading)):
            return {}
        scores, is_asked = observed["scores"], observed["lengths"] > 0
        values = {"reward": grading.total(scores)} if grading.rewards else {}
        values |= dict(zip(grading.score_names, scores.T, strict=True))
        values |= {"answer_length": observed["lengths"], "unfinished": observed["unfinished"]}
        return {name: float(own[is_asked].mean()) if is_asked.any() else None for name, own in values.items()}

    def predictions(self, observed: Observed) -> pa.Table:
        table = super().predictions(observed)
        return table.filter(observed["lengths"] > 0) if "lengths" in observed else table

    def truths(self, observed: Observed) -> dict[str, Any]:
        return {"label": observed["labels"][observed["lengths"] > 0]}


def _signs(grading: Grading | None) -> dict[str, int]:
    return dict.fromkeys([*(["reward"] if grading.rewards else []), *grading.score_names], 1) if grading else {}
