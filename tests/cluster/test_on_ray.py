import numpy as np
import pyarrow.parquet as pq
import pytest

from scarabs import InputError, TrainingError
from scarabs.cluster import ray_train
from scarabs.cluster.ray_data import map_on_ray_data
from scarabs.cluster.resources import Workers, choose_workers
from scarabs.core.job import Cluster
from scarabs.core.job_file import load_job
from scarabs.core.machine import threads_for
from scarabs.core.storage import Place
from scarabs.data.splits import divide, open_splits
from scarabs.tables.tabular import ctr
from tests.helpers import assert_same_weights, fit, labelled, losses, snapshot, train
from tests.processes import assert_nothing_is_left


def test_the_worker_count_does_not_change_what_is_learnt(ray_instance, files, tmp_path):
    # An epoch's last batch has one row, so some workers have nothing to add to it.
    keys = {"max_steps": 30, "log_every": 1, "model": "dcnv2", "micro_batch_size": 30, "embedding_update": "lazy"}
    alone = train(tmp_path / "alone", files, **keys | {"micro_batch_size": None})
    on_ray = train(tmp_path / "ray", files, workers=3, **keys)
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


def test_ray_data_counts_more_values_than_the_driver_takes(ray_instance, tmp_path):
    numbers = np.arange(400_000) ** 2 % 1_000_003
    rows = labelled(a_id=np.append(numbers, numbers[::1000]))
    checked = load_job({"task": "ctr", "data": {"train": rows, "labels": ["y"], "valid_fraction": 0, "min_count": 2}})
    shares = divide(checked, open_splits(checked), map_on_ray_data, scratch=Place.of(tmp_path))
    vocabulary = ctr().fit(checked, shares, map_on_ray_data)[0].encoder.features.vocabularies["a_id"]
    assert vocabulary.values.to_pylist() == sorted(map(str, numbers[::1000]))
    assert list(tmp_path.iterdir())


def test_a_ray_dataset_on_ray_gives_the_catalogue_and_negatives_of_its_rows(ray_instance, files, tmp_path):
    import ray.data

    rows = pq.read_table(files["train"])
    data = files | {"user_features": ["item_history"], "item_features": ["price"], "exclude_history": True}
    alone = train(tmp_path / "table", data | {"train": rows}, "two_tower", task="retrieval")
    dataset = ray.data.from_arrow([rows[:1000], rows[1000:]])
    on_ray = train(tmp_path / "dataset", data | {"train": dataset}, "two_tower", workers=2, task="retrieval")
    assert_same_weights(tmp_path / "dataset", tmp_path / "table", 1e-4)
    assert on_ray.metrics["test"] == pytest.approx(alone.metrics["test"], abs=1e-2)


def test_the_threads_that_ray_sets_are_not_taken_for_the_users_limit(ray_instance):
    import ray

    assert ray.get(ray.remote(lambda: threads_for(8)).remote()) == threads_for(8)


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
