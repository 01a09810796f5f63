"""Searches on real Ray Tune."""

import csv
import json
import re
import shutil
import signal
from itertools import islice
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler, HyperBandScheduler, PopulationBasedTraining

import scarabs
from scarabs import InputError, TrainingError
from scarabs.commands.sweep import space as spaces
from scarabs.commands.sweep.ledger import Ledger
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.core.task_registry import TASKS
from tests import language, tasks
from tests.helpers import ROOT, assert_same_weights, command, job, logged, snapshot, write_job
from tests.pretrained.test_own_code import code, own_task  # noqa: F401
from tests.processes import assert_nothing_is_left, running

RATES = {"train.learning_rate": tune.grid_search([1e-2, 1e-6, 1e-7])}


@pytest.mark.parametrize("task", [*TASKS, "ceiling"])
def test_every_task_can_be_swept(task, run_trials_here, bases, files, code, registry, tmp_path):  # noqa: F811
    if task == "ceiling":  # the user's own code has to reach a real actor
        keys = own_task(tmp_path, files, code, max_steps=2)
    else:
        keys = tasks.job(tmp_path, task, bases, 14, max_steps=2)
        run_trials_here()
    result = scarabs.tune(keys, trials=2, concurrent=1, scheduler="none")
    assert [trial["status"] for trial in result.trials] == ["finished"] * 2, result.trials
    assert len({trial["train.learning_rate"] for trial in result.trials}) == 2
    headline = "log_loss" if task == "tabular_classification" else next(iter(result.metrics["valid"]))
    score = result.metrics["valid"][headline]
    model = scarabs.load(result.model_dir)
    best = min if headline.endswith(("loss", "rmse")) else max  # not asked of the task, whose sign is under test
    assert score == best(trial[headline] for trial in result.trials)
    short = {"max_new_tokens": 1} if model.task.pipeline_tag == "text-generation" else {}
    assert model.predict(keys["data"]["valid"], **short)


def test_a_search_with_failures_stops_losers_and_leaves_a_reproducible_winner(ray_instance, files, tmp_path):
    space = {
        "train.learning_rate": tune.choice([1.0, 1e-6, 1e12]),
        "data.features.user_id.min_count": tune.choice([1, 3]),
        "data.features.user_id.kind": "category",
    }
    keys = job(tmp_path, files, epochs=12, optimizer="sgd", max_grad_norm=0)
    result = scarabs.tune(keys, space, searcher="grid", concurrent=2)
    by_status = {
        status: [t for t in result.trials if t["status"] == status] for status in ("finished", "stopped", "failed")
    }
    assert all(by_status.values()), result.trials
    assert [(t["train.learning_rate"], "The loss became" in t["error"]) for t in by_status["failed"]] == [
        (1e12, True)
    ] * 2
    assert result.metrics["valid"]["roc_auc"] == max(trial["roc_auc"] for trial in by_status["finished"])
    assert len(list(tmp_path.glob("cache/*/manifest.json"))) == 2
    (winner,) = {path.parent for name in ("checkpoints", "model") for path in tmp_path.glob(f"trials/*/{name}")}
    assert [path.parent for path in tmp_path.glob("trials/*/result.json") if '"test"' in path.read_text()] == [winner]
    with open(tmp_path / "trials.csv") as file:
        assert [(row["status"], float(row["train.learning_rate"])) for row in csv.DictReader(file)] == [
            (t["status"], t["train.learning_rate"]) for t in result.trials
        ]
    again = scarabs.train(tmp_path / "job.yaml")
    assert (again.metrics, Path(again.model_dir, "model.safetensors").read_bytes()) == (
        result.metrics,
        (tmp_path / "model/model.safetensors").read_bytes(),
    )
    assert_nothing_is_left()

    assert scarabs.tune(keys, space, searcher="grid") == result
    with pytest.raises(InputError, match="different sweep: the space has changed"):
        scarabs.tune(keys, RATES)
    with pytest.raises(InputError, match="not from a scarabs run"):
        scarabs.train(keys)


def test_two_worker_trials_that_are_stopped_leave_nothing(ray_instance, files, tmp_path):
    keys = job(tmp_path, {key: files[key] for key in ("train", "valid", "labels")}, workers=2, epochs=6)
    result = scarabs.tune(
        keys,
        {"train.learning_rate": tune.grid_search([1e-2, 1e-7])},
        scheduler=ASHAScheduler(metric="roc_auc", mode="max"),
    )
    assert [trial["status"] for trial in result.trials] == ["finished", "stopped"]
    assert_nothing_is_left()


def test_optuna_goes_on_from_its_trials_and_a_pausing_scheduler_works(run_trials_here, files, tmp_path):
    space, keys = (
        {
            "train.learning_rate": tune.loguniform(1e-4, 1e-2),
            "model.config.hidden_units": tune.choice([[4], [8, 4]]),
            "train.weight_decay": 0.1,
        },
        job(tmp_path, files, epochs=4),
    )
    first = scarabs.tune(keys, space, searcher="optuna", trials=3, concurrent=1, scheduler=HyperBandScheduler(max_t=9))
    run_trials_here()
    more = scarabs.tune(keys, space, searcher="optuna", trials=5, concurrent=1)
    assert more.trials[:3] == first.trials
    assert len({trial["train.learning_rate"] for trial in more.trials}) == 5
    assert {(trial["error"], trial["train.weight_decay"]) for trial in more.trials} == {(None, 0.1)}


def test_a_time_limit_ends_a_search_and_failures_alone_fail_it(run_trials_here, files, tmp_path):
    result = scarabs.tune(job(tmp_path / "timed", files, epochs=10), minutes=0.001, concurrent=1)
    assert (len(result.trials), result.steps, "test" in result.metrics) == (1, 190, True)
    run_trials_here()
    with pytest.raises(TrainingError, match=r"Every trial failed\. The first: The loss became"):
        scarabs.tune(
            job(tmp_path / "failed", files, optimizer="sgd", learning_rate=1e12, max_grad_norm=0),
            minutes=0.02,
            concurrent=1,
        )


def test_a_search_does_not_vary_what_defines_its_metric(llama, tmp_path):
    def betas(task, **settled):
        stated = load_job(language.job(tmp_path, task, llama, language.pairs(6)))
        return getattr(
            spaces.default_space(stated, stated.updated(train=settled)).get("train.beta"), "categories", None
        )

    assert betas("dpo", beta=0.1, metric="reward_accuracy") == [0.03, 0.1, 0.3]
    assert betas("dpo", beta=2.0, loss="simpo", metric="reward_accuracy") == [0.6, 2, 6]
    assert betas("kto", beta=0.1, metric="loss") is None
    keys = language.job(tmp_path, "grpo", llama, language.chats(6), {"valid": language.chats(2)})
    with pytest.raises(InputError, match=r"train\.reward_weights changes what reward measures"):
        scarabs.tune(keys, space={"train.reward_weights": {"choice": [[1], [2]]}}, trials=2)


def test_the_ledger_keeps_what_could_be_lost(tmp_path):
    def opened(overwrite=False, **job):
        ledger = Ledger(Place.of(tmp_path))
        ledger.refuse_foreign_files()
        ledger.open({"job": {"seed": 1, **job}}, "roc_auc", 1, overwrite)
        return ledger

    (tmp_path / "sweep.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="not from a sweep"):
        opened()
    shutil.copy(ROOT / "tests/fixtures/sweep-1.json", tmp_path / "sweep.json")
    with pytest.raises(InputError, match=r"model\.config\.dropout has changed"):
        opened(model={"config": {"dropout": 0.1}})
    ledger = opened(train={"beta": None})  # a key of a later release
    assert [(row["status"], row["roc_auc"]) for row in ledger.rows()] == [
        ("finished", 0.7),
        ("stopped", 0.6),
        ("running", None),
    ]

    late = ledger.folder_of(ledger.trials[1])  # it reached its end before it heard that it was stopped
    late.result.write_json({"format_version": 1, "steps": 30, "best_step": 20, "valid": {"roc_auc": 0.8}})
    for folder in late, ledger.run:
        (folder.model / "preprocessing.json").write_json({})
    ledger.clean_up(ledger.trials[:2])
    assert (opened().ranked()[0].number, opened().rows()[1]["steps"], late.has_model()) == (1, 30, True)

    (tmp_path / "model/notes.txt").write_text("mine")
    assert opened(overwrite=True).trials == []
    # The earlier winner stays until another is written.
    assert sorted(path.name for path in tmp_path.glob("model/*")) == ["notes.txt", "preprocessing.json"]


def test_an_interrupted_sweep_continues(files, tmp_path):
    keys = job(tmp_path / "sweep", files, max_steps=700, eval_every=50, save_every=50, config={"dropout": 0.1})
    keys["tune"] = {"space": {"train.learning_rate": {"grid": [1e-5, 1e-4]}}, "scheduler": "none", "concurrent": 1}
    arguments = command("tune", write_job(tmp_path / "job.json", keys))
    with running(arguments, tmp_path) as run:
        run.wait_for(lambda: list(tmp_path.glob("sweep/trials/001/checkpoints/step-*")))
        run.process.send_signal(signal.SIGTERM)
        assert run.finish() == 143, run.output
    done = snapshot(tmp_path / "sweep/trials/000")[tmp_path / "sweep/trials/000/result.json"]
    with running(arguments, tmp_path) as run:
        assert run.finish() == 0, run.output
    assert not re.search(r"INFO|WARN|pid=|Traceback", run.output), run.output
    assert (tmp_path / "sweep/trials/000/result.json").read_bytes() == done
    report = json.loads((tmp_path / "sweep/result.json").read_text())
    assert (report["best_trial"], 50 <= report["resumed_from_step"] < 700) == (1, True)
    scarabs.train(tmp_path / "sweep/job.yaml")
    assert_same_weights(tmp_path / "sweep/again-1", tmp_path / "sweep/trials/001")
    assert logged(tmp_path / "sweep/again-1") == logged(tmp_path / "sweep")


@pytest.mark.parametrize(
    ("space", "options", "words"),
    [
        ({"train.learning_rat": tune.uniform(0, 1)}, {}, "Did you mean 'train.learning_rate'"),
        ({"model.config.dropot": {"choice": [0.1]}}, {}, "Did you mean 'model.config.dropout'"),
        ({"model.config.dropout": tune.uniform(0, 1.001)}, {}, "dropout cannot be 1.00"),
        ({"train.learning_rate": tune.uniform(1, 0.1)}, {}, "Put the lower end first"),
        ({"train": {"learning_rate": {"loguniform": [0, 1]}}}, {}, "train.learning_rate cannot be loguniform"),
        ({"train.learning_rate": {"loguniforn": [0.1, 1]}}, {}, "Did you mean 'loguniform'"),
        ({"train.learning_rate": [0.1, 1]}, {}, "bare list"),
        ({"train.batch_size": tune.uniform(16, 64)}, {}, "batch_size cannot be"),
        ({"train.batch_size": tune.randint(0, 4000)}, {}, "batch_size cannot be 0"),
        ({"model.name": tune.choice(["deepfm", "dcn2"])}, {}, "Did you mean 'dcn"),
        ({"task": tune.choice(["ctr"])}, {}, "cannot vary task"),
        ({"train.learning_rate": tune.uniform(0, 1)}, {"searcher": "grid"}, "is a range"),
        (RATES, {"searcher": "optuna"}, "takes a grid"),
        ({"cluster.workers": tune.choice([1, 2])}, {}, "cannot vary cluster.workers"),
        ({"model.config.hidden_units": [tune.randint(1, 9)]}, {"searcher": "optuna"}, "inside a list"),
        (RATES, {"trails": 3}, "Did you mean 'tune.trials'"),
        (RATES, {"metric": "bleu"}, "Choose from"),
        (RATES, {"scheduler": PopulationBasedTraining(hyperparam_mutations={"a": [1]})}, "Population-based"),
        ({"data.features.usr_id": tune.choice(["category"])}, {}, "user_id"),
    ],
)
def test_a_bad_space_is_refused_before_ray_starts(space, options, words, files, tmp_path, monkeypatch):
    monkeypatch.setattr("scarabs.cluster.on_ray.OnRay.start", None)
    with pytest.raises(InputError, match=words):
        scarabs.tune(job(tmp_path / "sweep", files), space, **options)
    assert snapshot(tmp_path) == {}


def test_yaml_and_python_give_the_same_seeded_draws(tmp_path, monkeypatch):
    (tmp_path / "job.yaml").write_text(
        "task: ctr\ndata: {train: a.csv, labels: y}\ntune:\n  space:\n"
        "    train.learning_rate: {loguniform: [1e-4, 1e-2]}\n    data.train: {grid: [a.csv, b.csv]}\n"
    )
    written = spaces.anchored(spaces.read_space(load_job(tmp_path / "job.yaml").tune.space), "ctr")
    monkeypatch.chdir(tmp_path)
    given = spaces.anchored(
        {"data.train": tune.grid_search(["a.csv", Path("b.csv")]), "train.learning_rate": tune.loguniform(1e-4, 1e-2)},
        "ctr",
    )
    first, second, other = (
        list(islice(spaces.draws(space, seed), 6)) for space, seed in ((written, 1), (given, 1), (given, 2))
    )
    assert first == second != other
    assert len({draw["train.learning_rate"] for draw in first}) == 6
    assert spaces.described(written) == spaces.described(given)
