"""The task seq2seq, and our own encoder-decoder in and out of it."""

import pytest
import sacrebleu
import torch
from transformers import (
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    DataCollatorForSeq2Seq,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
)

import scarabs
from scarabs.models import Seq2SeqTransformer, Seq2SeqTransformerConfig
from scarabs.simulate import findings
from tests.helpers import losses
from tests.tasks import TRANSFORMER, tokenizer, train

ROWS = findings(120)
BART = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 32,
    "decoder_ffn_dim": 32,
    "dropout": 0.0,
}


def new_model(**keys):
    torch.manual_seed(0)
    return Seq2SeqTransformer(
        Seq2SeqTransformerConfig.for_tokenizer(tokenizer(), **TRANSFORMER | {"eos_token_id": 3} | keys)
    )


def examples(rows):
    return [
        {"input_ids": tokenizer()(row["source"]).input_ids, "labels": tokenizer()(row["target"]).input_ids[1:]}
        for row in rows
    ]


def collated(rows):
    return DataCollatorForSeq2Seq(tokenizer())(
        [one | {"attention_mask": [1] * len(one["input_ids"])} for one in examples(rows)]
    )


@pytest.mark.parametrize(
    "model",
    [{}, {"name": "transformer", "config": TRANSFORMER}, {"name": "bart", "config": BART}],
    ids=["t5", "own", "bart"],
)
def test_loss_and_beams_are_transformers_own(model, bases, tmp_path):
    model, data = model | {"tokenizer": str(bases / "t5")}, {"valid": ROWS[:9], "prefix": "fox ", "beams": 3}
    result = train(tmp_path, "seq2seq", bases, ROWS, data, model, max_steps=40, eval_every=40)
    theirs, own_tokenizer = (
        AutoModelForSeq2SeqLM.from_pretrained(result.model_dir),
        AutoTokenizer.from_pretrained(result.model_dir),
    )
    inputs = own_tokenizer(
        [f"fox {row['source']}" for row in ROWS[:9]], padding=True, return_tensors="pt", return_token_type_ids=False
    )
    labels = own_tokenizer([row["target"] for row in ROWS[:9]], padding=True, return_tensors="pt").input_ids
    assert result.metrics["valid"]["loss"] == pytest.approx(
        theirs(**inputs, labels=labels.masked_fill(labels == 0, -100)).loss.item(), rel=1e-4
    )
    texts = own_tokenizer.batch_decode(theirs.generate(**inputs), skip_special_tokens=True)
    assert [row["prediction"] for row in scarabs.load(result.model_dir).predict(ROWS[:9])] == texts
    assert result.metrics["valid"]["bleu"] == pytest.approx(
        sacrebleu.corpus_bleu(texts, [[row["target"] for row in ROWS[:9]]]).score
    )
    assert losses(tmp_path)[-1] < losses(tmp_path)[0] / 1.5
    assert (theirs.config.vocab_size, theirs.config.eos_token_id, theirs.config.pad_token_id) == (
        len(tokenizer()),
        3,
        0,
    )


@pytest.mark.parametrize("repeats", [1, 12], ids=["short", "long"])
def test_neither_padding_nor_later_tokens_are_seen(repeats):
    model, rows = (
        new_model().eval(),
        [{key: " ".join([row[key]] * repeats) for key in ("source", "target")} for row in ROWS[:4]],
    )
    together = model(**collated(rows)).logits
    for at, row in enumerate(rows):
        alone = collated([row])
        alone["labels"] = alone["labels"][:, :-2]
        alone["labels"][0, -1] = 9  # only the next position would see it
        logits = model(**alone).logits[0]
        torch.testing.assert_close(logits, together[at, : len(logits)], rtol=1e-4, atol=1e-5)
    flipped = collated(rows[:1])
    flipped["input_ids"] = flipped["input_ids"].flip(1)
    assert not torch.allclose(model(**flipped).logits[0, 0], together[0, 0], atol=1e-6)


@pytest.mark.parametrize("beams", [1, 3])
def test_it_trains_in_a_plain_loop_and_generates_alike_with_its_cache(beams, tmp_path):
    model, batch = new_model(), collated(ROWS[:6])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    for _ in range(80):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    loaded, widths = AutoModelForSeq2SeqLM.from_pretrained(tmp_path), set()
    assert loaded.lm_head.weight is loaded.get_input_embeddings().weight
    labels, keys = batch.pop("labels"), {"num_beams": beams, "max_new_tokens": 20}
    loaded.decoder.register_forward_hook(lambda _, inputs, __: widths.add(inputs[0].shape[1]))
    cached = loaded.generate(**batch, **keys)
    assert widths == {1}
    assert torch.equal(cached, model.eval().generate(**batch, **keys, use_cache=False))
    assert torch.equal(cached[:, 1:].masked_fill(labels < 0, -100), labels)


def test_it_trains_under_seq2seq_trainer(tmp_path):
    model, rows = new_model(), examples(ROWS[:8])
    keys = {"max_steps": 100, "learning_rate": 1e-2, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = Seq2SeqTrainingArguments(
        tmp_path, use_cpu=True, predict_with_generate=True, generation_max_length=20, **keys
    )
    trainer = Seq2SeqTrainer(model, arguments, DataCollatorForSeq2Seq(tokenizer(), model), train_dataset=rows)
    trainer.train()
    found = trainer.predict(rows)
    assert found.metrics["test_loss"] < 0.2
    assert [list(tokens[1:][: len(row["labels"])]) for tokens, row in zip(found.predictions, rows, strict=True)] == [
        row["labels"] for row in rows
    ]
