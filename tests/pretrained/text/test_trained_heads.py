"""A trained head goes on, and what is saved gives our outputs in `pipeline` and `CrossEncoder`."""

import json
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.special import expit, softmax
from sentence_transformers import CrossEncoder
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer, pipeline

import scarabs
from scarabs import InputError
from scarabs.inference.merged import export_merged
from scarabs.pretrained.heads import kept_rows
from tests.helpers import losses
from tests.tasks import BERT, STILL, tokenizer, train

WORDS = ["fox", "owl", "frog", "goat", "river", "forest", "castle", "apple", "red", "found"]
PAIRS = list(product(WORDS, WORDS))


def save_head(folder, names, **keys):
    """A cross-encoder whose every output wins on many of `PAIRS`, and its logits for them."""
    torch.manual_seed(0)
    size = {"vocab_size": len(tokenizer()), "initializer_range": 0.5, "id2label": dict(enumerate(names))}
    model = AutoModelForSequenceClassification.from_config(AutoConfig.for_model("bert", **BERT | STILL | size | keys))
    inputs = tokenizer()(*map(list, zip(*PAIRS, strict=True)), padding=True, return_tensors="pt")
    with torch.no_grad():
        model.classifier.bias -= model(**inputs).logits.mean(0)
        logits = model(**inputs).logits.numpy()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return {"name": str(folder)}, logits


def rows_with(labels):
    return [{"sentence1": a, "sentence2": b, "label": label} for (a, b), label in zip(PAIRS, labels, strict=True)]


def match(folder, bases, model, rows, data=None, **keys):
    return train(folder / "run", "text_matching", bases, rows, data, model, **{"max_steps": 0} | keys)


def predicted(folder, rows, name):
    return [row[name] for row in scarabs.load(folder).predict(rows)]


@pytest.mark.parametrize(("no", "yes"), [(0, 1), (False, True), ("unrelated", "relevant")])
def test_a_rerankers_head_goes_on(no, yes, bases, tmp_path):
    base, logits = save_head(tmp_path / "base", ["LABEL_0"])
    rows = rows_with([yes if logit > 0 else no for logit in logits[:, 0]])
    result = match(tmp_path, bases, base, rows, {"valid": rows})
    assert result.metrics["valid"]["roc_auc"] == 1
    assert predicted(result.model_dir, rows, "prediction") == [row["label"] for row in rows]
    assert predicted(result.model_dir, rows, "probability") == pytest.approx(expit(logits[:, 0]), abs=1e-5)


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_a_tuned_reranker_scores_alike_in_cross_encoder_and_pipeline(lora, bases, tmp_path):
    identity = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    base, logits = save_head(tmp_path / "base", ["LABEL_0"], **identity)
    labels = np.arange(len(PAIRS)) % 2
    rows = rows_with(labels.tolist())
    folder = match(tmp_path, bases, base | {"lora": lora}, rows, max_steps=2, batch_size=len(rows)).model_dir
    entropy = np.logaddexp(0, logits[:, 0] * (1 - 2 * labels)).mean()
    assert losses(tmp_path / "run")[0] == pytest.approx(entropy, rel=1e-4)
    ours = predicted(folder, rows, "probability")
    if lora:
        export_merged(folder, folder := str(tmp_path / "merged"), trusted=False)
    assert CrossEncoder(folder, device="cpu").predict(PAIRS) == pytest.approx(ours, abs=1e-4)
    found = pipeline("text-classification", folder)({"text": PAIRS[1][0], "text_pair": PAIRS[1][1]})
    assert found == {"label": "1", "score": pytest.approx(ours[1], abs=1e-4)}


NLI = ["CONTRADICTION", "NEUTRAL", "ENTAILMENT"]


@pytest.mark.parametrize("spelt", [["contradiction", "neutral", "entailment"], [2, 1, 0], ["no", "maybe", "yes"]])
def test_an_nli_head_keeps_its_classes_however_they_are_spelt(spelt, bases, tmp_path):
    base, logits = save_head(tmp_path / "base", NLI)
    rows = rows_with([spelt[row] for row in logits.argmax(1)])
    folder = match(tmp_path, bases, base, rows).model_dir
    assert predicted(folder, rows, "prediction") == [row["label"] for row in rows]
    assert predicted(folder, rows, "probability") == pytest.approx(softmax(logits, 1).max(1), abs=1e-5)


@pytest.mark.parametrize(
    ("names", "earlier", "rows"),
    [
        (["negative", "positive"], ["POSITIVE", "NEGATIVE"], [1, 0]),
        (["new", "not entailment"], ["entailment", "not_entailment"], [None, 1]),
        (["false", "true"], ["LABEL_0", "LABEL_1"], [0, 1]),
        (["0", "2"], ["LABEL_0", "LABEL_1", "LABEL_2"], [0, 2]),
        (["0", "1"], ["tench", "goldfish", "shark"], [None, None]),
        (["0", "1"], ["1", "2"], [None, 0]),
        (["-1", "1"], ["1", "-1"], [1, 0]),
        (["A", "a"], ["a", "A"], [1, 0]),
    ],
)
def test_labels_find_their_rows_by_name(names, earlier, rows):
    assert list(map(kept_rows(names, dict(enumerate(earlier))).get, names)) == rows


@pytest.mark.parametrize("case", ["its own unit", "years", "grades"])
def test_a_regression_head_ranks_as_before_in_any_unit(case, bases, tmp_path):
    base, logits = save_head(tmp_path / "base", ["LABEL_0"])
    outputs = logits[:, 0].astype(float)
    grades = np.digitize(outputs, np.quantile(outputs, [0.25, 0.5, 0.75]))
    scores = {"its own unit": outputs, "years": 2000 + 10 * outputs, "grades": 10 + grades}[case]
    rows = rows_with(scores.tolist())
    folder = match(tmp_path, bases, base, rows).model_dir
    ours = predicted(folder, rows, "prediction")
    assert ours == pytest.approx(np.polyval(np.polyfit(outputs, scores, 1), outputs), abs=1e-2)
    assert CrossEncoder(folder, device="cpu").predict(PAIRS) == pytest.approx(ours, abs=1e-2)


def test_a_head_that_would_be_lost_is_refused(bases, tmp_path):
    base, _ = save_head(tmp_path / "base", ["LABEL_0"])
    with pytest.raises(InputError, match="is a trained cross-encoder"):
        match(tmp_path, bases, base, [{"query": "fox", "positive": "owl", "negative": "frog"}])
    CrossEncoder(base["name"], device="cpu").save(base["name"], create_model_card=False)
    listed = json.loads((file := tmp_path / "base/modules.json").read_text())
    file.write_text(json.dumps([*listed, {"path": "1_LogitScore", "type": "sentence_transformers.x.LogitScore"}]))
    with pytest.raises(InputError, match="the module 'LogitScore'"):
        match(tmp_path, bases, base, rows_with([0, 1] * 50))


def test_a_decoder_with_a_chat_template_scores_alike_in_cross_encoder(bases, tmp_path):
    rows = rows_with([0, 1] * 50)
    folder = match(tmp_path, bases, {"name": str(bases / "llama")}, rows, max_steps=1).model_dir
    found = CrossEncoder(folder, device="cpu").predict(PAIRS, apply_softmax=True)[:, 1]
    assert found == pytest.approx(predicted(folder, rows, "probability"), abs=1e-4)


@pytest.mark.parametrize("labels", [["a", "b", "c"], [["a"], ["a", "b"], ["c"]], [0.5, 2.5, 4.5]], ids=str)
def test_a_pipeline_gives_our_outputs_whatever_the_bases_tokenizer_says(labels, bases, tmp_path):
    """GPT-2 would add embeddings for token types, which scarabs does not pass to it."""
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt2", n_embd=32, n_layer=1, n_head=2, n_positions=8, vocab_size=len(tokenizer()))
    AutoModel.from_config(config).save_pretrained(tmp_path / "base")
    sides = {"truncation_side": "left", "padding_side": "left"}
    AutoTokenizer.from_pretrained(bases / "bert", **sides).save_pretrained(tmp_path / "base")
    texts = ["fox", "The owl found", " ".join(WORDS)]
    rows = [{"text": text, "label": label} for text, label in zip(texts, labels, strict=True)]
    base = {"name": str(tmp_path / "base")}
    folder = train(tmp_path / "run", "text_classification", bases, rows, None, base, max_steps=2).model_dir
    found = pipeline("text-classification", folder, top_k=None)(texts, truncation=True, batch_size=3)
    for ours, theirs in zip(scarabs.load(folder).predict(rows), found, strict=True):
        scores = {entry["label"]: entry["score"] for entry in theirs}
        if isinstance(labels[0], float):
            assert scores == {"label": pytest.approx(ours["prediction"], abs=1e-4)}
        elif isinstance(labels[0], list):
            chosen = {name: score for name, score in scores.items() if score >= 0.5}
            assert chosen == pytest.approx(dict(zip(ours["prediction"], ours["probability"], strict=True)), abs=1e-4)
        else:
            assert theirs[0] == {"label": ours["prediction"], "score": pytest.approx(ours["probability"], abs=1e-4)}


def test_the_multilingual_defaults_token_embeddings_learn_faster(bases, tmp_path, monkeypatch):
    """Adam's first step moves each weight by its learning rate."""
    monkeypatch.setattr("scarabs.pretrained.text.text_classification.MULTILINGUAL_ENCODER", str(bases / "bert"))
    train(tmp_path, "text_classification", bases, 12, {"valid": None}, max_steps=1, learning_rate=1e-3)
    before, after = load_file(bases / "bert/model.safetensors"), load_file(tmp_path / "model/model.safetensors")
    for kind, rate in {"word": 3e-3, "position": 1e-3}.items():
        name = f"embeddings.{kind}_embeddings.weight"
        assert (after[f"bert.{name}"] - before[name]).abs().max().item() == pytest.approx(rate, rel=1e-2)
