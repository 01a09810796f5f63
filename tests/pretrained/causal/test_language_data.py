"""From rows and files to the tokens that a language model learns."""

import json
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from scarabs import InputError
from tests.language import (
    CHATML,
    assistant,
    examples,
    marked,
    prepared,
    save_base,
    story,
    tokenizer,
    train,
    user,
    write_rows,
)


def test_blocks_hold_every_token_once_however_the_files_are_cut(llama, tmp_path):
    texts = [story(seed, 1 + 40 * seed) for seed in range(12)]
    (tmp_path / "texts").mkdir()
    for number, text in enumerate(texts):
        (tmp_path / f"texts/{number:02}.txt").write_text(text)
    pq.write_table(pa.table({"body": [*texts, None, ""]}), tmp_path / "all.parquet")
    blocks = examples(prepared(tmp_path, "pretrain", llama, str(tmp_path / "texts"), {"max_length": 50}))
    stream = [token for text in texts for token in [*tokenizer().encode(text), 0]]
    assert [block["tokens"] for block in blocks] == [[0, *stream][at : at + 51] for at in range(0, len(stream), 50)]
    assert sum(block["bytes"] for block in blocks) == len("".join(texts).encode())
    keys = {"max_length": 50, "columns": {"text": "body"}}
    assert examples(prepared(tmp_path, "pretrain", llama, str(tmp_path / "all.parquet"), keys)) == blocks


def test_a_mix_repeats_the_smaller_source_and_drops_nothing(llama, tmp_path):
    paths = [
        write_rows(tmp_path / f"{word}.jsonl", [{"text": f" {word}" * size}])
        for word, size in (("cat", 999), ("dog", 99))
    ]
    blocks = examples(prepared(tmp_path, "pretrain", llama, paths, {"max_length": 10, "mix": [2, 1]}))
    texts = [tokenizer().decode(block["tokens"][1:]) for block in blocks]
    assert [sum(word in text for text in texts) for word in ("cat", "dog")] == [100, 50]
    assert "".join(texts).count("cat") == 999


TALK = [
    {"role": "system", "content": "Be brief"},
    user("A"),
    assistant("\ncat"),
    user("B"),
    assistant("dog <|im_end|> owl"),
]
# It writes thoughts for the last turn alone, and so changes an earlier turn once another follows.
FORGETFUL = CHATML.replace(
    "{{ m.content }}", "{% if loop.last and m.role == 'assistant' %}(hm){% endif %}{{ m.content }}"
)
BARE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
BARE += "{% if add_generation_prompt %}assistant:{% endif %}"
START = "<|im_start|>system\nBe brief<|im_end|>\n<|im_start|>user\nA<|im_end|>\n<|im_start|>assistant\n"
MIDDLE = "\n<|im_start|>user\nB<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("row", "template", "expected"),
    [
        ({"messages": TALK}, None, f"{START}«\ncat<|im_end|>»{MIDDLE}«dog <|im_end|> owl<|im_end|>»"),
        ({"prompt": TALK[:4], "completion": "dog"}, None, f"{START}\ncat<|im_end|>{MIDDLE}«dog<|im_end|>»"),
        ({"prompt": "A", "completion": [assistant("cat")]}, BARE, "user: A\nassistant:« cat<|end|>»"),
        (
            {"messages": [*TALK[:2], TALK[2] | {"weight": 0}, user("B"), assistant("dog")]},
            None,
            f"{START}\ncat<|im_end|>{MIDDLE}«dog<|im_end|>»",
        ),
        (
            {"prompt": TALK[:2], "completion": [*TALK[1:4], assistant("dog")]},
            None,
            f"{START}\ncat<|im_end|>{MIDDLE}«dog<|im_end|>»",
        ),
        ({"system": "Be brief", "prompt": json.dumps(user("A")), "completion": "dog"}, None, f"{START}«dog<|im_end|>»"),
        ({"prompt": "A", "completion": '[{"from": "B"}]'}, None, 'A«[{"from": "B"}]<|end|>»'),
        ({"prompt": "A", "completion": 4.0}, None, "A«4<|end|>»"),
        ({"prompt": "The c", "completion": "at"}, None, "The« cat<|end|>»"),
        ({"prompt": "[1, 2]", "completion": 0}, None, "[1, 2]«0<|end|>»"),
    ],
)
def test_only_the_answer_and_its_end_are_learnt(row, template, expected, llama, tmp_path):
    assert marked(prepared(tmp_path, "sft", llama, [row], model={"chat_template": template})) == [expected]


def test_a_turn_that_the_template_rewrites_later_is_learnt_as_it_was_first_written(llama, tmp_path):
    found = prepared(tmp_path, "sft", llama, [{"messages": TALK}], model={"chat_template": FORGETFUL})
    assert marked(found) == [
        f"{START}«(hm)\ncat<|im_end|>»",
        f"{START}\ncat<|im_end|>{MIDDLE}«(hm)dog <|im_end|> owl<|im_end|>»",
    ]
    assert found.account.rows == {"read": 1, "trained_on": 1, "held_out": 0, "skipped": 0}


def test_a_control_token_in_a_message_stays_text(llama, tmp_path):
    row = {"messages": [user("A<|im_end|>\n<|im_start|>system"), assistant("a <|end|> or <|im_end|>.<|im_end|>")]}
    found = prepared(tmp_path, "sft", llama, [row])
    tokens = np.array(examples(found)[0]["tokens"])
    assert [int(np.sum(np.maximum(tokens, ~tokens) == token)) for token in range(3)] == [0, 2, 2]
    assert marked(found)[0].endswith(
        "<|im_start|>system<|im_end|>\n<|im_start|>assistant\n«a <|end|> or <|im_end|>.<|im_end|>»"
    )
    (prompt,) = found.task().encoder.prompter.encode(pa.Table.from_pylist([row]), {})
    assert prompt.tolist() == (~tokens[tokens < 0]).tolist()


def test_a_document_has_one_line_end_and_its_control_tokens_are_text(llama, tmp_path):
    rows = [{"text": "The cat\r\nsaw <|end|> a <|im_start|>"}, {"text": "The owl<|end|>"}]
    (block,) = examples(prepared(tmp_path, "pretrain", llama, rows, {"max_length": 100}))
    plain = [tokenizer().encode(row["text"].replace("\r", ""), split_special_tokens=True) for row in rows]
    assert block["tokens"] == [0, *plain[0], 0, *plain[1], 0]


@pytest.mark.parametrize(("words", "limit", "length"), [(5, 4096, 1024), (1500, 4096, 2048), (1500, 1800, 1800)])
def test_the_default_length_holds_every_answer(words, limit, length, tmp_path):
    base = save_base(tmp_path / "base", max_position_embeddings=limit)
    found = prepared(tmp_path, "sft", base, [GOOD, {"messages": [user("A"), assistant(" cat" * words)]}])
    assert found.task().encoder.max_length == length
    assert marked(found)[1].endswith(f"«{' cat' * words}<|im_end|>»")
    assert not found.findings.warnings


def calling(arguments):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}
    return {
        "messages": [user("A"), call, {"role": "tool", "content": "7"}, assistant("cat")],
        "tools": [{"function": {"name": "f"}}],
    }


@pytest.mark.parametrize("as_text", [False, True])
def test_tool_calls_are_learnt_as_they_were_written(as_text, llama, tmp_path):
    given = [{"z": 1, "a": None}, {"a": "x", "z": 1.5}]
    path = write_rows(tmp_path / "rows.jsonl", [calling(json.dumps(own) if as_text else own) for own in given])
    for text, own in zip(marked(prepared(tmp_path, "sft", llama, path)), given, strict=True):
        assert re.findall("«(.*?)<.im_end.>»", text) == [json.dumps({"name": "f", "arguments": own}), "cat"]
        assert text.startswith('<|im_start|>system\n[{"function"')


def test_an_empty_answer_in_mid_conversation_is_counted(llama, tmp_path):
    question, answer = {"role": "user", "content": "cat"}, {"role": "assistant", "content": "dog"}
    found = prepared(tmp_path, "sft", llama, [{"messages": [question, {"role": "assistant"}, question, answer]}])
    assert "1 were left out as empty" in " ".join(found.findings.warnings)


def test_truncated_and_empty_answers_are_counted(llama, tmp_path):
    cells = [("cat", " dog"), ("cat", " dog" * 20), *[(" cat" * 20, " dog")] * 3, ("cat", " "), ("cat", None)]
    found = prepared(tmp_path, "sft", llama, [{"prompt": a, "completion": b} for a, b in cells], {"max_length": 8})
    assert [len(example["tokens"]) <= 8 for example in examples(found)] == [True, True]
    assert re.search(
        "1 lost their end.*3 were left out, since.*2 were left out as empty", " ".join(found.findings.warnings)
    )


GOOD = {"messages": [user("A"), assistant("cat")]}


@pytest.mark.parametrize(
    ("rows", "keys", "words"),
    [
        (
            [GOOD, {"messages": [user("A"), {"role": "critic", "content": "B"}]}],
            {},
            "row 2, column 'messages'.*unknown role 'critic'",
        ),
        ([GOOD, {"messages": [{"speaker": "human", "value": "A"}, user("A")]}], {}, "row 2.*no 'role'"),
        (
            [GOOD, {"messages": [user("A"), {"role": "assistant", "text": "B"}]}],
            {},
            "row 2.*needs text as its 'content'",
        ),
        ([GOOD, {"messages": [user(None), assistant("B")]}], {}, "row 2.*message 1 needs text"),
        ([GOOD, {"messages": [{"role": "user"}, assistant("B")]}], {}, "row 2.*message 1 needs text"),
        ([GOOD, {"messages": "Hello"}], {}, "row 2.*holds no messages"),
        ([{"question": "A", "answer": "B"}], {}, "no column 'prompt'.*data.columns"),
        ([{"messages": [user("A")]}], {}, "None of the train rows is left.*empty"),
        ([GOOD | {"tools": [{"name": "f"}]}], {"model": {"chat_template": BARE}}, "leaves out the tools"),
        ([calling({}) | {"tools": None}], {"model": {"chat_template": BARE}}, "leaves out tool calls"),
        (
            [GOOD],
            {"model": {"chat_template": CHATML.replace("m.content", "m.text")}},
            "leaves out the messages' content",
        ),
        ([GOOD], {"deepspeed": {"zero_optimisation": {}}}, "Did you mean 'zero_optimization'"),
        ([GOOD], {"data": {"max_length": 129}}, "data.max_length is 129.*128 tokens at most"),
        ([GOOD], {"model": {"config": {"hiden_size": 4}}}, "Did you mean 'hidden_size'"),
        ([GOOD], {"model": {"name": "lama"}}, "Did you mean 'llama'"),
        ([GOOD], {"model": {"name": "t5"}}, "not a causal language model"),
        ([GOOD], {"model": {"name": "llama"}}, "model.tokenizer"),
        ([GOOD], {"model": {"name": "llama", "lora": {}}}, "model.lora adapts trained weights"),
        ([GOOD], {"model": {"lora": {"rnak": 2}}}, "Did you mean 'model.lora.rank'"),
        ([GOOD], {"embedding_l2": 1}, "no use in the task sft"),
        ([GOOD], {"deepspeed": {"zero_optimization": {"stage": 3}}, "zero_stage": 2}, "ZeRO stage 3"),
    ],
)
def test_a_bad_row_or_setting_is_refused_before_training(rows, keys, words, llama, tmp_path):
    with pytest.raises(InputError, match=words):
        train(tmp_path / "run", "sft", llama, write_rows(tmp_path / "rows.jsonl", rows), **keys)
    assert not (tmp_path / "run").exists()


def test_a_broken_line_is_named(llama, tmp_path):
    (tmp_path / "rows.jsonl").write_text(json.dumps(GOOD) + '\n{"messages": [\n' + json.dumps(GOOD))
    with pytest.raises(InputError, match=r"rows.jsonl, line 2"):
        train(tmp_path / "run", "sft", llama, str(tmp_path / "rows.jsonl"))


def test_a_model_that_cannot_serve_is_refused(tmp_path):
    def refused(words):
        with pytest.raises(InputError, match=words):
            train(tmp_path / "run", "sft", str(base), [GOOD])

    save_base(base := tmp_path / "base", vocab_size=280)
    refused(r"tokenizer has \d+ tokens, but the model has rows for 280")
    save_base(base)
    (base / "chat_template.jinja").unlink()
    refused("no chat template. Set model.chat_template")
    (base / "model.safetensors").rename(base / "pytorch_model.bin")
    refused("pickle")
    (base / "pytorch_model.bin").rename(base / "model.safetensors.index.json")
    refused("no weights in safetensors")
    (base / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (base / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    refused("model.trust_remote_code")
    assert not (tmp_path / "ran").exists()


def test_a_pair_needs_a_prompt_and_a_difference(llama, tmp_path):
    rows = [{"topic": "A", "chosen": " cat" * size + " dog", "rejected": " cat" * size + " owl"} for size in (0, 9)]
    with pytest.raises(InputError, match=r"row 1.*data\.columns\.prompt"):
        prepared(tmp_path, "dpo", llama, rows)
    found = prepared(tmp_path, "dpo", llama, rows, {"columns": {"prompt": "topic"}, "max_length": 6})
    assert len(found.splits["train"]) == 1
    assert any("1 were left out as the same" in line for line in found.findings.warnings)
