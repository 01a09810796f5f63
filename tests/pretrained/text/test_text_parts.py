"""Windows, tags, cells and the metrics of text, against independent references."""

import json

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from seqeval.metrics.sequence_labeling import get_entities

from scarabs.core import metrics
from scarabs.data.cells import parsed
from scarabs.pretrained.text.spans import overlap, tags
from scarabs.pretrained.text.spans.windows import Tokenized
from scarabs.pretrained.text.spans.words import joined, located, occurrences, word_spans
from tests.tasks import tokenizer

SENTENCES = st.lists(
    st.sampled_from(["The", "the", "a", "fox,", "owl", "U.S.", "it's", "3", "x_y", "?"]), max_size=8
).map(" ".join)


@given(
    st.lists(st.sampled_from(["O", *(f"{prefix}-{kind}" for prefix in "BIES" for kind in ("PER", "b-c"))]), max_size=12)
)
def test_entities_are_seqevals(sequence):
    assert tags.entities(sequence) == [(first, last, kind) for kind, first, last in get_entities(sequence)]


def test_other_schemes_of_tags():
    assert tags.entities(["U-A", "B-A", "M-A", "L-A", "U-A"]) == [(0, 0, "A"), (1, 3, "A"), (4, 4, "A")]
    assert tags.entities(["PER", "PER", "O", "LOC"]) == [(0, 1, "PER"), (3, 3, "LOC")]
    assert tags.entities(["NOUN", "NOUN", "IN"], has_outside=False) == [(0, 0, "NOUN"), (1, 1, "NOUN"), (2, 2, "IN")]


@given(
    st.lists(st.sampled_from(["fox", "mountain", "北", "?", "\u200b"]), max_size=60), st.integers(9, 40), st.booleans()
)
def test_windows_hold_every_token_and_give_each_one_a_centre(words, length, is_asked):
    text, spans = joined(words)
    whole = Tokenized.of(tokenizer(), text, "Where did?" if is_asked else None)
    own, windows = tokenizer()(text, add_special_tokens=False)["input_ids"], whole.windows(length)
    assert [window.tokens[window.shift + at] for window in windows for at in window.central] == own
    assert all(len(w.tokens) == len(w.types) <= length and (w.tokens[0], w.tokens[-1]) == (2, 3) for w in windows)
    assert sorted(at for span in spans for at in whole.covering(*span)) == list(range(len(own)))
    assert located(words, text) == spans


def test_words_in_several_scripts():
    text = "Zoe\u0308's 北京 हिन्दी 3.5"
    assert [text[slice(*span)] for span in word_spans(text)] == [
        "Zoe\u0308",
        "'",
        "s",
        "北",
        "京",
        "हिन्दी",
        "3",
        ".",
        "5",
    ]
    assert joined(["北", "京", "，", "New", "York"])[0] == "北京， New York"  # noqa: RUF001
    assert occurrences("art", "a party of art") == [(11, 14)]


@pytest.mark.parametrize(
    ("predicted", "answers", "f1", "exact"),
    [
        ("The U.S. fox", ["us fox."], 1, 1),
        ("a fox, an owl", ["the owl", "fox owl owl"], 0.8, 0),
        ("it's 3", ["its 3 x_y"], 0.8, 0),
        ("", [], 1, 1),
        ("fox", [], 0, 0),
        ("", ["fox"], 0, 0),
        ("the", ["The", "a"], 1, 1),
        ("“fox” \u2013 owl", ["fox owl"], 0.4, 0),
        ("anthem", ["an them"], 0, 0),
    ],
)
def test_answers_score_as_in_squads_script(predicted, answers, f1, exact):
    """Recorded from the copy of it in transformers 4.53."""
    assert overlap.answer_scores(predicted, answers) == pytest.approx((f1, exact), abs=1e-4)


def test_chinese_is_scored_by_character():
    assert overlap.answer_scores("《北京》大学", ["北京大学"]) == (1, 1)
    assert overlap.answer_scores("北京市", ["北京2008"]) == pytest.approx((2 / 3, 0))
    assert overlap.rouge("我爱北京", "我爱上海") == pytest.approx((0.5, 0.5, 1 / 3))
    texts, references = ["我爱北京天安门"], ["我爱北京的天安门"]
    assert overlap.bleu(texts, references) == sacrebleu.corpus_bleu(texts, [references], tokenize="zh").score > 0


@given(SENTENCES, SENTENCES)
def test_rouge_is_googles(predicted, reference):
    expected = RougeScorer(["rougeL", "rouge1", "rouge2"]).score(reference, predicted)
    assert list(overlap.rouge(predicted, reference)) == pytest.approx([score.fmeasure for score in expected.values()])


def test_correlations_are_scipys():
    first, second = np.random.default_rng(0).integers(6, size=(2, 50)).astype(float)
    assert metrics.spearman(first, second) == pytest.approx(stats.spearmanr(first, second).statistic)
    assert metrics.pearson(first, second) == pytest.approx(stats.pearsonr(first, second).statistic)
    assert metrics.spearman(first, 0 * second) is None


TEXTS = st.text("ab '\"\\,)(北\nNone😀", max_size=8)


@given(st.lists(TEXTS, max_size=4), st.lists(st.integers(-5, 500), max_size=30))
def test_lists_and_objects_are_read_as_json_python_and_numpy_write_them(words, numbers):
    record = {"text": words, "start": numbers, "more": [{"a": None, "b": True}] * 2}
    printed = {"text": np.array(words, object), "start": np.array(numbers, np.int32), "more": record["more"]}
    for text in json.dumps(record), str(record), str(printed):
        assert parsed(text) == record
    for items in words, numbers, record["more"]:
        assert parsed(str(np.array(items, object))) == items
