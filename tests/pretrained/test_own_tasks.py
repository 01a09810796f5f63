"""A user's own task with adapters, DeepSpeed, gradient checkpointing and ONNX."""

import numpy as np
import onnxruntime
import peft
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModel

import scarabs
from scarabs import InputError
from scarabs.core import plugins
from scarabs.inference.onnx import export_onnx
from scarabs.simulate import findings
from tests import tasks
from tests.helpers import last_checkpoint

pytestmark = pytest.mark.usefixtures("registry")
ROWS = [{"text": row["text"], "size": len(row["text"]) / 50} for row in findings(40)]


class Layers(nn.Module):
    """Its weights are drawn anew in each call of `build`."""

    def __init__(self, width):
        super().__init__()
        self.tokens = nn.Embedding(len(tasks.tokenizer()), width)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(width, 2, 16, batch_first=True), 1)

    def forward(self, input_ids, attention_mask):
        later = torch.ones(input_ids.shape[1], input_ids.shape[1], dtype=torch.bool).triu(1)
        return (self.encoder(self.tokens(input_ids), later, ~attention_mask),)


class Sizer(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder, self.head = encoder, nn.Linear(32 + 2, 1)
        self.blocks = nn.Sequential(nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)))

    def forward(self, tokens, mask, counts):
        states = self.encoder(input_ids=tokens, attention_mask=mask)[0]
        pooled = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return self.head(torch.cat([self.blocks(pooled), counts], 1))[:, 0]


class Size(scarabs.Task):
    inputs, labels = ("text",), ("size",)
    fields = {"tokens": list[int], "counts": list[float], "size": float}  # noqa: RUF012

    def read(self, row):
        found = {"tokens": tasks.tokenizer()(row["text"]).input_ids, "counts": [row["text"].count(x) for x in "ae"]}
        return found | ({"size": row["size"]} if "size" in row else {})

    def build(self, base=None, adapts=False):
        model = Sizer(AutoModel.from_pretrained(base) if base else Layers(32))
        config = peft.LoraConfig(r=2, target_modules=["linear1"], modules_to_save=["head"])
        return peft.get_peft_model(model, config) if adapts else model

    def loss(self, model, batch):
        return (self.predict(model, batch)["prediction"] - batch["size"]) ** 2

    def predict(self, model, batch):
        prediction = model(batch["tokens"], batch["tokens_mask"], batch["counts"])
        return {"prediction": prediction, "is_long": prediction > 1}


def train(folder, model=None, own=Size, **keys):
    scarabs.register_task("size")(own)
    keys = {"max_steps": 4, "batch_size": 10, "precision": "fp32", "report": False, "schedule": "constant"} | keys
    job = {"task": "size", "output_dir": str(folder), "data": {"train": ROWS, "valid": ROWS[:8]}, "model": model}
    return scarabs.train(job | {"train": keys, "cluster": {"workers": 0, "device": "cpu", "cpus_per_worker": 1}})


def weights(folder):
    return load_file(last_checkpoint(folder) / "model.safetensors")


ZERO_3 = {"deepspeed": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}}}


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ({}, {"engine": "deepspeed"}),
        ({"config": {"adapts": True}}, {}),
        ({"lora": {"rank": 2}}, ZERO_3 | {"gradient_checkpointing": True}),
    ],
    ids=["zero-2", "own-peft", "all"],
)
def test_it_resumes_bit_for_bit_and_learns_what_the_plain_loop_does(model, keys, tmp_path):
    keys = keys | {"optimizer": "sgd", "momentum": 0.5, "learning_rate": 0.05}
    for name, steps in ("whole", 4), ("broken", 2), ("broken", 4):
        result = train(tmp_path / name, model, max_steps=steps, **keys)
    assert result.resumed_from_step == 2
    torch.testing.assert_close(weights(tmp_path / "broken"), weights(tmp_path / "whole"), rtol=0, atol=0)
    if "deepspeed" in keys:
        train(tmp_path / "plain", model, optimizer="sgd", momentum=0.5, learning_rate=0.05)
        torch.testing.assert_close(weights(tmp_path / "plain"), weights(tmp_path / "whole"), rtol=0, atol=1e-5)
    loss = scarabs.load(result.model_dir).evaluate(ROWS[:8])["loss"]
    assert loss == pytest.approx(result.metrics["valid"]["loss"], rel=1e-5)


def test_checkpointing_keeps_fewer_activations(tmp_path):
    kept = {False: [], True: []}
    for is_on, sizes in kept.items():
        with torch.autograd.graph.saved_tensors_hooks(lambda x, sizes=sizes: sizes.append(x.numel()) or x, lambda x: x):
            train(tmp_path / str(is_on), max_steps=1, gradient_checkpointing=is_on)
    assert sum(kept[True]) < sum(kept[False]) / 3


def test_an_adapter_leaves_its_base_trains_the_head_and_loads_in_peft(bases, tmp_path):
    class Unnormed(Size):
        def build(self, base):
            model = super().build(base)
            model.blocks = nn.Linear(32, 32)
            return model

    base = str(bases / "bert")
    result = train(tmp_path, {"config": {"base": base}, "lora": {}}, Unnormed, learning_rate=0.01)
    adapter = load_file(f"{result.model_dir}/adapter_model.safetensors")
    assert "base_model.model.head.weight" in adapter
    assert adapter["base_model.model.encoder.encoder.layer.0.attention.self.query.lora_B.weight"].any()
    theirs = peft.PeftModel.from_pretrained(Unnormed().build(base), result.model_dir).eval()
    batch = {name: torch.tensor([values]) for name, values in Size().read({"text": ROWS[0]["text"]}).items()}
    expected = theirs(batch["tokens"], batch["tokens"] >= 0, batch["counts"].float()).item()
    assert scarabs.load(result.model_dir).predict(ROWS[0])[0]["prediction"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "words"),
    [
        ({"lora": {}, "config": {"adapts": True}}, "adds an adapter itself"),
        ({"lora": {"targets": ["linear"]}}, "Did you mean 'linear"),
        ({"lora": {"targets": ["out_proj"]}}, "torch never calls"),
    ],
)
def test_an_adapter_that_cannot_work_is_refused(model, words, tmp_path):
    with pytest.raises(InputError, match=words):
        train(tmp_path, model)


def test_a_causal_model_is_checkpointed_without_its_cache_and_keeps_its_frozen_layers(bases, tmp_path):
    class Probe(Size):
        def build(self):
            model = AutoModel.from_pretrained(bases / "llama")
            model.embed_tokens.requires_grad_(False)
            return model

        def predict(self, model, batch):
            return {"prediction": model(batch["tokens"], batch["tokens_mask"])[0][:, 1, 0]}

    for steps in 1, 2:
        result = train(tmp_path, own=Probe, max_steps=steps, gradient_checkpointing=True)
    assert result.resumed_from_step == 1
    first = load_file(bases / "llama/model.safetensors")["model.embed_tokens.weight"]
    assert torch.equal(weights(tmp_path)["embed_tokens.weight"], first)


def test_the_export_predicts_without_the_code_at_any_batch_size_and_length(tmp_path):
    result = train(tmp_path / "run", {"lora": {}}, learning_rate=0.05)
    export_onnx(str(result.model_dir), str(tmp_path / "onnx"), False)
    batches = [[{"text": "fox"}], [{"text": " ".join([row["text"]] * 3)} for row in ROWS[:7]]]
    cases = [
        (scarabs.encoder(tmp_path / "onnx")(rows), scarabs.load(result.model_dir).predict(rows)) for rows in batches
    ]
    plugins.TASKS.clear()
    session = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx")
    assert [given.name for given in session.get_inputs()] == ["tokens", "tokens_mask", "counts", "counts_mask"]
    assert session.get_inputs()[0].shape == ["batch", "tokens_length"]
    for inputs, expected in cases:
        prediction, is_long = session.run(["prediction", "is_long"], inputs)
        np.testing.assert_allclose(prediction, [row["prediction"] for row in expected], atol=1e-4)
        assert is_long.tolist() == [row["is_long"] for row in expected]


def test_packed_sequences_are_refused_by_name(tmp_path):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.gru = nn.Embedding(len(tasks.tokenizer()), 2), nn.GRU(2, 1, batch_first=True)

        def forward(self, tokens, mask, _):
            packed = nn.utils.rnn.pack_padded_sequence(self.tokens(tokens), mask.sum(1), True, enforce_sorted=False)
            return self.gru(packed)[1][0, :, 0]

    class Packed(Size):
        def build(self):
            return Recurrent()

    result = train(tmp_path / "run", own=Packed, max_steps=1)
    with pytest.raises(InputError, match="packed sequences"):
        export_onnx(str(result.model_dir), str(tmp_path / "onnx"), False)


def test_an_export_ends_with_the_model_where_predict_goes_on_in_python(tmp_path, capsys):
    class Worded(Size):
        def build(self):
            return nn.Linear(2, 1)

        def loss(self, model, batch):
            return (model(batch["counts"])[:, 0] - batch["size"]) ** 2

        def predict(self, model, batch):
            return {"prediction": [f"{size:.6f}" for size in model(batch["counts"])[:, 0].tolist()]}

    result = train(tmp_path / "run", own=Worded, max_steps=1)
    export_onnx(str(result.model_dir), str(tmp_path / "onnx"), False)
    assert "its outputs are the model's own: output" in capsys.readouterr().err
    (found,) = onnxruntime.InferenceSession(tmp_path / "onnx/model.onnx").run(
        None, scarabs.encoder(tmp_path / "onnx")(ROWS)
    )
    expected = [float(row["prediction"]) for row in scarabs.load(result.model_dir).predict(ROWS)]
    np.testing.assert_allclose(found[:, 0], expected, atol=1e-5)
