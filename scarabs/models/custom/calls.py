"""Calling a user's `forward` as if it were one of transformers': whatever it takes, and whatever it returns."""

import inspect
import os
import sysconfig
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

import scarabs
from scarabs.core.errors import InputError, listed

_OTHER_NAMES = {
    "attention_mask": ("mask",),
    "decoder_input_ids": ("tgt", "trg", "target", "tgt_ids", "target_ids", "tgt_input_ids", "decoder_ids"),
}
_MAIN_INPUTS = ("input_ids", "pixel_values")
_BY_TOKEN = ("input_ids", "attention_mask", "token_type_ids")
_HINTS = {
    "only bool and floating types": "attention_mask holds 1 for a token, so a padding mask is attention_mask == 0",
    "index out of range": "Size its embeddings by config.vocab_size and config.max_position_embeddings",
    "key_padded_mask": "Batches come first, so give torch's layers batch_first=True",
    "key_padding_mask shape": "Batches come first, so give torch's layers batch_first=True",
    "attn_mask": "Batches come first, so give torch's layers batch_first=True",
    "batch number of src and tgt": "Batches come first, so give torch's layers batch_first=True",
}


class Signature:
    """Of a model class's `forward`."""

    def __init__(self, model_class: Any) -> None:
        _, *parameters = inspect.signature(model_class.forward).parameters.values()
        self.model = model_class.__name__
        self.takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self.names = [one.name for one in named]
        self.required = [one.name for one in named if one.default is one.empty]

    def name_for(self, key: str) -> str | None:
        """Its parameter for what transformers calls `key`. The first one is the main input, under any name."""
        if key in self.names:
            return key
        if key in _MAIN_INPUTS:
            return self.names[0] if self.names and self.names[0] not in _BY_TOKEN + _MAIN_INPUTS else None
        return next((name for name in _OTHER_NAMES.get(key, ()) if name in self.names), None)

    def arguments(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `inputs` that it takes, under its own names."""
        found: dict[str, Any] = dict.fromkeys({"labels"}.intersection(self.required))
        for key, value in inputs.items():
            name = self.name_for(key)
            if name or self.takes_any:
                found[name or key] = value
        if absent := [name for name in self.required if name not in found]:
            raise InputError(
                f"{self.model}.forward needs {listed(absent)}, but this task gives it {listed(inputs)}. "
                "Take those by name, and make anything else inside forward."
            )
        return found


def as_output(returned: Any, fields: tuple[str, ...], model: str) -> Any:
    """A dict, a tuple or a tensor, as an object with these fields."""
    if all(isinstance(getattr(returned, field, None), Tensor) for field in fields):
        return returned
    named = dict(returned) if isinstance(returned, Mapping) else {}
    if not all(field in named for field in fields):
        values = list(named.values()) or (returned if isinstance(returned, tuple | list) else [returned])
        tensors = [value for value in values if isinstance(value, Tensor) and value.ndim]  # a loss has no dimension
        if len(tensors) < len(fields) or (named and len(tensors) > len(fields)):
            raise InputError(
                f"{model}.forward returns {listed(named) if named else type(returned).__name__}, and this task reads "
                f"{listed(fields)}. Return a dict with that, also when there are no labels."
            )
        named |= dict(zip(fields, tensors, strict=False))
    if fields == ("last_hidden_state",):  # an encoder's states are read as the first item
        named = {fields[0]: named[fields[0]]} | named
    return ModelOutput({name: value for name, value in named.items() if value is not None})


def without_padding(call: Callable[..., Any], inputs: dict[str, Any], fields: tuple[str, ...], by_token: bool) -> Any:
    """One call for each length in the batch. `by_token` says whether the outputs have a place for each input token."""
    lengths, width = inputs["attention_mask"].sum(1), inputs["attention_mask"].shape[1]
    found: dict[str, list[Tensor]] = {field: [] for field in fields}
    for length in lengths.unique().tolist():
        part = {key: value[lengths == length] if isinstance(value, Tensor) else value for key, value in inputs.items()}
        part |= {key: part[key][:, :length] for key in _BY_TOKEN if part.get(key) is not None}
        output = call(**part)
        for field in fields:
            values = getattr(output, field)
            padding = (0, 0) * (values.ndim - 2) + (0, width - length)
            found[field].append(nn.functional.pad(values, padding) if by_token else values)
    places = lengths.argsort(stable=True).argsort()
    return ModelOutput({field: torch.cat(parts)[places] for field, parts in found.items()})


@contextmanager
def named_failure(model: str, inputs: Mapping[str, Any]) -> Iterator[None]:
    """An error in a trial pass, with the line of the user's code and the shapes that it was given."""
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if "allocate memory" in str(error):
            raise
        libraries = (sysconfig.get_path("stdlib"), os.path.dirname(scarabs.__file__) + os.sep)
        frames = traceback.extract_tb(error.__traceback__)
        own = [one for one in frames if not (one.filename.startswith(libraries) or "-packages/" in one.filename)]
        where = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        shapes = ", ".join(f"{key} {tuple(value.shape)}" for key, value in inputs.items() if isinstance(value, Tensor))
        cause = " ".join(str(error).split())[:300].rstrip(".")
        fix = next((hint for words, hint in _HINTS.items() if words in cause), "Make it take batches of these shapes")
        raise InputError(
            f"{model}.forward fails in a trial pass on {shapes}{where}: {type(error).__name__}: {cause}. {fix}."
        ) from error


@contextmanager
def trial_mode(model: nn.Module) -> Iterator[None]:
    """Without dropout, and with noise in the weights that start at zero, which would hide what an output depends on."""
    training = [layer for layer in model.modules() if layer.training]
    zeros = [weight for weight in model.parameters() if not weight.any()]
    with torch.no_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        for weight in zeros:
            weight.normal_(0, 0.02)
        model.eval()
        try:
            yield
        finally:
            for weight in zeros:
                weight.zero_()
            for layer in training:
                layer.training = True


def differ(first: Tensor, second: Tensor) -> bool:
    """By more than rounding."""
    return not torch.allclose(first, second, rtol=0, atol=2e-5 * float(first.abs().max()))


def refuse_probabilities(logits: Tensor, model: str) -> None:
    if logits.shape[-1] > 1 and (logits >= 0).all() and ((logits.sum(-1) - 1).abs() < 1e-4).all():
        raise InputError(f"{model}.forward returns probabilities, and the loss takes logits. Remove its last softmax.")
