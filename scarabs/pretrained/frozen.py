"""A frozen model in little memory, which is never whole in fp32 on the way there.

It is first loaded as a *draft*, whose large matrices stay mapped from their files, in the files' type. A draft cannot
run, but its layers are ordinary ones, to which rows, outputs and adapters can be added. `compact` or `expand` then
goes through the matrices one at a time.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from scarabs.core.errors import InputError
from scarabs.core.machine import is_mapped_from_file, release_mapped_pages, return_freed_memory
from scarabs.pretrained import compact_layers
from scarabs.pretrained.compact_layers import BLOCK, dequantized, quantized
from scarabs.training.engines.shapes import whole_shape
from scarabs.training.hardware import DTYPES


@dataclass(frozen=True)
class Frozen:
    """How a model that is not trained is stored. It runs in autocast's type, or without autocast in fp32."""

    dtype: torch.dtype | None = None  # the half precision that its matrices are rounded to. Unset: as in its files
    quantize: bool = False  # whether those between the embeddings and the head are in NF4 instead

    @classmethod
    def for_passes_in(cls, precision: str, quantize: bool = False) -> Self:
        """`precision` is a value of `train.precision`."""
        return cls(DTYPES.get(precision), quantize)


@dataclass
class _Pending:
    """What is still to be done to a draft's matrix. It is kept on the parameter, which tied layers share."""

    quantize: bool
    is_transposed: bool = False
    updates: list[tuple[Tensor, Tensor]] = field(default_factory=list)  # adapters, each adding `up @ down`


def _pending(parameter: Tensor) -> _Pending | None:
    return getattr(parameter, "pending", None)


# Drafts


@contextmanager
def matrices_as_stored() -> Iterator[None]:
    """For `from_pretrained` in fp32. In half precision, it would also round norms and some models' constants."""

    def read(stored: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        tensor = stored[...]
        is_half_matrix = tensor.ndim > 1 and tensor.dtype in DTYPES.values()
        return tensor.to(device=device, dtype=None if is_half_matrix else dtype)

    with patch("transformers.core_model_loading._materialize_copy", read):
        yield


def as_draft(model: Any, trained: Iterable[str], quantize: bool) -> Any:
    """Of a model loaded with `matrices_as_stored`. The modules named in `trained` stay in fp32, as norms do."""
    spared = tuple(f"{name}." for name in trained)
    unquantized = set(model._keep_in_fp32_modules or ())
    head, table = model.get_output_embeddings(), token_table(model)
    for name, layer in model.named_modules():
        if f"{name}.".startswith(spared):
            continue
        for parameter in _large_matrices(layer, table).values():
            is_inner = layer is not head and parameter is not table and not unquantized.intersection(name.split("."))
            in_4_bits = quantize and is_inner and parameter.numel() % BLOCK == 0
            parameter.pending = _Pending(in_4_bits, isinstance(layer, Conv1D))
    if quantize and not any(pending.quantize for pending in map(_pending, model.parameters()) if pending):
        raise InputError(f"A {model.config.model_type} model has no linear layers for model.quantize. Remove it.")
    for tensor in (*model.parameters(), *model.buffers()):
        if not _pending(tensor):
            _expand(tensor)
    return model


def token_table(model: Any) -> Tensor | None:
    try:
        embeddings = model.get_input_embeddings()
    except NotImplementedError:  # a convolutional network
        return None
    return embeddings.weight if isinstance(embeddings, nn.Embedding) else None


def _is_experts(layer: nn.Module) -> bool:
    """transformers' `use_experts_implementation` gives a module these attributes."""
    return hasattr(layer, "has_gate") and hasattr(layer, "config")


def _large_matrices(layer: nn.Module, table: Tensor | None) -> dict[str, Any]:
    """Those that have a compact layer. A subclass of a linear layer may do anything with its matrix, so has none."""
    own = dict(layer.named_parameters(recurse=False))
    if _is_experts(layer):
        return {name: held for name, held in own.items() if len(whole_shape(held)) == 3}
    is_table = isinstance(layer, nn.Embedding) and layer.weight is table
    return {"weight": own["weight"]} if is_table or type(layer) in (nn.Linear, Conv1D) else {}


def is_drafted(parameter: Tensor) -> bool:
    return bool(_pending(parameter))


def add_update(parameter: Any, up: Tensor, down: Tensor) -> None:
    """Of an adapter, to a matrix that `is_drafted`."""
    parameter.pending.updates.append((up.detach().float(), down.detach().float()))


def with_updates(parameter: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A draft's weight with the adapters that were added to it, but not quantised."""
    if not ((pending := _pending(parameter)) and pending.updates):
        return parameter.detach()
    return _add_updates(parameter.detach().to(torch.float32, copy=True), pending).to(dtype or torch.float32)


def _add_updates(matrix: Tensor, pending: _Pending) -> Tensor:
    for up, down in pending.updates:
        (matrix.T if pending.is_transposed else matrix).add_(up @ down)
    return matrix


# Finishing a draft


def expand(module: Any) -> Any:
    """All or part of a draft in fp32. A matrix that was to be quantised gets the values that its codes stand for."""
    for parameter in module.parameters():
        if _pending(parameter):
            _expand(parameter)
    return module


def expand_experts(model: Any) -> None:
    for layer in filter(_is_experts, model.modules()):
        expand(layer)


def _expand(tensor: Tensor) -> None:
    """Always a copy, since matrix products round differently at the odd addresses of a mapped file."""
    pending = vars(tensor).pop("pending", None)
    if hasattr(tensor, "ds_id"):  # ZeRO-3 has loaded its shard in fp32
        return
    if pending and pending.quantize:
        matrix = tensor.data.T if pending.is_transposed else tensor.data
        values = dequantized(*quantized(matrix), torch.float32).view(matrix.shape)
        values = values.T.contiguous() if pending.is_transposed else values
    else:
        values = tensor.data.to(torch.float32 if tensor.dtype in DTYPES.values() else tensor.dtype, copy=True)
    _replace(tensor, _add_updates(values, pending) if pending else values)


def compact(model: Any, dtype: torch.dtype | None) -> Any:
    """Stores a draft's matrices as `Frozen` describes. Any adapter that is to be trained is on it already."""
    layers = [(layer, _drafted_matrices(layer)) for layer in model.modules()]
    # Adapters nest, and the outermost comes first.
    adapters = {layer.get_base_layer(): layer for layer, _ in reversed(layers) if hasattr(layer, "get_base_layer")}
    for layer, matrices in layers:
        shapes = {name: parameter.shape for name, (parameter, _) in matrices.items()}
        scales = {name: found for name, own in matrices.items() if (found := _store(*own, dtype)) is not None}
        if all(parameter.dtype == torch.float32 for parameter, _ in matrices.values()):
            continue
        if _is_experts(layer):
            experts = compact_layers.CompactExperts(layer, adapters.get(layer, layer))
            for name, (_, pending) in matrices.items():
                experts.add(name, shapes[name], scales.get(name), pending.updates)
        elif isinstance(layer, nn.Embedding):
            compact_layers.make_embedding_compact(layer)
        else:
            compact_layers.make_linear_compact(layer, scales.get("weight"), matrices["weight"][1].updates)
    return model


def _drafted_matrices(layer: nn.Module) -> dict[str, tuple[Any, _Pending]]:
    own = layer.named_parameters(recurse=False)
    return {name: (parameter, pending) for name, parameter in own if (pending := _pending(parameter))}


def _store(parameter: Any, pending: _Pending, dtype: torch.dtype | None) -> Tensor | None:
    """Returns the scales of a matrix that it has quantised."""
    if not _pending(parameter):  # a tied layer has stored it
        return None
    is_sharded, scales = hasattr(parameter, "ds_id"), None
    dtype = dtype or parameter.dtype
    if (dtype == torch.float32 and not pending.quantize) or (is_sharded and pending.is_transposed):
        _expand(parameter)
        return None
    del parameter.pending
    parameter.requires_grad = False
    matrix = parameter.data.T if pending.is_transposed else parameter.data
    if is_sharded:
        parameter.ds_tensor.data, values = parameter.ds_tensor.data.to(dtype), matrix.to(dtype)
    elif pending.quantize:
        values, scales = quantized(matrix)
        return_freed_memory()  # its scratch would stay in the gaps between the codes
    else:
        values = matrix.to(dtype, copy=True, memory_format=torch.contiguous_format)
    _replace(parameter, values)
    return scales


def _replace(tensor: Tensor, values: Tensor) -> None:
    """The pages that were read from a file would count as this process's until all of its tensors were gone."""
    if tensor.is_cpu and tensor.nbytes >= 1 << 16 and is_mapped_from_file(tensor.data_ptr(), tensor.nbytes):
        release_mapped_pages(tensor.data_ptr(), tensor.nbytes)
    tensor.data = values
