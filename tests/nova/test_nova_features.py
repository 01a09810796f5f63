"""The encoding and the models of configs that start without vocabularies."""

import copy

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F

from scarabs import InputError
from scarabs.core.job import Reading
from scarabs.data.inputs import open_sources
from scarabs.data.splits import map_in_threads
from scarabs.nova import models
from scarabs.nova.config_file import MODEL_NAMES
from scarabs.nova.encoder import Encoder
from scarabs.nova.models.ctr_with_dnn import DISTINCT_FROM_ROWS
from scarabs.nova.rows import shares_of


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
    return Encoder(features).grown(shares_of(open_sources(rows, "rows", Reading()), "train"), map_in_threads)


@pytest.fixture(scope="module")
def encoder():
    return grown(FEATURES, made_rows(200))


def tensors(encoder, rows):
    encoded = [encoder.handle(row) for row in rows]
    return {name: torch.tensor([row[name] for row in encoded]) for name in encoded[0]}


def test_columns_and_single_rows_agree(encoder):
    rows = made_rows(100, seed=1, users=20)
    rows[0] |= {"uid": None, "hist": None, "clicks": None, "beta_group": float("nan"), "price": None}
    rows[1] |= {"hist": ["nope", None], "type": [], "beta_group": float("inf"), "price": [None]}
    singly = encoder.joined([matrix.numpy() for matrix in tensors(encoder, rows).values()])
    for name, matrix in encoder.encode(pa.Table.from_pylist(rows)).items():
        np.testing.assert_array_equal(matrix, singly[name])


def test_padding_gaps_and_unknown_values_are_apart(encoder):
    known = encoder.vocabularies["type"].ids["type_a"]
    found = [encoder.handle({"type": value})["type"] for value in ([], None, "nope", ["a"], np.array(["a"]), "['a']")]
    assert found == [[-1, -1], [0, -1], [1, -1], [known, -1], [known, -1], [known, -1]]


def test_pooling_leaves_out_the_padding(encoder):
    model = models.CtrWithLR(models.CtrWithLRConfig(features=encoder.describe()))
    torch.nn.init.normal_(model.net.embedding.table.weight)
    once, twice, other = model(**tensors(encoder, [{"hist": ["i1"]}, {"hist": ["i1", "i1"]}, {"hist": ["i2"]}])).logits
    assert once.item() == pytest.approx(twice.item()) != other.item()


@pytest.mark.parametrize("key", ["share_embed_name", "shared_embed_name"])
def test_a_shared_feature_has_its_owners_ids_and_its_own_length(key):
    features = {"iid": entry("iid"), "hist": entry("hist", length=3, **{key: "iid"})}
    encoder = Encoder(grown(features, [{"iid": "a", "hist": ["b", "a"]}]).describe())
    assert encoder.handle({"iid": "b", "hist": ["a", "b"]}) == {"hist": [3, 2, -1], "iid": [2]}


def test_min_max_makes_sep_buckets_of_one_width():
    features = {"age": entry("age", "MinMaxBucket2Feature", minv=10, maxv=60, sep=5)}
    encoder = grown(features, [{"age": age} for age in range(100)])
    keys = list(encoder.vocabularies["age"].ids)
    found = [keys[encoder.handle({"age": age})["age"][0]] for age in (-3, 19.9, 20, 30, 59, 60, 99)]
    assert found == [f"age_{bucket}" for bucket in (0, 0, 1, 2, 4, 4, 4)]


def test_a_csv_file_gives_the_same_ids_through_pandas(tmp_path):
    pandas = pytest.importorskip("pandas")
    (tmp_path / "rows.csv").write_text(
        "zip,gappy,flag,word,rate\n007,1,true,x,1.50\n012,,false,NA,2e1\n12345,3,true,y,3\n"
    )
    encoder = grown({name: entry(name) for name in ("zip", "gappy", "flag", "word", "rate")}, tmp_path / "rows.csv")
    (source,) = open_sources(tmp_path / "rows.csv", "rows", Reading())
    ids = encoder.encode(next(source.read((0, None), None)))["ids"]
    typed = tensors(encoder, pandas.read_csv(tmp_path / "rows.csv").to_dict("records"))
    assert ids.tolist() == torch.cat(list(typed.values()), 1).tolist()
    assert ids.tolist() == [[2, 2, 2, 2, 2], [3, 0, 3, 0, 3], [2, 3, 4, 3, 4]]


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
        Encoder({"a": entry("a") | changes})


def test_a_bad_config_is_refused(encoder):
    with pytest.raises(InputError, match="Did you mean 'embedding_dim'"):
        models.CtrWithDeepFMConfig(features=FEATURES, embedding_size=4)
    with pytest.raises(InputError, match="create_feature2meta_in_config"):
        models.CtrWithDeepFM(models.CtrWithDeepFMConfig(features=FEATURES))
    with pytest.raises(InputError, match="fs1_context names 'user'"):
        models.CtrWithFinalMLP(models.CtrWithFinalMLPConfig(features=encoder.describe(), fs1_context=["user"]))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        *((name, {"user_features": ["uid", "hist"]} if name.endswith(("DSSM", "DCL")) else {}) for name in MODEL_NAMES),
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
    model, tokens = kind(kind.config_class(features=encoder.describe(), **keys)), tensors(encoder, rows)
    torch.nn.init.normal_(model.net.embedding.table.weight, std=0.3)
    model.train()(**tokens, label=torch.tensor([row["label"] for row in rows])).loss.backward()
    assert all(own.grad is not None and own.grad.isfinite().all() for own in model.parameters())
    model.eval().save_pretrained(tmp_path)
    scores, reloaded = model(**tokens).logits, kind.from_pretrained(tmp_path)
    assert scores.shape == (32, 2 if name == "ClassificationWithDNN" else 1)
    assert torch.equal(reloaded(**tokens).logits, scores)
    assert all(getattr(reloaded.config, key) == value for key, value in keys.items())
    torch.testing.assert_close(model(**{key: own[5:6] for key, own in tokens.items()}).logits, scores[5:6])


@pytest.mark.parametrize("batch_norm", [False, True])
def test_the_batched_field_layers_learn_as_separate_ones(batch_norm, encoder):
    keys = {"embedding_size": 3, "feature_hidden_units": [4], "batch_norm": batch_norm}
    (batched,) = models.CtrWithDNN(models.CtrWithDNNConfig(features=encoder.describe(), **keys)).net.towers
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
    whole = models.CtrWithDNN(models.CtrWithDNNConfig(features=encoder.describe(), embedding_size=5)).train()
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
