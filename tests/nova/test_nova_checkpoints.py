"""Checkpoints that 0.1.2 wrote, against the outputs that it recorded for them."""

import json
import shutil
from importlib import import_module

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import scarabs
from scarabs import InputError
from scarabs.cli import app
from scarabs.nova import RETIRED, models
from scarabs.nova.classes import CLASSES
from scarabs.nova.features import encoder_of
from scarabs.task_factory import TaskFactoryWithTabularCtr
from tests.helpers import ROOT, snapshot

FIXTURES = ROOT / "tests/fixtures/0.1.2"
CLASSIFIER = "ClassificationWithDNN"
NAMES = sorted(file.parent.name for file in FIXTURES.glob("*/expected.json"))


def expected(name):
    return json.loads((FIXTURES / name / "expected.json").read_text())


def loaded(folder, model):
    task = TaskFactoryWithTabularCtr()
    task.inference_with_load_model(folder, getattr(models, model))
    return task


def tensors(tokens):
    return {key: torch.tensor([row[key] for row in tokens]) for key in tokens[0]}


def assert_close(found, recorded):
    torch.testing.assert_close(torch.as_tensor(found).flatten(), torch.tensor(recorded).flatten(), rtol=0, atol=1e-5)


def test_every_model_has_a_fixture():
    assert (len(NAMES), {name.partition(".")[0] for name in NAMES}) == (54, set(CLASSES))


@pytest.mark.parametrize("name", NAMES)
def test_the_old_api_gives_the_recorded_outputs(name):
    recorded = expected(name)
    task, rows = loaded(FIXTURES / name, recorded["model"]), recorded["rows"]
    tokens = tensors(recorded["tokens"])
    ids, _ = task.model.task.encoder.features.encode_few([dict.fromkeys(tokens) | row for row in rows])
    assert ids.tolist() == torch.cat(list(tokens.values()), 1).tolist()
    if "outputs" in recorded:
        assert_close(task.model(**tokens).logits, recorded["outputs"])
        singly, together = [task.inference(X=row)["logits"] for row in rows], task.batch_inference(rows).logits
        assert_close(torch.cat(singly), recorded["outputs"])
        assert_close(together, recorded["outputs"])
        assert list(singly[0].shape) == recorded["inference_shape"]
        # 0.1.2 gave this one a square.
        assert list(together.shape) == ([12, 1] if name == "CtrWithFWFM" else recorded["batch_inference_shape"])
        assert rows == expected(name)["rows"]
    if "user_embedding" in recorded:
        users = {key: tokens.pop(key) for key in task.model.config.user_features}
        assert_close(task.model.get_user_embedding(**users), recorded["user_embedding"])
        assert_close(task.model.get_item_embedding(**tokens), recorded["item_embedding"])


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("Ctr")] + ["RecallWithDCL"])
def test_predict_gives_the_recorded_outputs(name, tmp_path):
    recorded, rows, scores = expected(name), tmp_path / "rows.jsonl", tmp_path / "scores.jsonl"
    rows.write_text("".join(json.dumps(row) + "\n" for row in recorded["rows"]))
    done = CliRunner().invoke(app, ["predict", str(FIXTURES / name), str(rows), "--output", str(scores)])
    assert done.exit_code == 0, done.output
    assert_close([json.loads(line)["probability"] for line in scores.read_text().splitlines()], recorded["outputs"])


def test_an_old_classifier_predicts_its_likeliest_class():
    recorded = expected(CLASSIFIER)
    found = scarabs.load(FIXTURES / CLASSIFIER).predict(recorded["rows"])
    assert [row["prediction"] for row in found] == torch.tensor(recorded["outputs"]).argmax(1).tolist()


def test_an_old_classifier_of_two_keeps_the_second_probability(tmp_path):
    folder, recorded = shutil.copytree(FIXTURES / CLASSIFIER, tmp_path / "two"), expected(CLASSIFIER)
    weights, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    save_file(weights | {key: weights[key][:2].clone() for key in ("out.weight", "out.bias")}, tmp_path / "weights")
    (tmp_path / "weights").replace(folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"id2label": {"0": "stays", "1": "leaves"}}))
    second = [row[1] for row in recorded["outputs"]]
    assert_close(loaded(folder, CLASSIFIER).batch_inference(recorded["rows"]).logits[:, 1], second)
    found = scarabs.load(folder).predict(recorded["rows"])
    assert [row["prediction"] for row in found] == ["leaves" if chance >= 0.5 else "stays" for chance in second]


def penalty_of_0_1_2(name, stored):
    """At the rate 0.01 that the losses were recorded with. A job applies it to the tables, outside the model."""
    model = name.partition(".")[0].removeprefix("CtrWith")
    if model in ("LR", "FM", "FFM", "FWFM", "FMFM", "HOFM", "AFM", "NFM", "EDCN", "FiBiNET", "MaskNet"):
        penalised = [key for key in stored if stored[key].is_floating_point() and "running_" not in key]
    else:
        penalised = [key for key in stored if key.endswith("._embedding.weight") and model != "DNN"]
    return 0.005 * sum(stored[key].square().sum().item() for key in penalised)


LOSSES = json.loads((FIXTURES / "losses.json").read_text())
# The zoo trains these with another loss, as docs/upgrading.md says.
OTHER_LOSS = ("CtrWithFinalNet", "RecallWithDCL", "RecallWithDSSM")


@pytest.mark.parametrize("name", [name for name in LOSSES if name not in OTHER_LOSS])
def test_the_training_loss_is_the_recorded_one(name):
    recorded, keys = expected(name), json.loads((FIXTURES / name / "config.json").read_text())
    keys |= {"dropout_rates": 0} if "dropout_rates" in keys else {}
    kind, stored = getattr(models, recorded["model"]), load_file(FIXTURES / name / "model.safetensors")
    model = kind(kind.config_class(**keys))
    model.load_state_dict(stored)
    loss = model.train()(**tensors(recorded["tokens"]), label=torch.arange(12) % 2).loss.item()
    assert loss + penalty_of_0_1_2(name, stored) == pytest.approx(LOSSES[name], abs=1e-4)


def test_a_saved_copy_keeps_the_old_encoding_and_order_of_fields(tmp_path):
    source, recorded = tmp_path / "source", expected("CtrWithDeepFM.shared_live")
    shutil.copytree(FIXTURES / "CtrWithDeepFM.shared_live", source)
    config = json.loads((source / "config.json").read_text())
    config["features"] = dict(reversed(config["features"].items()))
    (source / "config.json").write_text(json.dumps(config | {"dropout": 0.3}))  # 0.1.2 saved misspelt keys too
    before, first = snapshot(source), loaded(source, "CtrWithDeepFM")
    first.model.save_pretrained(tmp_path / "copy")
    second, scores = loaded(tmp_path / "copy", "CtrWithDeepFM"), first.batch_inference(recorded["rows"]).logits
    assert snapshot(source) == before
    assert list(second.model.config.features) == list(config["features"])
    assert torch.equal(second.batch_inference(recorded["rows"]).logits, scores)
    rebuilt = models.CtrWithDeepFM(models.CtrWithDeepFMConfig.from_pretrained(tmp_path / "copy/config.json"))
    rebuilt.load_state_dict(load_file(tmp_path / "copy/model.safetensors"))
    assert torch.equal(rebuilt.eval()(**tensors(recorded["tokens"])).logits, scores)


@pytest.mark.parametrize("name", ["CtrWithDNN", "CtrWithDESTINE"])
def test_an_old_checkpoint_exports_to_onnx(name, tmp_path):
    runtime, recorded = pytest.importorskip("onnxruntime"), expected(name)
    done = CliRunner().invoke(app, ["export", str(FIXTURES / name), "--format", "onnx", "--output", str(tmp_path)])
    assert done.exit_code == 0, done.output
    inputs = scarabs.encoder(tmp_path)(recorded["rows"])
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(["probability"], inputs)
    assert_close(found, recorded["outputs"])


def test_cells_are_typed_as_the_old_reader_typed_them(tmp_path):
    (tmp_path / "rows.csv").write_text('uid,iid,tags,clicks,age\n001,i0,"[red, blue, big]",25,22\nNA,i1,,NaN,\n')
    found = scarabs.load(FIXTURES / "CtrWithFM").predict(tmp_path / "rows.csv")
    assert_close([row["probability"] for row in found], [expected("CtrWithFM")["outputs"][at] for at in (0, 6)])


def test_a_vocabulary_of_floats_takes_whole_cells():
    """A gap made 0.1.2's reader take a whole column of ids for floats."""
    entry = {"target": "Hash2Feature", "name": "a", "length": 1, "default": "", "vocab": {"a_": 0, "a_7.0": 1}}
    ids = encoder_of({"a": entry}).encode(pa.table({"a": ["7", "7.0", "8", None]}))[0]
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
        ({"hidden_dim": 5}, "size mismatch"),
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


@pytest.mark.parametrize("damage", ["a flipped bit", "another day's weights", "ids in another order"])
def test_a_saved_folder_notices_damage_and_has_a_way_in(damage, tmp_path):
    model, file = loaded(FIXTURES / "CtrWithFM", "CtrWithFM").model, tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path)
    if damage == "a flipped bit":
        content = bytearray(file.read_bytes())
        content[-3] ^= 1
        file.write_bytes(content)
    elif damage == "another day's weights":
        save_file({name: tensor + 1 for name, tensor in model.state_dict().items()}, file)
    else:
        file = max(tmp_path.glob("vocabularies/*.parquet"), key=lambda path: pq.read_metadata(path).num_rows)
        pq.write_table(pq.read_table(file)[::-1], file)
    for load in (scarabs.load, models.CtrWithFM.from_pretrained):
        with pytest.raises(InputError, match=f"{file.name} is damaged"):
            load(tmp_path)
    (tmp_path / "checksums.json").unlink()
    weights = load_file(tmp_path / "model.safetensors")
    torch.testing.assert_close(models.CtrWithFM.from_pretrained(tmp_path).state_dict(), weights)


def test_a_model_is_saved_into_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loaded(FIXTURES / "CtrWithFM", "CtrWithFM").model.save_pretrained(".")
    recorded = expected("CtrWithFM")
    assert_close(loaded(".", "CtrWithFM").batch_inference(recorded["rows"]).logits, recorded["outputs"])


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_and_its_config_are_in_their_old_module(name):
    module = import_module(f"scarabs.nova.models.{name.lower().replace('with', '_with_')}")
    assert getattr(module, name).config_class is getattr(module, f"{name}Config") is getattr(models, f"{name}Config")


def test_an_id_cannot_reach_into_the_next_table():
    model = loaded(FIXTURES / "CtrWithFM", "CtrWithFM").model
    tokens = tensors(expected("CtrWithFM")["tokens"][:1])
    with pytest.raises(InputError, match="'age' has an id outside its 10 rows"):
        model(**tokens | {"age": torch.tensor([[10]])})


@pytest.mark.parametrize("name", RETIRED)
def test_a_retired_name_gives_its_replacement(name):
    with pytest.raises(ImportError, match=f"Use {RETIRED[name]}"):
        exec(f"from scarabs.nova import {name}")
    assert f"`{name}`" in (ROOT / "docs/upgrading.md").read_text()
