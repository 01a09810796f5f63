"""Checkpoints that 0.1.2 wrote, against the outputs that it recorded for them."""

import json
import shutil

import pyarrow as pa
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import scarabs
from scarabs import InputError
from scarabs.cli import app
from scarabs.nova import RETIRED, models
from scarabs.nova.config_file import MODEL_NAMES
from scarabs.task_factory import TaskFactoryWithTabularCtr
from tests.helpers import ROOT

FIXTURES = ROOT / "tests/fixtures/0.1.2"
NAMES = sorted(file.parent.name for file in FIXTURES.glob("*/expected.json"))


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def loaded(folder, model):
    task = TaskFactoryWithTabularCtr()
    task.inference_with_load_model(folder, getattr(models, model))
    return task


def assert_close(found, recorded):
    torch.testing.assert_close(torch.as_tensor(found).flatten(), torch.tensor(recorded).flatten(), rtol=0, atol=1e-5)


def test_every_model_has_a_fixture():
    assert (len(NAMES), {name.partition(".")[0] for name in NAMES}) == (54, set(MODEL_NAMES))


@pytest.mark.parametrize("name", NAMES)
def test_the_old_api_gives_the_recorded_outputs(name):
    recorded = expected(name)
    task, rows = loaded(FIXTURES / name, recorded["model"]), recorded["rows"]
    assert [task.FeatureMeta.handle(row) for row in rows] == recorded["tokens"]
    if "outputs" in recorded:
        singly, together = [task.inference(X=row)["logits"] for row in rows], task.batch_inference(rows).logits
        assert_close(torch.cat(singly), recorded["outputs"])
        assert_close(together, recorded["outputs"])
        assert list(singly[0].shape) == recorded["inference_shape"]
        # 0.1.2 gave this one a square.
        assert list(together.shape) == ([12, 1] if name == "CtrWithFWFM" else recorded["batch_inference_shape"])
        assert rows == expected(name)["rows"]
    if "user_embedding" in recorded:
        tokens = {key: torch.tensor([row[key] for row in recorded["tokens"]]) for key in recorded["tokens"][0]}
        users = {key: tokens.pop(key) for key in task.model.config.user_features}
        assert_close(task.model.get_user_embedding(**users), recorded["user_embedding"])
        assert_close(task.model.get_item_embedding(**tokens), recorded["item_embedding"])


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("Ctr")])
def test_predict_gives_the_recorded_outputs(name, tmp_path):
    recorded, rows, scores = expected(name), tmp_path / "rows.jsonl", tmp_path / "scores.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in recorded["rows"]))
    done = CliRunner().invoke(app, ["predict", str(FIXTURES / name), str(rows), "--output", str(scores)])
    assert done.exit_code == 0, done.output
    assert_close([json.loads(line)["probability"] for line in scores.read_text().splitlines()], recorded["outputs"])


@pytest.mark.parametrize("name", NAMES)
def test_the_old_names_reach_every_weight(name):
    model, stored = (
        loaded(FIXTURES / name, expected(name)["model"]).model,
        load_file(FIXTURES / name / "model.safetensors"),
    )
    assert {key: own.shape for key, own in model.state_dict().items()} == {
        key: own.shape for key, own in stored.items()
    }
    for view in model.views().values():
        view.fill_(7)
    model.net.embedding.table.weight[0] = 7  # padding
    assert all((tensor == 7).all() for tensor in torch.nn.Module.state_dict(model.net).values())


# From 0.1.2, but for the checkpoints that it cannot train, or where it mixes rows or penalises weights it never uses.
@pytest.mark.parametrize(("name", "loss"), json.loads((FIXTURES / "losses.json").read_text()).items())
def test_the_training_loss_is_the_recorded_one(name, loss):
    recorded, keys = expected(name), json.loads((FIXTURES / name / "config.json").read_text())
    keys |= {"regularizer": 0.01} | ({"dropout_rates": 0} if "dropout_rates" in keys else {})
    kind = getattr(models, recorded["model"])
    model = kind(kind.config_class(**keys))
    model.load_state_dict(load_file(FIXTURES / name / "model.safetensors"))
    tokens = {key: torch.tensor([row[key] for row in recorded["tokens"]]) for key in recorded["tokens"][0]}
    if name == "RecallWithDSSM":
        users = {key: tokens.pop(key) for key in keys["user_features"]}
        tokens = {"uids": users, "pos_iids": tokens, "neg_iids": {key: ids.flip(0) for key, ids in tokens.items()}}
    assert model.train()(**tokens, label=torch.arange(12) % 2).loss.item() == pytest.approx(loss, abs=1e-4)


def test_a_saved_copy_keeps_the_old_encoding_and_order_of_fields(tmp_path):
    source, recorded = tmp_path / "source", expected("CtrWithDeepFM.shared_live")
    shutil.copytree(FIXTURES / "CtrWithDeepFM.shared_live", source)
    config = json.loads((source / "config.json").read_text())
    config["features"] = dict(reversed(config["features"].items()))
    (source / "config.json").write_text(json.dumps(config | {"dropout": 0.3}))  # 0.1.2 saved misspelt keys too
    first = loaded(source, "CtrWithDeepFM")
    first.model.save_pretrained(tmp_path / "copy")
    second = loaded(tmp_path / "copy", "CtrWithDeepFM")
    assert json.loads((tmp_path / "copy/config.json").read_text())["format_version"] == 1
    assert list(second.FeatureMeta.feature2meta) == list(config["features"])
    assert [second.FeatureMeta.handle(row) for row in recorded["rows"]] == recorded["tokens"]
    assert torch.equal(*(task.batch_inference(recorded["rows"]).logits for task in (first, second)))


def test_cells_are_typed_as_the_old_reader_typed_them(tmp_path):
    (tmp_path / "rows.csv").write_text('uid,iid,tags,clicks,age\n001,i0,"[red, blue, big]",25,22\nNA,i1,,NaN,\n')
    found = scarabs.load(FIXTURES / "CtrWithFM").predict(tmp_path / "rows.csv")
    assert_close([row["probability"] for row in found], [expected("CtrWithFM")["outputs"][at] for at in (0, 6)])


def test_a_vocabulary_of_floats_takes_whole_cells():
    """A gap made 0.1.2's reader take a whole column of ids for floats."""
    from scarabs.nova.encoder import Encoder

    entry = {"target": "Hash2Feature", "name": "a", "length": 1, "default": "", "vocab": {"a_": 0, "a_7.0": 1}}
    ids = Encoder({"a": entry}).encode(pa.table({"a": ["7", "7.0", "8", None]}))["ids"]
    assert ids[:, 0].tolist() == [1, 1, 0, 0]


def test_the_first_versioned_format_still_loads():
    folder = FIXTURES / "format-1"
    recorded = json.loads((folder / "scores.json").read_text())
    assert_close(loaded(folder, "CtrWithDeepFM").batch_inference(recorded["rows"]).logits, recorded["outputs"])
    assert_close([row["probability"] for row in scarabs.load(folder).predict(recorded["rows"])], recorded["outputs"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "Upgrade scarabs"),
        ({"hidden_dim": 5}, "has the shape"),
        ({"architectures": ["CtrWithLR"]}, "holds a CtrWithLR"),
        ({"architectures": ["Mine"]}, "none of the models"),
        ({"features": {"a": {"target": "Hash2Feature"}}}, "features.a has no 'name'"),
        ("model.safetensors", "is damaged"),
        ("config.json", "as JSON"),
        ("pytorch_model.bin", "Pickles are never loaded"),
    ],
)
def test_a_folder_that_does_not_fit_is_refused(change, message, tmp_path):
    folder = shutil.copytree(FIXTURES / "CtrWithFM", tmp_path / "model")
    if isinstance(change, dict):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | change))
    elif change == "pytorch_model.bin":
        (folder / "model.safetensors").rename(folder / change)
    else:
        (folder / change).write_bytes((folder / change).read_bytes()[:100])
    with pytest.raises(InputError, match=message):
        loaded(folder, "CtrWithFM")


@pytest.mark.parametrize("damage", ["a flipped bit", "another day's weights", "two ids swapped"])
def test_a_saved_folder_notices_damage_and_has_a_way_in(damage, tmp_path):
    model, weights = loaded(FIXTURES / "CtrWithFM", "CtrWithFM").model, tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"regularizer": 0.5}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert loaded(tmp_path, "CtrWithFM").model.config.regularizer == 0.5
    if damage == "a flipped bit":
        content = bytearray(weights.read_bytes())
        content[-3] ^= 1
        weights.write_bytes(content)
    elif damage == "another day's weights":
        save_file({name: tensor + 1 for name, tensor in model.state_dict().items()}, weights)
    else:
        ids = config["features"]["uid"]["vocab"]
        ids["uid_1"], ids["uid_2"] = ids["uid_2"], ids["uid_1"]
        (tmp_path / "config.json").write_text(json.dumps(config))
    for load in (scarabs.load, models.CtrWithFM.from_pretrained):
        with pytest.raises(InputError, match=r"(model.safetensors is damaged|config.json are not).*delete 'checksums'"):
            load(tmp_path)
    del config["checksums"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    torch.testing.assert_close(models.CtrWithFM.from_pretrained(tmp_path).state_dict(), load_file(weights))


def test_an_id_cannot_reach_into_the_next_table():
    model = loaded(FIXTURES / "CtrWithFM", "CtrWithFM").model
    tokens = {key: torch.tensor([ids]) for key, ids in expected("CtrWithFM")["tokens"][0].items()}
    with pytest.raises(InputError, match="'age' has an id outside its 10 rows"):
        model(**tokens | {"age": torch.tensor([[10]])})


@pytest.mark.parametrize("name", RETIRED)
def test_a_retired_name_gives_its_replacement(name):
    with pytest.raises(ImportError, match=f"Use {RETIRED[name]}"):
        exec(f"from scarabs.nova import {name}")
    assert f"`{name}`" in (ROOT / "docs/upgrading.md").read_text()
