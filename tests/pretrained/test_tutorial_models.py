"""Users' own models, written as tutorials write them, train as they stand."""

import random

import pytest
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, BartConfig, BartForConditionalGeneration

import scarabs
from scarabs import InputError
from scarabs.pretrained.text.decoding import Convention, decode
from tests import tasks
from tests import tutorial_models as models
from tests.helpers import assert_same_weights, losses, nearly
from tests.pretrained.text.test_seq2seq import BART

pytestmark = pytest.mark.usefixtures("registry")


def reversals(count, seed):
    words, draw = ["fox", "owl", "key", "the", "a"], random.Random(seed)
    sources = [draw.sample(words, draw.randint(1, 3)) for _ in range(count)]
    return [{"source": " ".join(source), "target": " ".join(reversed(source))} for source in sources]


ROWS, VALID = reversals(300, 0), reversals(16, 1)


def train(folder, bases, own, config=None, data=None, model=None, task="seq2seq", **keys):
    scarabs.register_model(name := own.config_class.model_type)(own)
    model = model or {"name": name, "config": config or {}}
    if task != "image_classification" and model["name"] == name:
        model["tokenizer"] = str(bases / "t5")
    rows, data = (ROWS, {"valid": VALID, "beams": 1} | (data or {})) if task == "seq2seq" else (24, data)
    keys = {"max_steps": 4, "batch_size": 32, "learning_rate": 1e-2, "eval_every": 1000} | keys
    return tasks.train(folder, task, bases, rows, data, model, **keys)


@pytest.mark.parametrize("own", [models.Translator, models.Shifter, models.CutterForTranslation, models.Eager])
def test_an_encoder_decoder_learns_to_reverse(own, bases, tmp_path):
    result = train(tmp_path, bases, own, max_steps=100 if own is models.Translator else 70, warmup_steps=5)
    found = scarabs.load(result.model_dir).predict(VALID, beams=3)
    assert sum(row["prediction"] == row["target"] for row in found) >= 14


def test_the_saved_model_loads_as_its_own_class_and_has_the_reported_loss(bases, tmp_path):
    result = train(tmp_path, bases, models.Translator)
    model, tokenizer = (
        models.Translator.from_pretrained(result.model_dir),
        AutoTokenizer.from_pretrained(result.model_dir),
    )
    assert model.generator.weight is model.target.weight
    config = model.config
    assert (config.src_vocab_size, config.tgt_vocab_size, config.pad_idx) == (len(tokenizer), len(tokenizer), 0)
    source, target = (
        tokenizer([row[key] for row in VALID], padding=True, return_tensors="pt") for key in ("source", "target")
    )
    shifted = torch.nn.functional.pad(target.input_ids[:, :-1], (1, 0), value=config.sos_idx)
    labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)
    loss = model(source.input_ids, source.attention_mask, shifted, labels)["loss"]
    assert result.metrics["valid"]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_it_resumes_under_checkpointing_and_then_takes_an_adapter(bases, tmp_path):
    keys = {"schedule": "constant", "warmup_steps": 0, "metric": "loss"}
    train(tmp_path / "whole", bases, models.Translator, **keys)
    for steps in 2, 4:
        result = train(
            tmp_path / "broken", bases, models.Translator, max_steps=steps, gradient_checkpointing=True, **keys
        )
    assert result.resumed_from_step == 2
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
    model = {"name": str(result.model_dir), "lora": {}}
    adapted = train(tmp_path / "adapted", bases, models.Translator, model=model, **keys)
    assert adapted.metrics["valid"]["loss"] < result.metrics["valid"]["loss"]
    found = scarabs.load(adapted.model_dir).evaluate(VALID)
    assert found["loss"] == pytest.approx(adapted.metrics["valid"]["loss"], rel=1e-4)


def test_a_model_that_attends_to_padding_never_gets_any(bases, tmp_path, capsys):
    for name, flaw in ("right", ""), ("forgetful", "no memory mask"):
        train(tmp_path / name, bases, models.Translator, {"flaw": flaw}, optimizer="sgd", learning_rate=0.1)
        assert ("change with padding" in capsys.readouterr().err) == bool(flaw)
    assert_same_weights(tmp_path / "right", tmp_path / "forgetful", 1e-5)


def test_lengths_keep_to_a_table_of_positions_that_no_config_names(bases, tmp_path):
    result = train(tmp_path / "run", bases, models.Translator, max_steps=1)
    assert AutoTokenizer.from_pretrained(result.model_dir).model_max_length == 100
    assert len(scarabs.load(result.model_dir).predict({"source": "fox " * 200}, max_new_tokens=100, beams=1)) == 1
    with pytest.raises(InputError, match="targets of 100 tokens at most"):
        scarabs.load(result.model_dir).predict(VALID, max_new_tokens=101)
    with pytest.raises(InputError, match=r"data\.max_target_length is 101, but my-translator takes 100"):
        train(tmp_path / "other", bases, models.Translator, data={"max_target_length": 101})


@pytest.mark.parametrize(
    ("flaw", "words"),
    [
        ("no causal mask", "see the tokens that it is to predict.*generate_square_subsequent_mask"),
        ("length first", r"tutorial_models.py, line \d+.*batch_first=True"),
        ("inverted", "attention_mask == 0"),
        ("whole numbers", "attention_mask == 0"),
        ("small table", "IndexError.*config.vocab_size"),
        ("softmax", "Remove its last softmax"),
        ("transposed", r"shape \(4, 2, \d+\).*\(batch, target length, vocabulary\)"),
        ("only a loss", "returns 'loss', and this task reads 'logits'"),
    ],
)
def test_what_does_not_fit_is_named_before_training(flaw, words, bases, tmp_path):
    with pytest.raises(InputError, match=words):
        train(tmp_path, bases, models.Translator, {"flaw": flaw})
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize("beams", [1, 4])
def test_decoding_gives_what_generate_does(beams):
    torch.manual_seed(0)
    model = BartForConditionalGeneration(
        BartConfig(**BART, forced_eos_token_id=None, vocab_size=9, init_std=0.5)
    ).eval()
    mask = (torch.arange(6) < torch.arange(12)[:, None] % 5 + 2).long()
    source = {"input_ids": torch.randint(3, 9, mask.shape).where(mask == 1, 1), "attention_mask": mask}
    expected = model.generate(**source, num_beams=beams, max_new_tokens=8)
    assert len({tuple(row) for row in expected.tolist()}) > 2 and (expected[:, 1:-1] == 2).any()
    assert torch.equal(decode(model, Convention(2, 2, 1, ["decoder_input_ids"]), source, beams, 8), expected)


def test_a_working_generate_is_used(bases, tmp_path):
    class CachedConfig(scarabs.models.Seq2SeqTransformerConfig):
        model_type = "cached"

    class Cached(scarabs.models.Seq2SeqTransformer):
        config_class = CachedConfig

    result = train(tmp_path, bases, Cached, tasks.TRANSFORMER)
    predictor, widths = scarabs.load(result.model_dir), set()
    predictor.model.decoder.register_forward_hook(lambda _, inputs, __: widths.add(inputs[0].shape[1]))
    found = [row["prediction"] for row in predictor.predict(VALID)]
    assert widths == {1}
    tokenizer = AutoTokenizer.from_pretrained(result.model_dir)
    inputs = tokenizer([row["source"] for row in VALID], padding=True, return_tensors="pt", return_token_type_ids=False)
    tokens = AutoModelForSeq2SeqLM.from_pretrained(result.model_dir).generate(**inputs)
    assert found == tokenizer.batch_decode(tokens, skip_special_tokens=True)


@pytest.mark.parametrize(
    ("task", "own", "config"),
    [
        ("text_classification", models.Reader, {}),
        ("token_classification", models.Reader, {"gives": "tags"}),
        ("question_answering", models.Reader, {"gives": "span"}),
        ("information_extraction", models.Reader, {"gives": "states"}),
        ("image_classification", models.LeNet, {}),
    ],
)
def test_a_model_for_another_task_learns_and_scores_rows_alone_as_in_a_batch(task, own, config, bases, tmp_path):
    result = train(tmp_path, bases, own, config, task=task, max_steps=8)
    assert losses(tmp_path)[-1] < losses(tmp_path)[0]
    predictor, rows = scarabs.load(result.model_dir), tasks.rows_of(task, 6)
    assert predictor.predict(rows) == nearly([predictor.predict(row)[0] for row in rows])


def test_a_model_for_the_wrong_task_is_named(bases, tmp_path):
    with pytest.raises(InputError, match=r"shape \(2, 7, 2\), and this task needs \(batch, config.num_labels\)"):
        train(tmp_path, bases, models.Reader, {"gives": "tags"}, task="text_classification")
    with pytest.raises(InputError, match="num_classes has no effect"):
        train(tmp_path, bases, models.Reader, {"num_classes": 3}, task="text_classification")
