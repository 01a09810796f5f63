"""How tasks are put together, and what the fields of keys say."""

from abc import ABC

import pytest

from scarabs.core.job import Job, Train
from scarabs.core.settings.keys import keys_in
from scarabs.core.task_registry import TASKS, new_task
from scarabs.training.run_record import defining_keys, naming_keys


@pytest.mark.parametrize("name", TASKS)
def test_a_part_has_at_most_two_classes_behind_it_in_one_line(name):
    task = new_task(name)
    assert task.name == name
    for built in [task, task.variant.build()] if task.variant else [task]:
        for part in built.encoder, built.model_source, built.objective:
            behind = [kind for kind in type(part).__mro__[1:] if kind not in (ABC, object)]
            assert len(behind) <= 2, f"Derive {type(part).__name__} from {behind[-2].__name__}."
            assert all(len(kind.__bases__) == 1 for kind in (type(part), *behind))


def test_the_groups_of_keys_and_of_tasks_are_the_same():
    of_keys = {key.used_by for key in keys_in(Job).values() if key.used_by}
    of_tasks = {group for name in TASKS for group in new_task(name).key_groups}
    assert of_keys <= of_tasks
    assert of_tasks - of_keys <= set(TASKS)


def test_options_reach_only_the_copy_of_a_task():
    task = new_task("text_classification")
    options = {"skip_bad_rows": True, "trust_remote_code": True, "delimiter": ";"}
    other = task.with_options(options)
    assert options == {"delimiter": ";"}
    assert other.objective.encoder.skips_bad_rows and other.encoder.model_source.is_trusted
    assert not (task.objective.encoder.skips_bad_rows or task.encoder.model_source.is_trusted)


def test_a_new_key_renames_no_folder_until_it_is_set():
    class LaterTrain(Train):
        noise: float = 0.5

    class LaterJob(Job):
        train: LaterTrain = LaterTrain()

    keys = {"task": "ctr", "data": {"train": "rows.csv", "labels": ["click"]}}
    assert "train.noise" in defining_keys(LaterJob(**keys))
    assert naming_keys(LaterJob(**keys)) == naming_keys(Job(**keys))
    assert naming_keys(LaterJob(**keys, train={"noise": 0.1})) == naming_keys(Job(**keys)) | {"train.noise": 0.1}
