"""Every format of chats gives the tokens that the same conversation gives as OpenAI's messages."""

import json
import re

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from safetensors.torch import load_file

import scarabs
from scarabs import InputError
from tests.language import CHATML, assistant, chats, marked, prepared, save_base, tokenizer, train, user, write_rows

SYSTEM = {"role": "system", "content": "Be brief"}
CALL = {"name": "f", "arguments": {"a": 1}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


def expected(*messages, tools=None):
    """As transformers writes it, with the last turn learnt."""
    prompt = tokenizer().apply_chat_template(messages[:-1], tools, tokenize=False, add_generation_prompt=True)
    return f"{prompt}«{tokenizer().apply_chat_template(messages, tools, tokenize=False)[len(prompt) : -1]}»"


def said(who, text, **keys):
    return {"from": who, "value": text, **keys}


def parts(*texts, key="text"):
    return [{"type": "text", key: text} for text in texts]


PLAIN, ASKED = expected(user("A"), assistant("cat")), expected(user("A\n\nB"), assistant("cat"))
INSTRUCTED = expected(SYSTEM, user("A"), assistant("cat"))
CONTINUED = expected(user("B"), assistant("dog"), user("A"), assistant("cat"))
FORMATS = {
    "alpaca": ({"instruction": "A", "input": "B", "output": "cat", "text": "### Instruction: A"}, ASKED),
    "alpaca without input": ({"instruction": "A", "input": "", "output": "cat"}, PLAIN),
    "alpaca in capitals": ({"Instruction": "A", "Input": "B", "Output": "cat"}, ASKED),
    "alpaca with history": ({"instruction": "A", "output": "cat", "history": [["B", "dog"]]}, CONTINUED),
    "a prompt with an input": ({"prompt": "A", "input": "B", "output": "cat"}, ASKED),
    "alpaca with its rendering": (
        {"instruction": "A", "input": "B", "output": "cat", "prompt": "# A # B # cat"},
        ASKED,
    ),
    "a flag for reasoning": ({"input": [user("A")], "output": "cat", "reasoning": "off"}, PLAIN),
    "a list for each key": ({"conversations": {"from": ["human", "gpt"], "value": ["A", "cat"]}}, PLAIN),
    "messages beside their parts": (
        {"prompt": "A", "response": "cat", "messages": [user("A"), assistant("cat")]},
        PLAIN,
    ),
    "an answer in JSON": (
        {"question": "A", "response": '{"from": "Bob", "value": 5}'},
        expected(user("A"), assistant('{"from": "Bob", "value": 5}')),
    ),
    "an answer that shows a chat": (
        {"instruction": "A", "output": json.dumps([user("B"), assistant("cat")])},
        expected(user("A"), assistant(json.dumps([user("B"), assistant("cat")]))),
    ),
    "a greeting first": (
        {"messages": [assistant("dog"), user("A"), assistant("cat")]},
        expected(assistant("dog"), user("A"), assistant("cat")),
    ),
    "dolly": ({"instruction": "A", "context": "B", "response": "cat", "category": "qa"}, ASKED),
    "orca": ({"id": "1", "system_prompt": "Be brief", "question": "A", "response": "cat"}, INSTRUCTED),
    "input and output": ({"input": "A", "output": "cat"}, PLAIN),
    "an empty system": ({"system": "", "prompt": "A", "completion": "cat"}, PLAIN),
    "an empty system message": ({"messages": [SYSTEM | {"content": ""}, user("A"), assistant("cat")]}, PLAIN),
    "sharegpt": ({"conversations": [said("system", "Be brief"), said("human", "A"), said("gpt", "cat")]}, INSTRUCTED),
    "slim orca": ({"conversations": [said("human", "A", weight=0.0), said("gpt", "cat", weight=1.0)]}, PLAIN),
    "sharegpt with a call": (
        {"conversations": [said("human", "A"), said("function_call", json.dumps(CALL))], "tools": '[{"name": "f"}]'},
        expected(user("A"), CALLING, tools=TOOLS),
    ),
    "openai's functions": (
        {"messages": [user("A"), {"role": "assistant", "function_call": CALL}], "functions": [{"name": "f"}]},
        expected(user("A"), CALLING, tools=TOOLS),
    ),
    "parts": ({"messages": [user(parts("A", "B")), assistant("cat")]}, expected(user("A\nB"), assistant("cat"))),
    "parts with values": ({"messages": [user(parts("A", key="value")), assistant(parts("cat"))]}, PLAIN),
    "a refusal": ({"messages": [user("A"), assistant(None) | {"refusal": "cat"}]}, PLAIN),
    "ids and times": ({"messages": [user("A") | {"id": 4, "timestamp": "now"}, assistant("cat")]}, PLAIN),
    "a turn to pass over": (
        {"messages": [user("B"), assistant("dog") | {"train": False}, user("A"), assistant("cat")]},
        CONTINUED,
    ),
    "CRLF": ({"instruction": "A\r\n\r\nB", "output": "cat"}, ASKED),
    "a good answer for KTO": ({"prompt": [user("A")], "completion": [assistant("cat")], "label": True}, PLAIN),
    "text": ({"text": "The cat"}, "«The cat<|end|>»"),
    "text in the template": ({"text": "<|im_start|>cat<|im_end|>\n"}, "«<|im_start|>cat<|im_end|>»"),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_with_no_settings(name, llama, tmp_path):
    row, text = FORMATS[name]
    pd.DataFrame([row] * 3).to_csv(tmp_path / "rows.csv", index=False)
    for given in write_rows(tmp_path / "rows.jsonl", [row] * 3), str(tmp_path / "rows.csv"):
        assert marked(prepared(tmp_path, "sft", llama, given)) == [text] * 3


def test_mapped_columns_keep_the_input_and_the_template(llama, tmp_path):
    rows, columns = [FORMATS["alpaca"][0]], {"prompt": "instruction", "completion": "output"}
    found = prepared(tmp_path, "sft", llama, rows, {"columns": columns})
    assert marked(found) == [ASKED]
    assert found.account.columns == {"used": ["instruction", "output", "input"], "not_used": ["text"]}
    (prompt,) = found.task().encoder.prompter.encode(pa.Table.from_pylist(rows), found.task().encoder.names)
    assert tokenizer().decode(prompt) == ASKED.partition("«")[0]


def test_all_rows_get_one_format(llama, tmp_path):
    plain = {"prompt": "A", "completion": "cat"}
    files = [
        write_rows(tmp_path / f"{at}.jsonl", [row]) for at, row in enumerate([plain, plain | {"prompt": [user("A")]}])
    ]
    assert marked(prepared(tmp_path, "sft", llama, files)) == [PLAIN] * 2
    rows = [plain | {"system": system} for system in ("Be brief", "", None)]
    assert marked(prepared(tmp_path, "sft", llama, rows)) == [INSTRUCTED, PLAIN, PLAIN]
    assert marked(prepared(tmp_path, "sft", llama, [plain], {"chat": True})) == [PLAIN]


def test_a_model_without_a_template_gets_alpacas_headings(tmp_path):
    base = save_base(tmp_path / "base")
    (tmp_path / "base/chat_template.jinja").unlink()
    found = prepared(tmp_path, "sft", base, [FORMATS["alpaca"][0]])
    assert marked(found) == ["### Instruction:\nA\n\nB\n\n### Response:\n«cat<|end|>»"]


def test_a_marker_that_is_no_token_gives_way_to_the_end_token(llama, tmp_path):
    model = {"chat_template": CHATML.replace("<|im_end|>", "<|done|>")}
    (text,) = marked(prepared(tmp_path, "sft", llama, [FORMATS["input and output"][0]], model=model))
    assert text == "<|im_start|>user\nA<|done|>\n<|im_start|>assistant\n«cat<|end|>»"


def whole(answer):
    return [user("A"), assistant(answer)]


SIDES = {"chosen": "cat", "rejected": "dog"}
PAIRS = {
    "trl": {"prompt": [user("A")], "chosen": [assistant("cat")], "rejected": [assistant("dog")]},
    "whole conversations": {"chosen": whole("cat"), "rejected": whole("dog")},
    "ultrafeedback": {"prompt": "A ", "chosen": whole("cat"), "rejected": whole("dog"), "messages": whole("cat")},
    "with the chosen again": {"chosen": whole("cat"), "rejected": whole("dog"), "messages": whole("cat")},
    "alpaca": {"instruction": "A", "input": "", "chosen": "cat", "rejected": "dog"},
    "orca": {"system": "", "question": "A", "chosen": "cat", "rejected": "dog"},
    "sharegpt": {"conversations": [said("human", "A")], "chosen": said("gpt", "cat"), "rejected": said("gpt", "dog")},
    "openai": {
        "input": {"messages": [user("A")], "tools": [], "parallel_tool_calls": True},
        "preferred_output": [assistant("cat")],
        "non_preferred_output": [assistant("dog")],
    },
}


@pytest.mark.parametrize("name", PAIRS)
def test_each_format_of_pairs_is_read_with_no_settings(name, llama, tmp_path):
    for given in write_rows(tmp_path / "rows.jsonl", [PAIRS[name]]), [PAIRS[name]]:
        found = prepared(tmp_path, "dpo", llama, given)
        assert marked(found, "chosen") + marked(found, "rejected") == [PLAIN, PLAIN.replace("cat", "dog")]


def answered(**keys):
    return {"messages": [user("A"), assistant("cat") | keys]}


@pytest.mark.parametrize(
    ("row", "words", "ignored"),
    [
        ({"prompt": [user("A")], "completion": "cat", "label": False}, "column 'label'.*bad one", "label"),
        ({"prompt": [user("A")], "completion": "cat", "label": "no"}, "column 'label'.*bad one", "label"),
        (answered() | {"response": "dog"}, "column 'response'.*part of the example", "response"),
        ({"instruction": "A", "question": "B", "output": "cat"}, "column 'question'.*part of the example", "question"),
        ({"text": "A", "answer": "cat"}, "column 'answer'.*part of the example", None),
        (answered() | {"images": ["a.png"]}, "column 'images'.*media", "images"),
        (answered(reasoning_content="Hm"), "no place for the reasoning in message 2", "reasoning_content"),
        (answered(channel="analysis"), "message 2 has the key 'channel'", "channel"),
        (answered(mask=True), "message 2 has the key 'mask'", "mask"),
        (answered(weight=0.5), "0.5 as its 'weight'", "weight"),
        ({"messages": [user("A") | {"train": True}, assistant("cat")]}, "only the assistant's turns", "train"),
        (answered() | {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no option", "chat_template_kwargs"),
        (answered(content=[{"type": "image_url", "image_url": "a.png"}]), "type 'image_url'", None),
        (answered(content=[{"type": "text"}]), "Give it its words", None),
    ],
)
def test_what_would_be_lost_is_refused_by_name_unless_the_job_leaves_it_out(row, words, ignored, llama, tmp_path):
    path = write_rows(tmp_path / "rows.jsonl", [row])
    with pytest.raises(InputError, match=f"rows.jsonl, row 1.*{words}"):
        prepared(tmp_path, "sft", llama, path)
    if ignored:
        assert marked(prepared(tmp_path, "sft", llama, path, {"ignore": [ignored]})) == [PLAIN]


def test_an_adapter_on_a_base_model_trains_the_rows_of_the_markers(llama, tmp_path):
    rows = chats(12)
    result = train(tmp_path, "sft", llama, rows, {"valid": rows}, {"lora": {"rank": 2}}, max_steps=3)
    (trained,) = (
        one for name, one in load_file(tmp_path / "model/adapter_model.safetensors").items() if "token" in name
    )
    before = load_file(f"{llama}/model.safetensors")["model.embed_tokens.weight"][[1, 2]]
    assert ((trained - before).abs().amax(1) > 1e-3).all()
    assert scarabs.load(result.model_dir).evaluate(rows)["loss"] == pytest.approx(result.metrics["valid"]["loss"], 1e-4)


def test_whole_conversations_are_compared_from_where_they_part(llama, tmp_path):
    start = [user("B"), assistant("owl"), user("A")]
    row = {side: [*start, assistant(word), user("B"), assistant("hen")] for side, word in SIDES.items()}
    found = prepared(tmp_path, "dpo", llama, [row])
    for side, word in SIDES.items():
        assert re.findall("«(.*?)<", marked(found, side)[0]) == [word, "hen"]


def test_predict_reads_each_row_in_its_own_format(llama, tmp_path):
    task = prepared(tmp_path, "sft", llama, [FORMATS["alpaca"][0]]).task()
    rows = [{"instruction": "A", "input": "B"}, {"prompt": "A\n\nB"}, {"messages": [user("A\n\nB")]}]
    prompts = task.encoder.prompter.encode(pa.Table.from_pandas(pd.DataFrame(rows)), task.encoder.names)
    assert [tokenizer().decode(prompt) for prompt in prompts] == [ASKED.partition("«")[0]] * 3


def test_objects_that_datasets_keeps_as_json_text_are_objects(llama, tmp_path):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"a": {"type": "number"}}}}]
    stored = [{"type": "function", "function": {"name": "f", "parameters": '{"a":{"type":"number"}}'}}]
    kind = pa.list_(
        pa.struct({"type": pa.string(), "function": pa.struct({"name": pa.string(), "parameters": pa.json_()})})
    )
    table = pa.table({"messages": [[user("A"), assistant("cat")]], "tools": pa.array([stored]).cast(kind)})
    pq.write_table(table, tmp_path / "rows.parquet")
    for given in table, str(tmp_path / "rows.parquet"):
        assert marked(prepared(tmp_path, "sft", llama, given)) == [expected(user("A"), assistant("cat"), tools=tools)]


def test_a_model_that_was_tuned_on_chats_keeps_its_template_for_plain_pairs(llama, tmp_path):
    tuned = train(tmp_path / "chat", "sft", llama, chats(6), max_steps=1)
    found = prepared(tmp_path, "dpo", tuned.model_dir, [{"prompt": "A", **SIDES}])
    assert marked(found, "chosen") == [PLAIN]


def test_a_file_beside_its_test_file_is_the_training_split(llama, tmp_path):
    (tmp_path / "set").mkdir()
    for name, count in ("chat", 7), ("chat_val", 3), ("chat_test", 2):
        write_rows(
            tmp_path / f"set/{name}.jsonl",
            [FORMATS["input and output"][0] | {"input": f"{name}{at}"} for at in range(count)],
        )
    result = train(tmp_path / "run", "sft", llama, str(tmp_path / "set"), {"valid_fraction": 0.1}, max_steps=1)
    assert [result.metrics[split]["rows"] for split in ("valid", "test")] == [3, 2]
