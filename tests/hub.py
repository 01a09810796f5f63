"""A stand-in for Hugging Face's hub, on this machine."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants
from huggingface_hub.utils import httpx


class Hub(BaseHTTPRequestHandler):
    """The calls of the hub's client, for one repository."""

    def do_GET(self):
        path, commits = unquote(urlsplit(self.path).path), self.server.commits
        _, is_ours, call = path.partition(f"/{self.server.repository}")
        kind, _, rest = call.strip("/").partition("/")
        revision, _, name = rest.partition("/")
        commit = list(commits)[-1] if revision in ("", "main") else revision
        if not is_ours:
            self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        elif commit not in commits:
            self.answer(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        elif name and name not in commits[commit]:
            self.answer(404, b"{}", {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        elif kind == "tree":
            files = [{"type": "file", "path": at, "size": len(own), "oid": at} for at, own in commits[commit].items()]
            self.answer(200, json.dumps(files).encode())
        elif kind == "resolve":
            self.server.fetched.add(name)
            content = commits[commit][name]
            self.answer(200, content, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()})
        else:
            self.answer(
                200, json.dumps({"id": self.server.repository.removeprefix("datasets/"), "sha": commit}).encode()
            )

    do_HEAD = do_GET

    def answer(self, status, content, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(repository, folder, monkeypatch):
    """The server's `commits` has each commit's files. It notes those `fetched`, and refused calls to `elsewhere`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.repository, server.commits, server.fetched = repository, {}, set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        # What HF_ENDPOINT sets when the client is imported.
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
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(folder / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.chdir(folder)
        yield server
        server.shutdown()
