"""Which files are a job's input: never scarabs' own, never one twice, and none left out in silence."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scarabs import InputError
from scarabs.core.job import Reading
from scarabs.data.agreement import checked_splits
from scarabs.data.inputs import open_sources
from tests.helpers import invoke, train

ROWS = "a,y\n" + "p,0\nq,1\n" * 20


def names(path, reads="tables"):
    return [source.place.name for source in open_sources(path, "data.train", Reading(), reads)]


def test_what_scarabs_wrote_among_the_data_is_never_input(save, tmp_path):
    rows, folder = save(ROWS, "data/rows.csv"), tmp_path / "data"
    data = {"train": str(folder), "labels": ["y"], "cache_dir": str(folder / "shared")}
    first = train(folder, data, max_steps=2, report=True)
    assert train(folder, data, max_steps=3).resumed_from_step == 2
    inner = train(folder / "runs/a", {"train": str(folder), "labels": ["y"]}, max_steps=2)
    shutil.copytree(first.model_dir, folder / "best")
    shutil.copytree(f"{inner.output_dir}/cache", folder / "killed/cache")
    save("Ray started", "data/killed/ray.log")
    save('{"format_version": 1}', "data/search/sweep.json")
    save("trial,auc\n0,0.5\n", "data/search/trials.csv")
    save(b"\x89PNG\0", "data/runs/a/plot.png")
    for output in "scored", "scored.csv", "runs/a/scored.csv":
        assert invoke("predict", first.model_dir, rows, "--output", folder / output).exit_code == 0
    for pattern in "", "*", "**/*":
        assert names(folder / pattern) == ["rows.csv"]
    with pytest.raises(InputError, match="holds no data files"):
        names(folder / "**/*.parquet")
    assert names(folder / "scored") == ["part-00000.parquet"]
    assert names(folder / "metrics.jsonl") == ["metrics.jsonl"]


def test_a_users_files_may_have_the_names_of_a_run(save, tmp_path):
    for name in "model/a.csv", "cache/b.csv", "final/c.csv", "trials.csv":
        save(ROWS, name)
    assert names(tmp_path) == ["b.csv", "c.csv", "a.csv", "trials.csv"]


def test_a_further_column_does_not_make_a_file_predictions(save, tmp_path):
    save(ROWS, "a.csv")
    save("a,y,rain_probability\np,0,0.5\n", "b.csv")
    save("a,y,prediction,scores\np,0,[1],[0.5]\n", "c.csv")
    assert names(tmp_path) == ["a.csv", "b.csv"]


def test_a_table_that_is_left_out_is_named(save, tmp_path, capsys):
    for name in "a.csv", "_b.csv", "_temporary/c.csv":
        save(ROWS, name)
    assert names(tmp_path) == ["a.csv"]
    assert "'_b.csv'." in capsys.readouterr().err
    assert names(tmp_path / "_*.csv") == ["_b.csv"]


def test_a_delta_table_with_deleted_rows_is_refused(save, tmp_path):
    pq.write_table(pa.table({"a": [1]}), tmp_path / "part-0.parquet")
    save('{"add": {"path": "part-0.parquet"}}', "_delta_log/00000.json")
    assert names(tmp_path) == ["part-0.parquet"]
    save('{"remove": {"path": "part-0.parquet"}}', "_delta_log/00001.json")
    with pytest.raises(InputError, match="a Delta table"):
        names(tmp_path)


def checked(folder, **splits):
    opened = {
        split: open_sources([folder / name for name in given], split, Reading()) for split, given in splits.items()
    }
    return [source.place.name for source in checked_splits(opened)["train"]]


def test_no_file_counts_twice(save, tmp_path):
    save(ROWS, "data/a.csv")
    (tmp_path / "link.csv").symlink_to(save(ROWS, "data/b.csv"))
    for twice in ["data/a.csv", "data/a.csv"], ["data/*.csv", "data/a*"], ["data", "link.csv"]:
        with pytest.raises(InputError, match=r"data\.train names .*\.csv twice"):
            checked(tmp_path, train=twice)
    with pytest.raises(InputError, match=r"b\.csv is in both data\.train and data\.test"):
        checked(tmp_path, train=["data/a.csv", "data/b.csv"], test=["link.csv"])
    assert checked(tmp_path, train=["data"], valid=["data/b.csv"]) == ["a.csv"]
