"""What stands beside the scores of the tasks on text and images, and what their preparation counts and fits."""

import json
import math
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import sacrebleu
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.metrics import accuracy_score, f1_score, log_loss, root_mean_squared_error
from transformers import AutoModelForSequenceClassification

import scarabs
from scarabs.commands.planning import open_inputs
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.data.source import Piece
from scarabs.data.splits import divide
from scarabs.training.preparation.prepare import prepare
from scarabs.training.tasks.encoder import tally_of
from tests import language
from tests.tasks import TRANSFORMER, job, rows_of, tokenizer


class Preparation:
    """A job's fitted task and encoded rows, with no model."""

    def __init__(self, keys):
        self.inputs = open_inputs(load_job(keys))
        self.job, cache = self.inputs.job, Place.of(keys["output_dir"]) / "cache"
        self.prepared = prepare(self.job, self.inputs.sources, None, cache, "key", map)
        self.task = self.prepared.task()

    def baseline(self):
        found = self.task.objective.baseline(self.prepared.splits["train"], self.prepared.splits["valid"])
        assert next(iter(self.task.objective.metric_signs)) in found
        return json.loads(json.dumps(found, allow_nan=False))


@pytest.fixture
def prepared(bases, tmp_path):
    def make(task, train, valid=None, data=None, model=None, **keys):
        data = ({"valid": valid} if valid else {}) | (data or {})
        return Preparation(job(tmp_path / "prepared", task, bases, train, data, model, **keys))

    return make


def labelled(labels):
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


@pytest.mark.parametrize("task", ["text_classification", "image_classification"])
def test_the_baseline_of_classes_is_their_share(task, prepared):
    train, valid = list("aaaabbbbbbcc"), list("aabbbcc")
    inputs = rows_of(task, 12)
    rows = ([row | {"label": label} for row, label in zip(inputs, own, strict=False)] for own in (train, valid))
    dummy = DummyClassifier().fit(train, train)
    expected = {
        "accuracy": accuracy_score(valid, dummy.predict(valid)),
        "macro_f1": f1_score(valid, dummy.predict(valid), average="macro"),
        "log_loss": log_loss(valid, dummy.predict_proba(valid)),
    }
    assert prepared(task, *rows).baseline() == pytest.approx(expected)


def test_the_baseline_of_several_labels_is_each_ones_share(prepared):
    train, valid = [["a"], ["a", "b"], ["a"], ["c"]], [["a"], ["b", "c"]]
    losses = [log_loss(truth, [share] * 2) for truth, share in (([1, 0], 0.75), ([0, 1], 0.25), ([0, 1], 0.25))]
    expected = {"accuracy": 0.5, "macro_f1": 2 / 9, "micro_f1": 0.4, "log_loss": np.mean(losses)}
    assert prepared("text_classification", labelled(train), labelled(valid)).baseline() == pytest.approx(expected)


def test_the_baseline_of_a_score_is_its_mean(prepared):
    train, valid = [0.5, 1.5, 4.0], [1.0, 3.5]
    rmse = root_mean_squared_error(valid, DummyRegressor().fit(train, train).predict(valid))
    found = prepared("text_classification", labelled(train), labelled(valid)).baseline()
    assert found == pytest.approx({"spearman": 0, "pearson": 0, "rmse": rmse})


def test_the_baseline_of_unlabelled_pairs_is_a_random_order(prepared):
    rows = [{"sentence1": "北", "sentence2": text} for text in "京上海上"]
    found = prepared("text_matching", rows, rows, loss="in_batch").baseline()
    assert found == pytest.approx({"accuracy": 1 / 3, "mrr": (1 + 1 / 2 + 1 / 3) / 3})


def test_the_baseline_of_tags_is_outside_or_the_commonest(prepared):
    rows = [{"tokens": "北 京 在 的", "tags": "B-CITY I-CITY B-CITY O"}]
    found = prepared("token_classification", rows, rows).baseline()
    assert found == {"f1": 0, "precision": 0, "recall": 0, "accuracy": 0.25}
    train, valid = ([{"tokens": "北 京 在 的", "tags": tags}] for tags in ("ADJ VERB VERB NOUN", "VERB ADJ ADJ ADJ"))
    assert set(prepared("token_classification", train, valid).baseline().values()) == {0.25}


def test_the_baseline_of_extraction_finds_nothing(prepared):
    rows = rows_of("information_extraction", 5)
    found = prepared("information_extraction", rows, rows).baseline()
    assert found == {"f1": 0, "entity_f1": 0, "precision": 0, "recall": 0}


def test_the_baseline_of_answers_is_the_first_words_or_none(prepared):
    def asked(*answers):
        return [{"question": "who", "context": "one two three four", "answers": answer} for answer in answers]

    found = prepared("question_answering", asked(["four"]), asked(["one two three"], ["two"], ["four"])).baseline()
    assert found == pytest.approx({"f1": (1 + 0.5 + 0) / 3, "exact_match": 1 / 3})
    found = prepared("question_answering", asked(["four"], []), asked([], ["two"], ["four"], ["one"])).baseline()
    assert found == {"f1": 0.25, "exact_match": 0.25}


def test_the_baseline_of_seq2seq_copies_the_source(prepared):
    sources = [row["target"].strip(".") for row in rows_of("seq2seq", 6)]
    sources = [f"{first} {second}" for first, second in pairwise(sources)]
    targets = sources[:3] + sources[:2]
    rows = [{"source": source, "target": target} for source, target in zip(sources, targets, strict=True)]
    found = prepared("seq2seq", rows, rows, {"prefix": "北 京 "}).baseline()
    assert found["bleu"] == pytest.approx(sacrebleu.corpus_bleu(sources, [targets]).score)
    assert 0 < found["bleu"] < 100


def unigram_loss(train, valid):
    counts, total = Counter(train), len(train) + len(language.tokenizer())
    return np.mean([-math.log((counts[token] + 1) / total) for token in valid])


def test_the_baseline_of_language_is_the_frequency_of_the_tokens_under_the_loss(prepared):
    texts = [language.story(seed, 4) for seed in range(7)]
    train, valid = (
        [n for text in own for n in [*language.tokenizer().encode(text), 0]] for own in (texts[:5], texts[5:])
    )
    loss, rows = unigram_loss(train, valid), [{"text": text} for text in texts]
    bits_per_byte = loss * len(valid) / math.log(2) / len("".join(texts[5:]).encode())
    expected = {"loss": loss, "perplexity": math.exp(loss), "bits_per_byte": bits_per_byte}
    assert prepared("pretrain", rows[:5], rows[5:]).baseline() == pytest.approx(expected)
    rows = [{"prompt": "Say Please\n", "completion": text} for text in texts]
    assert prepared("sft", rows[:5], rows[5:]).baseline()["loss"] == pytest.approx(loss)


def test_the_baseline_of_dpo_is_indifferent(prepared):
    found = prepared("dpo", language.pairs(3), language.pairs(3)).baseline()
    assert found == pytest.approx({"reward_accuracy": 0.5, "loss": math.log(2), "reward_margin": 0})


@pytest.mark.parametrize(
    ("task", "model", "expected"),
    [
        ("sft", {}, True),
        ("pretrain", {"name": "llama", "tokenizer": {"vocab_size": 285}}, False),
        ("seq2seq", {}, True),
        ("seq2seq", {"name": "transformer", "config": TRANSFORMER, "tokenizer": {"vocab_size": 300}}, False),
        ("text_matching", {"two_towers": True}, True),
        ("text_matching", {}, False),
        ("token_classification", {}, False),
        ("question_answering", {}, False),
        ("information_extraction", {}, False),
        ("image_classification", {}, False),
    ],
)
def test_a_model_starts_trained_unless_its_weights_or_its_head_are_new(task, model, expected, prepared):
    found = prepared(task, rows_of(task, 29), model=model)
    assert found.task.objective.starts_trained(found.job) is expected


@pytest.mark.parametrize("task", ["token_classification", "question_answering", "information_extraction"])
def test_an_earlier_adapter_for_the_task_starts_trained(task, prepared, bases, tmp_path):
    rows = rows_of(task, 9)
    earlier = scarabs.train(job(tmp_path / "earlier", task, bases, rows, model={"lora": {}}, max_steps=1))
    found = prepared(task, rows, model={"name": earlier.model_dir})
    assert found.task.objective.starts_trained(found.job)


def test_a_classifier_starts_trained_if_it_has_every_class(prepared, bases, tmp_path):
    model = AutoModelForSequenceClassification.from_pretrained(bases / "bert", id2label=dict(enumerate("abc")))
    model.save_pretrained(tmp_path / "head")
    tokenizer().save_pretrained(tmp_path / "head")
    for labels, expected in ("cab", True), ("ab", True), ([0, 1, 2], True), ("abd", False), ([0.5, 1.5], False):
        found = prepared("text_classification", labelled(labels), model={"name": str(tmp_path / "head")})
        assert found.task.objective.starts_trained(found.job) is expected, labels


@pytest.mark.parametrize(
    ("task", "changes", "data"),
    [
        ("pretrain", [{"text": ""}], {}),
        ("sft", [{"completion": []}, {"prompt": [language.user("cat " * 200)]}], {}),
        ("dpo", [{"chosen": []}, {"chosen": language.pairs(1)[0]["rejected"]}], {}),
        ("text_classification", [{"label": None}], {"skip_bad_rows": True}),
        ("token_classification", [{"tokens": [], "tags": []}, {"tags": ["O"]}], {"skip_bad_rows": True}),
        (
            "question_answering",
            [{"context": "北" * 40, "answers": [{"text": "北" * 40, "answer_start": 0}]}],
            {"max_length": 24},
        ),
    ],
)
def test_every_row_that_gives_no_example_is_counted_and_reported(task, changes, data, prepared):
    rows = rows_of(task, 9)
    found = prepared(task, rows + [rows[0] | change for change in changes], data=data)
    task, (source,) = found.task.with_options(dict(data)), found.inputs.sources["train"]
    (chunk,) = Piece(source).chunks(task.encoder.labelled_columns(source))
    assert tally_of(task.encoder.encode(chunk, "train"))["rows_skipped"] == len(changes)
    assert sum("left out" in text or "Skipped" in text for text in found.prepared.findings.warnings) == len(changes)


HALF = {"valid_fraction": 0.5}


def held_out_rows(prepared, count):
    found = prepared("text_classification", labelled(["a", "b"] * (count // 2)), data=HALF)
    (share,) = divide(found.job, found.inputs.sources, map)
    texts = [chunk.table["text"].to_pylist() for split, chunk in share.chunks(["text"]) if split == "valid"]
    return [int(text.split()[1]) for text in texts[0]]


def test_held_out_labels_are_named_but_not_counted(prepared):
    held = held_out_rows(prepared, 12)
    kept = iter("aaaabb")
    labels = ["c" if row == held[0] else "b" if row in held else next(kept) for row in range(12)]
    found = prepared("text_classification", labelled(labels), data=HALF)
    assert (found.task.encoder.label["names"], found.task.encoder.label["counts"]) == (["a", "b", "c"], [4, 2, 0])
    assert found.baseline()["accuracy"] == 0
    kept = iter(range(6))
    scores = [99.5 if row in held else next(kept) for row in range(12)]
    score = prepared("text_classification", labelled(scores), data=HALF).task.encoder.label
    assert (score["mean"], score["deviation"], score["highest"]) == pytest.approx((2.5, np.std(range(6)), 5))


def test_held_out_words_are_not_in_a_users_vocabulary(prepared, registry):
    @scarabs.register_task("counting")
    class Counting(scarabs.Task):
        inputs, labels, fields = ["text"], ["label"], {"known": int}

        def count(self, row):
            return row["text"].split()

        def read(self, row):
            return {"known": sum(word in self.counts for word in row["text"].split())}

        def build(self): ...

        def loss(self, model, batch): ...

        def predict(self, model, batch): ...

    held = held_out_rows(prepared, 12)
    found = prepared("counting", labelled(["a", "b"] * 6), data=HALF, model={"name": None})
    assert found.task.encoder.own.counts == {"row": 6} | {str(row): 1 for row in range(12) if row not in held}
