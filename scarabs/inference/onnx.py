"""`scarabs export --format onnx`: the model as a graph with a free batch size, and its preprocessing beside it."""

import logging
import tempfile
import warnings
from contextlib import redirect_stderr
from io import StringIO
from pathlib import Path
from typing import Any

import numpy as np
import torch

from scarabs.checksums import write_checksums
from scarabs.errors import InputError, disk_errors, optional
from scarabs.inference.predictor import Predictor
from scarabs.inference.reading import graph_of
from scarabs.model_folder import PREPROCESSING_FILE
from scarabs.storage import Place, refuse_file_as_folder
from scarabs.tasks.base import Graph
from scarabs.tasks.loading import find_model, load_task

TOLERANCE = 1e-4
_TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids")


class _Function(torch.nn.Module):
    def __init__(self, model: Any, graph: Graph, names: list[str]) -> None:
        super().__init__()
        self.model, self.outputs, self.names = model, graph.outputs, names

    def forward(self, *inputs: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.model(**dict(zip(self.names, inputs, strict=True))).logits
        return {"logits": logits, **self.outputs(logits)}


def export_onnx(location: str, output: str, trusted: bool) -> Place:
    """`output` is a folder, or a file named .onnx. Returns the graph's file."""
    folder, target = find_model(location), Place.of(output)
    task, is_file = load_task(folder).with_options({"trust_remote_code": trusted}), target.name.endswith(".onnx")
    graph, file = graph_of(task), target if is_file else target / "model.onnx"
    refuse_file_as_folder(file.parent, "--output")
    if file.exists() if is_file else target.sizes():
        raise InputError(f"--output {target} {'exists' if is_file else 'holds files'}. Name a new or empty one.")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        optional(module)
    with disk_errors(target), tempfile.TemporaryDirectory() as scratch:
        staging = Place.of(scratch)
        task.save(staging)
        if (folder / "config.json").exists():  # for the names of the classes
            (folder / "config.json").copy_to(staging / "config.json")
        if not is_file:  # the graph has none, since people optimise it in place
            write_checksums(staging, staging.sizes())
        for name in staging.sizes():
            beside = file.parent / name
            if beside.exists() and beside.read_bytes() != (staging / name).read_bytes():
                raise InputError(f"The export would replace {beside}. Give it a folder of its own.")
        write_graph(Predictor(folder, task).model.cpu(), graph, Path(scratch, file.name))
        for name in sorted(staging.sizes(), key=lambda name: (name == file.name, name == PREPROCESSING_FILE)):
            (staging / name).copy_to(file.parent / name)
    return file


def write_graph(model: Any, graph: Graph, path: Path) -> None:
    inputs = graph.inputs(graph.examples.slice(0, 3))
    function, free = _Function(model, graph, list(inputs)).eval(), torch.export.Dim.DYNAMIC
    shapes = [{0: free} | ({1: free} if name in _TEXT_INPUTS else {}) for name in inputs]
    logging.disable(logging.WARNING)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            names: Any = {"input_names": list(inputs), "output_names": list(function(*inputs.values()))}
            program: Any = torch.onnx.export(
                function, tuple(inputs.values()), dynamic_shapes=(tuple(shapes),), verbose=False, **names
            )
            sizes = zip(program.model.graph.inputs[0].shape, ("batch", "length"), strict=False)
            program.rename_axes({str(size): name for size, name in sizes if not isinstance(size, int)})
            program.save(path)
            _check(function, graph, path)
    except InputError:
        raise
    except Exception as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0][:300].rstrip(".")
        raise InputError(f"torch cannot write this model as ONNX: {cause}. Use `scarabs serve`.") from None
    finally:
        logging.disable(logging.NOTSET)


def _check(function: _Function, graph: Graph, path: Path) -> None:
    """Tracing can fix a size or a branch without a word, so the file is tried on batches of other shapes."""
    session = optional("onnxruntime").InferenceSession(path, providers=["CPUExecutionProvider"])
    for rows in graph.examples, graph.examples.slice(1, 1):
        inputs = graph.inputs(rows)
        found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        for own, (name, expected) in zip(found, function(*inputs.values()).items(), strict=True):
            scale = max(float(expected.abs().max()), 1)
            if own.shape != expected.shape or not np.allclose(own, expected, rtol=0, atol=TOLERANCE * scale):
                raise InputError(f"Under onnxruntime this model gives another {name}. Use `scarabs serve`.")
