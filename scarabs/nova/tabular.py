"""The task factory for tables."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from scarabs.core.errors import InputError, disk_errors, listed, quoted
from scarabs.core.job import Data, Reading
from scarabs.core.storage import Place
from scarabs.core.zoo import ZOO
from scarabs.data.formats.memory import open_memory
from scarabs.data.inputs import cut_into_pieces, open_sources, require_columns
from scarabs.data.source import Piece
from scarabs.data.splits import Share, map_in_threads
from scarabs.data.values import is_list
from scarabs.nova.arguments import TaskArguments
from scarabs.nova.classes import CLASSES
from scarabs.nova.config import PretrainedConfig
from scarabs.nova.features import encoder_of, features_of, job_features
from scarabs.nova.jobs import rows_of
from scarabs.nova.log import logger
from scarabs.nova.model import CtrModelOutput, NovaModel
from scarabs.nova.runs import Call
from scarabs.nova.training import Training, open_task
from scarabs.tables.features.growth import grow
from scarabs.training.hardware import choose_device
from scarabs.training.model_folder import publish_model
from scarabs.training.tasks.loading import find_model, load_task


class TaskFactoryWithTabularCtr:
    """Builds vocabularies, trains and evaluates, given arguments and a config. Inference needs neither."""

    def __init__(self, args: TaskArguments | None = None, config: Any = None, metrics: Sequence[str] = ()) -> None:
        """`metrics` has no effect, since all of the task's are measured."""
        self.args, self.config = args, config
        if args is not None:
            self.task_name_or_path = args.task_name_or_path
            open_task(args)

    def _checked_arguments(self) -> TaskArguments:
        if not (isinstance(self.args, TaskArguments) and isinstance(self.config, PretrainedConfig)):
            raise InputError("This needs TaskFactoryWithTabularCtr(args, config), with the config of a bundled model.")
        self.args.__post_init__()  # a program may have assigned to them
        return self.args

    def create_feature2meta_in_config(self) -> None:
        """Add the values of `train_file` to the config's vocabularies, and save it in `data/meta`."""
        args, encoder = self._checked_arguments(), encoder_of(getattr(self.config, "features", None))
        sources = open_sources(rows_of(args, "train"), "train_file", Reading(format=args.data_format or "auto"))
        require_columns(sources, encoder.input_names, "which the config's features name")
        shares = [Share("train", piece) for piece in cut_into_pieces(sources)]
        encoder, notes = grow(encoder, Data(train=args.train_file), shares, map_in_threads)
        for name, entry in features_of(encoder).items():
            if "vocab" in entry:
                self.config.features = self.config.features | {name: self.config.features[name] | entry}
        folder = os.path.join(args.task_name_or_path, "data", "meta")
        with disk_errors(folder):
            self.config.save_pretrained(folder)
        logger.info("\n".join([f"The config with its vocabularies is in {folder}", *notes]))

    def train(self, model: Any = None, ds_train: Any = None, ds_eval: Any = None) -> None:
        """Train `model` in place if `do_train`, and evaluate it if `do_eval`. The two data sets hold raw rows."""
        args = self._checked_arguments()
        if TableTraining(args, model, ds_train, ds_eval).train_and_evaluate():
            model.load(find_model(str(args.output_folder)))

    def eval(self, model: Any = None, ds_eval: Any = None) -> None:
        """Evaluate the model in `load_resume_from_checkpoint`, or else `model` itself."""
        TableTraining(self._checked_arguments(), model, None, ds_eval).evaluate_start(with_valid=True)

    def inference_with_load_model(self, from_checkpoint: str | os.PathLike[str], modelFunc: Any) -> None:
        """Load a model or checkpoint folder into the class `modelFunc`."""
        if not (isinstance(modelFunc, type) and issubclass(modelFunc, NovaModel)):
            raise InputError(f"modelFunc is {quoted(modelFunc)}. Pass a class from scarabs.nova.models.")
        self.device = choose_device(self.args.device_kind if self.args else "auto")
        self.model = modelFunc.from_pretrained(from_checkpoint).requires_grad_(False).to(self.device)

    def inference(self, X: Mapping[str, Any]) -> CtrModelOutput:
        """Score one raw row. `logits` holds the probability."""
        return self.batch_inference([X])

    def batch_inference(self, batch_X: Sequence[Mapping[str, Any]]) -> CtrModelOutput:
        if not hasattr(self, "model"):
            raise InputError("No model is loaded. Call inference_with_load_model first.")
        return self.model.score_rows(batch_X)


class TableTraining(Training):
    def __init__(self, args: TaskArguments, model: Any, ds_train: Any, ds_eval: Any) -> None:
        super().__init__(args, ds_train, ds_eval)
        if not isinstance(model, NovaModel):
            raise InputError(f"`model` is {quoted(type(model))}. Pass a model from scarabs.nova.models.")
        self.model, self.config, self.features = model, model.config, job_features(model.config.features)
        if args.label_names and args.label_names[0] != self.config.label:
            raise InputError(
                f"label_names is {args.label_names} in the arguments and {[self.config.label]} in the config. "
                "Give both the same."
            )

    def rows(self, split: str) -> Any:
        if isinstance(rows := super().rows(split), str):
            return rows
        source = open_memory(rows, "ds_train" if split == "train" else "ds_eval")
        schema = pa.schema([]) if source.is_empty() else next(Piece(source).chunks()).table.schema
        single = [field.type for field in schema if getattr(self.features.get(field.name), "length", 0) == 1]
        if single and all(is_list(kind) and pa.types.is_integer(kind.value_type) for kind in single):
            raise InputError(f"{source.name} holds lists of ids. Give it the raw rows, as a file would have them.")
        return source

    def start_folder(self, call: Call, scratch: Place) -> str | None:
        if call.start:
            folder = type(self.model).find(call.start)
            self._check_features(folder, call.start)
            if Place.of(call.start).holds(folder):
                return str(folder)
            logger.info(f"{call.start} is in an earlier format. Its weights are converted, but not its optimizer")
            publish_model(folder, scratch)  # it was converted on this machine, where other nodes cannot read it
        elif self.model.is_new:
            return None
        else:
            self.model.save_pretrained(scratch.path)
        return str(scratch)

    def _check_features(self, folder: Place, name: str) -> None:
        def rules(features: Mapping[str, Any]) -> dict[str, Any]:
            return {name: (one.target, one.prefix, one.min_max, one.share) for name, one in features.items()}

        encoder: Any = load_task(folder).encoder
        if rules({column.name: column.feature for column in encoder.features.columns}) != rules(self.features):
            raise InputError(f"The model in {name} has other features. To go on from it, start from its config.json.")

    def complete(self, job: dict[str, Any], start: str | None, call: Call) -> None:
        config, data, train = self.config, job["data"], job["train"]
        job["task"] = self.model.task.name
        settings = config.zoo_config()
        if start:  # the trained model has the options of its class already
            settings = {key: value for key, value in settings.items() if key not in CLASSES[config.model_type].options}
        job["model"] = {"name": start or config.zoo_name, "config": settings}
        data["labels"] = [config.label]
        data |= {"grow_vocabulary": call.grows} if start else {"features": self.features}
        # Products of four embeddings are so small that the penalty would take them to zero for good.
        factor = ZOO["sam"].pace.penalty if config.zoo_name == "sam" else 1
        train |= {"embedding_l2": config.regularizer * factor, "id_dropout": 0, "calibrate": False}
        if train.get("metric") == "loss":
            train["metric"] = "log_loss"
        elif train.get("metric") == "roc_auc" and len(config.classes()) > 2:
            logger.warning("More than two classes have no AUC, so accuracy chooses the best model")
            train["metric"] = "accuracy"
        for message in self._without_effect():
            logger.warning(message)

    def _without_effect(self) -> Iterator[str]:
        config = self.config
        width = config.zoo_config().get("embedding_size", 1)
        if odd := [name for name, entry in config.features.items() if entry.get("embed_size") not in (None, width)]:
            yield f"The embed_size of {listed(odd)} has no effect: all of this model's fields are {width} wide"
        if unread := [column.name for column in self.model.task.encoder.features.columns if not column.is_read]:
            yield f"0.1.2 trained this config's model with zeros for {listed(unread)}. Only a new model reads them"
        if getattr(config, "attention_dropout", [0])[0]:
            yield "The first rate of attention_dropout has no effect"
        if getattr(config, "block2_dropout", None) != getattr(config, "block1_dropout", None):
            yield "block2_dropout has no effect: both blocks take block1_dropout"
        if config.model_type.startswith("Recall"):
            yield f"{config.model_type} learns its label by log loss. For its paper's loss, use the task retrieval"

    def describe(self, folder: Place) -> None:
        self.config.save_keys(folder)
