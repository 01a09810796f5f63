"""A 0.1.2 model: a tabular network behind the old inputs, outputs and names of weights."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from scarabs.core.checksums import CHECKSUMS_FILE, verify
from scarabs.core.errors import InputError, listed, quoted, suggestion
from scarabs.core.storage import Place
from scarabs.models.base import TabularModel
from scarabs.models.dnn import DNNConfig
from scarabs.nova.columns import Column
from scarabs.nova.config import NovaConfig
from scarabs.nova.config_file import CONFIG_FILE, check_saved_together, model_name, read_config, with_checksums
from scarabs.nova.encoder import Encoder
from scarabs.nova.models.names import Weights

WEIGHTS_FILE = "model.safetensors"


@dataclass
class CtrModelOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # probabilities, despite the name


class Scored(NamedTuple):
    logits: Tensor  # before the sigmoid: (batch, outputs)
    loss: Tensor | None  # the rows' mean, without the penalty


class Network(TabularModel):
    """Where 0.1.2 left the paper. Its config gives the layout and the MLPs' settings, and `keys` the rest."""

    config_class = DNNConfig


class NovaModel(PreTrainedModel):
    """A subclass builds its network in `build`, and gives its weights their old names in `weights`."""

    config: Any
    net: Any
    is_flat: ClassVar[bool] = False  # whether 0.1.2 returned (batch,) for it, not (batch, 1)
    penalises_all: ClassVar[bool] = False  # else the table alone, with its first-order weights
    was_penalised: ClassVar[bool] = True  # whether `regularizer` reached its loss in 0.1.2
    row_buffers: ClassVar[Mapping[str, str]] = {}  # buffers with a row for each id of a feature

    def __init__(self, config: NovaConfig) -> None:
        if not isinstance(config, NovaConfig):
            raise InputError(f"{type(self).__name__} needs a {self.config_class.__name__}, not {quoted(type(config))}.")
        super().__init__(config if type(config) is self.config_class else self.config_class(**config.to_dict()))
        self.keys = self.config.checked()
        self.encoder = Encoder(self.keys.features)
        if not self.encoder.is_built:
            raise InputError(
                "The config's features have no vocabularies yet. Call create_feature2meta_in_config() before "
                "making the model, or read the config from data/meta/config.json."
            )
        self.penalty_rate = self.rate_of_penalty(self.keys, self.encoder.old)
        self.net = self.build(self.keys)
        embedding = self.net.embedding
        embedding.reset(self.embedding_deviation())
        nn.init.zeros_(embedding.table.weight[:1])  # the row of padding, which is not saved

    def build(self, keys: Any) -> TabularModel:
        raise NotImplementedError

    def weights(self, net: Any) -> Weights:
        raise NotImplementedError

    def embedding_deviation(self) -> float:
        return 1e-4

    def spare(self) -> Weights:
        """What 0.1.2 stored without learning it. It is written, so that the files match, and not read."""
        return {}

    def warnings(self) -> list[str]:
        sizes = (getattr(self.keys, key, None) for key in ("embedding_size", "embedding_dim", "hidden_dim"))
        width = next(filter(None, sizes), 1)
        odd = [name for name, own in self.encoder.feature2meta.items() if own.embed_size not in (None, width)]
        unused = [f"The embed_size of {listed(odd)} has no effect: all of this model's fields are {width} wide."]
        return self.encoder.warnings() + unused * bool(odd)

    def network(self, kind: type[TabularModel], *extra: Any, **settings: Any) -> Any:
        if hasattr(self.keys, "batch_norm") and hasattr(self.keys, "dropout_rates"):
            settings = {"batch_norm": self.keys.batch_norm, "dropout": self.keys.dropout_rates} | settings
        return kind(kind.config_class(**self.encoder.layout(), **settings), *extra)

    def need_pairs(self) -> None:
        if len(self.encoder.columns) < 2:
            raise InputError(f"{type(self).__name__} crosses features, and has only one. Use CtrWithLR or CtrWithDNN.")

    def field_numbers(self, key: str) -> list[int]:
        """The places of the features that a setting lists."""
        names, known = getattr(self.keys, key), list(self.encoder.feature2meta)
        if odd := next((name for name in names if name not in known), None):
            raise InputError(f"{key} names {quoted(odd)}, which is not a feature. {suggestion(odd, known, 'features')}")
        return [at for at, name in enumerate(known) if name in names]

    def pair_mask(self) -> Tensor:
        return torch.ones(self.net.fields, self.net.fields).triu(1).bool()

    def rows(self, pattern: str, columns: slice) -> Weights:
        """Some columns of the fused table, cut into the features' own tables."""
        embedding = self.net.embedding
        tables = embedding.table.weight.detach()[1:, columns].split(list(self.encoder.tables.values()))
        return {pattern.replace("*", name): table for name, table in zip(self.encoder.tables, tables, strict=True)}

    def embeddings(self, name: str = "embedding_layer", number: int = 0, of: int = 1) -> Weights:
        width = self.net.width // of
        return self.rows(f"{name}.feature_embedding.*._embedding.weight", slice(number * width, (number + 1) * width))

    def first_order(self, name: str = "logitistic_layer", bias: Tensor | None = None, width: int = 1) -> Weights:
        tables = self.rows(f"{name}.feature_w.*._embedding.weight", slice(-width, None))
        return tables | ({} if bias is None else {f"{name}.bias": bias})

    def table_of(self, name: str) -> str | None:
        """The feature for each of whose ids the weight of this name has a row."""
        found = [table for table in self.encoder.tables if name.endswith(f".{table}._embedding.weight")]
        return max(found, key=len, default=self.row_buffers.get(name))

    def views(self) -> Weights:
        dense = self.net.embedding.dense
        found = self.weights(self.net) | ({} if dense is None else {"raw_features.weight": dense})
        return {name: tensor.detach() for name, tensor in found.items()}

    def state_dict(self) -> Weights:
        """Copies of the weights, under their 0.1.2 names."""
        found = self.views() | self.spare()
        return {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in found.items()}

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, source: object = "") -> Any:
        views, spare, where = self.views(), self.spare(), f" in {source}" if source else ""
        missing = [name for name in views if name not in state_dict]
        unexpected = [name for name in state_dict if name not in views and name not in spare]
        if strict and (missing or unexpected):
            problem = f"lack {listed(missing, 3)}" if missing else f"also hold {listed(unexpected, 3)}"
            raise InputError(f"The weights{where} {problem}. Build the model from the config.json beside them.")
        common = [name for name in views if name in state_dict]
        if name := next((name for name in common if views[name].shape != state_dict[name].shape), None):
            raise InputError(
                f"The weight {name}{where} has the shape {list(state_dict[name].shape)}, and this model's has "
                f"{list(views[name].shape)}. Build the model from the config.json beside it."
            )
        for name in common:
            views[name].copy_(state_dict[name])
        return nn.modules.module._IncompatibleKeys(missing, unexpected)

    def description(self) -> dict[str, Any]:
        """The config as this model was built from it, whatever has been assigned to it since."""
        return self.config_class(**dict(self.keys) | {"features": self.encoder.describe()}).to_dict()

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        folder, content = Place.of(save_directory), save(self.state_dict(), metadata={"format": "pt"})
        # Both are written before either replaces its forerunner, so that a full disk leaves the earlier pair.
        with (folder / CONFIG_FILE).writing() as config, (folder / WEIGHTS_FILE).writing() as weights:
            config.write((json.dumps(with_checksums(self.description(), content), indent=2) + "\n").encode())
            weights.write(content)
            for stream in (config, weights) if folder.is_local else ():
                os.fsync(stream.fileno())
        (folder / CHECKSUMS_FILE).remove()  # of a model that `scarabs train` wrote here

    @classmethod
    def from_pretrained(cls, location: str | os.PathLike[str]) -> Self:
        folder = Place.of(location)
        if (name := model_name(read_config(folder), folder)) != cls.config_class.model_type:
            raise InputError(f"{folder} holds a {name}, not a {cls.__name__}. Load it with that class.")
        with torch.random.fork_rng([]):
            model = cls(cls.config_class.from_pretrained(location))
        model.load_state_dict(read_weights(folder), source=folder)
        return model.eval()

    @classmethod
    def rate_of_penalty(cls, keys: Any, old: bool) -> float:
        return keys.regularizer if cls.was_penalised or not old else 0.0

    def dense_penalty(self) -> Tensor | float:
        """The part of the penalty that lies outside the table, which the engine does not see to."""
        if not (self.penalises_all and self.penalty_rate):
            return 0.0
        table = self.net.embedding.table.weight
        return self.penalty_rate / 2 * sum(own.square().sum() for own in self.parameters() if own is not table)

    def penalty(self) -> Tensor:
        return self.penalty_rate / 2 * self.net.embedding.table.weight.square().sum() + self.dense_penalty()

    def scored(self, ids: Tensor, values: Tensor | None, labels: Tensor | None) -> Scored:
        logits = self.net.run(ids, values, False)[0].float()
        return Scored(logits, None if labels is None else F.binary_cross_entropy_with_logits(logits, labels))

    def forward(self, batch: Mapping[str, Tensor] | None = None, /, **tokens: Any) -> Any:
        """From a tensor of ids for each feature, and the label for a loss. The engine passes its own `batch`."""
        if batch is not None:
            logits, loss = self.scored(batch["ids"], batch.get("values"), batch.get("labels"))
            if loss is not None and self.training and isinstance(penalty := self.dense_penalty(), Tensor):
                loss = loss + (penalty - penalty.detach())  # its gradient alone, as the engine adds the table's
            return Scored(logits, loss)
        return self.output(*self.inputs(tokens), tokens.get(self.keys.label_names[0]))

    def output(self, ids: Tensor, values: Tensor | None = None, labels: Tensor | None = None) -> CtrModelOutput:
        logits, loss = self.scored(ids, values, None if labels is None else labels.reshape(len(ids), 1).float())
        is_flat = labels is not None or (self.encoder.old and self.was_flat(len(ids)))
        chances = logits.sigmoid().squeeze(1) if is_flat else logits.sigmoid()
        return CtrModelOutput(loss=None if loss is None else loss + self.penalty(), logits=chances)

    def was_flat(self, rows: int) -> bool:
        return self.is_flat

    def inputs(self, tokens: Mapping[str, Tensor], needed: list[int] | None = None) -> tuple[Tensor, Tensor | None]:
        """The network's `ids` and `values`. The fields that are not `needed` get zeros."""
        columns = self.encoder.columns
        given = {at: self._tokens(columns[at], tokens) for at in needed or range(len(columns))}
        first, ids, values = next(iter(given.values())), [], []
        for at, column in enumerate(columns):
            own = given[at] if at in given else first.new_zeros(len(first), column.length)
            ids.append((own.new_zeros(len(own), 1) if column.feature.is_raw else own).long())
            values += [own.float()] if column.feature.is_raw else []
        return torch.cat(ids, 1), torch.cat(values, 1) if values else None

    def _tokens(self, column: Column, tokens: Mapping[str, Tensor]) -> Tensor:
        if not isinstance(own := tokens.get(column.name), Tensor):
            raise InputError(f"The model needs a tensor for {quoted(column.name)}, of the ids from FeatureMeta.handle.")
        own = own.reshape(len(own), -1)
        if own.shape[1] > column.length:
            raise InputError(f"{quoted(column.name)} has {own.shape[1]} ids a row, but its length is {column.length}.")
        if column.feature.is_raw:
            return F.pad(own, (0, column.length - own.shape[1]), value=column.padding)
        # In the fused table, an id out of range would be a row of the next feature.
        low, high, rows = *own.aminmax(), self.encoder.tables[column.table]
        if high >= rows or low < (-1 if column.length > 1 else 0):
            raise InputError(
                f"{quoted(column.name)} has an id outside its {rows} rows. Encode with FeatureMeta.handle."
            )
        return F.pad(own, (0, column.length - own.shape[1]), value=-1)


def read_weights(folder: Place) -> Weights:
    if not (folder / WEIGHTS_FILE).exists():
        pickled = (folder / "pytorch_model.bin").exists()
        fix = (
            "Pickles are never loaded: save its weights with safetensors." if pickled else "Name a checkpoint's folder."
        )
        raise InputError(f"{folder} has no {WEIGHTS_FILE}. {fix}")
    verify(folder)
    check_saved_together(folder, folder / WEIGHTS_FILE)
    try:
        with folder.on_disk() as local:
            return load_file(local / WEIGHTS_FILE)
    except (SafetensorError, OSError) as error:
        raise InputError(f"{folder / WEIGHTS_FILE} is damaged: {error}. Copy it again.") from None
