"""The subclass of a user's model that transformers' Auto classes build for each kind of task."""

from collections.abc import Mapping
from functools import partial, wraps
from typing import Any, ClassVar, NamedTuple

import torch

from scarabs.core.console import warn_once
from scarabs.core.errors import InputError
from scarabs.models.custom import calls
from scarabs.models.custom.config import own_names
from scarabs.models.layers.torch_layers import checkpoint_blocks, disable_fused_layers

# In the config: whether each length of a batch gets a pass of its own. It is absent until a trial pass has decided.
UNPADDED = "scarabs_unpadded"


class Outputs(NamedTuple):
    fields: tuple[str, ...]
    axes: tuple[str, ...]  # of each, after the batch


OUTPUTS = {
    "AutoModel": Outputs(("last_hidden_state",), ("length", "width")),
    "AutoModelForSeq2SeqLM": Outputs(("logits",), ("target length", "vocabulary")),
    "AutoModelForSequenceClassification": Outputs(("logits",), ("config.num_labels",)),
    "AutoModelForTokenClassification": Outputs(("logits",), ("length", "config.num_labels")),
    "AutoModelForQuestionAnswering": Outputs(("start_logits", "end_logits"), ("length",)),
    "AutoModelForImageClassification": Outputs(("logits",), ("config.num_labels",)),
}


def padding_warning(model: str) -> str:
    return (
        f"{model}'s outputs change with padding, so each length of a batch gets a pass of its own, which is slower. "
        "Apply attention_mask wherever it attends to the input or averages over it."
    )


class OwnModel:
    """Stands before the user's class. Its `forward` takes transformers' arguments, and gives an object with fields."""

    auto_name: ClassVar[str]
    own_signature: ClassVar[calls.Signature]
    supports_gradient_checkpointing = True
    config: Any
    _has_run = False
    _unsaved: Mapping[str, torch.Tensor] = {}

    def __init__(self, config: Any, *arguments: Any, **keys: Any) -> None:
        self._count_labels(config)
        super().__init__(config, *arguments, **keys)  # type: ignore[call-arg]
        if hasattr(config, UNPADDED):
            self.set_unpadded(getattr(config, UNPADDED))
        if not hasattr(self, "prepare_inputs_for_generation"):  # peft asks every encoder-decoder for it
            self.prepare_inputs_for_generation = None

    @classmethod
    def _count_labels(cls, config: Any) -> None:
        if "config.num_labels" in OUTPUTS[cls.auto_name].axes:
            config.update(dict.fromkeys(own_names(config, "num_labels"), config.num_labels))

    def save_pretrained(self, *arguments: Any, **keys: Any) -> None:
        self._count_labels(self.config)  # a task replaces the last layer once it knows its labels
        super().save_pretrained(*arguments, **keys)  # type: ignore[misc]

    def get_input_embeddings(self: Any) -> Any:
        try:
            return super().get_input_embeddings()  # type: ignore[misc]
        except NotImplementedError:  # transformers knows them only under its own names
            return next((layer for layer in self.modules() if isinstance(layer, torch.nn.Embedding)), None)

    def get_output_embeddings(self: Any) -> Any:
        """peft puts no adapter on these, since they may be tied to the input's."""
        found = super().get_output_embeddings()  # type: ignore[misc]
        if found is not None or self.auto_name != "AutoModelForSeq2SeqLM":
            return found
        sizes = [layer.num_embeddings for layer in self.modules() if isinstance(layer, torch.nn.Embedding)]
        linear = [layer for layer in self.modules() if isinstance(layer, torch.nn.Linear)]
        return next((layer for layer in reversed(linear) if layer.out_features in sizes), None)

    def resize_token_embeddings(self, *arguments: Any, **keys: Any) -> Any:
        try:
            return super().resize_token_embeddings(*arguments, **keys)  # type: ignore[misc]
        except NotImplementedError:
            raise InputError(
                f"{type(self).__name__} cannot take more tokens. Remove model.add_tokens, or give it the methods "
                "get_input_embeddings and set_input_embeddings, and the same for its output embeddings."
            ) from None

    def set_unpadded(self: Any, is_unpadded: bool) -> None:
        setattr(self.config, UNPADDED, is_unpadded)
        disable_fused_layers(self)

    def activation_checkpointing_enable(self: Any, *arguments: Any, **keys: Any) -> None:
        if super().supports_gradient_checkpointing:  # type: ignore[misc]
            super().activation_checkpointing_enable(*arguments, **keys)  # type: ignore[misc]
        else:
            checkpoint_blocks(self)

    @classmethod
    def _from_config(cls, config: Any, **keys: Any) -> Any:
        """A new model for text gets a trial pass. Encoder-decoders and images get theirs from their tasks."""
        if torch.get_default_device().type == "meta":
            return cls._within_a_loading_model(config, **keys)
        model = super()._from_config(config, **keys)  # type: ignore[misc]
        is_for_text = cls.auto_name not in ("AutoModelForSeq2SeqLM", "AutoModelForImageClassification")
        if is_for_text and not hasattr(config, UNPADDED) and model.device.type == "cpu" and cls._reads_tokens(config):
            model.set_unpadded(False)
            with calls.trial_mode(model):
                model.set_unpadded(model._sees_padding())
            if getattr(config, UNPADDED):
                warn_once(padding_warning(cls.__name__))
        return model

    @classmethod
    def _within_a_loading_model(cls, config: Any, **keys: Any) -> Any:
        """transformers will fill the buffers that are not saved with garbage, and then ask to initialise them."""
        with torch.device("cpu"):
            model = super()._from_config(config, **keys)  # type: ignore[misc]
        model._unsaved = dict(model.named_non_persistent_buffers())
        return model

    def _initialize_weights(self: Any, module: Any, *arguments: Any) -> None:
        super()._initialize_weights(module, *arguments)  # type: ignore[misc]
        if module is self:
            for name, values in self._unsaved.items():
                self.get_buffer(name).copy_(values)

    @classmethod
    def _reads_tokens(cls, config: Any) -> bool:
        """`AutoModel` builds any model that is registered, also one that only the user's own code calls."""
        return bool(config.vocab_size) and (cls.auto_name != "AutoModel" or "input_ids" in cls.own_signature.names)

    def _sees_padding(self: Any) -> bool:
        padding, (fields, axes) = getattr(self.config, "pad_token_id", None) or 0, OUTPUTS[self.auto_name]
        words = [token for token in range(self.config.vocab_size) if token != padding][-4:]  # a small table lacks them
        tokens = torch.tensor(words)[torch.arange(6).view(2, 3) % len(words)]
        padded = torch.nn.functional.pad(tokens, (0, 4), value=padding)
        mask = torch.nn.functional.pad(torch.ones_like(tokens), (0, 4))
        inputs = {"input_ids": padded, "attention_mask": mask}
        with calls.named_failure(type(self).__name__, inputs):
            found = getattr(self(**inputs), fields[0])
            alone = getattr(self(input_ids=tokens, attention_mask=mask[:, :3]), fields[0])
        return calls.differ(alone, found[:, :3] if "length" in axes else found)

    def _call(self: Any, forward: Any, /, **inputs: Any) -> Any:
        name, fields = type(self).__name__, OUTPUTS[self.auto_name].fields
        arguments = self.own_signature.arguments(inputs)
        if self._has_run or self.auto_name == "AutoModelForSeq2SeqLM":
            return calls.as_output(forward(self, **arguments), fields, name)
        with calls.named_failure(name, inputs):
            output = calls.as_output(forward(self, **arguments), fields, name)
        self._check(getattr(output, fields[0]), inputs["input_ids" if "input_ids" in inputs else "pixel_values"])
        self._has_run = True
        return output

    def _check(self, values: torch.Tensor, given: torch.Tensor) -> None:
        name, (fields, axes) = type(self).__name__, OUTPUTS[self.auto_name]
        sizes = {"length": given.shape[1], "config.num_labels": self.config.num_labels, "width": values.shape[-1]}
        if tuple(values.shape) != (wanted := (len(given), *(sizes[axis] for axis in axes))):
            raise InputError(
                f"{name}.forward gives {fields[0]} of the shape {tuple(values.shape)}, and this task needs "
                f"(batch, {', '.join(axes)}), here {wanted}. Change its last layer, or choose another task."
            )
        if not self.config.architectures:  # a saved model stays usable
            calls.refuse_probabilities(values, name)


def for_auto_class(own: Any, auto_name: str) -> Any:
    fields, axes = OUTPUTS[auto_name]

    @wraps(own.forward)  # `generate` reads its signature
    def forward(self: Any, *arguments: Any, **inputs: Any) -> Any:
        is_of_a_task = not arguments and (auto_name == "AutoModelForSeq2SeqLM" or _has_main_input(inputs))
        if not is_of_a_task:  # the model's own methods call it as its author wrote it
            return own.forward(self, *arguments, **inputs)
        call, mask = partial(self._call, own.forward), inputs.get("attention_mask")
        if getattr(self.config, UNPADDED, False) and mask is not None and not mask.all():
            return calls.without_padding(call, inputs, fields, by_token="length" in axes)
        return call(**inputs)

    members = {"forward": forward, "auto_name": auto_name, "own_signature": calls.Signature(own)}
    return type(own.__name__, (OwnModel, own), members | {"__module__": own.__module__})


def _has_main_input(inputs: dict[str, Any]) -> bool:
    return "input_ids" in inputs or "pixel_values" in inputs
