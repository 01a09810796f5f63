import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pyarrow import fs

import scarabs
from scarabs import TrainingError
from scarabs.cluster import outages
from scarabs.training.recorder import WritingRecorder
from tests.helpers import job, losses, train


@contextmanager
def failing_store(status, code):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            body = f"<Error><Code>{code}</Code><Message>No.</Message></Error>".encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def arrows_error(status, code, is_listing=True):
    with failing_store(status, code) as port, pytest.raises(OSError) as caught:
        store = fs.S3FileSystem(
            anonymous=True,
            region="us-east-1",
            endpoint_override=f"http://127.0.0.1:{port}",
            retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),
        )
        store.get_file_info(fs.FileSelector("bucket/folder") if is_listing else "bucket/file")
    return caught.value


@pytest.mark.parametrize("is_listing", [True, False])
@pytest.mark.parametrize(
    ("status", "code", "passes"),
    [(503, "SlowDown", True), (500, "InternalError", True), (502, "BadGateway", True), (403, "AccessDenied", False)],
)
def test_an_outage_is_told_from_a_refusal(status, code, passes, is_listing):
    error = arrows_error(status, code, is_listing)
    assert bool(outages.outage_behind(error)) == passes, error


@pytest.fixture
def failing_at(monkeypatch):
    """Makes the store fail at each of these lines of the log, counted over all attempts."""

    def arrange(lines):
        error, real, calls = arrows_error(503, "SlowDown"), WritingRecorder.log, []

        def log(*arguments, **options):
            calls.append(None)
            if len(calls) in lines:
                raise error
            return real(*arguments, **options)

        monkeypatch.setattr(WritingRecorder, "log", log)

    monkeypatch.setattr(outages, "FIRST_PAUSE_SECONDS", 0)
    return arrange


def test_a_run_outlasts_an_outage(failing_at, files, tmp_path):
    keys = {"max_steps": 12, "log_every": 1, "save_every": 5}
    train(tmp_path / "unbroken", files, **keys)
    failing_at({8})
    assert train(tmp_path / "run", files, overwrite=True, **keys).resumed_from_step == 5
    assert losses(tmp_path / "run") == losses(tmp_path / "unbroken")


def test_an_outage_that_lasts_ends_the_run(failing_at, files, tmp_path, capsys):
    keys = job(tmp_path / "run", files, max_steps=3, log_every=1)
    keys["cluster"]["max_restarts"] = 2
    failing_at(range(100))
    with pytest.raises(TrainingError, match="SLOW_DOWN"):
        scarabs.train(keys)
    assert len(re.findall("Trying again", capsys.readouterr().err)) == 2
