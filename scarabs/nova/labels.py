"""The label of a 0.1.2 model: 0 or 1, or the number of a class."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from scarabs.core import metrics
from scarabs.core.errors import quoted
from scarabs.data import values
from scarabs.data.source import BadValue, column_of, in_column


@dataclass(frozen=True)
class Label:
    name: str
    classes: tuple[str, ...] = ()  # a classifier's, each with an output of its own

    @staticmethod
    def of(config: Mapping[str, Any], is_classifier: bool) -> "Label":
        name = config.get("label_name") or config.get("label_names", ["label"])[0]
        if not is_classifier:
            return Label(name)
        named = {int(at): text for at, text in (config.get("id2label") or {}).items()}
        return Label(name, tuple(named.get(at, f"LABEL_{at}") for at in range(len(named) or 2)))

    def encode(self, table: pa.Table) -> np.ndarray:
        count = len(self.classes) or 2
        known = {"false": 0, "true": 1} | {str(at): at for at in range(count)}
        known |= {text: at for at, text in enumerate(self.classes)}
        with in_column(self.name):
            found = values.keys(column_of(table, self.name))
            numbers = np.array([known.get(text, -1) for text in found.texts.to_pylist()], np.float32)
            if (numbers < 0).any():
                row, text = found.first_row(numbers < 0)
                wanted = f"a class from 0 to {count - 1}, or its name in id2label" if self.classes else "0 or 1"
                problem = f"is {quoted(text)}" if text else "is missing"
                raise BadValue(row, f"the label {problem}, but must be {wanted}. Correct or remove such rows.")
        return numbers[found.codes, None]

    def chosen(self, logits: np.ndarray) -> np.ndarray:
        return logits.argmax(1) if self.classes else (logits[:, 0] >= 0).astype(np.int64)

    def metrics(self, logits: np.ndarray, labels: np.ndarray) -> dict[str, float | None]:
        """With several classes, AUC and log loss are means over each class against the rest."""
        is_class = labels[:, None] == (np.arange(len(self.classes)) if self.classes else 1)
        areas = [metrics.roc_auc(own, is_it, ~is_it) for own, is_it in zip(logits.T, is_class.T, strict=True)]
        defined = [area for area in areas if area is not None]
        return {
            "roc_auc": float(np.mean(defined)) if defined else None,
            "log_loss": metrics.log_loss(logits.ravel(), is_class.ravel()),
            "accuracy": float(np.mean(self.chosen(logits) == labels)),
        }

    def predictions(self, logits: np.ndarray) -> pa.Table:
        chosen = self.chosen(logits)
        is_named = any(text != f"LABEL_{at}" for at, text in enumerate(self.classes))
        shown = logits.max(1) if len(self.classes) > 2 else logits[:, -1]
        prediction = pa.array(self.classes).take(chosen) if is_named else chosen
        return pa.table({"prediction": prediction, "probability": metrics.sigmoid(shown)})
