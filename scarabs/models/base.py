"""What the tabular models have in common."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.modeling_outputs import SequenceClassifierOutput

from scarabs.core.errors import check_version
from scarabs.core.zoo import MODEL_TYPE_PREFIX, ZOO, stored_config
from scarabs.models.layers import MLP, FieldEmbedding, Intercept, Layer, Logit
from scarabs.models.layers.added import AddedFields
from scarabs.models.layers.table import RowBuffer, ShardedTable
from scarabs.models.losses import label_losses, member_losses, pooled_logits
from scarabs.models.tensor_files import RowShare

FORMAT_VERSION = 1
TABLE = "embedding.table.weight"


class TabularConfig(PreTrainedConfig):
    """The layout of the features and labels, and the settings that the model's file declares.

    `tables` gives the `rows` of each embedding table. `fields` gives, for each input field, the indices of its
    `tables`, its `dense_size` if it has dense values, and for a sequence its `length` and `pooling`. `targets` gives
    each label's `kind` and its number of logits, `size`; without it there is one binary label. For retrieval, the
    first `user_fields` fields are the user's and the rest the item's. `calibration` gives a scale and a shift for
    each logit, which apply outside training. `thresholds` has, for each label, any probability that validation chose
    as the least for predicting its positive class. `added_fields` are those that the model gained once it was trained,
    of which its latest run added the last `new_fields`. Their ids and values come after the others.
    """

    model_type: ClassVar[str]
    tables: list[dict[str, Any]] | None = None
    fields: list[dict[str, Any]] | None = None
    added_fields: list[dict[str, Any]] | None = None
    new_fields: int = 0
    targets: list[dict[str, Any]] | None = None
    initial_logit: float | list[float] = 0.0
    user_fields: int | None = None
    calibration: list[list[float]] | None = None
    thresholds: list[float | None] | None = None

    def __post_init__(self, **keys: Any) -> None:
        check_version(keys.setdefault("format_version", FORMAT_VERSION), FORMAT_VERSION, "The model's config.json")
        super().__post_init__(**keys | stored_config(self.model_type.removeprefix(MODEL_TYPE_PREFIX), keys))

    def to_diff_dict(self) -> dict[str, Any]:
        # transformers would drop whatever equals today's default, and a saved model must outlive those.
        kept = ("format_version", *ZOO[self.model_type.removeprefix(MODEL_TYPE_PREFIX)].settings.model_fields)
        return super().to_diff_dict() | {key: getattr(self, key) for key in kept}


class TabularModel(PreTrainedModel):
    """A subclass builds its layers, calls `post_init`, and turns the fields' vectors into logits in `score`."""

    main_input_name = "ids"
    config: Any
    embedding_deviation: ClassVar[float] = 1e-2
    muon_rate: ClassVar[float] = 1.0  # on the learning rate of the `hidden_matrices`, where Muon updates them
    averages_table: ClassVar[bool] = True  # under `train.average_weights`, unless its updates are lazy
    added_gate_rate: ClassVar[float] = 1.0  # on the learning rate of an added field's products with the others
    is_funnel: ClassVar[bool] = False  # whether the second label can only follow the first
    scores_whole_batch: ClassVar[bool] = False  # whether each row's loss scores every row of its batch
    # Parameters and buffers with a row for each row of the fused table. They follow it when it grows.
    row_tensors: tuple[str, ...] = (TABLE,)
    row_firmness: np.ndarray | None = None  # how well an earlier model knew each row, as a run from it starts

    def __init__(
        self, config: TabularConfig, width: int | None = None, first_order: bool = False, dense: bool = True
    ) -> None:
        """A row holds `width` columns and then any first-order weights, so that one lookup serves every part."""
        super().__init__(config)
        if not (config.tables and config.fields):
            raise ValueError("A tabular config needs `tables` and `fields`.")
        self.targets = config.targets or [{"kind": "binary", "size": 1}]
        self.outputs, self.fields = sum(head["size"] for head in self.targets), len(config.fields)
        self.width = config.embedding_size if width is None else width
        self.flat_size = self.fields * self.width
        fields = [field if dense else field | {"dense_size": 0} for field in config.fields]
        row_width = self.width + self.outputs if first_order else self.width
        self.embedding = FieldEmbedding(config.tables, fields, row_width)
        self.row_buffers: dict[str, RowBuffer] = {}
        self.added_fields = None
        if config.added_fields:
            self.added_fields = AddedFields(config.fields, config.added_fields, self.embedding, self.outputs)

    def post_init(self) -> None:
        """A user's model may embed the fields a second time. That table grows with the first, but is not sharded."""
        for name, module in list(self.named_modules()):
            if isinstance(module, FieldEmbedding) and module is not self.embedding:
                if isinstance(module.table, ShardedTable):
                    module.table = module.table.whole()
                if module.starts == self.embedding.starts:
                    self.row_tensors = (*self.row_tensors, f"{name}.table.weight")
        super().post_init()

    @property
    def is_incremental(self) -> bool:
        """Whether its run started from a trained model, and so must keep what that knew of absent ids.

        `config.shared_rate` is then the factor on the learning rate of all but the embedding rows.
        """
        return hasattr(self.config, "shared_rate")

    def new_parameters(self) -> dict[Tensor, float]:
        """Those of the fields that its run has added, with the factors that take `config.shared_rate`'s place."""
        if self.added_fields is None or not self.config.new_fields:
            return {}
        named = self.added_fields.layers[-self.config.new_fields :].named_parameters()
        return {parameter: self.added_gate_rate if name.endswith(".gate") else 1.0 for name, parameter in named}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.is_incremental:  # the statistics of one day's users would shift every other user's score
            for module in self.modules():
                if isinstance(module, nn.BatchNorm1d):
                    module.eval()
        return self

    def mlp(self, size: int, units: Sequence[int] | None = None, activation: str = "relu") -> MLP:
        units = self.config.hidden_units if units is None else units
        return MLP(size, units, self.config.dropout, self.config.batch_norm, activation)

    def hidden_matrices(self) -> list[Tensor]:
        """The weights that Muon updates."""
        layers = [module for module in self.modules() if isinstance(module, nn.Linear)]
        return [layer.weight for layer in layers if not isinstance(layer, Logit) and min(layer.weight.shape) > 1]

    def with_first_order(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """The embeddings, and the sum of the first-order weights: (batch, outputs)."""
        embeddings, weights = vectors.split([self.width, self.outputs], dim=2)
        return embeddings.contiguous(), weights.sum(1)

    def score(self, vectors: Tensor) -> Tensor:
        """From (batch, fields, width) to (batch, outputs)."""
        raise NotImplementedError

    def run(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        """The logits and, where the paper adds a loss of its own, what `added_losses` needs for it.

        An ensemble gives (members, batch, outputs). Each member then learns from its own loss, and their mean predicts.
        """
        return self.score(self.embedding(ids, values)), None

    def _run_all_fields(self, ids: Tensor, values: Tensor | None, with_loss: bool) -> tuple[Tensor, Tensor | None]:
        if self.added_fields is None:
            return self.run(ids, values, with_loss)
        logits, extra = self.run(*self.added_fields.of_first_fields(ids, values), with_loss)
        logits = logits.float() + self.added_fields(self.embedding, ids, values)
        return self._in_order(logits), extra

    def _in_order(self, logits: Tensor) -> Tensor:
        if self.is_funnel:  # both events together are no likelier than the first
            return torch.stack([logits[:, 0], torch.minimum(logits[:, 0], logits[:, 1])], 1)
        return logits

    def added_losses(self, extra: Tensor, losses_of: Callable[[Tensor], Tensor]) -> Tensor:
        """The paper's own loss for each row. Unless that needs the labels, `run` gives it as `extra`.

        `losses_of` gives the loss of any logits against the labels, (batch, labels).
        """
        return extra

    def completed(self, labels: Tensor) -> Tensor:
        """The labels as this model's logits mean them."""
        return labels

    def calibrated(self, logits: Tensor) -> Tensor:
        scales, shifts = logits.new_tensor(self.config.calibration).unbind(1)
        return self._in_order(logits * scales + shifts)

    def add_row_buffer(self, name: str, buffer: RowBuffer) -> None:
        """It grows with the table and is sharded with it, so use it through `read_rows` and `write_rows`."""
        self.row_buffers[name], self.row_tensors = buffer, (*self.row_tensors, name)
        if not isinstance(self.embedding.table, ShardedTable):
            self.hold_row_buffer(name, buffer.first_values(RowShare(0, 1, self.embedding.starts[-1])))

    def hold_row_buffer(self, name: str, values: Tensor) -> None:
        owner, _, attribute = name.rpartition(".")
        self.get_submodule(owner).register_buffer(attribute, values)

    def read_rows(self, name: str, rows: Tensor) -> Tensor:
        table = self.embedding.table
        return table.read_buffer(name, rows) if isinstance(table, ShardedTable) else self.get_buffer(name)[rows]

    def write_rows(self, name: str, rows: Tensor, values: Tensor) -> None:
        """Every worker must write the same, since each keeps only what falls on the rows that it holds."""
        if isinstance(self.embedding.table, ShardedTable):
            self.embedding.table.write_buffer(name, rows, values)
        else:
            self.get_buffer(name)[rows] = values

    def forward(
        self,
        ids: Tensor,
        values: Tensor | None = None,
        labels: Tensor | None = None,
        weights: Tensor | None = None,
        offset: Tensor | None = None,
    ) -> SequenceClassifierOutput:
        """`logits` come before the sigmoid or softmax, and `loss` is the rows' mean of the sum over their labels.

        `labels` and `weights` are (batch, labels). `offset` is added to the logits in the loss alone.
        """
        logits, extra = self._run_all_fields(ids, values, labels is not None)
        logits, members = logits.float(), None
        if logits.ndim == 3:
            logits, members = pooled_logits(logits, self.targets), logits
        if self.config.calibration and not self.training:
            logits = self.calibrated(logits)
        if labels is None:
            return SequenceClassifierOutput(logits=logits)
        completed = self.completed(labels.view(len(logits), -1).float())

        def losses_of(logits: Tensor) -> Tensor:
            each = member_losses if logits.ndim == 3 else label_losses
            return each(logits if offset is None else logits + offset, completed, self.targets)

        losses = losses_of(members if members is not None and self.training else logits)
        if extra is not None:
            losses = losses + self.added_losses(extra, losses_of)
        loss = (losses if weights is None else losses * weights).sum() / len(losses)
        return SequenceClassifierOutput(loss=loss, logits=logits)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        # transformers calls this after loading too, and only its own functions leave loaded weights alone.
        if isinstance(module, FieldEmbedding):
            module.reset(self.embedding_deviation)
        elif isinstance(module, nn.Linear):
            initialization.xavier_normal_(module.weight)
            if module.bias is not None:
                initialization.zeros_(module.bias)
        elif isinstance(module, Layer):
            module.reset()
        elif isinstance(module, nn.BatchNorm1d | nn.LayerNorm):
            super()._init_weights(module)
        if isinstance(module, Logit | Intercept):
            start = torch.tensor(self.config.initial_logit).expand(self.outputs)
            initialization.copy_(module.bias, start[module.first : module.first + len(module.bias)])
