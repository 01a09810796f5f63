import json
import random
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from jinja2 import TemplateError
from sentencepiece import SentencePieceProcessor
from transformers import AutoTokenizer, LlamaConfig

from scarabs.core.errors import InputError
from scarabs.core.job import Reading
from scarabs.core.settings.base import parse
from scarabs.core.settings.tokenizer import TokenizerSettings
from scarabs.data.inputs import open_sources
from scarabs.data.source import Piece
from scarabs.data.splits import SeededHoldout, Share, map_in_threads
from scarabs.pretrained.tokenizer import pieces, sample
from scarabs.pretrained.tokenizer.training import train_tokenizer
from tests.commands.test_cli import invoke
from tests.helpers import snapshot
from tests.stories import stories, write_stories

CODE = "def area(side):\n    if side:\n        return side ** 2  # 100%\n\n\n\t\tx += 1\r\n"
CHINESE = "从前有一座山。山里有一座庙。庙里有一个老和尚在讲故事。"
CORPUS = [*stories(30), *(f"{CODE}{CHINESE}🙂🙂 <|pad|></s>{number}" for number in range(30))]
SPECIAL = ["<|pad|>", "[A,B]"]
BITS = [*CODE.split(" "), *CHINESE, *CORPUS[0].split()[:30], " ", "  ", "    ", "\t", "\n", "\r\n", "🙂", "<0x41>"]
ODD = ["\0", "\u00a0", "\u3000", "\u2028", "\ufeff", "\ufffd", "\u2585", "e\u0301", "\ufb01", "👩\u200d👩\u200d👧"]
LETTERS = (st.integers(0, 0xD7FF) | st.integers(0xE000, 0x10FFFF)).map(chr).filter(lambda letter: letter != "▁")
TEXTS = st.lists(st.sampled_from(BITS) | st.sampled_from(ODD) | LETTERS, min_size=5).map("".join)


def share(texts, split="train", **keys):
    return Share(split, Piece(open_sources(pa.table({"text": texts}), "rows", Reading())[0]), **keys)


def learn(folder, texts, **settings):
    return train_tokenizer([share(texts)], ["text"], parse(TokenizerSettings, settings), 1, map_in_threads, folder)


def drawn(shares, limit=10_000, seed=1, mapper=map_in_threads):
    return sample.draw_sample(shares, ["text"], limit, seed, mapper).passages.to_pylist()


def command(*arguments, size=400):
    return invoke("tokenizer", *arguments, "--vocab-size", size, "cluster.workers=0")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    learn(folder, CORPUS, vocab_size=1500, special_tokens=[*SPECIAL, "</s>", "<|pad|>"])
    LlamaConfig().save_pretrained(folder)  # a model's type must not bring another tokenizer class
    return folder


@pytest.fixture(scope="module")
def fast(folder):
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def slow(folder):
    return SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))


def test_ids_are_where_llama2c_expects_them(fast, slow):
    assert len(fast) == len(slow) == 1500
    names = fast.convert_ids_to_tokens(range(1500))
    assert names == slow.id_to_piece(list(range(1500)))
    assert names[:4] + names[258:261] == ["<unk>", "<s>", "</s>", "<0x00>", "<0xFF>", *SPECIAL]
    assert (fast.unk_token_id, fast.bos_token_id, fast.eos_token_id, fast.pad_token_id) == (0, 1, 2, 0)
    assert fast.encode("ba") == [1, *slow.encode("ba")]
    assert {"▁▁▁▁", "有一座", "🙂"} <= set(names)


@given(text=TEXTS)
@example(text="")
@example(text=" ")
@example(text=" a" + " " * 37 + "b \n")
@example(text=CODE + CHINESE + "".join(ODD) + CORPUS[1])
def test_both_forms_give_the_same_ids_and_the_text_back(fast, slow, text):
    ids = fast.encode(text, add_special_tokens=False)
    assert ids == slow.encode(text)
    assert fast.decode(ids) == slow.decode(ids) == fast.decode(fast.encode(text), skip_special_tokens=True) == text


def test_a_special_token_is_one_id_and_adds_no_space(fast, slow):
    text = "ba<|pad|>ba[A,B] ba"
    ids = fast.encode(text, add_special_tokens=False)
    assert ids == slow.encode(text)
    assert (ids.count(259), ids.count(260)) == (1, 1)
    assert (fast.decode(ids), fast.decode(ids, skip_special_tokens=True)) == (text, "baba ba")
    assert fast.decode(fast.encode("a</s>b", add_special_tokens=False)) == "a</s>b"
    assert fast.encode("a</s>b", split_special_tokens=True) == [1, *slow.encode("a</s>b")]


def test_the_mark_for_a_space_is_read_as_one_and_reported(fast, slow, tmp_path):
    assert fast.encode("ba▁ba")[1:] == slow.encode("ba▁ba") == slow.encode("ba ba")
    assert "U+2581" in learn(tmp_path, ["ba▁ba"], vocab_size=262)[-1]


def test_bytes_per_token_are_those_of_the_saved_model(tmp_path):
    texts = [f"{story[:300]}{CHINESE}" for story in stories(20)]
    lines = learn(tmp_path, texts, vocab_size=500)
    ids = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model")).encode(texts)
    assert lines[1].startswith(f"{len(''.join(texts).encode()) / sum(map(len, ids)):.2f} bytes per token")


@pytest.mark.parametrize("seed", range(6))
def test_the_sample_is_bounded_and_ignores_order_and_division(seed, monkeypatch):
    draw = random.Random(seed)
    texts = [*CORPUS, *CORPUS[:5], None, "", "x" * 2500]
    limit = draw.randrange(1, 20_000)
    whole = drawn([share(texts)], limit)
    sizes = [len(passage.encode()) for passage in whole]
    assert sum(sizes[:-1]) < limit <= sum(sizes)
    assert len(set(whole)) == len(whole)
    assert whole != drawn([share(texts)], limit, seed=2)
    draw.shuffle(texts)
    monkeypatch.setattr(sample, "FIRST_WAVE", 1)
    monkeypatch.setattr(sample, "MOST_TASKS", 12)
    count = draw.randrange(2, 30)
    assert drawn([share(texts[first::count]) for first in range(count)], limit) == whole


def test_little_of_a_large_corpus_comes_back_from_the_workers(monkeypatch):
    monkeypatch.setattr(sample, "FIRST_WAVE", 2)
    returned = []

    def mapper(function, items):
        for part in map(function, items):
            returned.extend(part.keys)
            yield part

    shares = [share([f"{piece:04d} {row:05d}" for row in range(100)]) for piece in range(128)]
    assert len(drawn(shares, limit=1000, mapper=mapper)) == 100
    assert len(returned) < 128 * 100 / 5


def test_only_training_rows_are_sampled():
    held = share([f"row {number}" for number in range(100)], holdout=SeededHoldout(0.5, 1))
    expected = next(chunk.table["text"].to_pylist() for split, chunk in held.chunks(["text"]) if split == "train")
    assert len(expected) == 50
    assert sorted(drawn([held, share(["valid"], "valid"), share(["test"], "test")])) == sorted(expected)


def test_the_files_are_the_same_on_any_number_of_cores(tmp_path, monkeypatch):
    for cores in 1, 3:
        monkeypatch.setattr(pieces, "cores", lambda cores=cores: cores)
        learn(tmp_path / str(cores), CORPUS, vocab_size=500, sample_mb=0.01)
    assert list(snapshot(tmp_path / "1").values()) == list(snapshot(tmp_path / "3").values())


@pytest.mark.parametrize("texts", [["one two three\tfour"], [CHINESE, CODE], ["a" * 9000 + "é"]])
def test_a_size_that_does_not_fit_is_refused_with_one_that_does(tmp_path, texts):
    for size, bound, beyond in (100, "least", -1), (5000, "most", 1):
        with pytest.raises(InputError, match=f"size of {size}") as refusal:
            learn(tmp_path, texts, vocab_size=size, special_tokens=SPECIAL)
        fitting = int(re.search(rf"at {bound} (\d+)", str(refusal.value))[1])
        learn(tmp_path, texts, vocab_size=fitting, special_tokens=SPECIAL)
        slow = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
        assert (len(slow), slow.decode(slow.encode(texts))) == (fitting, texts)
        with pytest.raises(InputError, match=f"at {bound} {fitting}"):
            learn(tmp_path, texts, vocab_size=fitting + beyond, special_tokens=SPECIAL)


def test_a_small_vocabulary_takes_text_with_thousands_of_characters(tmp_path):
    texts = [f"故事{chr(0x4E00 + number)}" for number in range(3000)]
    learn(tmp_path, texts, vocab_size=300)
    slow = SentencePieceProcessor(model_file=str(tmp_path / "tokenizer.model"))
    assert slow.decode(slow.encode(texts)) == texts
    assert slow.encode("故事", out_type=str) == ["▁故事"]


def test_the_chat_template_renders_tools_and_marks_the_assistants_tokens(fast):
    calls = [
        {"type": "function", "function": {"name": "weather", "arguments": {"city": "北京"}}},
        {"name": "time", "arguments": '{"zone": 8}'},
    ]
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Rain?"}]},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": {"rain": False}},
        {"role": "assistant", "content": " No.", "tool_calls": None},
    ]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]
    called = (
        '<|tool_call|>{"name": "weather", "arguments": {"city": "北京"}}\n'
        '<|tool_call|>{"name": "time", "arguments": {"zone": 8}}</s>'
    )
    encoded = fast.apply_chat_template(messages, tools=tools, return_assistant_tokens_mask=True)
    assert fast.decode(encoded["input_ids"]) == (
        '<s><|tools|>\n{"name": "weather", "parameters": {}}</s><|system|>\nBe brief.</s><|user|>\nRain?</s>'
        f'<|assistant|>\n{called}<|tool|>\n{{"rain": false}}</s><|assistant|>\n No.</s>'
    )
    marked = [token for token, mask in zip(encoded["input_ids"], encoded["assistant_masks"], strict=True) if mask]
    assert fast.decode(marked) == f"{called} No.</s>"
    with pytest.raises(TemplateError, match="Unknown role 'robot'"):
        fast.apply_chat_template([{"role": "robot"}])
    with pytest.raises(TemplateError, match="must be text"):
        fast.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}])


@given(answer=TEXTS)
def test_a_prompts_ids_start_the_whole_conversations(fast, answer):
    question = [{"role": "user", "content": "Why?"}]
    prompt = fast.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    whole = fast.apply_chat_template([*question, {"role": "assistant", "content": answer}])["input_ids"]
    assert (whole[: len(prompt)], whole[-1], whole.count(1)) == (prompt, 2, 1)


def test_the_command_gives_one_tokenizer_for_any_format(tmp_path):
    done = command(write_stories(tmp_path / "stories", 5), "-o", tmp_path / "a", "--special-token", "<|x|>")
    assert (done.exit_code, done.stdout, "bytes per token" in done.stderr) == (0, "", True)
    assert AutoTokenizer.from_pretrained(tmp_path / "a").encode("<|x|>") == [1, 259]
    before = snapshot(tmp_path / "a")
    lines = "".join(f"{json.dumps({'body': story})}\n" for story in stories(5))
    (tmp_path / "rows").write_text(lines, "utf-16")
    options = ["--column", "body", "data.format=jsonl", "--special-token", "<|x|>"]
    assert command(tmp_path / "rows", "-o", tmp_path / "a", *options).exit_code == 0
    assert snapshot(tmp_path / "a") == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["rows.parquet"], "rows.parquet has no column 'text', which --column names"),
        (["rows.parquet", "--column", "number"], "rows.parquet, row 2, column 'number': 7 is not text"),
        (["rows.parquet", "--column", "broken"], "rows.parquet, row 2, column 'broken': the text is not UTF-8"),
        (["rows.parquet", "--column", "blank"], "'blank' holds no text"),
        (["short.txt"], "cannot fill a vocabulary size of 400"),
        (["absent.txt"], "absent.txt does not exist"),
        ([], "INPUT is empty"),
        (["stories", "--special-token", "a b"], "'a b' cannot be a special token"),
        (["stories", "--sample-mb", "0"], "sample_mb cannot be 0"),
        (["stories", "data.encodng=gbk"], "Did you mean 'data.encoding'?"),
        (["stories", "-o", "stories"], "holds other files ('000.txt'"),
        (["stories", "-o", "short.txt"], "which is a file"),
        (["stories", "-o", "theirs"], "made elsewhere"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_stories(tmp_path / "stories", 2)
    (tmp_path / "short.txt").write_text("Too short.")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/tokenizer.json").write_text("{}")
    broken = pa.array([b"fine", b"caf\xe9"]).view(pa.string())
    pq.write_table(pa.table({"number": [None, 7], "blank": [None, " "], "broken": broken}), "rows.parquet")
    before = snapshot(tmp_path)
    done = command("-o", "out", *arguments)
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert snapshot(tmp_path) == before


def test_without_sentencepiece_the_command_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    done = command(tmp_path, "-o", tmp_path / "out")
    assert (done.exit_code, "pip install sentencepiece" in done.stderr) == (2, True)
