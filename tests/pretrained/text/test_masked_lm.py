"""Guessing masked tokens, beside transformers' own loss and pipeline."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoTokenizer, pipeline

import scarabs
from scarabs.core.errors import InputError
from scarabs.inference.merged import export_merged
from scarabs.pretrained import building
from scarabs.pretrained.heads import ENCODER
from scarabs.pretrained.named import Named
from scarabs.pretrained.text.batches import IGNORED
from scarabs.pretrained.text.masked_lm import MaskedTokens, fixed_masks
from scarabs.pretrained.text.masking import ChosenLogits, Masker
from tests import language
from tests.helpers import losses, weights
from tests.tasks import BERT, rows_of, train

ROWS = rows_of("masked_lm", 12)
LONG = " ".join(row["text"] for row in ROWS)


@pytest.fixture(scope="module")
def tokenizer(bases):
    return AutoTokenizer.from_pretrained(bases / "masked")


@pytest.fixture(scope="module")
def trained(bases, tmp_path_factory):
    return train(tmp_path_factory.mktemp("masked"), "masked_lm", bases, 29, {"max_length": 16}, max_steps=3)


def recorded_batches(monkeypatch):
    batches, loss = [], MaskedTokens.loss
    monkeypatch.setattr(MaskedTokens, "loss", lambda *given: batches.append(given[2]) or loss(*given))
    return batches


def test_the_masks_are_berts(tokenizer):
    masker, kinds = Masker.of(tokenizer, 0.15), Counter()
    tokens = np.array([2, *masker.ordinary[:40], 1, 3])
    examples = [masker.masked(tokens, 7, 0, row) for row in range(500)]
    for example in examples:
        chosen = example["targets"] != IGNORED
        assert chosen.sum() == 6
        assert np.array_equal(np.where(chosen, example["targets"], example["tokens"]), tokens)
        for shown, token in zip(example["tokens"][chosen], tokens[chosen], strict=True):
            kinds["mask" if shown == masker.mask else "same" if shown == token else "random"] += 1 / 3000
            assert shown == masker.mask or shown not in tokenizer.all_special_ids
    assert kinds == pytest.approx({"mask": 0.8, "random": 0.1, "same": 0.1}, abs=0.02)
    shares = np.mean([example["targets"] != IGNORED for example in examples], 0)
    assert shares == pytest.approx([0, *[0.15] * 40, 0, 0], abs=0.06)


def test_the_loss_and_the_gradients_are_those_of_transformers(bases, tmp_path, monkeypatch):
    batches, step = recorded_batches(monkeypatch), {"optimizer": "sgd", "learning_rate": 1, "max_grad_norm": 1e9}
    train(tmp_path, "masked_lm", bases, ROWS, batch_size=12, max_steps=1, momentum=0, **step)
    model, (batch,) = AutoModelForMaskedLM.from_pretrained(bases / "masked"), batches
    loss = model(labels=batch.pop("targets"), **batch).loss
    loss.backward()
    assert losses(tmp_path) == pytest.approx([loss.item()], rel=1e-5)
    after = AutoModelForMaskedLM.from_pretrained(tmp_path / "model")
    for name, before in model.named_parameters():
        torch.testing.assert_close(before - after.get_parameter(name), before.grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("kind", ["distilbert", "roberta", "modernbert", "deberta-v2", "electra"])
def test_the_head_sees_only_the_chosen_places(kind):
    model = AutoModelForMaskedLM.from_config(AutoConfig.for_model(kind, **BERT, vocab_size=20, pad_token_id=0)).eval()
    tokens = torch.arange(4, 16).view(2, 6)
    expected = model(input_ids=tokens).logits[tokens % 5 == 0]
    assert ChosenLogits(model).spares_the_rest
    torch.testing.assert_close(model(input_ids=tokens, chosen=tokens % 5 == 0), expected)


def test_a_text_file_is_learnt_whole_in_windows_with_new_masks_in_each_epoch(bases, tokenizer, tmp_path, monkeypatch):
    batches, text = recorded_batches(monkeypatch), f"{LONG} [MASK] [SEP]"
    (tmp_path / "notes.txt").write_bytes(text.encode("utf-8-sig"))
    base, data = str(bases / "masked"), {"max_length": 16}
    language.train(tmp_path / "run", "masked_lm", base, str(tmp_path / "notes.txt"), data, batch_size=99, epochs=2)
    first, second = ({tuple(row) for row in batch["input_ids"].tolist()} for batch in batches)
    assert len(first & second) < len(first) / 4
    shown, targets = batches[0]["input_ids"], batches[0]["targets"]
    assert shown.shape[1] <= 16
    found = Counter(targets.where(targets != IGNORED, shown)[batches[0]["attention_mask"] == 1].tolist())
    own = tokenizer(LONG, add_special_tokens=False).input_ids + [tokenizer.unk_token_id] * 6
    assert found == Counter(own + [tokenizer.cls_token_id, tokenizer.sep_token_id] * len(shown))


def test_scores_are_those_of_transformers_on_fixed_masks(trained, tokenizer):
    ours, theirs = scarabs.load(trained.model_dir), AutoModelForMaskedLM.from_pretrained(trained.model_dir)
    rows, nats, right = [{"text": LONG}, {"text": ""}, *ROWS[:3]], [], []
    for row in rows:
        for window in ours._task.encoder.windows(tokenizer(row["text"], add_special_tokens=False).input_ids):
            tokens, targets = map(torch.tensor, fixed_masks(Masker.of(tokenizer, 0.15), window).values())
            logits, wanted = theirs(tokens[None]).logits[0, targets != IGNORED], targets[targets != IGNORED]
            nats += torch.nn.functional.cross_entropy(logits, wanted, reduction="none").tolist()
            right += (logits.argmax(1) == wanted).tolist()
    expected = {"loss": np.mean(nats), "perplexity": np.exp(np.mean(nats)), "accuracy": np.mean(right), "rows": 4}
    assert ours.evaluate(rows) == pytest.approx(expected, rel=1e-4)
    assert ours.evaluate(rows[::-1]) == pytest.approx(expected, rel=1e-4)


def test_the_baseline_guesses_by_frequency(bases, tokenizer, tmp_path):
    data = {"valid": [{"text": ". . ."}]}
    result = train(tmp_path, "masked_lm", bases, [{"text": ". . . ?"}] * 6, data, max_steps=0)
    ordinary = len(tokenizer) - len(tokenizer.all_special_ids)
    assert result.baseline["accuracy"] == 1
    assert result.baseline["loss"] == pytest.approx(-np.log(19 / (24 + ordinary)))


def test_predict_fills_masks_as_the_pipeline_does(trained, tokenizer):
    first, _, *rest = ROWS[0]["text"].split()[:5]
    short = " ".join([first, "[MASK]", *rest])
    texts = [short, short.replace("[MASK]", "<mask>"), f"[MASK] {LONG} [MASK] [MASK] .", "No  mask"]
    found = scarabs.load(trained.model_dir).predict([{"text": text} for text in texts])
    guesses = pipeline("fill-mask", trained.model_dir)(short, top_k=10)
    guesses = [guess for guess in guesses if guess["token"] not in tokenizer.all_special_ids][:5]
    assert found[0]["candidates"] == [
        [
            {"token": one["token_str"].removeprefix("##"), "probability": pytest.approx(one["score"], 1e-4)}
            for one in guesses
        ]
    ]
    assert found[0]["prediction"] == short.replace("[MASK]", guesses[0]["token_str"]).replace(" ##", "")
    assert found[1]["prediction"] == found[0]["prediction"]
    assert (len(found[2]["candidates"]), LONG in found[2]["prediction"]) == (3, True)
    assert (found[3]["prediction"], found[3]["candidates"]) == ("No  mask", [])


def test_a_text_task_starts_from_the_adapted_encoder(trained, bases, tmp_path):
    train(tmp_path, "text_classification", bases, 12, model={"name": trained.output_dir}, max_steps=0)
    before, after = weights(Path(trained.output_dir)), weights(tmp_path)
    names = [name for name in before if name.startswith("bert.")]
    torch.testing.assert_close([after[name] for name in names], [before[name] for name in names], rtol=0, atol=0)


def test_an_adapter_serves_under_any_head(bases, tmp_path):
    model = {"lora": {"rank": 2}, "add_tokens": ["<new>"]}
    rows = [{"text": f"<new> {row['text']}"} for row in ROWS]
    adapter = train(tmp_path / "adapter", "masked_lm", bases, rows, model=model, max_steps=2).model_dir
    export_merged(adapter, str(tmp_path / "merged"), False)
    expected, found = AutoModel.from_pretrained(tmp_path / "merged"), building.loaded(Named(adapter, head=ENCODER), {})
    tokens = torch.tensor([[2, 9, expected.config.vocab_size - 1, 3]])
    torch.testing.assert_close(found.eval()(tokens)[0], expected(tokens)[0])
    second = {"name": adapter, "lora": {"rank": 2}, "quantize": "nf4"}
    result = train(tmp_path / "tags", "token_classification", bases, 12, model=second, max_steps=1)
    rows = rows_of("token_classification", 12)[:11]
    assert scarabs.load(result.model_dir).evaluate(rows) == pytest.approx(result.metrics["valid"])


def test_an_encoder_without_the_head_or_the_token_gets_them(bases, tmp_path, capsys):
    model = {"name": str(bases / "bert")}
    result = train(tmp_path / "whole", "masked_lm", bases, model=model, max_steps=2, report=True)
    assert "gets a new one" in " ".join(capsys.readouterr().err.split())
    assert scarabs.load(result.model_dir).predict([{"text": "[MASK] ."}])[0]["candidates"]
    assert "[MASK]" in (tmp_path / "whole/report.html").read_text()
    with pytest.raises(InputError, match="an adapter cannot train one"):
        train(tmp_path / "adapter", "masked_lm", bases, model=model | {"lora": {}})
