"""What goes wrong while a model loads is named by its own cause."""

import errno
import os
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from transformers import PreTrainedModel, modeling_utils

import scarabs
from scarabs import InputError, TrainingError
from scarabs.training.world import is_lost_peer
from tests import language
from tests.helpers import ROOT, invoke
from tests.hub import serving

COMMIT = "a" * 40


def wrapped(cause):
    error = OSError("Can't load the model")
    error.__cause__ = cause
    return error


@pytest.mark.parametrize("model", ["sft", "labels"])
@pytest.mark.parametrize(
    ("error", "words"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), "Out of memory while loading"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "Out of memory while loading"),
        (wrapped(MemoryError()), "Out of memory while loading"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), "The GPU failed .* ECC"),
        (OSError(errno.ENOSPC, "No space left on device"), "No room on the disk"),
    ],
)
def test_the_machines_fault_is_not_blamed_on_the_model(model, error, words, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", Mock(side_effect=error))
    with pytest.raises(TrainingError, match=words):
        scarabs.load(ROOT / "tests/fixtures/tasks-1" / model)


@pytest.mark.parametrize(
    "error", [torch.distributed.DistBackendError("NCCL error: remote process exited"), RuntimeError("[gloo/pair.cc]")]
)
def test_a_peer_that_is_lost_while_loading_restarts_the_workers(error, llama, tmp_path, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "from_pretrained", Mock(side_effect=error))
    with pytest.raises(RuntimeError) as raised:
        language.train(tmp_path, "sft", llama, language.chats(6), max_steps=1)
    assert is_lost_peer(raised.value)


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    files = {file.name: file.read_bytes() for file in Path(llama).iterdir() if file.suffix != ".safetensors"}
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    with serving("acme/old", tmp_path, monkeypatch) as server:
        server.commits[COMMIT] = files | {"pytorch_model.bin": b"a pickle"}
        yield server


def test_a_hub_model_with_only_a_pickle_is_refused_and_sent_nowhere(hub, tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_utils, "auto_conversion", converter := Mock(return_value=(None, "main", False)))
    refusal = r"no weights in safetensors.* save_pretrained"
    with pytest.raises(InputError, match=refusal):
        language.train(tmp_path / "run", "sft", "acme/old", language.chats(6))
    with pytest.raises(InputError, match=refusal):
        scarabs.load("acme/old")
    assert "no weights in safetensors" in invoke("generate", "acme/old", "The owl").stderr
    assert (converter.called, hub.elsewhere, "pytorch_model.bin" in hub.fetched) == (False, [], False)
    assert "DISABLE_SAFETENSORS_CONVERSION" not in os.environ
