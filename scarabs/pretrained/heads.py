"""The kinds of model that tasks ask transformers for."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import Any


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
TEXTS = Head("AutoModelForSequenceClassification", "one that classifies text", "SEQ_CLS")
TOKENS = Head("AutoModelForTokenClassification", "one that classifies tokens", "TOKEN_CLS")
# peft's own class for this task drops token_type_ids, which tell the question from its context.
ANSWERS = Head("AutoModelForQuestionAnswering", "one that finds answers", None)
IMAGES = Head("AutoModelForImageClassification", "one that classifies images", None)
ENCODER = Head("AutoModel", "an encoder", None)
HEADS = {head.auto_name: head for head in (CAUSAL, SEQ2SEQ, TEXTS, TOKENS, ANSWERS, IMAGES, ENCODER)}


def kept_rows(names: list[str], earlier: Mapping[int, str]) -> dict[str, int]:
    """Each label's row in a head whose `id2label` is `earlier`. A new label has none."""
    known = {name: int(row) for row, name in earlier.items()}
    are_numbers = names == list(map(str, range(len(names))))
    if len(names) == len(known) and (len(names) == 1 or are_numbers):
        return {name: row for row, name in enumerate(names)} | known  # numbers stand for the model's own order
    return known
