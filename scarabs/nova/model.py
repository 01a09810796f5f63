"""The base of the 30 classes: a model of the zoo with its task, behind 0.1.2's inputs and outputs."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
import xxhash
from torch import Tensor, nn
from transformers.utils import ModelOutput

from scarabs.core.checksums import write_checksums
from scarabs.core.errors import InputError, listed, quoted
from scarabs.core.storage import Place
from scarabs.core.task_registry import new_task
from scarabs.core.zoo import MODEL_TYPE_PREFIX, ZOO
from scarabs.data.labels.targets import Targets
from scarabs.data.source import BadValue
from scarabs.models import MODELS
from scarabs.models.loading import save_model
from scarabs.nova.config import KEYS_FILE, PretrainedConfig, read_keys
from scarabs.nova.features import UNKNOWN_KEY, encoder_of, features_of
from scarabs.nova.weights import OLD_TABLE, converted
from scarabs.training.model_folder import publish_model
from scarabs.training.scoring import load_for_scoring
from scarabs.training.tasks.loading import find_model, load_task

# The zoo's models whose classes gave (rows,) in 0.1.2, and not (rows, 1).
_FLAT = ("lr", "fm", "ffm", "fmfm", "hofm", "afm", "nfm", "autoint", "fibinet")
_BINARY = {"negative": 0, "positive": 1, "positive_rate": 0.5}


@dataclass
class CtrModelOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None  # probabilities, despite the name


class NovaModel(nn.Module):
    config_class: ClassVar[type[PretrainedConfig]]
    net: Any

    def __init__(self, config: PretrainedConfig, trained: Place | None = None) -> None:
        """New weights, or those in the folder `trained`."""
        super().__init__()
        if not isinstance(config, PretrainedConfig):
            raise InputError(f"{type(self).__name__} needs a {self.config_class.__name__}, not {quoted(type(config))}.")
        self.config = self.config_class(**config.to_dict())
        if trained:
            self.load(trained)
            return
        classes = self.config.classes()
        self.task = new_task("tabular_classification" if classes else "ctr")
        label = {"kind": "class", "classes": classes, "counts": [1] * len(classes)} if classes else _BINARY
        encoder = self.task.encoder
        encoder.features = encoder_of(self.config.features)
        encoder.targets = Targets.restore({"labels": [{"name": self.config.label, **label}]})
        name, layout = self.config.zoo_name, encoder.features.layout()
        zoo_config = MODELS[name].config_class(**layout, **self.config.zoo_config(), targets=encoder.heads())
        try:
            if check := ZOO[name].check:
                check(type(self).__name__, zoo_config.to_dict(), layout["fields"], encoder.heads())
        except InputError as error:
            raise self.config.in_own_words(error) from None
        self.net = MODELS[name](zoo_config)
        self._drawn: str | None = self._digest()

    def _digest(self) -> str:
        digest = xxhash.xxh3_64()
        for parameter in self.parameters():
            digest.update(parameter.detach().cpu().flatten().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    @property
    def is_new(self) -> bool:
        """Whether its weights are as they were drawn, so that a job may as well draw its own."""
        return self._drawn is not None and self._drawn == self._digest()

    @property
    def device(self) -> torch.device:
        return self.net.device

    # Storing

    def load(self, folder: Place) -> None:
        """Take the weights and vocabularies of a folder that `find_model` gave."""
        self.task, self._drawn = load_task(folder), None
        self.net = load_for_scoring(self.task, folder, torch.device("cpu"))
        self.config.features = features_of(self.task.encoder.features)
        self.eval()

    @classmethod
    def find(cls, location: str | os.PathLike[str]) -> Place:
        """The folder of a model of this class, converted if an earlier release stored it."""
        if (Place.of(location) / "config.json").exists():
            read_keys(Place.of(location))  # names what is wrong with it
        folder = find_model(location)
        if (folder / KEYS_FILE).exists():
            found, expected = read_keys(folder / KEYS_FILE)["model_type"], cls.config_class.model_type
        else:
            found, expected = read_keys(folder).get("model_type"), MODEL_TYPE_PREFIX + cls.config_class().zoo_name
        if found != expected:
            raise InputError(f"{os.fspath(location)} holds a {found}, not a {cls.__name__}. Load it with that class.")
        return folder

    @classmethod
    def from_pretrained(cls, location: str | os.PathLike[str]) -> Self:
        folder = cls.find(location)
        return cls(cls.config_class.from_pretrained(str(folder)), trained=folder)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            save_model(self.net, Path(scratch))
            self.task.save(new := Place.of(scratch))
            write_checksums(new, new.sizes())
            publish_model(new, Place.of(save_directory))
        self.config.save_keys(Place.of(save_directory))

    def state_dict(self, *arguments: Any, **keys: Any) -> Any:
        return self.net.state_dict(*arguments, **keys)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the weights of an earlier release, under their old names."""
        try:
            if any(map(OLD_TABLE.fullmatch, state_dict)):
                state_dict = converted(state_dict, self.net, self.config.zoo_name, self.config.features)
                if self.config.classes():
                    self.net.config.one_vs_rest = True
            return self.net.load_state_dict(state_dict, strict, assign)
        except (KeyError, ValueError, RuntimeError) as error:
            cause = f"they lack {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
            raise InputError(f"The weights do not fit the config: {cause}. Use the config.json beside them.") from None

    # Scoring

    def score_rows(self, rows: Sequence[Mapping[str, Any]]) -> CtrModelOutput:
        """Raw rows. A column that a row lacks takes its feature's default."""
        if not len(rows) or not all(hasattr(row, "get") for row in rows):
            raise InputError("Inference needs at least one row, and each must map columns to values.")
        features = self.task.encoder.features
        try:
            ids, values = features.encode_few([{name: row.get(name) for name in features.names} for row in rows])
        except BadValue as bad:
            raise InputError(f"Row {bad.row + 1}, column {quoted(bad.column)}: {bad.problem}") from None
        with torch.no_grad():
            return self._output(torch.from_numpy(ids).to(self.device), torch.from_numpy(values).to(self.device))

    def forward(self, /, **tokens: Tensor) -> CtrModelOutput:
        """From each feature's ids in the config's vocabularies, and the label for a loss."""
        return self._output(*self._inputs(tokens, range(self.net.fields)), tokens.get(self.config.label))

    def _output(self, ids: Tensor, values: Tensor, labels: Tensor | None = None) -> CtrModelOutput:
        output = self.net(ids, values, labels)
        if self.config.classes():
            return CtrModelOutput(output.loss, self._class_chances(output.logits))
        is_flat = labels is not None or self._was_flat(len(ids))
        return CtrModelOutput(output.loss, output.logits[:, 0].sigmoid() if is_flat else output.logits.sigmoid())

    def _class_chances(self, logits: Tensor) -> Tensor:
        """In the order of the config. A class that the training rows lacked has no chance."""
        if logits.shape[1] == 1:
            chances = torch.cat([-logits, logits], 1).sigmoid()
        elif getattr(self.net.config, "one_vs_rest", False) and not self.net.is_incremental:
            chances = logits.sigmoid()  # as earlier releases trained it
        else:
            chances = logits.softmax(1)
        places = {text: at for at, text in enumerate(self.task.encoder.targets.labels[0].classes)}
        order = [places.get(name, places.get(str(at), -1)) for at, name in enumerate(self.config.classes())]
        return F.pad(chances, (0, 1))[:, order]

    def _was_flat(self, rows: int) -> bool:
        config, name = self.net.config, self.config.zoo_name
        if not self.task.encoder.features.columns[0].feature.exact:
            return False
        if name == "dcnv2":
            return rows == 1 and bool(config.low_rank) and config.structure == "cross_only"
        return name in _FLAT or (name == "fwfm" and config.first_order != "field") or (name == "dssm" and config.cosine)

    def _inputs(self, tokens: Mapping[str, Tensor], needed: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The network's `ids` and `values`. The fields that are not `needed` get zeros."""
        columns = self.task.encoder.features.columns
        if absent := [columns[at].name for at in needed if not isinstance(tokens.get(columns[at].name), Tensor)]:
            raise InputError(f"The model needs a tensor of ids for {listed(absent)}. For raw rows, use inference.")
        zeros = torch.zeros(len(tokens[columns[needed[0]].name]), 1, dtype=torch.long, device=self.device)
        ids, values = [], [zeros[:, :0].float()]
        for at, column in enumerate(columns):
            given = tokens[column.name].reshape(len(zeros), -1) if at in needed else zeros
            if (missing := column.feature.length - given.shape[1]) < 0:
                raise InputError(f"{quoted(column.name)} has more ids in a row than its length.")
            if column.dense_size:
                ids.append(zeros)
                values.append(F.pad(given.float(), (0, missing), value=column.feature.default))
            else:
                ids.append(F.pad(self._rows(column, given.long()), (0, missing), value=-1))
        return torch.cat(ids, 1), torch.cat(values, 1)

    def _rows(self, column: Any, ids: Tensor) -> Tensor:
        """The ids of 0.2.0 differ from the rows in one way: its unknown values had id 1, and now have row 0."""
        vocab = self.config.features[column.owner].get("vocab") or {"": 0}
        if ids.max() >= len(vocab) or ids.min() < (-1 if column.pooling else 0):
            raise InputError(f"{quoted(column.name)} has an id outside its {len(vocab)} rows.")
        unknown = vocab.get(UNKNOWN_KEY, 0)
        return torch.where(ids == unknown, 0, ids + ((ids >= 0) & (ids < unknown)))

    def _tower(self, side: str, tokens: Mapping[str, Tensor]) -> Tensor:
        if self.config.zoo_name != "dssm":
            raise InputError(f"{type(self).__name__} has no towers, and so no vectors of users or items.")
        fields = getattr(self.net, f"{side}_fields")
        return getattr(self.net, side)(self.net.embedding(*self._inputs(tokens, fields))[:, fields].flatten(1))

    def get_user_embedding(self, /, **tokens: Tensor) -> Tensor:
        return self._tower("user", tokens)

    def get_item_embedding(self, /, **tokens: Tensor) -> Tensor:
        return self._tower("item", tokens)
