"""What goes wrong while a model loads is named by its own cause."""

import errno
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import urlsplit

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import httpx
from transformers import PreTrainedModel, modeling_utils

import scarabs
from scarabs import InputError, TrainingError
from scarabs.training.world import is_lost_peer
from tests import language
from tests.helpers import ROOT, invoke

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


class Hub(BaseHTTPRequestHandler):
    """The calls of the hub's client, for one model."""

    def do_GET(self):
        path, files = urlsplit(self.path).path, self.server.files
        name = path.rpartition("/")[2]
        if "/resolve/" in path and name in files:
            self.server.fetched.add(name)
            self.answer(200, files[name], {"ETag": name.replace(".", "-")})
        elif "/resolve/" in path or "additional_chat_templates" in path:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound"})
        elif "/tree/" in path:
            listed = [{"type": "file", "path": at, "size": len(own), "oid": at} for at, own in files.items()]
            self.answer(200, json.dumps(listed).encode())
        else:
            self.answer(200, json.dumps({"id": "acme/old", "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), "X-Repo-Commit": COMMIT, **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(llama, tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        files = {file.name: file.read_bytes() for file in Path(llama).iterdir() if file.suffix != ".safetensors"}
        server.files, server.fetched = files | {"pytorch_model.bin": b"a pickle"}, set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None)  # it keeps the address that it first saw
        server.elsewhere, send = [], httpx.Client.send

        def send_here(client, request, **options):
            if not str(request.url).startswith(f"{endpoint}/"):
                server.elsewhere.append(request.url)
                raise httpx.ConnectError("This test has no other server.")
            return send(client, request, **options)

        monkeypatch.setattr(httpx.Client, "send", send_here)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
        monkeypatch.chdir(tmp_path)
        yield server
        server.shutdown()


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
