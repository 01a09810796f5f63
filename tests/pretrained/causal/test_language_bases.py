"""A run outlasts the model that it started from: a folder that changes or goes, or a hub model that moves on."""

import json
import os
import shutil

import pytest
import torch
from huggingface_hub import constants
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import scarabs
from scarabs import InputError
from scarabs.cli import app
from tests import tasks
from tests.helpers import assert_same_weights
from tests.language import job, pairs, save_base, train

ROWS = [row | {"completion": row["chosen"]} for row in pairs(6)]
LORA = {"lora": {"rank": 2}}
NEEDING_THEIR_START = pytest.mark.parametrize(("task", "model"), [("sft", LORA), ("dpo", {})], ids=["adapter", "dpo"])


def tune(folder, task, base, model, steps=2, **keys):
    return train(folder, task, str(base), ROWS, None, model, max_steps=steps, **keys)


def loss_of(folder):
    return scarabs.load(folder).evaluate(ROWS)["loss"]


def flip_a_bit(file):
    with open(file, "r+b") as stream:
        stream.seek(-3, os.SEEK_END)
        byte = stream.read(1)[0]
        stream.seek(-3, os.SEEK_END)
        stream.write(bytes([byte ^ 1]))


@pytest.fixture(scope="module")
def first_run(llama, tmp_path_factory):
    return tune(tmp_path_factory.mktemp("first"), "sft", llama, {}, 1).output_dir


@pytest.fixture
def base(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "first")


@NEEDING_THEIR_START
def test_a_run_outlasts_its_base_being_extended_and_removed(task, model, base, llama, tmp_path, capsys):
    run = tmp_path / "run"
    tune(tmp_path / "unbroken", task, base, model, 4)
    tune(run, task, base, model)
    before = loss_of(run)
    (kept,) = (run / "base").iterdir()
    assert (kept / "model.safetensors").samefile(base / "model/model.safetensors")

    tune(base, "sft", llama, {}, 3)
    assert loss_of(run) == before
    shutil.rmtree(run / "cache")
    assert tune(run, task, base, model, 3).resumed_from_step == 2
    assert "stays with its copy" in "".join(capsys.readouterr())
    with pytest.raises(InputError, match=r"the model that model\.name names has changed"):
        tune(run, task, llama, model, 4)

    shutil.rmtree(base)
    moved = run.rename(tmp_path / "moved")
    assert tune(moved, task, base, model, 4).resumed_from_step == 3
    assert_same_weights(moved, tmp_path / "unbroken")
    assert loss_of(moved) == loss_of(moved / "checkpoints/step-4") == loss_of(tmp_path / "unbroken")


def test_an_adapter_on_an_adapter_outlasts_both_runs_before_it(base, tmp_path):
    tune(tmp_path / "second", "sft", base, LORA)
    tune(tmp_path / "third", "dpo", tmp_path / "second", LORA)
    before = loss_of(tmp_path / "third")
    shutil.rmtree(base)
    shutil.rmtree(tmp_path / "second")
    moved = (tmp_path / "third").rename(tmp_path / "moved")
    assert loss_of(moved) == before
    for arguments in ["generate", moved, "cat", "max_new_tokens=1"], ["export", moved, "--format=merged", "-o", base]:
        assert CliRunner().invoke(app, list(map(str, arguments))).exit_code == 0


def test_a_copy_of_the_adapter_alone_finds_the_kept_base_or_the_original(base, tmp_path):
    tune(tmp_path / "run", "sft", base, LORA)
    before, copy = loss_of(tmp_path / "run"), shutil.copytree(tmp_path / "run/model", tmp_path / "away/copy")
    hidden = base.rename(tmp_path / "hidden")
    tokens = torch.tensor([[5, 6, 7]])
    by_peft = AutoPeftModelForCausalLM.from_pretrained(copy)(tokens).logits
    torch.testing.assert_close(by_peft, scarabs.load(copy).model(tokens).logits, rtol=1e-4, atol=1e-4)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(InputError, match="which is gone"):
        scarabs.load(copy)
    hidden.rename(base)
    assert loss_of(copy) == before


def test_a_base_that_is_saved_again_or_written_into_never_gives_other_scores(tmp_path):
    base, run = save_base(tmp_path / "mine"), tmp_path / "run"
    tune(run, "sft", base, LORA)
    before = loss_of(run)
    (kept,) = (run / "base").iterdir()
    (kept / "tokenizer.json").write_text("{}")
    with pytest.raises(InputError, match=r"tokenizer\.json is damaged"):
        scarabs.load(run)
    tune(run, "sft", base, LORA)
    save_base(base, initializer_range=0.1, rms_norm_eps=0.1)
    assert loss_of(run) == before
    flip_a_bit(kept / "model.safetensors")
    with pytest.raises(InputError, match="whose weights have changed"):
        scarabs.load(run)


def test_a_base_on_another_disk_is_copied_and_goes_with_the_model_that_needed_it(base, llama, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError("Invalid cross-device link")

    def overwrite(name, model):
        scarabs.train(job(run, "sft", str(name), ROWS, None, model, max_steps=1) | {"overwrite": True})

    monkeypatch.setattr(os, "link", refuse)
    run = tmp_path / "run"
    tune(run, "sft", base, LORA)
    before, (old,) = loss_of(run), (run / "base").iterdir()
    shutil.rmtree(base)
    with pytest.raises(InputError, match="Did you mean"):
        overwrite(llama, {"lora": {"targets": ["q_prj"]}})
    assert loss_of(run) == before
    overwrite(llama, LORA)
    (new,) = (run / "base").iterdir()
    assert new != old
    overwrite(llama, {})
    assert not (run / "base").exists()


@pytest.mark.parametrize("model", [{}, LORA], ids=["whole", "adapter"])
def test_a_damaged_model_is_not_started_from(model, base, tmp_path):
    weights = base / "model/model.safetensors"
    flip_a_bit(weights)
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        tune(tmp_path / "run", "sft", base, model)
    assert "model.safetensors is damaged" in CliRunner().invoke(app, ["generate", str(base), "cat"]).output
    weights.unlink()
    with pytest.raises(InputError, match=r"model\.safetensors is missing"):
        tune(tmp_path / "run", "sft", base, model)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Stands in for the hub: its cache, read offline. Gives the folder of a new commit, to which a branch moves."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def commit(name, digit, branch="main"):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / branch).write_text(digit * 40)
        return repository / "snapshots" / (digit * 40)

    return commit


@pytest.mark.parametrize(
    ("task", "model"),
    [("sft", LORA), ("sft", LORA | {"config": {"rope_theta": 2.0}}), ("dpo", {})],
    ids=["adapter", "changed", "dpo"],
)
def test_a_run_keeps_to_its_commits(task, model, publish, tmp_path):
    run, model = tmp_path / "run", model | {"tokenizer": "acme/words"}
    save_base(publish("acme/tiny", "a"))
    save_base(publish("acme/words", "b"))
    tune(tmp_path / "unbroken", task, "acme/tiny", model, 3)
    tune(run, task, "acme/tiny", model)
    before = loss_of(run)

    save_base(publish("acme/tiny", "c"), initializer_range=0.1)
    tasks.tokenizer().save_pretrained(save_base(publish("acme/words", "d")))
    assert loss_of(run) == before
    shutil.rmtree(run / "cache")
    assert tune(run, task, "acme/tiny", model, 3).resumed_from_step == 2
    assert_same_weights(run, tmp_path / "unbroken")
    if "lora" in model:
        assert json.loads((run / "model/adapter_config.json").read_text())["revision"] == "a" * 40


def test_a_revision_names_a_commit_or_a_branch(publish, llama, tmp_path):
    def first_weights(name, revision):
        result = tune(tmp_path / name, "sft", "acme/tiny", {"revision": revision}, 0)
        return AutoModelForCausalLM.from_pretrained(result.model_dir).state_dict()

    old = AutoModelForCausalLM.from_pretrained(save_base(publish("acme/tiny", "a", "v1"))).state_dict()
    save_base(publish("acme/tiny", "b"), initializer_range=0.1)
    torch.testing.assert_close(first_weights("branch", "v1"), old)
    torch.testing.assert_close(first_weights("commit", "a" * 40), old)
    with pytest.raises(InputError, match=r"model\.revision was 'v1'"):
        first_weights("branch", "main")
    with pytest.raises(InputError, match=r"model\.revision needs a hub id"):
        tune(tmp_path / "folder", "sft", llama, {"revision": "v1"})
