"""Answers from a model in training or under evaluation, with their scores."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from scarabs.pretrained.causal.decoding import Decoder, Group
from scarabs.pretrained.causal.generation import answer_text
from scarabs.pretrained.causal.grader import Grader
from scarabs.pretrained.causal.prompts import Prompter
from scarabs.pretrained.causal.questions import Question
from scarabs.pretrained.causal.sampling import answer


class Answerer:
    def __init__(self, model: Any, prompter: Prompter, grader: Grader) -> None:
        self.decoder, self.grader = Decoder(model), grader
        self.tokenizer, self.stops = prompter.tokenizer, prompter.stops(model)

    def answers(
        self,
        questions: Sequence[Question],
        size: int = 1,
        temperature: float = 0.0,
        seeds: Sequence[Sequence[int]] = (),
    ) -> tuple[list[Group], list[list[str]]]:
        """For each question its group, and the texts of that."""
        groups = [Group(question.tokens, size) for question in questions]
        answer(self.decoder, groups, self.stops, self.grader.grading.max_new_tokens, temperature, seeds)
        texts = [[answer_text(self.tokenizer, one.prompt, own, self.stops) for own in one.answers] for one in groups]
        return groups, texts

    def observe(self, questions: Sequence[Question | None]) -> dict[str, np.ndarray]:
        """Of greedy answers. An example that is not asked has the length 0."""
        count, asked = len(questions), {at: question for at, question in enumerate(questions) if question}
        observed = {
            "texts": np.full(count, "", object),
            "labels": np.full(count, None, object),
            "scores": np.zeros((count, len(self.grader.rewards))),
            "lengths": np.zeros(count, int),
            "unfinished": np.zeros(count, bool),
        }
        for (at, question), group, texts in zip(asked.items(), *self.answers(list(asked.values())), strict=True):
            observed["texts"][at], observed["labels"][at] = texts[0], question.answer
            observed["scores"][at] = self.grader.scores(question, texts)[0]
            observed["lengths"][at] = len(group.answers[0])
            observed["unfinished"][at] = group.answers[0][-1] not in self.stops
        return observed
