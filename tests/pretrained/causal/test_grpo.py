"""Sampling, rewards and the loss of `grpo`, and validation by generated answers."""

from fractions import Fraction

import datasets
import numpy as np
import pytest
import torch
import trl
from scipy.stats import chisquare
from transformers import AutoModelForSequenceClassification

import scarabs
from scarabs import InputError
from scarabs.pretrained import building
from scarabs.pretrained.causal import answerer, grpo, packing
from scarabs.pretrained.causal.decoding import Decoder, Group
from scarabs.pretrained.causal.matching import final_number, number_match
from scarabs.pretrained.causal.sampling import answer
from scarabs.pretrained.named import Named
from tests.helpers import log_lines, losses, weights
from tests.language import assistant, chats, marked, pairs, prepared, save_base, tokenizer, train, user, write_rows
from tests.pretrained.causal.test_language_loss import ONE_STEP, plain

pytestmark = pytest.mark.usefixtures("registry")
PROMPTS = [{"prompt": f"Say {word}", "letter": word[1]} for word in ("cat", "the owl and the hen", "fox")]
OWN = {"rewards": ["letters"], "pattern": None}


@pytest.fixture
def rewarded():
    """Each call of the reward `letters`, which gives no signal on the last prompt."""
    calls = []

    @scarabs.register_reward("letters")
    def letters(completion, prompt, letter):
        calls.append((prompt, completion))
        return 1.0 if "fox" in prompt else sum(map(ord, completion + letter)) % 5

    return calls


@pytest.fixture
def sampled(monkeypatch):
    """The groups of each call that samples."""
    steps, answers = [], answerer.Answerer.answers

    def noting(self, questions, size=1, *more):
        groups, texts = answers(self, questions, size, *more)
        if size > 1:
            steps.append(groups)
        return groups, texts

    monkeypatch.setattr(answerer.Answerer, "answers", noting)
    return steps


def trl_trainer(model, groups, folder, **keys):
    """With our samples in place of its own."""

    def letters(completions, prompts, **_):
        rows = [next(row for row in PROMPTS if row["prompt"] == prompt[0]["content"]) for prompt in prompts]
        texts = [tokenizer().decode([token for token in own if token not in (0, 2)]) for own in answers]
        return [scarabs.core.plugins.REWARDS["letters"](text, **row) for text, row in zip(texts, rows, strict=True)]

    answers = [own for group in groups for own in group.answers]
    asked = [
        tokenizer().decode(group.prompt).split("\n")[1].removesuffix("<|im_end|>")
        for group in groups
        for _ in group.answers
    ]
    keys |= {"use_cpu": True, "bf16": False, "report_to": [], "activation_checkpointing": False, "num_generations": 4}
    arguments = trl.GRPOConfig(folder, per_device_train_batch_size=len(answers), **keys)
    rows = [{"prompt": [user(text)]} for text in asked]
    trainer = trl.GRPOTrainer(model, letters, arguments, datasets.Dataset.from_list(rows), processing_class=tokenizer())
    trainer.current_gradient_accumulation_steps = 1
    generate = trainer._generate_single_turn
    trainer._generate_single_turn = lambda *inputs, **more: (answers, *generate(*inputs, **more)[1:])
    trainer.model.train()
    return trainer, trainer._generate_and_score_completions(rows)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [("llama", {}), ("llama", {"beta": 0.3, "temperature": 0.7, "iterations": 2}), ("gemma2", {"temperature": 1.5})],
    ids=["plain", "clipped", "padded"],
)
def test_the_loss_and_its_gradient_are_trls(kind, keys, rewarded, sampled, tmp_path, monkeypatch):
    monkeypatch.setattr(packing, "_SHARING_TOKENS", 30)  # so that a group needs several copies of its prompt
    monkeypatch.setattr(grpo, "TOKENS_IN_A_PASS", 120)
    base, rate = save_base(tmp_path / "base", kind, eos_token_id=[0, 2]), 0.1
    ours = ONE_STEP | OWN | keys | {"learning_rate": rate, "generations": 4, "max_new_tokens": 20}
    train(tmp_path / "run", "grpo", base, PROMPTS, **ours)
    model = plain(tmp_path / "run/model")
    train(tmp_path / "run", "grpo", base, PROMPTS, **ours | {"max_steps": 2})
    theirs = {"num_iterations" if key == "iterations" else key: value for key, value in keys.items()}
    model.config._name_or_path = base  # from which TRL loads its reference
    trainer, batch = trl_trainer(model, sampled[-1], tmp_path / "trl", max_completion_length=1, **theirs)
    optimizer, expected = torch.optim.SGD(model.parameters(), rate), []
    for _ in range(keys.get("iterations", 1)):
        expected.append(trainer.compute_loss(model, batch))
        expected[-1].backward()
        optimizer.step(), optimizer.zero_grad()
    assert losses(tmp_path / "run")[1] == pytest.approx(torch.stack(expected).mean().item(), rel=1e-3, abs=1e-6)
    after = weights(tmp_path / "run")
    torch.testing.assert_close(after, {name: model.get_parameter(name).data for name in after}, rtol=0, atol=2e-6)
    line = log_lines(tmp_path / "run")[-1]
    assert line["no_signal"] == pytest.approx(1 / 3)
    assert line["reward"] == pytest.approx(trainer._metrics["train"]["reward"][-1])
    assert line["answer_length"] == pytest.approx(trainer._metrics["train"]["completions/mean_length"][-1])
    if "iterations" in keys:
        assert trainer._metrics["train"]["clip_ratio/region_mean"][-1] > 0
        assert line["kl"] == pytest.approx(np.mean(trainer._metrics["train"]["kl"][-2:]), rel=1e-3)


def test_samples_follow_the_models_probabilities_and_end_at_a_stop(llama):
    model, prompt = building.loaded(Named(llama), {}).eval(), [5, 6, 7]
    with torch.no_grad():
        expected = (model(torch.tensor([prompt])).logits[0, -1].double() / 1.5).softmax(0).numpy()
    group, stops = Group(prompt, 20_000), set(range(2, 330))
    answer(Decoder(model), [group], stops, 2, 1.5, [(1, 2, 3)])
    counts = np.bincount([own[0] for own in group.answers], minlength=len(expected))
    assert chisquare(counts, expected * counts.sum()).pvalue > 0.01
    assert all(len(own) == 1 + (own[0] not in stops) for own in group.answers)


def test_a_groups_answers_do_not_depend_on_its_company_even_in_bf16(llama):
    def answers(numbers):
        groups = [Group(range(5, 8 + 9 * number), 4) for number in numbers]
        with torch.autocast("cpu", torch.bfloat16):
            answer(Decoder(model), groups, range(20), 30, 1.0, [(7, number) for number in numbers])
        return [group.answers for group in groups]

    model = building.loaded(Named(llama), {}).eval()
    assert answers([0, 1, 2]) == answers([0]) + answers([1, 2])


def test_it_learns_what_is_rewarded_and_the_report_shows_it(llama, tmp_path):
    keys = {"pattern": "^(cat|dog|owl|fox|hen|the|saw)", "generations": 32, "max_new_tokens": 2, "learning_rate": 0.01}
    result = train(tmp_path, "grpo", llama, chats(6), {"valid": chats(9)[6:]}, max_steps=12, report=True, **keys)
    assert (result.start["reward"], result.metrics["valid"]["reward"]) == (0, 1)
    page = (tmp_path / "report.html").read_text()
    assert "Say 猫 1" in page and "pattern_match" in page and "Groups with no signal" in page


@pytest.mark.parametrize(
    ("returned", "said"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError: .*line \d+\)"),
        (lambda: float("nan"), "gave nan"),
        (lambda: None, "gave None"),
    ],
)
def test_a_reward_that_fails_names_its_row(returned, said, llama, tmp_path):
    scarabs.register_reward("letters")(lambda completion, letter: returned() if letter == "h" else 1)
    with pytest.raises(InputError, match=rf"rows\.jsonl, row 2: the reward letters {said} for the answer"):
        train(tmp_path / "run", "grpo", llama, write_rows(tmp_path / "rows.jsonl", PROMPTS), max_steps=1, **OWN)


@pytest.mark.parametrize(
    ("keys", "rows", "said"),
    [
        ({"rewards": [], "pattern": None}, PROMPTS, r"grpo learns from train\.rewards"),
        ({"rewards": ["leters"], "pattern": None}, PROMPTS, "Did you mean 'letters'"),
        ({"pattern": "("}, PROMPTS, "is no regular expression"),
        ({"pattern": None}, PROMPTS, "go together"),
        ({"reward_weights": [1, 2]}, PROMPTS, "one number for each"),
        ({"metrics": ["letters"]}, PROMPTS, r"Put it in train\.rewards"),
        (OWN, chats(2), "takes the argument letter, and .* has no such column"),
        ({"rewards": ["exact_match"], "pattern": None}, PROMPTS, "row 1: exact_match needs the right answer"),
        (
            {"rewards": ["number_match"], "pattern": None},
            chats(2),
            "row 1: number_match finds no number in the answer 'cat'",
        ),
    ],
)
def test_rewards_that_cannot_work_are_refused(keys, rows, said, rewarded, llama, tmp_path):
    with pytest.raises(InputError, match=said):
        train(tmp_path, "grpo", llama, rows, {"valid": rows}, **keys)


def test_prompts_and_their_answers_are_found_in_any_format(llama, tmp_path):
    def read(rows, **data):
        found = prepared(tmp_path, "grpo", llama, rows, data, rewards=["number_match"], pattern=None)
        split = found.splits["train"]
        return marked(found), split.take(np.arange(len(split)))["answer"].to_pylist()

    expected = ["<|im_start|>user\n6 * 7?<|im_end|>\n<|im_start|>assistant\n"], ["42"]
    (tmp_path / "sums.csv").write_text("Question,Answer\n6 * 7?,42\n,\n")
    assert read(str(tmp_path / "sums.csv")) == expected
    assert read([{"problem": "6 * 7?", "answer": 42.0, "solution": "Six sevens."}]) == expected
    assert read([{"messages": [user("6 * 7?"), assistant("42")]}]) == expected
    assert read([{"prompt": [user("6 * 7?")], "completion": [assistant("42")]}]) == expected
    assert read([{"q": "6 * 7?", "a": 42}], columns={"prompt": "q", "answer": "a"}) == expected
    assert read([{"prompt": "6 * 7?", "answer": "42"}], chat=False) == (["6 * 7?"], ["42"])


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("It costs $1,234.50.", "1234.5"),
        ("3 and 4, so 12-5", 5),
        ("From 2 down to -$3", -3),
        ("1,2,3", 3),
        ("about .5", "1/2"),
        (r"\boxed{\frac{1}{4}} in 2 steps", "1/4"),
        ("#### 72\nThat took 3 steps", 72),
        ("<think>7</think> none", None),
        ("1.5e3 grams", 1500),
        ("1/0", None),
        ("9" * 5000, None),
        ("#### Step 1: add them\nThat makes 7.", 7),
        ("#### 2. Sum\nThat makes 7.", 7),
        ("<answer>\n42\n</answer> in 3 steps", 42),
        (r"\boxed{\text{42}} in 3 steps", 42),
        (r"\boxed{\frac{-1}{2}}", "-1/2"),
        (r"\dfrac12", "1/2"),
        (r"\boxed{90^{\circ}}", 90),
        (r"\boxed{\sqrt{2}}", None),
        (r"2\pi", None),
        (r"\frac{\pi}{2}", None),
        ("x^2", None),
        ("<think>It may be 7", None),
        ("<|channel|>analysis<|message|>7<|end|><|start|>assistant<|channel|>final<|message|>8", 8),
    ],
    ids=range(24),
)
def test_the_number_of_an_answer(text, number):
    assert final_number(text) == (number and Fraction(number))


def test_only_a_number_without_end_may_be_rounded():
    assert [number_match(*both) for both in [("0.333333", "1/3"), ("0.3", "1/3"), ("1000001", "1000000")]] == [1, 0, 0]


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_reward_model_rewards_as_transformers_scores(is_ours, rewarded, llama, tmp_path):
    folder = train(
        tmp_path / "judge", "reward", llama, pairs(6), None, {"lora": {}} if is_ours else {}, max_steps=2
    ).model_dir
    if is_ours:
        judge = scarabs.load(folder).model
    else:
        (judge := AutoModelForSequenceClassification.from_pretrained(folder)).save_pretrained(
            folder := tmp_path / "hub"
        )
        tokenizer().save_pretrained(folder)
    keys = {"rewards": [folder, "letters"], "reward_weights": [2, 0], "pattern": None}
    train(tmp_path / "run", "grpo", llama, PROMPTS, max_steps=1, **keys)
    conversations = [[user(prompt), assistant(text)] for prompt, text in rewarded]
    scores = [
        judge(**tokenizer().apply_chat_template([one], return_tensors="pt")).logits.item() for one in conversations
    ]
    (line,) = log_lines(tmp_path / "run")
    assert [line["reward_model"], line["reward"]] == pytest.approx([np.mean(scores), 2 * np.mean(scores)], abs=1e-5)
    card = (tmp_path / "run/model/README.md").read_text()
    assert "| beta | 0.0 |\n| rewards | a reward model, letters |\n| reward\\_weights | 2, 0 |" in card
    with pytest.raises(InputError, match="is no reward model"):
        train(tmp_path / "other", "grpo", llama, PROMPTS, rewards=[llama], pattern=None)


def test_generated_answers_choose_the_best_model_and_are_those_of_predict(llama, tmp_path):
    scarabs.register_metric("longer", "min")(
        lambda label, prediction: np.mean([len(a) - len(b) for a, b in zip(prediction, label, strict=True)])
    )
    scarabs.register_reward("names")(lambda completion, **row: row["word"] in completion)
    rows = [
        {"messages": [user("Hi"), assistant("Hi"), user(word), assistant(word)], "word": word}
        for word in ("cat", "dog", "owl")
    ]
    keys = {"max_steps": 21, "eval_every": 7, "learning_rate": 0.01, "max_new_tokens": 6, "rewards": ["names"]}
    train(tmp_path, "sft", llama, rows, {"valid": rows}, metric="reward", **keys | {"max_steps": 7})
    result = train(
        tmp_path, "sft", llama, rows, {"valid": rows}, metric="reward", metrics=["exact_match", "longer"], **keys
    )
    model, valid = scarabs.load(result.model_dir), result.metrics["valid"]
    assert result.resumed_from_step == 7
    assert valid["reward"] == max(line.get("valid_reward", 0) for line in log_lines(tmp_path)) > result.start["reward"]
    found = model.predict(rows, max_new_tokens=6)
    assert valid["exact_match"] == pytest.approx(np.mean([row["prediction"] == row["word"] for row in found]))
    assert valid["names"] == pytest.approx(np.mean([row["word"] in row["prediction"] for row in found]))
    assert valid["longer"] == pytest.approx(np.mean([len(row["prediction"]) - 3 for row in found]))
    assert model.evaluate(rows, metrics=["exact_match", "longer"]) == pytest.approx(valid, rel=1e-4)
    of_the_base = scarabs.load(llama).evaluate(rows, rewards=["names"], max_new_tokens=6)
    assert of_the_base == pytest.approx(result.start, rel=1e-4)
    with pytest.raises(InputError, match="greedy search gives them, so top_p has no effect"):
        model.evaluate(rows, top_p=0.5)


@pytest.mark.parametrize("is_ours", [False, True])
def test_the_model_that_a_run_started_from_is_evaluated_and_compared_on_its_rows(is_ours, rewarded, llama, tmp_path):
    start = train(tmp_path / "dpo", "dpo", llama, pairs(6), max_steps=1).model_dir if is_ours else llama
    result = train(tmp_path / "run", "grpo", start, PROMPTS, {"valid": PROMPTS}, max_steps=1, **OWN)
    before, options = rewarded[: len(PROMPTS)], {"rewards": ["letters"], "max_new_tokens": 5}
    assert scarabs.load(start).evaluate(PROMPTS, **options) == result.start
    assert rewarded[-len(PROMPTS) :] == before
    scarabs.compare([start, result.model_dir], PROMPTS, resamples=100, **options)
    assert rewarded[-2 * len(PROMPTS) : -len(PROMPTS)] == before


def test_a_run_in_which_no_group_has_a_signal_says_so(llama, tmp_path, capsys):
    train(tmp_path, "grpo", llama, PROMPTS, max_steps=2, pattern="no such answer")
    assert "all got the same reward, so nothing was learnt" in " ".join(capsys.readouterr().err.split())
