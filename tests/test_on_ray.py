import numpy as np
import pyarrow.parquet as pq
import pytest

from scarabs import InputError, TrainingError
from scarabs.cluster import ray_train
from scarabs.cluster.ray_data import map_on_ray_data
from scarabs.cluster.resources import Workers, choose_workers
from scarabs.job import Cluster
from tests.helpers import assert_same_weights, fit, losses, snapshot, train
from tests.processes import assert_nothing_is_left


@pytest.mark.parametrize(
    ("workers", "keys"),
    [(2, {"model": "dcnv2", "micro_batch_size": 50}), (3, {"embedding_update": "lazy"})],
)
def test_the_worker_count_does_not_change_what_is_learnt(ray_instance, files, tmp_path, workers, keys):
    # An epoch's last batch has one row, so some workers have nothing to add to it.
    keys = {"max_steps": 30, "log_every": 1, **keys}
    alone = train(tmp_path / "alone", files, **keys | {"micro_batch_size": None})
    on_ray = train(tmp_path / "ray", files, workers=workers, **keys)
    np.testing.assert_allclose(losses(tmp_path / "ray"), losses(tmp_path / "alone"), rtol=0, atol=1e-4)
    assert_same_weights(tmp_path / "ray", tmp_path / "alone", 1e-4)
    for split in ("valid", "test"):
        assert on_ray.metrics[split] == pytest.approx(alone.metrics[split], abs=1e-4)
    assert "Dataset" in (tmp_path / "ray/ray.log").read_text()


def test_ray_data_fits_the_same_preprocessing_from_any_input(ray_instance, clicks, tmp_path):
    import ray.data

    table = clicks.rename_columns({"click": "y"})
    for part in range(5):
        pq.write_table(table[part * 600 : part * 600 + 600], tmp_path / f"{part}.parquet")
    dataset = ray.data.from_arrow(table).repartition(4)
    expected = fit(table)[0].identity()
    for rows in (tmp_path, table.to_pandas(), dataset, dataset.map_batches(lambda rows: rows, batch_format="pandas")):
        assert fit(rows, map_on_ray_data)[0].identity() == expected


def test_retrieval_on_ray_has_the_same_catalogue_and_negatives(ray_instance, files, tmp_path):
    data = files | {"user_features": ["item_history"], "item_features": ["price"], "exclude_history": True}
    alone, on_ray = (train(tmp_path / str(n), data, "two_tower", workers=n, task="retrieval") for n in (0, 2))
    assert_same_weights(tmp_path / "2", tmp_path / "0", 1e-4)
    assert on_ray.metrics["test"] == pytest.approx(alone.metrics["test"], abs=1e-2)


def test_a_ray_dataset_trains_like_its_rows(ray_instance, clicks, tmp_path):
    import ray.data

    train(tmp_path / "table", {"train": clicks, "labels": ["click"]})
    dataset = ray.data.from_arrow([clicks[:1000], clicks[1000:]])
    train(tmp_path / "dataset", {"train": dataset, "labels": ["click"]}, workers=1)
    assert_same_weights(tmp_path / "table", tmp_path / "dataset", 1e-5)


def test_errors_cross_from_the_workers_as_one_message(ray_instance, clicks, files, tmp_path):
    bad = clicks.to_pandas().assign(click=lambda rows: rows.click.mask(rows.index == 2900, 2))
    with pytest.raises(InputError, match=r"^data.valid \(a DataFrame\), row 2901, column 'click'"):
        train(tmp_path / "run", files | {"valid": bad}, workers=1)
    with pytest.raises(InputError, match=r"cluster.workers is 7, but the cluster can never give more than 6"):
        train(tmp_path / "run", files, workers=7)
    assert snapshot(tmp_path) == {}
    with pytest.raises(TrainingError, match=r"^The loss became \w+ at step \d"):
        train(tmp_path / "run", files, workers=2, optimizer="sgd", learning_rate=1e12, max_grad_norm=0)


def test_a_workers_own_error_is_not_retried(ray_instance, files, tmp_path, monkeypatch):
    # Only the first worker meets it, while the second waits in a collective.
    monkeypatch.setattr(ray_train, "train_on_worker", with_a_fault(tmp_path / "attempts"))
    monkeypatch.setattr(ray_train, "_GRACE_SECONDS", 2)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        train(tmp_path / "run", files, workers=2, log_every=3)
    assert (tmp_path / "attempts").read_text() == "."
    assert_nothing_is_left()


def with_a_fault(attempts):
    def run(config):
        from scarabs.cluster.ray_worker import train_on_worker
        from scarabs.training.recorder import WritingRecorder

        def log(*_):
            with open(attempts, "a") as file:
                file.write(".")
            return 1 / 0

        WritingRecorder.log = log
        train_on_worker(config)

    return run


HEAD, GPU_NODE = {"CPU": 4}, {"CPU": 32, "GPU": 4}


@pytest.mark.parametrize(
    ("cluster", "live", "possible", "expected"),
    [
        ({}, [(HEAD, 1)], [], Workers(1, 4, False)),
        ({"workers": 3}, [(HEAD, 2)], [], Workers(3, 2, False)),
        ({"workers": 6}, [(HEAD, 1)], [], Workers(6, 0.5, False)),
        ({}, [(HEAD, 1), (GPU_NODE, 2)], [], Workers(8, 8, True)),
        ({"workers": [1, 4]}, [(HEAD, 2)], [], Workers(1, 2, False, most=4)),
        ({"workers": [2, 99]}, [(HEAD, 2)], [], Workers(2, 1, False, most=99)),
        ({"workers": [9, 99]}, [(HEAD, 1)], [], "never give more than 8"),
        ({"device": "cpu"}, [(GPU_NODE, 1)], [], Workers(1, 32, False)),
        ({"workers": 8}, [(HEAD, 1)], [(HEAD, 1), (GPU_NODE, 2)], Workers(8, 8, True)),
        ({"workers": 9}, [(HEAD, 1)], [(HEAD, 1), (GPU_NODE, 2)], "never give more than 8"),
        ({"cpus_per_worker": 6}, [(HEAD, 2)], [], "never give more than 0"),
        ({"device": "gpu"}, [(HEAD, 1)], [], "has none"),
    ],
)
def test_workers_are_sized_to_the_cluster(cluster, live, possible, expected):
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            choose_workers(Cluster(**cluster), live, possible)
    else:
        assert choose_workers(Cluster(**cluster), live, possible) == expected
