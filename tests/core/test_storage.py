"""Copies that fail half way. A folder that is reached as a bucket stands in for one: its streams publish on closing."""

import io
from dataclasses import replace

import pytest

from scarabs.core.storage import Place


def in_a_bucket(path):
    return replace(Place.of(path), scheme="s3://")


def break_reading(monkeypatch, error):
    class Broken(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise error
            return super().read(4)

    monkeypatch.setattr(Place, "open", lambda place: Broken(b"new weights"))


@pytest.mark.parametrize("kind", [Place.of, in_a_bucket])
def test_a_download_that_fails_leaves_the_earlier_file(kind, tmp_path, monkeypatch):
    (tmp_path / "target").write_bytes(b"old weights")
    break_reading(monkeypatch, OSError("connection reset"))
    with pytest.raises(OSError, match="reset"):
        in_a_bucket(tmp_path / "source").copy_to(kind(tmp_path / "target"))
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"target": b"old weights"}


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_an_upload_that_is_cut_short_leaves_no_part(error, tmp_path, monkeypatch):
    break_reading(monkeypatch, error)
    with pytest.raises(error):
        Place.of(tmp_path / "source").copy_to(in_a_bucket(tmp_path / "target"))
    assert not list(tmp_path.iterdir())
