"""What rewards are given of a row, and which answer counts as the right one."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

import scarabs
from scarabs import InputError
from scarabs.pretrained.causal.grader import Grader
from scarabs.pretrained.causal.questions import questions_in
from tests.language import CHATML, assistant, prepared, train, user, write_rows

pytestmark = pytest.mark.usefixtures("registry")
ROWS = [
    {"prompt": "a", "answer": 4, "facts": {"x": 1}, "numbers": [1, 2], "cases": [{"in": {"n": 1}, "out": True}]},
    {"prompt": "b", "answer": "4", "facts": {"y": 2.5, "z": None}, "numbers": [1.5], "cases": [{"in": [], "out": 0}]},
    {"prompt": "c", "answer": [1, "x"], "facts": {}, "numbers": [2**70], "cases": []},
]


def asked(folder, task, base, rows, data=None, model=None, **keys):
    """The validation's questions, and their grader."""
    found = prepared(folder, task, base, rows, {"valid": rows, **(data or {})}, model, pattern=None, **keys)
    split = found.splits["valid"]
    questions = list(filter(None, questions_in(split.take(np.arange(len(split))))))
    return questions, Grader(found.task().encoder.grading, None, "fp32", False)


@pytest.mark.parametrize("form", ["file", "list", "frame"])
def test_a_reward_gets_each_cell_as_it_was_written_and_a_copy_for_each_answer(form, llama, tmp_path):
    seen = set()

    @scarabs.register_reward("noting")
    def noting(completion, **row):
        seen.add(repr(sorted(row.items())))
        return row["numbers"].pop() > 0

    rows = {"file": write_rows(tmp_path / "rows.jsonl", ROWS), "list": ROWS, "frame": pd.DataFrame(ROWS)}[form]
    keys = {"rewards": ["noting"], "pattern": None, "max_steps": 1, "report": form == "file"}
    result = train(tmp_path / "run", "grpo", llama, rows, {"valid": rows}, **keys)
    (model := scarabs.load(result.model_dir)).evaluate(rows)
    assert seen == {repr(sorted(row.items())) for row in ROWS}
    with pytest.raises(InputError, match="scored by its rewards alone"):
        model.evaluate(rows, rewards=[])


def test_prompt_and_answer_are_the_cells_of_their_columns_and_a_gap_leaves_a_default(llama, tmp_path):
    def given(rows, **data):
        seen.clear()
        questions, grader = asked(tmp_path / str(len(str(rows))), "grpo", llama, rows, data, rewards=["noting"])
        for question in questions:
            grader.scores(question, [""])
        return seen

    seen = []
    scarabs.register_reward("noting")(
        lambda completion, prompt, answer, most=5: seen.append((prompt, answer, most)) or 0
    )
    rows = [{"question": "a", "system": "Be brief", "ground_truth": ["x", "y"], "most": 2}, {"question": "b"}]
    assert given(rows) == [("a", ["x", "y"], 2), ("b", None, 5)]
    assert given([{"question": "a", "answer": "B", "gold": 7}], columns={"answer": "gold"}) == [("a", 7, 5)]
    rows = [{"messages": [user("a")], "answer": 1}, {"messages": [user("b"), assistant("2")]}]
    assert given(rows) == [([user("a")], 1, 5), ([user("b")], "2", 5)]


def test_a_decimal_is_a_right_answer(llama, tmp_path):
    rows = pd.DataFrame({"prompt": ["a"], "answer": [Decimal("1.50")]})
    (question,), grader = asked(tmp_path, "grpo", llama, rows, rewards=["number_match"])
    assert grader.scores(question, ["1.5", "15"]).tolist() == [[1], [0]]


@pytest.mark.parametrize("answer", ["12,5", "1 200", "(2, 3)", r"\sqrt{2}", "(3)", "$(1,200.50)", "3-"])
def test_a_right_answer_that_is_not_one_number_is_refused(answer, llama, tmp_path):
    rows = [{"prompt": "a", "answer": own} for own in ("1,200.5", "2 + 3 = 5", "1/2", "(-3)", answer)]
    with pytest.raises(InputError, match="row 5: number_match"):
        asked(tmp_path, "grpo", llama, rows, rewards=["number_match"])


def test_the_right_answer_is_whole_though_its_example_is_truncated(llama, tmp_path):
    long = "1 2 3 " * 10 + "so 99"
    rows = [
        {"messages": [user("Hi"), assistant("first"), user("x" * 200), assistant("second")]},
        {"messages": [user("Hi"), assistant(long)]},
    ]
    questions, _ = asked(tmp_path, "sft", llama, rows, {"max_length": 32}, metrics=["exact_match"])
    assert [question.answer for question in questions] == [long]


def test_the_right_answer_in_plain_text_has_no_part_of_its_prompt(llama, tmp_path):
    (question,), _ = asked(tmp_path, "sft", llama, [{"prompt": "The c", "completion": "at"}], metrics=["exact_match"])
    assert question.answer == "at"


def test_a_bad_answer_is_never_the_right_one(llama, tmp_path):
    rows = [{"prompt": "a", "chosen": "", "rejected": "bad"}, {"prompt": "b", "chosen": "good", "rejected": "bad"}]
    questions, _ = asked(tmp_path, "kto", llama, rows, metrics=["exact_match"])
    assert [question.answer for question in questions] == ["good"]


def test_reasoning_that_the_prompt_opened_is_no_answer_until_it_ends(llama, tmp_path):
    model = {"chat_template": CHATML.replace("assistant\n{% endif %}", "assistant\n<think>\n{% endif %}")}
    rows, keys = [{"prompt": "6 * 7?", "answer": 42}], {"rewards": ["number_match", "exact_match"]}
    (question,), grader = asked(tmp_path, "grpo", llama, rows, None, model, **keys)
    assert grader.scores(question, ["42", "41\n</think>\n\n42"]).tolist() == [[0, 0], [1, 1]]


def test_a_reward_that_cannot_work_is_not_registered():
    async def judge(completion): ...

    for name, function, said in [("judge", judge, "is async"), ("step", lambda completion: 0, "Choose another name")]:
        with pytest.raises(InputError, match=said):
            scarabs.register_reward(name)(function)
