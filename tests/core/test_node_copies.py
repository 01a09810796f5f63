"""Each holder opens the locks anew, so threads contend for them as processes do."""

import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scarabs.core.node_copies import keeping_copies, kept, node_copy


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return []


def copy_of(key, fetched):
    def fetch(name, file):
        fetched.append(name)
        file.write_text(f"{key} {name}")

    return node_copy(key, ["a", "b"], fetch)


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_a_node_fetches_once_and_the_last_holder_removes_the_copy(fetched, tmp_path):
    together = threading.Barrier(6, timeout=60)

    def read(key):
        with copy_of(key, fetched) as folder:
            together.wait()
            return (folder / "b").read_text()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(read, "xxxxyy")) == ["x b"] * 4 + ["y b"] * 2
    assert (sorted(fetched), files_in(tmp_path)) == (["a", "a", "b", "b"], [])


def test_a_kept_copy_lasts_to_the_end_of_the_outermost_context(fetched, tmp_path):
    with keeping_copies():
        for _ in range(3):
            with keeping_copies(), kept(copy_of("x", fetched)):
                pass
        assert len(files_in(tmp_path)) == 2
    assert (sorted(fetched), files_in(tmp_path)) == (["a", "b"], [])


def test_what_a_killed_or_failed_process_left_is_removed(fetched, tmp_path):
    with copy_of("x", fetched) as folder:
        abandoned = shutil.copytree(folder.parent, tmp_path / "aside")
    shutil.move(abandoned, folder.parent)
    with pytest.raises(ZeroDivisionError), node_copy("y", ["a", "b"], lambda name, file: file.touch() or 1 / 0):
        pass
    assert files_in(tmp_path) == []


def test_a_folder_that_others_may_write_is_not_used(fetched, tmp_path):
    with copy_of("x", fetched) as shared:
        (shared / "a").write_text("planted")
        os.chmod(shared.parents[1], 0o777)
        with copy_of("x", fetched) as private:
            assert (private / "a").read_text() == "x a"
