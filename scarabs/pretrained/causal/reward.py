"""A reward model (Ouyang et al. 2022): one score for a prompt with its answer, learnt from pairs of answers."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from scarabs.core.errors import InputError
from scarabs.core.job import Job
from scarabs.data.cache import Split
from scarabs.data.loader import Examples
from scarabs.data.source import BadValue, Chunk
from scarabs.pretrained.causal.chat_encoder import SCORE_APART, ChatEncoder
from scarabs.pretrained.causal.chat_rows import WITHOUT_A_LIMIT, ChatRows
from scarabs.pretrained.causal.chats.examples import SIDES, WholeAnswers
from scarabs.pretrained.causal.chats.formats import Reader
from scarabs.pretrained.causal.chats.messages import BadChat
from scarabs.pretrained.causal.model_source import CHAT_MODEL, turn_dropout_off
from scarabs.pretrained.causal.other_models import check_reward_model, frozen_model
from scarabs.pretrained.causal.packing import TOKENS_IN_A_PASS, sequences_in, token_column
from scarabs.pretrained.causal.pairs import PAIR_ROLES, PAIR_SIGNS, pair_metrics
from scarabs.pretrained.causal.questions import Question
from scarabs.pretrained.heads import CAUSAL, TEXTS, Head
from scarabs.pretrained.model_source import Transformers, prepare_for_training
from scarabs.pretrained.named import Named, longest_sequence
from scarabs.pretrained.text.batches import padded
from scarabs.pretrained.tokens import Tokens
from scarabs.training.tasks.encoder import Use, with_tally
from scarabs.training.tasks.loading import load_task
from scarabs.training.tasks.objective import Batch, Metrics, Objective, Observed
from scarabs.training.tasks.task import Task

if TYPE_CHECKING:
    from torch import Tensor


def reward() -> Task:
    encoder = ChatEncoder(ScoredRows("dpo", PAIR_ROLES, SIDES, WholeAnswers.pairs))
    return Task("reward", encoder, ScoringModel(), BradleyTerry(), "text-classification")


class ScoredRows(ChatRows):
    answers_class = WholeAnswers
    scored_formats = "reward"

    def finish_fitting(self, encoder: ChatEncoder, job: Job) -> None:
        encoder.untrained_markers = ()  # it writes no tokens
        tokenizer = encoder.tokens.tokenizer
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def encode(self, encoder: ChatEncoder, chunk: Chunk, use: Use) -> pa.Table:
        """To predict, a row's one answer is `chosen`."""
        if use != "predict":
            return super().encode(encoder, chunk, use)
        answers, columns = _any_answers(encoder), dict[str, list[np.ndarray]]()
        for row in Reader(chunk.table, "reward", encoder.names, encoder.ignored):
            if "chosen" in row.layout:
                if all(row.get(role) is None for role in SIDES):
                    problem = f"this row has neither answer of a pair. {SCORE_APART}"
                    raise BadValue(row.number, problem, row.layout["chosen"])
                found = [answers.last_answer(row, role)[0] for role in SIDES]
            else:
                found = answers.examples(row)
            for name, tokens in zip(SIDES, found, strict=False):
                columns.setdefault(name, []).append(tokens)
        encoded = pa.table({name: token_column(sequences) for name, sequences in columns.items()})
        return with_tally(encoded, {"kept": len(chunk), "truncated": answers.tally["truncated"]})


def _any_answers(encoder: ChatEncoder) -> WholeAnswers:
    """Any answer gets a score, even an empty one, and is cut only to what the model takes."""
    answers = WholeAnswers(encoder.prompter.writer, encoder.prompter.limit or WITHOUT_A_LIMIT, encoder.is_all_chat)
    answers.keeps_empty_answers = True
    return answers


@dataclass
class ScoringModel(Transformers):
    head: Head = TEXTS
    default_model: str = CHAT_MODEL
    adapter_factor: float = 10

    key_groups = Transformers.key_groups | {"causal", "deepspeed"}
    stored = ()
    encoder: ChatEncoder = field(init=False, repr=False)

    def outputs(self) -> dict[str, Any]:
        """A decoder of transformers scores the last token that is not padding."""
        padding = self.encoder.tokens.tokenizer.pad_token_id
        return {"names": ["score"], "problem_type": "regression", "pad_token_id": padding}

    def _pace(self, job: Job, examples: int, defaults: Mapping[str, Any]) -> dict[str, Any]:
        return {"warmup_steps": min(examples // (4 * (job.train.batch_size or defaults["batch_size"])), 20)}

    def _with_head_rate(self, model: Any, job: Job) -> Any:
        """DeepSpeed gives all weights one learning rate."""
        return model

    def configure(self, model: Any, job: Job | None) -> None:
        if job:
            prepare_for_training(model, job)
        turn_dropout_off(model)


class BradleyTerry(Objective):
    """The chance that the chosen answer is preferred is the sigmoid of the difference in scores."""

    encoder: ChatEncoder
    metric_signs = PAIR_SIGNS
    defaults: Mapping[str, Any] = {"batch_size": 16, "learning_rate": 2e-5, "epochs": 1}
    scoring_batch_size = 8
    scores_as_trained, takes_own_metrics = True, False

    def configure(self, model: Any, job: Job | None) -> None:
        self.encoder.prompter.limit = _longest_input(model.config)

    def collate(self, table: pa.Table) -> Batch:
        """The chosen answers, and then any rejected ones."""
        sides = [name for name in SIDES if name in table.column_names]
        sequences = [tokens for name in sides for tokens in sequences_in(table, name)]
        return {
            "input_ids": padded(sequences, self.encoder.tokens.tokenizer.pad_token_id),
            "attention_mask": padded([np.ones_like(tokens) for tokens in sequences], 0),
            "rows": len(table),
        }

    def passes(self, examples: Examples, size: int | None) -> list[Examples]:
        longest = max(pc.max(pc.list_value_length(examples.table[name])).as_py() for name in SIDES)
        return examples.cut(size or max(TOKENS_IN_A_PASS // (2 * longest), 1))

    def token_count(self, examples: Examples) -> int:
        return sum(len(pc.list_flatten(examples.table[name])) for name in SIDES)

    def scores(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        """(sides, rows)."""
        output = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False)
        return output.logits.float().view(-1, batch["rows"])

    def loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        from torch.nn.functional import logsigmoid

        chosen, rejected = self.scores(model, batch)
        return -logsigmoid(chosen - rejected).sum()

    def observe(self, model: Any, batch: Batch) -> dict[str, np.ndarray]:
        return dict(zip(SIDES, self.scores(model, batch).cpu().numpy(), strict=False))

    def metrics(self, observed: Observed) -> Metrics:
        margins = observed["chosen"].astype(np.float64) - observed["rejected"]
        return pair_metrics(margins, np.logaddexp(0, -margins))

    def baseline(self, train: Split, valid: Split) -> Metrics:
        return self.metrics(dict.fromkeys(SIDES, np.zeros(1)))

    def predictions(self, observed: Observed) -> pa.Table:
        names = {"chosen": "prediction", "rejected": "rejected_prediction"}
        return pa.table({names[side]: scores for side, scores in observed.items()})


def _longest_input(config: Any) -> int | None:
    """RoBERTa's first two positions are not for tokens."""
    limit = longest_sequence(config)
    return limit - 2 if limit and "roberta" in config.model_type else limit


class RewardModel:
    """A finished one as a reward: a model of this task, or another's that has a chat template."""

    def __init__(self, named: Named, beside: Any, precision: str) -> None:
        check_reward_model(named)
        if named.folder and named.record():
            task = load_task(named.folder)
        else:
            task, tokenizer = reward(), replace(named, head=CAUSAL).tokenizer()
            assert isinstance(task.encoder, ChatEncoder)
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            task.encoder.use_tokenizer(Tokens(tokenizer, []), WITHOUT_A_LIMIT, is_chat=True)
            task.encoder.is_all_chat = True
        assert isinstance(task.encoder, ChatEncoder) and isinstance(task.objective, BradleyTerry)
        self.name, self.encoder, self.objective = named.name, task.encoder, task.objective
        self.model = frozen_model(named, beside, precision)
        if self.model.config.pad_token_id is None:
            self.model.config.pad_token_id = self.encoder.tokens.tokenizer.pad_token_id
        self.encoder.tokens.tokenizer.pad_token_id = self.model.config.pad_token_id
        self.objective.configure(self.model, None)

    def scores(self, question: Question, completions: Sequence[str]) -> list[float]:
        from scarabs.training.world import on_device

        answers = _any_answers(self.encoder)
        try:
            encoded = pa.table({"chosen": token_column([answers.reply(question.prompt, one) for one in completions])})
        except BadChat as bad:
            raise InputError(f"{question.place}: the reward model {self.name} cannot read this: {bad}") from None
        size = max(TOKENS_IN_A_PASS // pc.max(pc.list_value_length(encoded["chosen"])).as_py(), 1)
        batches = (self.objective.collate(encoded.slice(at, size)) for at in range(0, len(encoded), size))
        found = (self.objective.scores(self.model, on_device(batch, self.model.device))[0] for batch in batches)
        return [score for scores in found for score in scores.tolist()]
