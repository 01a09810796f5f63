import subprocess
import sys
from itertools import combinations

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel

from scarabs import InputError
from scarabs.models import MODELS, load_tabular
from scarabs.models.layers.mlp import Dropout
from scarabs.training.hardware import emulation

LAYOUT = {
    "tables": [{"rows": 5}, {"rows": 4}, {"rows": 2}],
    "fields": [
        {"name": "item", "tables": [0]},
        {"name": "history", "tables": [0], "length": 3, "pooling": "mean"},
        {"name": "count", "tables": [1, 2], "dense_size": 1},
        {"name": "tags", "tables": [1], "length": 2, "pooling": "sum"},
        {"name": "vector", "tables": [2], "dense_size": 2},
    ],
}
IDS = torch.tensor([[4, 1, 0, -1, 3, 1, 2, 2, 1], [0, -1, -1, -1, 0, 0, 1, -1, 0], [2, 2, 3, 4, 1, 1, -1, -1, 1]])
VALUES = torch.tensor([[0.5, -1.0, 2.0], [0.0, 0.0, 0.0], [1.5, 0.3, -0.7]])
LABELS = torch.tensor([1.0, 0.0, 1.0])
every_model = pytest.mark.parametrize("name", ["dnn", "deepfm", "dcnv2"])


def build(name, layout=LAYOUT, **config):
    torch.manual_seed(0)
    model = MODELS[name](MODELS[name].config_class(**layout, embedding_size=3, hidden_units=[7, 6], **config))
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return model.eval()


def field_vectors(model, ids, values):
    """One row's vectors, spelt out."""
    table, dense = model.embedding.table.weight, model.embedding.dense
    first, second, third = table[1:6], table[6:10], table[10:12]
    history = [first[index] for index in ids[1:4] if index >= 0]
    zero = torch.zeros(table.shape[1])
    return [
        first[ids[0]],
        sum(history, zero) / max(len(history), 1),
        second[ids[4]] + third[ids[5]] + values[0] * dense[0],
        sum((second[index] for index in ids[6:8] if index >= 0), zero),
        third[ids[8]] + values[1] * dense[1] + values[2] * dense[2],
    ]


def deep(model, x):
    for layer in (model.deep.linear0, model.deep.linear1):
        x = (layer.weight @ x + layer.bias).clamp(min=0)
    return x


def crossed(model, first):
    x = first
    for layer in model.cross.layers:
        x = first * (layer.weight @ x + layer.bias) + x
    return x


def last(model, x):
    return model.logit.weight[0] @ x + model.logit.bias[0]


def deepfm(model, vectors):
    embeddings = [vector[:3] for vector in vectors]
    fm = sum(vector[3] for vector in vectors) + sum(a @ b for a, b in combinations(embeddings, 2))
    return fm + last(model, deep(model, torch.cat(embeddings)))


@pytest.mark.parametrize(
    ("name", "config", "formula"),
    [
        ("dnn", {}, lambda m, v: last(m, deep(m, torch.cat(v)))),
        ("deepfm", {}, deepfm),
        ("dcnv2", {}, lambda m, v: last(m, torch.cat([crossed(m, torch.cat(v)), deep(m, torch.cat(v))]))),
        ("dcnv2", {"structure": "stacked"}, lambda m, v: last(m, deep(m, crossed(m, torch.cat(v))))),
    ],
)
def test_a_model_follows_its_paper(name, config, formula):
    model = build(name, **config)
    expected = [formula(model, field_vectors(model, ids, values)) for ids, values in zip(IDS, VALUES, strict=True)]
    output = model(IDS, VALUES, LABELS)
    torch.testing.assert_close(output.logits, torch.stack(expected)[:, None], rtol=1e-4, atol=1e-5)
    chances = torch.where(LABELS == 1, torch.stack(expected), -torch.stack(expected)).double().sigmoid()
    assert output.loss.item() == pytest.approx(-chances.log().mean().item(), rel=1e-4)


@every_model
def test_every_parameter_learns_and_padding_does_not(name):
    model = build(name).train()
    model(IDS, VALUES, LABELS).loss.backward()
    assert [key for key, parameter in model.named_parameters() if not parameter.grad.any()] == []
    assert not model.embedding.table.weight.grad[0].any()


@every_model
def test_a_score_does_not_depend_on_its_batch(name):
    model = build(name, batch_norm=True, dropout=0.3)
    alone = [model(IDS[row : row + 1], VALUES[row : row + 1]).logits for row in range(3)]
    torch.testing.assert_close(torch.cat(alone), model(IDS, VALUES).logits)
    assert model.train()(IDS[:1], VALUES[:1]).logits.isfinite().all()


@every_model
def test_bf16_stays_close_and_its_emulation_matches_torchs(name):
    model = build(name)
    with torch.autocast("cpu", torch.bfloat16):
        halved = model(IDS, VALUES).logits
        with emulation("bf16", torch.device("cpu")):
            emulated = model(IDS, VALUES).logits
    assert halved.dtype == torch.float32
    torch.testing.assert_close(halved, model(IDS, VALUES).logits, rtol=0.05, atol=0.05)
    torch.testing.assert_close(emulated, halved, rtol=0.01, atol=0.01)


@every_model
def test_a_model_round_trips_through_transformers(name, tmp_path):
    model = build(name, batch_norm=True)
    model.train()(IDS, VALUES)
    model.eval().save_pretrained(tmp_path)
    loaded = AutoModel.from_pretrained(tmp_path)
    assert type(loaded) is type(model)
    torch.testing.assert_close(loaded(IDS, VALUES).logits, model(IDS, VALUES).logits)
    assert torch.equal(load_tabular(tmp_path, LAYOUT)(IDS, VALUES).logits, model(IDS, VALUES).logits)


def test_importing_the_models_is_enough_for_auto_model(trained):
    code = (
        "import sys, scarabs.models, transformers as t; print(type(t.AutoModel.from_pretrained(sys.argv[1])).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, trained.model_dir], text=True) == "DeepFM\n"


def test_a_missing_weight_is_an_error(tmp_path):
    build("dnn").save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in load_file(tmp_path / "model.safetensors").items()}
    del tensors["logit.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(InputError, match=r"logit\.weight"):
        load_tabular(tmp_path, LAYOUT)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_its_rate_and_the_mean(rate):
    torch.manual_seed(0)
    dropped = Dropout(rate)(torch.ones(20_001, 39))
    np.testing.assert_allclose((dropped == 0).float().mean(0), rate, atol=0.015)
    assert (dropped == 0).float().mean().item() == pytest.approx(rate, abs=0.003)
    assert dropped.mean().item() == pytest.approx(1, abs=0.005)
