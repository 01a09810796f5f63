"""Supervised fine-tuning: the answers to prompts, or the assistant's turns in conversations."""

from collections.abc import Sequence

import numpy as np

from scarabs.pretrained.causal.chat_encoder import ChatEncoder
from scarabs.pretrained.causal.chat_rows import ChatRoles, ChatRows
from scarabs.pretrained.causal.chats.examples import Answers
from scarabs.pretrained.causal.chats.formats import Row
from scarabs.pretrained.causal.model_source import CausalModel
from scarabs.pretrained.causal.objective import NextTokens
from scarabs.training.tasks.task import Task

ROLES = ChatRoles(["prompt"], ["completion"], optional=["messages", "text", "input", "system", "history", "tools"])


def sft() -> Task:
    encoder = ChatEncoder(ChatRows("sft", ROLES, token_columns=["tokens"], row_examples=_learnt_turns))
    return Task("sft", encoder, CausalModel(), Imitation(), "text-generation")


class Imitation(NextTokens):
    key_groups = (*NextTokens.key_groups, "teacher", "temperature")


def _learnt_turns(answers: Answers, row: Row) -> list[Sequence[np.ndarray]]:
    return [[tokens] for tokens in answers.examples(row)]
