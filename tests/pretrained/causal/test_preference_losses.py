"""The losses of `dpo`, `kto`, `reward` and distillation against TRL's."""

import datasets
import pytest
import torch
import trl
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForSequenceClassification
from trl.experimental import cpo, gkd, orpo

import scarabs
from scarabs import InputError
from scarabs.pretrained.causal import loss
from tests.helpers import ROOT, log_lines, losses, weights
from tests.language import (
    assistant,
    chats,
    examples,
    marked,
    pairs,
    prepared,
    save_base,
    story,
    tokenizer,
    train,
    user,
    verdicts,
    write_rows,
)
from tests.pretrained.causal.test_language_loss import ONE_STEP, assert_took_the_step, labelled_alone, plain

pytestmark = pytest.mark.filterwarnings("ignore:.*trl.experimental")
WORDS = ("cat", "élan", "owl", "fox")
PAIRS = [
    {"prompt": f"Say {word}:", "chosen": f" the {word}", "rejected": " hen" * n} for n, word in enumerate(WORDS, 1)
]
JUDGED = [
    {"prompt": f"Say {word}:", "completion": f" the {word}" * n, "label": n % 2 == 0} for n, word in enumerate(WORDS, 1)
]
RATE = 0.01


def loss_in(trainer_class, config_class, model, rows, folder, reference=None, **keys):
    keys |= {"output_dir": folder / "trl", "use_cpu": True, "bf16": False, "report_to": []}
    arguments = config_class(**keys, activation_checkpointing=False, per_device_train_batch_size=len(rows))
    extra = {"ref_model": reference} if reference else {}
    data = datasets.Dataset.from_list(rows)
    trainer = trainer_class(model, args=arguments, train_dataset=data, processing_class=tokenizer(), **extra)
    return trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))


def assert_second_step_is(expected_of, task, rows, llama, folder, load=plain, **keys):
    """After one step the model has left its reference."""
    keys = ONE_STEP | {"learning_rate": RATE} | keys
    train(folder / "run", task, llama, rows, **keys)
    model = load(folder / "run/model")
    expected = expected_of(model)
    expected.backward()
    train(folder / "run", task, llama, rows, **keys | {"max_steps": 2})
    assert losses(folder / "run")[1] == pytest.approx(expected.item(), rel=1e-4)
    for name, after in weights(folder / "run").items():
        parameter = model.get_parameter(name)
        torch.testing.assert_close(parameter - after, RATE * parameter.grad, rtol=1e-2, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "classes", "theirs"),
    [
        ("ipo", (trl.DPOTrainer, trl.DPOConfig), {"loss_type": "ipo"}),
        ("simpo", (cpo.CPOTrainer, cpo.CPOConfig), {"loss_type": "simpo", "cpo_alpha": 0, "beta": 2.0}),
        ("orpo", (orpo.ORPOTrainer, orpo.ORPOConfig), {}),
    ],
)
def test_each_loss_for_pairs_is_trls(name, classes, theirs, llama, tmp_path):
    def expected(model):
        return loss_in(*classes, model, PAIRS, tmp_path, plain(llama) if name == "ipo" else None, **theirs)

    assert_second_step_is(expected, "dpo", PAIRS, llama, tmp_path, loss=name, micro_batch_size=3)
    assert (tmp_path / "run/base").exists() == (name == "ipo")  # the others need no reference


def test_kto_is_trls(llama, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.Dataset, "shuffle", lambda rows, **_: rows)  # so that it mismatches the same rows

    def expected(model):
        keys = {"desirable_weight": 3.0}
        return loss_in(trl.KTOTrainer, trl.KTOConfig, model, JUDGED, tmp_path, plain(llama), **keys)

    keys = {"class_weights": {True: 3}, "micro_batch_size": 3}
    assert_second_step_is(expected, "kto", JUDGED, llama, tmp_path, **keys)
    assert [line["kl"] > 0 for line in log_lines(tmp_path / "run")] == [False, True]


def test_kto_takes_pairs_and_words_for_its_labels_and_never_mismatches_a_prompt_with_its_own_answer(llama, tmp_path):
    unpaired = [
        {"messages": row["prompt"] + row[side], "label": label}
        for row in pairs(3)
        for side, label in (("chosen", "Yes"), ("rejected", " no"))
    ]
    found = prepared(tmp_path, "kto", llama, pairs(3))
    assert examples(found) == examples(prepared(tmp_path, "kto", llama, unpaired))
    assert [text.partition("«")[2] for text in marked(found, "mismatched")] == [
        f"{answer}<|im_end|>»" for answer in ("owl owl owl", "cat", "dog dog") for _ in range(2)
    ]
    with pytest.raises(InputError, match=r"row 2, column 'label': None does not say whether"):
        prepared(tmp_path, "kto", llama, [JUDGED[0], JUDGED[1] | {"label": None}])
    with pytest.raises(InputError, match="All training answers are marked as good"):
        prepared(tmp_path, "kto", llama, JUDGED[1::2])


def test_kto_balances_a_rare_kind_and_ranks_by_the_gain_on_its_reference(llama, tmp_path):
    rows = [row for number, row in enumerate(verdicts(14)) if row["label"] or number < 4]
    result = train(tmp_path, "kto", llama, rows, {"valid": rows}, max_steps=2)
    assert scarabs.load(result.model_dir).task.objective.weights == pytest.approx([4.5 / 2, 4.5 / 7])
    before, after = plain(llama), plain(result.model_dir)
    batches = [labelled_alone(row["prompt"], row["completion"]) | {"num_items_in_batch": 1} for row in rows]
    gains = [(before(**batch).loss - after(**batch).loss).item() for batch in batches]
    assert result.metrics["valid"]["reward_auc"] == pytest.approx(roc_auc_score([row["label"] for row in rows], gains))
    assert result.metrics["valid"]["reward_margin"] > 0


@pytest.mark.parametrize("rows", [PAIRS, pairs(4)], ids=["plain", "chats"])
def test_a_reward_model_learns_as_trls(rows, llama, tmp_path):
    def expected(model):
        return loss_in(trl.RewardTrainer, trl.RewardConfig, model, rows, tmp_path)

    load = AutoModelForSequenceClassification.from_pretrained
    assert_second_step_is(expected, "reward", rows, llama, tmp_path, load, micro_batch_size=3)


@pytest.mark.parametrize("model", [{}, {"lora": {}, "quantize": "nf4"}], ids=["whole", "qlora"])
def test_a_reward_model_starts_from_the_adapter_of_an_sft_run(model, llama, tmp_path):
    start = train(tmp_path / "sft", "sft", llama, chats(6), None, {"lora": {}}, max_steps=1, learning_rate=0.1)
    judge = train(tmp_path / "run", "reward", start.model_dir, pairs(6), None, model, max_steps=1, learning_rate=1e-9)
    tokens = torch.arange(1, 9)[None]
    found, tuned, base = (
        scarabs.load(folder).model.base_model(tokens)[0] for folder in (judge.model_dir, start.model_dir, llama)
    )
    assert (found - tuned).norm() <= (0.5 if model else 1e-5) * (base - tuned).norm()


def test_a_reward_model_scores_any_answer_as_transformers_does(llama, tmp_path):
    folder = train(tmp_path, "reward", llama, pairs(6), max_steps=1).model_dir
    theirs, ours = AutoModelForSequenceClassification.from_pretrained(folder), scarabs.load(folder)
    answers = ["Please: owl", "", "cat " * 9]
    conversations = [[user("Say owl"), assistant(text)] for text in answers]
    expected = [
        theirs(**tokenizer().apply_chat_template([one], return_tensors="pt")).logits.item() for one in conversations
    ]
    for rows in (
        [{"prompt": "Say owl", "completion": text} for text in answers],
        [{"messages": one} for one in conversations],
    ):
        assert [row["prediction"] for row in ours.predict(rows)] == pytest.approx(expected, abs=1e-5)
    (pair,) = ours.predict([{"prompt": "Say owl", "chosen": answers[0], "rejected": answers[2]}])
    assert [pair["prediction"], pair["rejected_prediction"]] == pytest.approx(expected[::2], abs=1e-5)
    with pytest.raises(InputError, match="has no answers to score"):
        ours.predict([{"prompt": "Say owl"}])


def test_a_reward_model_refuses_pairs_among_single_answers(tmp_path):
    model = scarabs.load(ROOT / "tests/fixtures/tasks-post-training-1/reward")
    rows = [{"prompt": "Say owl", "chosen": "owl", "rejected": "cat"}, {"prompt": "Say owl", "completion": "owl"}]
    with pytest.raises(InputError, match=r"row 2, column 'chosen'.* in separate calls"):
        model.predict(rows)
    files = [write_rows(tmp_path / f"{at}.jsonl", [row]) for at, row in enumerate(rows)]
    with pytest.raises(InputError, match=r"0.jsonl has pairs, and .*1.jsonl has not"):
        model.predict(files)


@pytest.mark.parametrize(("kind", "temperature", "weight"), [("gemma2", 1.0, 1.0), ("lfm2", 2.0, 0.7)])
def test_distillation_is_trls_and_holds_few_logits_at_once(kind, temperature, weight, llama, tmp_path, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)
    folder, rows, held = save_base(tmp_path / "teacher", kind), chats(12), []
    kl_div = torch.nn.functional.kl_div
    monkeypatch.setattr(
        torch.nn.functional, "kl_div", lambda own, *more, **keys: held.append(len(own)) or kl_div(own, *more, **keys)
    )
    keys = ONE_STEP | {"temperature": temperature, "teacher_weight": weight, "batch_size": 12}
    train(tmp_path / "run", "sft", llama, rows, None, {"teacher": folder}, **keys)
    student, teacher, most_held = plain(llama), plain(folder), max(held)
    batches = [labelled_alone(row["prompt"], row["completion"]) for row in rows]
    count, expected = sum(int((batch["labels"] >= 0).sum()) for batch in batches), 0
    for batch in batches:
        output, taught = student(**batch, num_items_in_batch=1), teacher(batch["input_ids"]).logits.detach()
        divergence = gkd.GKDTrainer.generalized_jsd_loss(
            output.logits[:, :-1], taught[:, :-1], batch["labels"][:, 1:], 0, temperature, reduction="sum"
        )
        expected += (weight * temperature**2 * divergence + (1 - weight) * output.loss) / count
    expected.backward()
    assert losses(tmp_path / "run") == pytest.approx([expected.item()], rel=1e-4)
    assert_took_the_step(student, tmp_path / "run")
    assert most_held == 16 < count


def test_a_new_model_takes_its_teachers_tokenizer_and_the_closest_to_the_teacher_is_kept(llama, tmp_path):
    rows, model = (
        [{"text": story(seed)} for seed in range(6)],
        {"teacher": llama, "config": {"hidden_size": 24, "num_hidden_layers": 1}},
    )
    result = train(
        tmp_path / "run", "pretrain", None, rows, {"valid": rows, "max_length": 32}, model, max_steps=4, eval_every=2
    )
    found = [line["valid_distillation_loss"] for line in log_lines(tmp_path / "run") if "valid_loss" in line]
    assert found[1] < found[0] and result.metrics["valid"]["distillation_loss"] == found[1]
    assert scarabs.load(result.model_dir).task.encoder.tokens.tokenizer.get_vocab() == tokenizer().get_vocab()
    with pytest.raises(InputError, match="does not have '<new>' as token"):
        train(tmp_path / "other", "sft", llama, chats(3), None, {"teacher": llama, "add_tokens": ["<new>"]})


def test_a_run_does_not_continue_with_another_teacher(llama, tmp_path):
    teacher = save_base(tmp_path / "teacher", "phi")
    train(tmp_path / "run", "sft", llama, chats(3), None, {"teacher": teacher}, max_steps=1)
    save_base(tmp_path / "teacher", "qwen3")
    with pytest.raises(InputError, match=r"the model that model\.teacher names has changed"):
        train(tmp_path / "run", "sft", llama, chats(3), None, {"teacher": teacher}, max_steps=2)
