"""`scarabs generate` without a prompt."""

import io
import json
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import scarabs
from scarabs.cli import app
from scarabs.inference.conversation import converse
from scarabs.pretrained.causal.prompts import Prompter
from tests.language import assistant, tokenizer, user


def talk(model, lines, *arguments):
    return CliRunner().invoke(app, ["generate", model, *arguments], input=lines, catch_exceptions=False)


@pytest.fixture
def prompts(monkeypatch):
    """The model answers `ok`, and is interrupted after that if it is told to halt."""
    seen = []

    def continued(self, model, prompts, write):
        seen.append(tokenizer().decode(prompts[0]))
        write("ok")
        if "halt" in seen[-1].rpartition("user")[2]:
            raise KeyboardInterrupt

    monkeypatch.setattr(Prompter, "continued", continued)
    return seen


def as_prompt(*messages):
    return tokenizer().apply_chat_template(list(messages), tokenize=False, add_generation_prompt=True)


def test_each_piped_line_is_a_turn(llama):
    model, keys = scarabs.load(llama), {"temperature": 1, "seed": 1, "max_new_tokens": 5}
    first = model.predict([{"prompt": "Say cat"}], **keys)[0]["prediction"]
    history = json.dumps([user("Say cat"), assistant(first), user("Again")])
    second = model.predict([{"messages": history}], **keys)[0]["prediction"]
    done = talk(llama, "\ufeffSay cat\r\n\n  \nAgain", *(f"{key}={value}" for key, value in keys.items()))
    assert (done.exit_code, done.stdout_bytes.decode()) == (0, f"{first}\n{second}\n")


def test_settings_are_told_from_prompts(llama, prompts):
    assert "Did you mean 'temperature'" in talk(llama, "Hi\n", "temprature=0").stderr
    assert talk(llama, "", "x=3").exit_code == 0
    assert talk(llama, "a\nb\n", "chat=false").stdout == "ok\nok\n"
    assert prompts == [as_prompt(user("x=3")), "a", "b"]


def test_a_long_conversation_forgets_its_oldest_turns(llama, prompts):
    done = talk(llama, "".join(f"Say {number}\n" for number in range(20)), "max_new_tokens=30")
    assert (done.stdout, done.stderr.count("forgets")) == ("ok\n" * 20, 1)
    kept = prompts[-1].count("Say")
    turns = [turn for number in range(19 - kept, 20) for turn in (user(f"Say {number}"), assistant("ok"))]
    assert prompts[-1] == as_prompt(*turns[2:-1])
    assert len(tokenizer().encode(prompts[-1])) <= 128 - 30 < len(tokenizer().encode(as_prompt(*turns[:-1])))


@pytest.mark.parametrize(
    ("lines", "status", "words"),
    [
        ("", 2, "input is empty"),
        ("cat " * 200, 2, "takes 128"),
        (b"\xff\n", 2, "UTF-8"),
        ("halt\nHi\n", 130, "Stopped"),
    ],
    ids=["empty", "long", "bytes", "interrupted"],
)
def test_a_pipe_ends_at_its_first_problem(lines, status, words, llama, prompts):
    done = talk(llama, lines)
    assert (done.exit_code, words in done.stderr, len(prompts)) == (status, True, int(status == 130))


def test_a_terminal_goes_on_after_ctrl_c_and_a_bad_line(llama, prompts, monkeypatch, capsys):
    typed = io.StringIO(f"halt\n{'cat ' * 200}\nHi\n")
    typed.isatty = lambda: True
    monkeypatch.setattr("sys.stdin", typed)
    converse(replace(scarabs.load(llama).task.encoder.prompter, limit=128), None)
    assert prompts[-1] == as_prompt(user("halt"), assistant("ok"), user("Hi"))
    assert "Shorten it" in capsys.readouterr().err
