"""The kinds of model that tasks ask transformers for."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from scarabs.data.labels.reading import FLAGS


@dataclass(frozen=True)
class Head:
    auto_name: str
    what: str
    peft_type: str | None
    is_added: bool = True  # whether a base may come without it

    @property
    def auto_class(self) -> Any:
        import_module("scarabs.models")  # registers our own
        return getattr(import_module("transformers"), self.auto_name)

    def fits(self, config: Any) -> bool:
        return type(config) in self.auto_class._model_mapping or self.auto_name in getattr(config, "auto_map", {})

    def was_saved_with(self, config: Any) -> bool:
        """Whether the weights beside this config include such a head."""
        return any(self.auto_name.removeprefix("AutoModel") in name for name in config.architectures or ())


CAUSAL = Head("AutoModelForCausalLM", "a causal language model", "CAUSAL_LM", is_added=False)
SEQ2SEQ = Head("AutoModelForSeq2SeqLM", "an encoder-decoder", "SEQ_2_SEQ_LM", is_added=False)
MASKED = Head("AutoModelForMaskedLM", "one that guesses masked tokens", None, is_added=False)
TEXTS = Head("AutoModelForSequenceClassification", "one that classifies text", "SEQ_CLS")
TOKENS = Head("AutoModelForTokenClassification", "one that classifies tokens", "TOKEN_CLS")
# peft's own class for this task drops token_type_ids, which tell the question from its context.
ANSWERS = Head("AutoModelForQuestionAnswering", "one that finds answers", None)
IMAGES = Head("AutoModelForImageClassification", "one that classifies images", None)
ENCODER = Head("AutoModel", "an encoder", None)
HEADS = {head.auto_name: head for head in (CAUSAL, SEQ2SEQ, MASKED, TEXTS, TOKENS, ANSWERS, IMAGES, ENCODER)}


def is_unnamed(names: Sequence[str]) -> bool:
    """Whether a head's outputs have only the names that transformers makes up."""
    return all(name == f"LABEL_{row}" for row, name in enumerate(names))


def kept_rows(names: list[str], earlier: Mapping[int, str]) -> dict[str, int]:
    """Each label's row in a head whose `id2label` is `earlier`. A new label has none."""
    if len(names) == len(earlier) == 1:
        return {names[0]: 0}
    exact = {name: int(row) for row, name in earlier.items()}
    plain = {_plain(name): row for name, row in exact.items()}
    if rows := {name: exact.get(name, plain[_plain(name)]) for name in names if _plain(name) in plain}:
        return rows
    # Numbers stand for the model's own order, and so do no and yes.
    numbers = {name: int(name) if name.isdecimal() else FLAGS.get(name.casefold(), -1) for name in names}
    found, all_rows = set(numbers.values()), set(range(len(earlier)))
    has_no_names = is_unnamed([name for _, name in sorted(earlier.items())])
    return numbers if found == all_rows or (has_no_names and found < all_rows) else {}


def _plain(name: str) -> str:
    """`NOT_ENTAILMENT` and `not entailment` are one name, and `-1` and `1` are two."""
    return re.sub(r"(?<=\w)[\s_-]+(?=\w)", " ", name.strip()).casefold()
