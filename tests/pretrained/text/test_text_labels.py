"""Classifying and matching texts."""

import json
import shutil

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from sklearn import metrics as reference
from sklearn.utils.class_weight import compute_class_weight
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import scarabs
from scarabs import InputError
from scarabs.commands.planning import open_inputs
from scarabs.core.job_file import load_job
from scarabs.core.task_registry import new_task
from scarabs.data.splits import divide
from scarabs.simulate import findings
from tests.helpers import losses
from tests.language import write_rows
from tests.tasks import train

TEXTS = ["The fox found", "The owl found a red apple", "goat in the castle"]


def labelled(labels, count=24):
    return [{"text": TEXTS[row % len(labels)], "label": labels[row % len(labels)]} for row in range(count)]


def classify(folder, bases, rows, data=None, model=None, **keys):
    return train(folder, "text_classification", bases, rows, data, model, **{"max_steps": 30, "batch_size": 12} | keys)


@pytest.mark.parametrize(
    "labels",
    [
        ["spam", "Ham", "猫"],
        [10, 2, -1],
        [True, False],
        ["01", "a", "NA"],
        [["a", "b"], [], ["b"]],
        [[0, 0, 1], [1, 1, 0], [0, 1, 0]],
        [[1, 0], [0, 1]],
    ],
    ids=str,
)
@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
def test_predictions_are_spelt_as_the_labels(labels, suffix, bases, tmp_path):
    path, rows = tmp_path / f"rows.{suffix}", labelled(labels)
    write_rows(path, rows) if suffix == "jsonl" else pd.DataFrame(rows).to_csv(path, index=False)
    result = classify(tmp_path / "run", bases, str(path), {"valid": str(path)})
    found = [row["prediction"] for row in scarabs.load(result.model_dir).predict([{"text": text} for text in TEXTS])]
    assert json.dumps(found[: len(labels)]) == json.dumps(labels)
    assert result.metrics["valid"]["accuracy"] == 1


@pytest.mark.parametrize("other", ["POS", "pos.", "\uff50\uff4f\uff53"])
def test_classes_that_differ_only_in_spelling_get_a_warning(other, bases, tmp_path, capsys):
    classify(tmp_path, bases, labelled(["pos", "neg", other]), max_steps=0)
    assert "are separate classes" in " ".join(capsys.readouterr().err.split())


def test_the_pipeline_and_scikit_learn_agree(bases, tmp_path):
    rows = [{"text": row["text"], "label": row["entities"][-1]["text"][0]} for row in findings(90)]
    result = classify(tmp_path, bases, rows, {"valid": rows[:40], "max_length": 12})
    ours = scarabs.load(result.model_dir).predict(rows[:40])
    theirs = pipeline("text-classification", result.model_dir)(
        [row["text"] for row in ours], truncation=True, max_length=12
    )
    assert [row["prediction"] for row in ours] == [row["label"] for row in theirs]
    assert [row["probability"] for row in ours] == pytest.approx([row["score"] for row in theirs], abs=1e-5)
    both = [row["label"] for row in ours], [row["prediction"] for row in ours]
    assert result.metrics["valid"]["accuracy"] == pytest.approx(reference.accuracy_score(*both))
    assert result.metrics["valid"]["macro_f1"] == pytest.approx(reference.f1_score(*both, average="macro"))


def test_several_label_columns(bases, tmp_path):
    rows = [
        {"text": row["text"], "bird": row["label"] == "bird", "long": "yes" if len(row["text"]) > 50 else "no"}
        for row in findings(60)
    ]
    result = classify(tmp_path, bases, rows, {"labels": ["bird", "long"], "valid": rows}, max_steps=12)
    found = pd.DataFrame(scarabs.load(result.model_dir).predict(rows))
    true, chosen = (np.c_[found[f"bird{end}"], found[f"long{end}"] == "yes"] for end in ("", "_prediction"))
    for average in "macro", "micro":
        assert result.metrics["valid"][f"{average}_f1"] == pytest.approx(
            reference.f1_score(true, chosen, average=average)
        )
    scores = {
        row["label"]: row["score"]
        for row in pipeline("text-classification", result.model_dir)(rows[0]["text"], top_k=None)
    }
    assert scores == pytest.approx({name: found[f"{name}_probability"][0] for name in ("bird", "long")}, abs=1e-5)


def test_a_score_is_learnt_in_its_own_unit_even_in_bf16(bases, tmp_path):
    rows = labelled([1990, 2000, 2024])
    result = classify(
        tmp_path, bases, rows, {"label_kinds": {"label": "number"}}, max_steps=60, precision="bf16", schedule="linear"
    )
    found = pipeline("text-classification", result.model_dir, function_to_apply="none")(TEXTS)
    assert [row["score"] for row in found] == pytest.approx([1990, 2000, 2024], abs=2)


def test_balanced_weights_are_scikit_learns(bases, tmp_path):
    rows, still = labelled(["a", "b", "a"]), {"max_steps": 1, "batch_size": 24, "learning_rate": 0}
    folder = classify(tmp_path, bases, rows, class_weights="balanced", **still).model_dir
    found = pd.DataFrame(scarabs.load(folder).predict(rows))
    weights = compute_class_weight("balanced", classes=np.array(["a", "b"]), y=found["label"])[
        (found["label"] == "b") * 1
    ]
    assert losses(tmp_path)[0] == pytest.approx(
        reference.log_loss(found["label"], found["probability"], sample_weight=weights), rel=1e-4
    )


def test_a_trained_head_keeps_the_classes_that_it_has(bases, tmp_path):
    first = classify(tmp_path / "first", bases, labelled(["m", "z"]))
    second = classify(
        tmp_path / "second", bases, labelled(["m", "z", "a"]), None, {"name": first.model_dir}, max_steps=0
    )
    old, new = (AutoModelForSequenceClassification.from_pretrained(result.model_dir) for result in (first, second))
    assert new.config.id2label == {0: "a", 1: "m", 2: "z"}
    assert torch.equal(new.classifier.weight[1:], old.classifier.weight)


def test_a_decoder_classifies_too(bases, tmp_path):
    result = classify(tmp_path, bases, labelled(["a", "b", "c"]), None, {"name": str(bases / "llama")})
    assert [row["label"] for row in pipeline("text-classification", result.model_dir)(TEXTS)] == ["a", "b", "c"]


def test_class_names_come_from_the_files_metadata(bases, tmp_path):
    names = {"info": {"features": {"label": {"names": ["no", "unused", "yes"], "_type": "ClassLabel"}}}}
    table = pa.Table.from_pylist(labelled([2, 0]), metadata={"huggingface": json.dumps(names)})
    model = scarabs.load(classify(tmp_path, bases, table).model_dir)
    expected = {0: "no", 1: "unused", 2: "yes"}
    assert (model.model.config.id2label, model.predict({"text": TEXTS[0]})[0]["prediction"]) == (expected, 2)


def test_other_scripts_get_a_multilingual_default(bases, tmp_path, monkeypatch):
    multilingual = str(shutil.copytree(bases / "bert", tmp_path / "multilingual"))
    monkeypatch.setattr("scarabs.pretrained.text.text_classification.SMALL_ENCODER", str(bases / "bert"))
    monkeypatch.setattr("scarabs.pretrained.text.text_classification.MULTILINGUAL_ENCODER", multilingual)
    for text, model in {"北京 2008": multilingual, "Grüße aus Köln": multilingual, "“Fine” 😀": None}.items():
        rows = [{"text": text, "label": label} for label in "ab"]
        inputs = open_inputs(load_job({"task": "text_classification", "data": {"train": rows, "valid_fraction": 0}}))
        task, _ = new_task("text_classification").fit(inputs.job, divide(inputs.job, inputs.sources, map), map)
        assert task.model_source.chosen_model == model


@pytest.mark.parametrize(
    ("labels", "keys", "words"),
    [
        (["a", None, "b"], {}, r"row 2, column 'label': the label is missing"),
        (["a"], {}, "has 1 classes"),
        ([0.5, 1.5, 2.5] * 5 + ["NA"], {}, "row 16, column 'label': 'NA' is not a score"),
        (["0,5", "1", "2,5"], {}, "data.decimal"),
        (["a", "b"], {"class_weights": {"c": 2}}, "names 'c', which is not a class"),
        (["a", "b"], {"metric": "spearman"}, "Choose from 'accuracy'"),
        ([0.5, 1], {"class_weights": "balanced"}, "need classes"),
        (["a", "b"], {"loss": "in_batch"}, "no use in the task"),
    ],
)
def test_labels_that_cannot_be_learnt_are_refused(labels, keys, words, bases, tmp_path):
    rows = [{"text": "fox", "label": label} for label in labels]
    with pytest.raises(InputError, match=words):
        classify(tmp_path, bases, rows, {"valid": rows}, **keys)


@pytest.mark.parametrize("towers", [False, True])
def test_pairs_score_as_in_plain_transformers(towers, bases, tmp_path):
    rows = findings(20)
    folder = train(
        tmp_path, "text_matching", bases, rows, {"columns": {"score": "score"}}, {"two_towers": towers}, max_steps=3
    ).model_dir
    ours, row, tokenizer = scarabs.load(folder), rows[0], AutoTokenizer.from_pretrained(folder)
    if towers:
        inputs = (tokenizer(row[key], return_tensors="pt") for key in ("sentence1", "sentence2"))
        first, second = (
            AutoModel.from_pretrained(folder)(**one).last_hidden_state[0].mean(0).detach() for one in inputs
        )
        assert ours.embed("sentence1", rows)[0]["vector"] == pytest.approx((first / first.norm()).tolist(), abs=1e-5)
        expected = 0.5 + 4 * torch.cosine_similarity(first, second, 0).item()
    else:
        pair = {"text": row["sentence1"], "text_pair": row["sentence2"]}
        expected = pipeline("text-classification", folder, function_to_apply="none")(pair)["score"]
    assert ours.predict(rows)[0]["prediction"] == pytest.approx(expected, abs=1e-4)


def test_the_in_batch_loss_is_its_formula_and_spares_repeated_texts(bases, tmp_path):
    pairs = [("fox", "river"), ("owl", "forest"), ("frog", "river"), ("goat", "castle")]
    rows = [{"sentence1": first, "sentence2": second} for first, second in pairs]
    result = train(
        tmp_path, "text_matching", bases, rows, {"valid": rows}, loss="in_batch", max_steps=1, learning_rate=0
    )
    first, second = (
        np.array([row["vector"] for row in scarabs.load(result.model_dir).embed(side, rows)]) for side in rows[0]
    )
    odds = np.exp(20 * first @ second.T)
    odds[0, 2] = odds[2, 0] = 0
    assert losses(tmp_path)[0] == pytest.approx(-np.log(odds.diagonal() / odds.sum(1)).mean(), rel=1e-3)
    ranks = 1 + (first @ second[[0, 1, 3]].T > (first * second).sum(1, keepdims=True) + 1e-6).sum(1)
    assert result.metrics["valid"] == pytest.approx(
        {"accuracy": (ranks == 1).mean(), "mrr": (1 / ranks).mean(), "rows": 4}
    )


def test_a_model_for_large_scores_takes_up_a_new_scale(bases, tmp_path):
    first = classify(tmp_path / "first", bases, labelled([12000.25, 31000.5]), max_steps=0)
    second = classify(tmp_path / "second", bases, labelled([0.5, 4.5]), None, {"name": first.model_dir}, max_steps=0)
    found = [scarabs.load(result.model_dir).predict({"text": "fox"})[0]["prediction"] for result in (first, second)]
    assert found == pytest.approx([21500, 2.5], rel=0.3)


def test_an_encoder_decoder_classifies_texts_that_hold_its_end_token(bases, tmp_path):
    rows = [{"text": "fox [SEP] owl", "label": "a"}, {"text": "goat", "label": "b"}] * 6
    assert (
        classify(tmp_path, bases, rows, {"valid": rows}, {"name": str(bases / "t5")}).metrics["valid"]["accuracy"] == 1
    )
