"""What the tabular models have in common."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import SequenceClassifierOutput

from scarabs.errors import check_version
from scarabs.models.layers import MLP, FieldEmbedding, Logit
from scarabs.zoo import MODEL_TYPE_PREFIX, ZOO, complete_config

FORMAT_VERSION = 1
EMBEDDING_DEVIATION = 1e-2


class TabularConfig(PreTrainedConfig):
    """The layout of the features, and the settings that `scarabs.zoo` lists for the model.

    `tables` gives the `rows` of each embedding table. `fields` gives, for each input field, the indices of its
    `tables`, its `dense_size` if it has dense values, and for a sequence its `length` and `pooling`.
    """

    model_type: ClassVar[str]
    tables: list[dict[str, Any]] | None = None
    fields: list[dict[str, Any]] | None = None
    initial_logit: float = 0.0

    def __post_init__(self, **keys: Any) -> None:
        name = self.model_type.removeprefix(MODEL_TYPE_PREFIX)
        check_version(keys.setdefault("format_version", FORMAT_VERSION), FORMAT_VERSION, "The model's config.json")
        given = {key: keys[key] for key in ZOO[name].model_fields if key in keys}
        super().__post_init__(**keys | complete_config(name, given))

    def to_diff_dict(self) -> dict[str, Any]:
        # transformers would drop whatever equals today's default, and a saved model must outlive those.
        name = self.model_type.removeprefix(MODEL_TYPE_PREFIX)
        kept = ("format_version", *ZOO[name].model_fields)
        return super().to_diff_dict() | {key: getattr(self, key) for key in kept}


class TabularModel(PreTrainedModel):
    """A subclass builds its layers, calls `post_init`, and turns the fields' vectors into logits in `score`."""

    main_input_name = "ids"
    config: Any

    def __init__(self, config: TabularConfig, extra_width: int = 0) -> None:
        super().__init__(config)
        if not (config.tables and config.fields):
            raise ValueError("A tabular config needs `tables` and `fields`.")
        self.embedding = FieldEmbedding(config.tables, config.fields, config.embedding_size + extra_width)
        self.flat_size = len(config.fields) * config.embedding_size

    def mlp(self, size: int) -> MLP:
        return MLP(size, self.config.hidden_units, self.config.dropout, self.config.batch_norm)

    def score(self, vectors: Tensor) -> Tensor:
        """From (batch, fields, width) to (batch, 1)."""
        raise NotImplementedError

    def forward(
        self, ids: Tensor, values: Tensor | None = None, labels: Tensor | None = None
    ) -> SequenceClassifierOutput:
        """`logits` come before the sigmoid. With 0/1 `labels`, `loss` is the mean log loss."""
        logits = self.score(self.embedding(ids, values)).float()
        loss = None if labels is None else F.binary_cross_entropy_with_logits(logits, labels.view_as(logits).float())
        return SequenceClassifierOutput(loss=loss, logits=logits)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # transformers calls this after loading too, and only its own functions leave loaded weights alone.
        if isinstance(module, FieldEmbedding):
            module.reset(EMBEDDING_DEVIATION)
        elif isinstance(module, nn.Linear):
            initialization.xavier_normal_(module.weight)
            initialization.constant_(module.bias, self.config.initial_logit if isinstance(module, Logit) else 0.0)
        elif isinstance(module, nn.BatchNorm1d):
            super()._init_weights(module)
