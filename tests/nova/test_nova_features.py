"""The encoding and the models of configs that start without vocabularies."""

import copy

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F

from scarabs import InputError
from scarabs.core.job import Data, Reading
from scarabs.data.inputs import cut_into_pieces, open_sources
from scarabs.data.splits import Share, map_in_threads
from scarabs.models.dnn import DISTINCT_FROM_ROWS
from scarabs.nova import models
from scarabs.nova.classes import CLASSES
from scarabs.nova.features import encoder_of, features_of, keys_by_row
from scarabs.tables.features.growth import grow


def entry(name, target="Hash2Feature", length=1, **keys):
    return {"target": target, "name": name, "length": length, "default": "" if "Hash" in target else 0} | keys


FEATURES = {
    "uid": entry("uid"),
    "iid": entry("iid"),
    "hist": entry("hist", length=3, share_embed_name="iid"),
    "type": entry("type", length=2),
    "beta_group": entry("beta_group", "MinMaxBucket2Feature", minv=0, maxv=1, sep=10),
    "clicks": entry("clicks", "FloorLogBucket2Feature"),
    "price": entry("price", "RawFeature", length=2),
}


def made_rows(count, seed=0, users=12):
    """The label is whether the user's and the item's numbers are both odd, or the price is high."""
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        user, item, price = int(random.integers(users)), int(random.integers(8)), float(random.random())
        rows.append(
            {
                "uid": user,
                "iid": f"i{item}",
                "hist": [f"i{past}" for past in random.integers(10, size=random.integers(5))],
                "type": [None, ["a"], ["b", "c"]][random.integers(3)],
                "beta_group": float(random.random()),
                "clicks": int(random.integers(500)),
                "price": [price, 1.0],
                "label": int((user % 2 and item % 2) or price > 0.8),
            }
        )
    return rows


def grown(features, rows):
    shares = [Share("train", piece) for piece in cut_into_pieces(open_sources(rows, "rows", Reading()))]
    return grow(encoder_of(features), Data(train=""), shares, map_in_threads)[0]


@pytest.fixture(scope="module")
def encoder():
    return grown(FEATURES, made_rows(200))


def tensors(encoder, rows):
    """Each feature's ids in the config's vocabularies, or a raw one's numbers."""
    table_rows, numbers = encoder.encode_few([dict.fromkeys(encoder.names) | row for row in rows])
    features, found = features_of(encoder), {}
    for column, own in zip(encoder.columns, np.split(table_rows, encoder.slots[0][1:-1], axis=1), strict=True):
        vocab = features[column.owner]["vocab"]
        ids = torch.tensor([*map(vocab.get, keys_by_row(vocab)), -1])
        found[column.name] = torch.tensor(numbers) if column.dense_size else ids[own]
    return found


def test_columns_and_single_rows_agree(encoder):
    rows = made_rows(100, seed=1, users=20)
    rows[0] |= {"uid": None, "hist": None, "clicks": None, "beta_group": float("nan"), "price": None}
    rows[1] |= {"hist": ["nope", None], "type": [], "beta_group": float("inf"), "price": [None]}
    singly = zip(*(encoder.encode_few([row]) for row in rows), strict=True)
    for matrix, parts in zip(encoder.encode(pa.Table.from_pylist(rows)), singly, strict=True):
        np.testing.assert_array_equal(matrix, np.vstack(parts))


def test_padding_gaps_and_unknown_values_are_apart(encoder):
    missing, unknown, known = map(features_of(encoder)["type"]["vocab"].get, ("type_", "<unknown>", "type_a"))
    values = [], None, "nope", ["a"], np.array(["a"]), "['a']"
    found = [tensors(encoder, [{"type": value}])["type"][0].tolist() for value in values]
    assert found == [[-1, -1], [missing, -1], [unknown, -1], [known, -1], [known, -1], [known, -1]]


def test_pooling_leaves_out_the_padding(encoder):
    model = models.CtrWithLR(models.CtrWithLRConfig(features=features_of(encoder)))
    torch.nn.init.normal_(model.net.embedding.table.weight)
    once, twice, other = model.score_rows([{"hist": ["i1"]}, {"hist": ["i1", "i1"]}, {"hist": ["i2"]}]).logits
    assert once.item() == pytest.approx(twice.item()) != other.item()


@pytest.mark.parametrize("key", ["share_embed_name", "shared_embed_name"])
def test_a_shared_feature_has_its_owners_ids_and_its_own_length(key):
    features = {"iid": entry("iid"), "hist": entry("hist", length=3, **{key: "iid"})}
    encoder = encoder_of(features_of(grown(features, [{"iid": "a", "hist": ["b", "a"]}])))
    assert encoder.encode_few([{"iid": "b", "hist": ["a", "b"]}])[0].tolist() == [[2, 1, 2, -1]]


def test_min_max_makes_sep_buckets_of_one_width():
    features = {"age": entry("age", "MinMaxBucket2Feature", minv=10, maxv=60, sep=5)}
    encoder = grown(features, [{"age": age} for age in range(100)])
    keys = {number: key for key, number in features_of(encoder)["age"]["vocab"].items()}
    ids = tensors(encoder, [{"age": age} for age in (-3, 19.9, 20, 30, 59, 60, 99)])["age"][:, 0].tolist()
    assert list(map(keys.get, ids)) == [f"age_{bucket}" for bucket in (0, 0, 1, 2, 4, 4, 4)]


def test_a_csv_file_gives_the_same_ids_through_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    (tmp_path / "rows.csv").write_text(
        "zip,gappy,flag,word,rate\n007,1,true,x,1.50\n012,,false,NA,2e1\n12345,3,true,y,3\n"
    )
    encoder = grown({name: entry(name) for name in ("zip", "gappy", "flag", "word", "rate")}, tmp_path / "rows.csv")
    (source,) = open_sources(tmp_path / "rows.csv", "rows", Reading())
    ids = encoder.encode(next(source.read((0, None), None)))[0]
    records = pandas.read_csv(tmp_path / "rows.csv").to_dict("records")
    typed = [encoder.encode_few([row])[0][0].tolist() for row in records]
    assert ids.tolist() == typed == [[1, 2, 1, 2, 1], [2, 1, 2, 1, 2], [3, 3, 1, 3, 3]]


def test_a_bad_number_is_named_by_its_row(tmp_path):
    (tmp_path / "rows.csv").write_text("clicks,other\n3,a\nNA,b\nmany,c\n")
    with pytest.raises(InputError, match=r"rows.csv, row 3, column 'clicks': 'many' is not a number"):
        grown({"clicks": FEATURES["clicks"]}, tmp_path / "rows.csv")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": "Hash"}, "features.a.target cannot be 'Hash'"),
        ({"lenght": 2}, "Did you mean 'features.a.length'"),
        ({"default": 0}, "needs text"),
        ({"target": "MinMaxBucket2Feature", "default": 0}, "needs minv below maxv"),
        ({"share_embed_name": "b"}, "'b', which is not a feature"),
        ({"share_embed_name": "a"}, "cannot share"),
        ({"vocab": {"a_": 0, "a_1": 2}}, "each id from 0 to 1 once"),
    ],
)
def test_a_bad_feature_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        encoder_of({"a": entry("a") | changes})


def test_a_bad_config_is_refused(encoder):
    with pytest.raises(InputError, match="Did you mean 'embedding_dim'"):
        models.CtrWithDeepFMConfig(features=FEATURES, embedding_size=4)
    with pytest.raises(InputError, match=r"^dnn_hidden_units cannot be"):
        models.CtrWithDeepFMConfig(features=FEATURES, dnn_hidden_units=[0])
    with pytest.raises(InputError, match="num_heads is 3, which does not divide"):
        models.CtrWithAutoIntConfig(features=FEATURES, num_heads=3)
    with pytest.raises(InputError, match="fs1_context names 'user'"):
        models.CtrWithFinalMLP(models.CtrWithFinalMLPConfig(features=features_of(encoder), fs1_context=["user"]))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {"user_features": ["uid", "hist"]} if name.endswith(("DSSM", "DCL")) else {}) for name in CLASSES),
        ("CtrWithDNN", {"batch_norm": True, "dropout_rates": 0.1}),
        ("CtrWithDCNV2", {"use_low_rank_mixture": True}),
        ("CtrWithEDCN", {"bridge_type": "attention_pooling", "use_regulation_module": True, "temperature": 3}),
        ("CtrWithFinalMLP", {"fs1_context": ["uid"], "fs2_context": ["iid", "price"]}),
        ("CtrWithFinalNet", {"use_field_gate": False, "block2_dropout": 0.1}),
    ],
)
def test_a_new_model_has_gradients_and_reloads(name, keys, encoder, tmp_path):
    torch.manual_seed(0)
    kind, rows = getattr(models, name), made_rows(32)
    model, tokens = kind(kind.config_class(features=features_of(encoder), **keys)), tensors(encoder, rows)
    torch.nn.init.normal_(model.net.embedding.table.weight, std=0.3)
    model.train()(**tokens, label=torch.tensor([row["label"] for row in rows])).loss.backward()
    assert all(own.grad is not None and own.grad.isfinite().all() for own in model.parameters())
    model.eval().save_pretrained(tmp_path)
    scores, reloaded = model(**tokens).logits, kind.from_pretrained(tmp_path)
    assert scores.shape == (32, 2 if name == "ClassificationWithDNN" else 1)
    assert torch.equal(reloaded(**tokens).logits, scores)
    assert torch.equal(reloaded.score_rows(rows).logits, scores)
    assert all(getattr(reloaded.config, key) == value for key, value in keys.items())
    torch.testing.assert_close(model(**{key: own[5:6] for key, own in tokens.items()}).logits, scores[5:6])


@pytest.mark.parametrize("batch_norm", [False, True])
def test_the_batched_field_layers_learn_as_separate_ones(batch_norm, encoder):
    keys = {"embedding_size": 3, "feature_hidden_units": [4], "batch_norm": batch_norm}
    (batched,) = models.CtrWithDNN(models.CtrWithDNNConfig(features=features_of(encoder), **keys)).net.per_field.layers
    plain, vectors, pull = copy.deepcopy(batched), torch.randn(7, 3, 9), torch.randn(7, 4, 9)
    (batched(vectors) * pull).sum().backward()
    for field in range(7):
        hidden = F.linear(vectors[field].T, plain.weight[field], plain.bias[field])
        hidden = F.batch_norm(hidden, None, None, training=True) if batch_norm else hidden
        (hidden.relu() * pull[field].T).sum().backward()
    torch.testing.assert_close(batched.weight.grad, plain.weight.grad, rtol=1e-3, atol=1e-4)


def test_a_large_batch_scores_and_learns_as_its_parts(encoder):
    """From some size on, the fields' layers run once for each distinct id."""
    torch.manual_seed(0)
    whole = models.CtrWithDNN(models.CtrWithDNNConfig(features=features_of(encoder), embedding_size=5)).train()
    whole.double()  # so that rounding tips no ReLU
    torch.nn.init.normal_(whole.net.embedding.table.weight)
    parts, rows = copy.deepcopy(whole), made_rows(DISTINCT_FROM_ROWS)
    tokens = tensors(encoder, rows) | {"label": torch.tensor([row["label"] for row in rows])}
    (together := whole(**tokens)).loss.backward()
    halves = [parts(**{name: own.chunk(2)[half] for name, own in tokens.items()}) for half in (0, 1)]
    ((halves[0].loss + halves[1].loss) / 2).backward()
    torch.testing.assert_close(together.logits, torch.cat([half.logits for half in halves]))
    torch.testing.assert_close(
        *([own.grad for own in model.parameters()] for model in (whole, parts)), rtol=0, atol=1e-6
    )
