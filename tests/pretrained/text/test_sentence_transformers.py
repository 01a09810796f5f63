"""Two towers beside sentence-transformers: its modules, its vectors and its loss."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import Dense, LayerNorm, Normalize, Pooling, Transformer

import scarabs
from scarabs import InputError
from scarabs.inference.merged import export_merged
from tests.helpers import assert_same_weights, losses, weights
from tests.tasks import train

ANIMALS, PLACES = ["fox", "owl", "frog", "goat"], ["river", "forest", "castle", "apple"]
TRIPLETS = [
    {"anchor": f"The {animal} found", "positive": f"{animal} in the {place}", "negative": f"a red {place}"}
    for animal, place in zip(ANIMALS, PLACES, strict=True)
]
TEXTS = ["The fox", "The owl found a red apple in the castle in the forest", "goat"]


def sentence_model(folder, bases, pooling="mean", layers=(), include_prompt=True, length=None, **keys):
    encoder = Transformer(str(bases / "bert"), max_seq_length=length)
    modules = [encoder, Pooling(32, pooling, include_prompt), *layers]
    SentenceTransformer(modules=modules, device="cpu", **keys).save(str(folder), create_model_card=False)
    return str(folder)


def towers(folder, bases, model=None, rows=TRIPLETS, data=None, **keys):
    return train(folder, "text_matching", bases, rows, data, model, **{"max_steps": 2} | keys)


def ours(folder, column="text"):
    found = scarabs.load(folder).embed(column, [{column: text} for text in TEXTS])
    return np.array([row["vector"] for row in found])


def theirs(folder):
    return SentenceTransformer(str(folder), device="cpu")


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def projection():
    torch.manual_seed(0)
    return [Dense(32, 16), LayerNorm(16), Dense(16, 8, bias=False, activation_function=None), Normalize()]


BASES = {
    "cls": {"pooling": "cls", "layers": [Normalize()], "length": 6},
    "joined": {"pooling": ("lasttoken", "max", "weightedmean", "mean_sqrt_len_tokens", "mean")},
    "layers": {"layers": projection(), "truncate_dim": 6},
    "prompt": {"prompts": {"topic": "in the "}, "default_prompt_name": "topic", "include_prompt": False},
}


@pytest.mark.parametrize("case", BASES)
def test_the_bases_modules_are_kept_and_give_our_vectors_there(case, bases, tmp_path):
    base = sentence_model(tmp_path / "base", bases, **BASES[case])
    before = theirs(base).encode(TEXTS)
    assert_close(ours(towers(tmp_path / "start", bases, {"name": base}, max_steps=0).model_dir), before)
    trained = towers(tmp_path / "trained", bases, {"name": base}).model_dir
    assert_close(after := ours(trained), theirs(trained).encode(TEXTS))
    assert not np.allclose(after, before, atol=1e-3)


def test_the_files_of_early_releases_are_followed(bases, tmp_path):
    base = sentence_model(tmp_path / "base", bases)
    flags = {"word_embedding_dimension": 32, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": True}
    (tmp_path / "base/1_Pooling/config.json").write_text(json.dumps(flags))
    (tmp_path / "base/sentence_bert_config.json").write_text('{"max_seq_length": 7, "do_lower_case": true}')
    folder = towers(tmp_path / "run", bases, {"name": base}, max_steps=0).model_dir
    for reader in (base, folder):
        assert_close(ours(folder), theirs(reader).encode(TEXTS))


@pytest.mark.parametrize("pooling", ["mean", "first"])
def test_towers_from_a_plain_encoder_load_there_and_keep_their_pooling(pooling, bases, tmp_path):
    folder = towers(tmp_path / "first", bases, {"pooling": pooling}).model_dir
    assert_close(vectors := ours(folder), theirs(folder).encode(TEXTS))
    assert_close(np.linalg.norm(vectors, axis=1), 1)
    assert_close(ours(towers(tmp_path / "second", bases, {"name": folder}, max_steps=0).model_dir), vectors)


def test_queries_and_documents_get_their_prompts(bases, tmp_path):
    base = sentence_model(tmp_path / "base", bases, prompts={"query": "found ", "passage": "in the "})
    rows = [{"query": row["anchor"], "positive": row["positive"]} for row in TRIPLETS]
    folder = towers(tmp_path / "run", bases, {"name": base}, rows).model_dir
    model = theirs(folder)
    assert_close(ours(folder, "query"), model.encode_query(TEXTS))
    assert_close(ours(folder, "text"), model.encode_document(TEXTS))
    assert_close(ours(folder, "positive"), model.encode(TEXTS, prompt="in the "))


@pytest.mark.parametrize("lora", [None, {"rank": 2}])
def test_layers_train_and_resume_and_an_adapter_folds_in(lora, bases, tmp_path):
    model = {"name": sentence_model(tmp_path / "base", bases, layers=projection()), "lora": lora}
    folder = towers(tmp_path / "whole", bases, model).model_dir
    towers(tmp_path / "broken", bases, model, max_steps=1)
    first_layer = theirs(tmp_path / "base")[2].linear.weight
    shutil.rmtree(tmp_path / "base")
    assert towers(tmp_path / "broken", bases, model).resumed_from_step == 1
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    np.testing.assert_array_equal(ours(tmp_path / "broken"), vectors := ours(folder))
    if lora:
        assert any("lora_B" in name for name in weights(tmp_path / "whole"))
        export_merged(folder, folder := str(tmp_path / "merged"), trusted=False)
        assert_close(ours(folder), vectors)
    loaded = theirs(folder)
    assert_close(loaded.encode(TEXTS), vectors)
    assert not torch.equal(loaded[2].linear.weight, first_layer)


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("modules.json", "dense.Dense", "cnn.CNN", "the module 'CNN'"),
        ("2_Dense/config.json", '"bias"', '"use_residual": true, "bias"', "'use_residual'"),
        ("2_Dense/config.json", "torch.nn.modules.activation.Tanh", "os.abort", "the activation 'os.abort'"),
        ("1_Pooling/config.json", '"mean"', '"median"', "the pooling 'median'"),
        ("sentence_bert_config.json", "{", '{"query_length": 8,', "'query_length'"),
    ],
)
def test_what_cannot_be_kept_is_refused_by_name(file, old, new, words, bases, tmp_path):
    base = sentence_model(tmp_path / "base", bases, layers=[Dense(32, 8)])
    path = tmp_path / "base" / file
    path.write_text(path.read_text().replace(old, new, 1))
    with pytest.raises(InputError, match=words):
        towers(tmp_path / "run", bases, {"name": base})


@pytest.mark.parametrize("form", ["numbered", "csv", "named"])
def test_hard_negatives_give_the_loss_and_ranks_of_sentence_transformers(form, bases, tmp_path):
    columns = [[row[name] for row in TRIPLETS] for name in TRIPLETS[0]] + [[f"a {animal}" for animal in ANIMALS]]
    table = pd.DataFrame(dict(zip(["query", "positive", "negative_1", "negative_2"], columns, strict=True)))
    if form != "numbered":
        name = "wrong" if form == "named" else "negatives"
        table[name] = [list(pair) for pair in zip(table.pop("negative_1"), table.pop("negative_2"), strict=True)]
    table.to_csv(tmp_path / "rows.csv", index=False)
    rows = str(tmp_path / "rows.csv") if form == "csv" else table.to_dict("records")
    data = {"valid": rows, "columns": {"negative": "wrong"} if form == "named" else {}}
    result = towers(tmp_path / "run", bases, None, rows, data, max_steps=1, learning_rate=0)

    model = theirs(result.model_dir)
    expected = MultipleNegativesRankingLoss(model)([model.preprocess(texts) for texts in columns], None)
    assert losses(tmp_path / "run")[0] == pytest.approx(expected.item(), rel=1e-4)
    scores = model.encode(columns[0]) @ model.encode([text for texts in columns[1:] for text in texts]).T
    ranks = (scores >= scores.diagonal()[:, None]).sum(1)
    assert result.metrics["valid"]["mrr"] == pytest.approx((1 / ranks).mean())
    assert scarabs.load(result.model_dir).evaluate(table[["query", "positive"]])["rows"] == 4


def test_a_rows_own_match_is_never_its_negative(bases, tmp_path):
    rows = [
        {"anchor": "fox", "positive": "river", "negative": "forest"},
        {"anchor": "owl", "positive": "forest", "negative": None},
        {"anchor": "fox", "positive": "castle", "negative": "river"},
    ]
    model = theirs(towers(tmp_path, bases, None, rows, max_steps=1, learning_rate=0).model_dir)
    candidates = model.encode(["river", "forest", "castle", "forest", "river"])
    odds = np.exp(20 * model.encode(["fox", "owl", "fox"]) @ candidates.T)
    odds *= [[1, 1, 0, 1, 0], [1, 1, 1, 0, 1], [0, 1, 1, 1, 0]]
    assert losses(tmp_path)[0] == pytest.approx(-np.log(odds.diagonal() / odds.sum(1)).mean(), rel=1e-3)


@pytest.mark.parametrize(("model", "words"), [({}, "a cross-encoder"), ({"two_towers": True}, "the loss pairwise")])
def test_negatives_that_would_go_unused_are_refused(model, words, bases, tmp_path):
    rows = [row | {"label": number % 2} for number, row in enumerate(TRIPLETS)]
    with pytest.raises(InputError, match=f"'negative' holds negatives, which {words} cannot use"):
        towers(tmp_path, bases, model, rows)
