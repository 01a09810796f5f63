"""Tagging, extracting and answering; and the bad rows of any task."""

import json

import pandas as pd
import pytest
import seqeval.metrics
import torch
from transformers import AutoModelForQuestionAnswering, AutoTokenizer, pipeline

import scarabs
from scarabs import InputError
from scarabs.simulate import findings
from tests.helpers import assert_same_weights
from tests.language import GROUPED, write_rows
from tests.tasks import BERT, STILL, job, train

LLAMA = {"name": "llama", "config": GROUPED, "tokenizer": {"vocab_size": 270}}
ROWS, HELD = findings(200), findings(30, seed=1)


def spans(entities):
    return [(entity["start"], entity["text"], entity["type"]) for entity in entities]


def test_tagging_scores_as_seqeval_does(bases, tmp_path):
    result = train(tmp_path, "token_classification", bases, ROWS, {"valid": HELD}, max_steps=12)
    both = (
        [row["tags"] for row in HELD],
        [row["predicted_tags"] for row in scarabs.load(result.model_dir).predict(HELD)],
    )
    assert 0 < result.metrics["valid"]["f1"] < 1
    for name in "f1", "precision", "recall", "accuracy":
        assert result.metrics["valid"][name] == pytest.approx(getattr(seqeval.metrics, f"{name}_score")(*both))


def test_raw_text_of_any_length_gives_spans(bases, tmp_path):
    groups = [ROWS[at : at + 4] for at in range(0, 160, 4)]
    long = [{key: [item for row in rows for item in row[key]] for key in ("tokens", "tags")} for rows in groups]
    folder = train(
        tmp_path, "token_classification", bases, long + ROWS[160:], {"max_length": 24}, max_steps=100
    ).model_dir
    text, expected = " ", []
    for row in HELD:
        expected += [(len(text) + start, *rest) for start, *rest in spans(row["entities"])]
        text += row["text"] + "\n\n"
    found, short, empty = scarabs.load(folder).predict([{"text": text}, HELD[0], {"text": ""}])
    assert (spans(found["prediction"]), found["predicted_tags"], empty["prediction"]) == (expected, None, [])
    theirs = pipeline("token-classification", folder, aggregation_strategy="simple")(HELD[0]["text"])
    assert [(e["start"], e["end"], e["entity_group"]) for e in theirs] == [
        (e["start"], e["end"], e["type"]) for e in short["prediction"]
    ]


def test_nested_entities_and_triples_that_share_them_are_extracted(bases, tmp_path):
    def nested(row):
        thing = row["entities"][1]
        inner = {"text": thing["text"].split()[-1], "type": "noun"}
        return row | {
            "entities": [*row["entities"], inner],
            "triples": [*row["triples"], row["triples"][0] | {"predicate": "has"}],
        }

    rows, held = list(map(nested, ROWS)), list(map(nested, HELD))
    result = train(
        tmp_path,
        "information_extraction",
        bases,
        rows,
        {"valid": held},
        max_steps=250,
        eval_every=250,
        learning_rate=1e-3,
        schedule="linear",  # the task's default. At a constant rate, the last steps can undo a rare case
    )
    assert (result.metrics["valid"]["f1"], result.metrics["valid"]["entity_f1"]) == (1, 1)
    found = scarabs.load(result.model_dir).predict({"text": "The proud owl found a golden bell in the garden ."})[0]
    assert spans(found["predicted_entities"]) == [
        (10, "owl", "animal"),
        (20, "a golden bell", "thing"),
        (29, "bell", "noun"),
        (41, "garden", "place"),
    ]
    triples = [(triple["subject_start"], triple["predicate"], triple["object"]) for triple in found["prediction"]]
    assert triples == [(10, "found", "a golden bell"), (10, "has", "a golden bell"), (20, "lay in", "garden")]


def test_answers_are_the_best_span_over_transformers_own_windows(bases, tmp_path):
    rows = [
        row | {"context": " ".join(other["text"] for other in ROWS[at : at + 5])} for at, row in enumerate(ROWS[:8])
    ]
    answerable = [row for row in ROWS if row["answers"]]
    folder = train(tmp_path, "question_answering", bases, answerable, {"max_length": 42}, max_steps=2).model_dir
    model, tokenizer = AutoModelForQuestionAnswering.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    for row in scarabs.load(folder).predict(rows):
        backend, candidates = tokenizer.backend_tokenizer, []
        question, context = (backend.encode(row[key], add_special_tokens=False) for key in ("question", "context"))
        context.truncate(42 - 3 - len(question), stride=14)
        assert context.overflowing
        for part in context, *context.overflowing:
            ids = [2, *question.ids, 3, *part.ids, 3]
            start = len(question) + 2
            found = model(torch.tensor([ids]), token_type_ids=(torch.arange(len(ids)) >= start).long()[None])
            starts, ends = found.start_logits[0, start:].tolist(), found.end_logits[0, start:].tolist()
            candidates += [
                (starts[first] + ends[last], part.offsets[first][0], part.offsets[last][1])
                for first in range(len(part))
                for last in range(first, min(first + 30, len(part)))
            ]
        assert (row["prediction_start"], row["prediction_end"]) == max(candidates)[1:]


def test_unanswerable_questions_are_learnt(bases, tmp_path):
    result = train(tmp_path, "question_answering", bases, ROWS, {"valid": HELD}, max_steps=120, eval_every=120)
    found = [row["prediction"] for row in scarabs.load(result.model_dir).predict(HELD)]
    assert found == [row["answers"][0]["text"] if row["answers"] else "" for row in HELD]
    assert "" in found
    assert result.metrics["valid"]["exact_match"] == 1


@pytest.mark.parametrize("task", ["token_classification", "information_extraction", "question_answering"])
def test_every_way_of_saving_gives_the_same_model(task, bases, tmp_path):
    frame = pd.DataFrame(ROWS[:12])
    frame.to_csv(tmp_path / "python.csv", index=False)
    frame.to_parquet(tmp_path / "rows.parquet")
    pd.read_parquet(tmp_path / "rows.parquet").to_csv(tmp_path / "numpy.csv", index=False)
    columnar = [
        row
        | {
            key: {name: [item[name] for item in row[key]] for name in names}
            for key, names in (("answers", ("text", "answer_start")), ("entities", ("text", "type")))
        }
        | {key: " ".join(row[key]) for key in ("tokens", "tags")}
        for row in ROWS[:12]
    ]
    write_rows(tmp_path / "columnar.jsonl", columnar)
    train(tmp_path / "expected", task, bases, ROWS[:12], max_steps=2)
    for name in "python.csv", "rows.parquet", "numpy.csv", "columnar.jsonl":
        train(tmp_path / f"of-{name}", task, bases, str(tmp_path / name), max_steps=2)
        assert_same_weights(tmp_path / f"of-{name}", tmp_path / "expected")


@pytest.mark.parametrize(
    ("task", "split", "change", "words"),
    [
        (
            "token_classification",
            "train",
            {"tokens": ["a", "b"], "tags": ["O"]},
            "'tags': there are 1 tags for 2 tokens",
        ),
        (
            "token_classification",
            "valid",
            {"tokens": ["a"], "tags": ["B-plac"]},
            "'tags': .* tag 'B-plac'. Did you mean 'B-place'",
        ),
        (
            "question_answering",
            "train",
            {"answers": {"text": ["found"], "answer_start": [0]}},
            "'answers': .* at 0, not 'found'. It is at",
        ),
        ("question_answering", "valid", {"answers": "moon"}, "'answers': the context does not hold 'moon'"),
        (
            "information_extraction",
            "train",
            {"entities": [{"text": "The", "type": "x", "start": 1}]},
            "'entities': .* at 1, not 'The'",
        ),
        (
            "information_extraction",
            "valid",
            {"triples": [{"subject": "The", "predicate": "ate", "object": "."}]},
            "'triples': .* 'ate'",
        ),
        ("text_classification", "valid", {"label": "fish"}, "'label': the training rows do not have the label 'fish'"),
        ("token_classification", "train", {"tokens": ["a", "b"], "tags": "[O, O]"}, "'tags': .* not a whole list"),
        ("seq2seq", "train", {"target": None}, "'target': the target is missing"),
    ],
)
def test_a_bad_row_is_named_or_else_skipped_and_counted(task, split, change, words, bases, tmp_path, capsys):
    rows = {"train": ROWS[:20], "valid": ROWS[:8]}
    rows[split][4] = rows[split][4] | change
    paths = {name: write_rows(tmp_path / f"{name}.jsonl", own) for name, own in rows.items()}
    with pytest.raises(InputError, match=f"{split}.jsonl, row 5, column {words}.*skip_bad_rows"):
        train(tmp_path / "run", task, bases, paths["train"], paths, max_steps=1)
    assert not (tmp_path / "run").exists()
    result = train(tmp_path / "run", task, bases, paths["train"], paths | {"skip_bad_rows": True}, max_steps=1)
    assert (
        result.skipped_rows
        == {"train": 0, "valid": 0, split: 1}
        == json.loads((tmp_path / "run/result.json").read_text())["skipped_rows"]
    )
    assert f"{split}.jsonl, row 5" in capsys.readouterr().err
    found = scarabs.load(result.model_dir).evaluate(paths[split], skip_bad_rows=True)
    assert (found["rows"], found["skipped_rows"]) == (len(rows[split]) - 1, 1)


def test_characters_are_tagged_even_where_the_tokenizer_would_merge_them(bases, tmp_path):
    rows = [{"tokens": list("人在北京市"), "tags": ["O", "O", "B-LOC", "M-LOC", "E-LOC"]}] * 8
    scarabs.train(
        job(tmp_path / "words", "pretrain", bases, [{"text": "人在北京市 " * 9}] * 9, None, LLAMA, max_steps=0)
    )
    model = {"tokenizer": str(tmp_path / "words"), "name": "bert", "config": BERT | STILL}
    folder = train(tmp_path / "run", "token_classification", bases, rows, None, model, max_steps=30).model_dir
    assert len(AutoTokenizer.from_pretrained(folder).tokenize("人在北京市")) < 3
    raw, astray = scarabs.load(folder).predict([{"text": "人在北京市"}, rows[0] | {"text": "another"}])
    assert (spans(raw["prediction"]), spans(astray["prediction"])) == (
        [(2, "北京市", "LOC")],
        [(None, "北京市", "LOC")],
    )


def test_an_empty_answer_needs_no_offset_and_every_file_needs_the_triples(bases, tmp_path):
    rows = [row | {"answers": {"text": "", "answer_start": -1}} for row in ROWS[:4]]
    assert train(tmp_path / "a", "question_answering", bases, rows, max_steps=1).steps == 1
    without = [{key: row[key] for key in ("text", "entities")} for row in ROWS[:4]]
    paths = [write_rows(tmp_path / "1.jsonl", without), write_rows(tmp_path / "2.jsonl", ROWS[:4])]
    with pytest.raises(InputError, match=r"1\.jsonl has no column 'triples'"):
        train(tmp_path / "b", "information_extraction", bases, paths)
