"""Every chat template that the installed TRL ships: the right tokens under the loss, or a refusal with a true cause."""

import json
import re

import numpy as np
import pyarrow as pa
import pytest

from scarabs.data.source import BadValue
from scarabs.pretrained.causal.chats.examples import Answers
from scarabs.pretrained.causal.chats.formats import Reader
from scarabs.pretrained.causal.chats.turns import ChatWriter
from tests.templates import CONVERSATIONS, FOLDER, NAMES, source_of, tokenizer_for

WORD = re.compile(r"(?:SAID|HEARD)\d")


def examples_of(tokenizer, row):
    """Each as runs of text, with whether the loss is on them."""
    (read,) = Reader(pa.table({key: [json.dumps(value)] for key, value in row.items()}), "sft", {})
    found = []
    for tokens in Answers(ChatWriter(tokenizer), 10**6, is_all_chat=True).examples(read):
        runs = np.split(tokens, np.flatnonzero(np.diff(tokens >= 0)) + 1)
        found.append([(tokenizer.decode(np.maximum(run, ~run)), bool(run[0] >= 0)) for run in runs])
    return found


def answers_of(name, row):
    return [text for example in examples_of(tokenizer_for(name), row) for text, is_learnt in example if is_learnt]


def transformers_shows_all(name, kind):
    """Whether transformers writes every word of the conversation's first exchange, in any of the usual forms."""
    row = CONVERSATIONS[kind]
    messages = row["messages"][: 2 if kind == "reasoning" else None]
    as_text = json.loads(json.dumps(messages).replace('{"city": "SAID1"}', json.dumps('{"city": "SAID1"}')))
    forms = [messages, as_text, [one | {"role": one["role"].replace("developer", "system")} for one in messages]]
    forms += [json.loads(json.dumps(messages).replace("reasoning_content", key)) for key in ("thinking", "reasoning")]
    for form in forms:
        try:
            text = tokenizer_for(name).apply_chat_template(form, row.get("tools"), tokenize=False, enable_thinking=True)
        except Exception:
            continue
        if set(WORD.findall(text)) >= set(WORD.findall(json.dumps(messages))):
            return True
    return False


@pytest.mark.parametrize("name", NAMES)
def test_the_assistants_words_and_its_stop_are_learnt_and_nothing_else(name):
    tokenizer = tokenizer_for(name)
    stops = tuple(ChatWriter(tokenizer).stops)
    for kind, row in CONVERSATIONS.items():
        try:
            examples = examples_of(tokenizer, row)
        except BadValue:
            assert kind in ("system", "reasoning", "tools")
            assert not transformers_shows_all(name, kind), kind
            continue
        words = WORD.findall(json.dumps(row["messages"]))
        answers = [text for example in examples for text, is_learnt in example if is_learnt]
        assert WORD.findall("".join(answers)) == sorted(word for word in words if word.startswith("SAID")), kind
        assert len(answers) == sum(message["role"] == "assistant" for message in row["messages"]), kind
        for answer in answers:
            assert answer.endswith(stops), kind
            assert sum(map(answer.count, stops)) == 1, kind
        heard = WORD.findall("".join(text for text, is_learnt in examples[-1] if not is_learnt))
        assert {word for word in words if word.startswith("HEARD")} <= set(heard), kind


@pytest.mark.parametrize("name", NAMES)
def test_each_turn_follows_the_prompt_that_transformers_writes_for_it(name):
    tokenizer, messages = tokenizer_for(name), CONVERSATIONS["multi-turn"]["messages"]
    prompts = []
    for example in examples_of(tokenizer, {"messages": messages}):
        prompts += ["".join(text for text, _ in example[:at]) for at, (_, is_learnt) in enumerate(example) if is_learnt]
    if re.search("idefics|smolvlm|llava", name):
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    assert prompts == [
        tokenizer.apply_chat_template(messages[:end], tokenize=False, add_generation_prompt=True) for end in (1, 3)
    ]


def trls_answers(name, messages):
    tokenizer, template = tokenizer_for(name), source_of(f"{name}_training")
    found = tokenizer.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True)
    ids, mask = np.array(found["input_ids"]), np.array(found["assistant_masks"], bool)
    runs = np.split(np.arange(len(ids)), np.flatnonzero(np.diff(mask)) + 1)
    return [tokenizer.decode(ids[run]) for run in runs if mask[run[0]]]


def without_empty_thoughts(answer):
    """TRL's templates write them where the original's prompt has them already, and the reverse."""
    return re.sub(r"</?think>|<\|channel>thought|<channel\|>|\s", "", answer)


@pytest.mark.parametrize("name", [name for name in NAMES if (FOLDER / f"{name}_training.jinja").exists()])
def test_the_mask_is_that_of_trls_training_template(name):
    row = CONVERSATIONS["plain"]
    messages = row["messages"]
    if re.search("idefics|smolvlm|llava", name):
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    (ours,), (theirs,) = answers_of(name, row), trls_answers(name, messages)
    if name.startswith("olmo3_instruct"):  # TRL swaps the marker that the original ends its last turn with
        theirs = theirs.replace("<|im_end|>", "</s>")
    if name.startswith("phi"):  # TRL also learns the end token after the one at which generation stops
        theirs = theirs.removesuffix("</s>")
    assert without_empty_thoughts(ours) == without_empty_thoughts(theirs)


@pytest.mark.parametrize(
    ("name", "kind", "expected"),
    [
        ("gptoss", "multi-turn", [f"<|channel|>final<|message|>SAID{n}<|return|>" for n in (1, 2)]),
        ("olmo3_instruct", "multi-turn", ["SAID1</s>", "SAID2</s>"]),
        ("glm4moe", "reasoning", [f"\n<think>SAID{n}</think>\nSAID{n + 1}<|user|>" for n in (1, 3)]),
        ("deepseek_r1_distill", "inline reasoning", ["SAID1\n</think>\n\nSAID2<｜end▁of▁sentence｜>"]),  # noqa: RUF001
        ("qwen3", "reasoning", [f"<think>\nSAID{n}\n</think>\n\nSAID{n + 1}<|im_end|>" for n in (1, 3)]),
        ("smollm2", "inline reasoning", ["<think>\nSAID1\n</think>\n\nSAID2<|im_end|>"]),
        ("phi3", "plain", ["SAID1<|end|>"]),
    ],
)
def test_a_turn_is_learnt_as_the_model_must_write_it(name, kind, expected):
    assert answers_of(name, CONVERSATIONS[kind]) == expected


@pytest.mark.parametrize(
    ("name", "stop"), [("gptoss", "<|call|>"), ("glm4moe", "<|observation|>"), ("deepseekv3", ">")]
)
def test_a_tool_call_ends_where_its_result_is_awaited(name, stop):
    call, _ = answers_of(name, CONVERSATIONS["tools"])
    assert call.endswith(stop)
    assert "weather" in call


def test_an_answer_that_speaks_of_the_closing_tag_is_no_thought():
    row = {"messages": [{"role": "user", "content": "A"}, {"role": "assistant", "content": "It writes </think> last."}]}
    assert answers_of("qwen3", row) == ["<think>\n\n</think>\n\nIt writes </think> last.<|im_end|>"]
