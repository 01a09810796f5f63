"""Models that another program saved: their scores and their answers are those of transformers."""

import json

import pytest
import torch
from sklearn.metrics import accuracy_score, log_loss
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
)

import scarabs
from scarabs import InputError
from tests.language import GROUPED, SIZES, assistant, save_base, story, tokenizer, train, user, write_rows
from tests.pretrained.causal.test_language_bases import publish  # noqa: F401 (a fixture)
from tests.pretrained.causal.test_language_runs import command

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_p": 0.9, "min_p": 0.02, "repetition_penalty": 1.3}


@torch.no_grad()
def loss_of(base, prompt, answer):
    asked, answered = tokenizer().encode(prompt), tokenizer().encode(answer)
    labels = torch.tensor([[-100] * len(asked) + answered])
    return AutoModelForCausalLM.from_pretrained(base)(torch.tensor([asked + answered]), labels=labels).loss.item()


ASKED = "<|im_start|>user\nSay cat<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "prompt", "answer"),
    [
        ({"text": story(1, 3)}, "<|end|>", story(1, 3) + "<|end|>"),
        ({"prompt": "The cat", "completion": " saw the dog"}, "The cat", " saw the dog<|end|>"),
        ({"messages": [user("Say cat"), assistant("cat")]}, ASKED, "cat<|im_end|>"),
        ({"instruction": "Say cat", "output": "cat"}, ASKED, "cat<|im_end|>"),
    ],
    ids=["text", "prompt", "chat", "alpaca"],
)
def test_a_causal_model_is_scored(row, prompt, answer, llama, tmp_path):
    expected = pytest.approx(loss_of(llama, prompt, answer), rel=1e-5)
    assert scarabs.load(llama).evaluate([row])["loss"] == expected
    assert json.loads(command("evaluate", llama, write_rows(tmp_path / "rows.jsonl", [row])))["loss"] == expected


def test_a_hub_model_is_scored_and_predicts(publish, tmp_path):  # noqa: F811
    base = save_base(publish("acme/tiny", "a"))
    rows = write_rows(tmp_path / "rows.jsonl", [{"body": "The cat saw"}])
    found = json.loads(command("evaluate", "acme/tiny", rows, "data.columns.text=body"))
    assert found["loss"] == pytest.approx(loss_of(base, "<|end|>", "The cat saw<|end|>"), rel=1e-5)
    keys = ["data.columns.text=body", "chat=false", "max_new_tokens=4"]
    command("predict", "acme/tiny", rows, *keys, "-o", tmp_path / "out.jsonl")
    assert json.loads((tmp_path / "out.jsonl").read_text())["prediction"] == answer_of(base, "The cat saw", 4)
    with pytest.raises(InputError, match="acme/other, which is no folder, from the hub"):
        scarabs.load("acme/other")


def answer_of(base, prompt, length, **keys):
    model, tokens = AutoModelForCausalLM.from_pretrained(base), torch.tensor([tokenizer().encode(prompt)])
    torch.manual_seed(3)
    found = model.generate(tokens, max_new_tokens=length, eos_token_id=[0, 2], **keys)[0, tokens.shape[1] :].tolist()
    return tokenizer().decode(found[:-1] if found[-1] in (0, 2) else found)


def with_settings(folder, settings):
    base = save_base(folder)
    GenerationConfig(eos_token_id=0, **settings).save_pretrained(base)
    return base


@pytest.mark.parametrize(
    ("own", "stated", "meant"),
    [
        (SAMPLING, {}, {}),
        (SAMPLING, {"temperature": 2.0, "top_k": 5, "min_p": 0.3, "repetition_penalty": 1.0}, None),
        (SAMPLING, {"temperature": 0}, {"do_sample": False}),
        ({}, {"top_p": 0.8}, {"do_sample": True, "top_p": 0.8, "top_k": 0}),
        ({"num_beams": 3, "no_repeat_ngram_size": 2}, {}, {}),
    ],
    ids=["own", "stated", "greedy", "asked to sample", "beams"],
)
def test_answers_follow_the_model_s_settings_and_then_the_stated_ones(own, stated, meant, tmp_path):
    base = with_settings(tmp_path, own)
    expected = answer_of(base, "The cat", 12, **(stated if meant is None else meant))
    keys = stated | {"chat": False, "seed": 3, "max_new_tokens": 12}
    assert scarabs.load(base).predict([{"prompt": "The cat"}], **keys)[0]["prediction"] == expected
    assert command("generate", base, "The cat", *(f"{key}={value}" for key, value in keys.items())) == expected + "\n"


def test_a_tuned_model_keeps_its_base_s_settings(tmp_path):
    base, rows = with_settings(tmp_path / "base", SAMPLING), [{"text": story(0)}]
    model = scarabs.load(train(tmp_path / "run", "pretrain", base, rows, max_steps=0).model_dir)
    found = model.predict([{"prompt": "The cat"}], seed=3, max_new_tokens=12)[0]["prediction"]
    assert found == answer_of(base, "The cat", 12)


def test_padding_is_not_penalised_as_a_repetition(tmp_path):
    model = scarabs.load(with_settings(tmp_path, {"repetition_penalty": 0.01}))  # which favours whatever it has seen
    prompts = ["The", "The cat saw the dog and the hen", " owl", " fox", "猫"]
    answers = model.predict([{"prompt": prompt} for prompt in prompts], chat=False, max_new_tokens=3)
    assert [row["prediction"] for row in answers] == [answer_of(tmp_path, prompt, 3) for prompt in prompts]


def save_other(folder, auto_class, kind, **keys):
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, vocab_size=len(tokenizer()), initializer_range=0.3, **keys)
    model = auto_class.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model


@pytest.mark.parametrize(("kind", "sizes"), [("bert", SIZES | {"intermediate_size": 8}), ("llama", GROUPED)])
def test_a_text_classifier_is_scored_by_its_classes_names_or_numbers(kind, sizes, tmp_path):
    names, texts, labels = ["low", "high", "middle"], [story(seed, 1 + seed % 3) for seed in range(6)], [0, 1, 2] * 2
    model = save_other(tmp_path, AutoModelForSequenceClassification, kind, id2label=dict(enumerate(names)), **sizes)
    with torch.no_grad():
        chances = torch.cat([model(torch.tensor([tokenizer().encode(text)])).logits for text in texts]).softmax(1)
    expected = {"accuracy": accuracy_score(labels, chances.argmax(1)), "log_loss": log_loss(labels, chances)}
    loaded = scarabs.load(tmp_path)
    for written in (labels, [names[label] for label in labels]):
        found = loaded.evaluate([{"text": text, "label": label} for text, label in zip(texts, written, strict=True)])
        assert {name: found[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    predicted = loaded.predict([{"review": text} for text in texts], columns={"text": "review"})
    assert [row["prediction"] for row in predicted] == [names[best] for best in chances.argmax(1)]


def test_a_model_of_another_kind_is_refused(tmp_path):
    save_other(tmp_path, AutoModelForMaskedLM, "bert", **SIZES, intermediate_size=8)
    with pytest.raises(InputError, match="neither a causal language model nor a text classifier"):
        scarabs.load(tmp_path)
