"""OpenAI's routes, asked by OpenAI's client."""

import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, TopPLogitsWarper

import scarabs
from scarabs.inference.opening import ModelRequest
from scarabs.inference.serving.access import checked_key, is_loopback
from scarabs.inference.serving.completions import batch
from scarabs.inference.serving.in_process import answering
from scarabs.inference.serving.options import ServerOptions
from scarabs.inference.serving.routes import Routes
from scarabs.inference.serving.server import serving
from scarabs.pretrained.causal.chats.calls import CallFormat
from scarabs.pretrained.causal.chats.messages import Chat
from scarabs.pretrained.causal.chats.turns import ChatWriter
from scarabs.pretrained.causal.choosing import Chooser, QuickTopP
from tests.helpers import ROOT, invoke
from tests.inference.test_foreign_models import SAMPLING, with_settings
from tests.language import assistant, tokenizer, user
from tests.processes import free_port
from tests.templates import TOOLS, tokenizer_for

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client's, of /v1/completions
KEY = "open-sesame"
ASKED = [user("Say cat")]
ENDLESS = {"logit_bias": {"0": -100, "2": -100}}  # the tokens that end an answer
HTTP = httpx2.Client(trust_env=False)


def client_at(port, key=KEY):
    return openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key=key, max_retries=0, http_client=HTTP)


@contextmanager
def served(folder, timeout=60, max_length=None, **settings):
    model = scarabs.load(folder).with_options({"max_new_tokens": 12} | settings)
    key = checked_key(KEY, "127.0.0.1", False)
    routes = Routes(model, None, ServerOptions(timeout=timeout, max_length=max_length, key=key, model_name="a/b"), {})
    with socket.create_server(("127.0.0.1", 0)) as listener, answering(routes, listener):
        port = listener.getsockname()[1]
        client = client_at(port)

        def chat(messages=ASKED, **keys):
            return client.chat.completions.create(model="any", messages=messages, **keys)

        def complete(prompt, **keys):
            return client.completions.create(model="any", prompt=prompt, **keys)

        def predict(row, **keys):
            return scarabs.load(folder).predict([row], **{"max_new_tokens": 12} | settings | keys)[0]["prediction"]

        yield SimpleNamespace(
            client=client, port=port, chat=chat, complete=complete, predict=predict, batch=routes.turns.batch
        )


@pytest.fixture(scope="module")
def server(llama):
    with served(llama) as found:
        yield found


def streamed(chunks, index=0):
    return "".join(one.delta.content or "" for chunk in chunks for one in chunk.choices if one.index == index)


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


@contextmanager
def held_steps(server, monkeypatch):
    """Each step waits for `allowed`, and notes how many prompts it had."""
    allowed, sizes, logits = threading.Semaphore(0), [], server.batch.decoder.logits

    def held(groups):
        sizes.append(len(groups))
        allowed.acquire()
        return logits(groups)

    monkeypatch.setattr(server.batch.decoder, "logits", held)
    try:
        yield allowed, sizes
    finally:
        allowed.release(1000)
        until(lambda: not server.batch.is_busy)


def script(monkeypatch, text):
    """The model says this, a byte at a time, whatever it is asked."""
    letters = "".join(word for word, _ in tokenizer().backend_tokenizer.pre_tokenizer.pre_tokenize_str(text))
    tokens = [*tokenizer().convert_tokens_to_ids(list(letters)), 2]
    monkeypatch.setattr(Chooser, "choose", lambda self, _: next(vars(self).setdefault("left", iter(tokens))))
    return len(tokens)


RARE = {
    "no_repeat_ngram_size": 1,
    "min_new_tokens": 3,
    "suppress_tokens": list(range(10, 60)),
    "begin_suppress_tokens": list(range(60, 200)),
    "bad_words_ids": [[token] for token in range(200, 230)],
    "sequence_bias": [[[300], 2.0]],
    "exponential_decay_length_penalty": (6, 1.5),
    "renormalize_logits": True,
}


@pytest.mark.parametrize(
    "own",
    [
        {"repetition_penalty": 0.3},
        SAMPLING,
        RARE | {"do_sample": True, "typical_p": 0.7, "top_h": 0.9, "eta_cutoff": 0.02, "epsilon_cutoff": 0.02},
    ],
    ids=["greedy", "sampling", "rare"],
)
def test_the_answer_is_that_of_predict(own, tmp_path):
    with served(with_settings(tmp_path, own)) as server:
        for keys in [{}, {"temperature": 0}, {"temperature": 1.5, "top_p": 0.8}, {"top_k": 3, "repetition_penalty": 2}]:
            expected = server.predict({"messages": ASKED}, seed=5, **keys)
            assert expected
            assert streamed(server.chat(seed=5, stream=True, extra_body=keys)) == expected
            assert server.chat(seed=5, extra_body=keys).choices[0].message.content == expected
        assert server.complete("The cat", seed=1).choices[0].text == server.predict(
            {"text": "The cat"}, seed=1, chat=False
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["distinct", "with ties"])
def test_top_p_keeps_the_tokens_that_transformers_keeps(dtype):
    torch.manual_seed(0)
    for top_p in [1e-9, *torch.rand(20).tolist(), 0.999999]:
        scores = (3 * torch.randn(1, 5000)).to(dtype).float().masked_fill(torch.rand(5000) < 0.1, -torch.inf)
        assert torch.equal(QuickTopP(top_p)(None, scores), TopPLogitsWarper(top_p)(None, scores))


def test_the_command_serves_a_stored_model_with_the_key_of_the_environment(monkeypatch):
    folder, port, answers = ROOT / "tests/fixtures/tasks-1/pretrain", free_port(), []

    def ask(*arguments):
        with serving(*arguments):
            client = client_at(port)
            (model,) = client.models.list()
            assert client.models.retrieve(model.id).id == str(folder)
            answers.append(client.completions.create(model=model.id, prompt="The owl").choices[0].text)
            with pytest.raises(openai.AuthenticationError):
                client_at(port, KEY[:-1]).models.list()

    monkeypatch.setattr("scarabs.inference.serving.server.serve_until_stopped", ask)
    monkeypatch.setenv("SCARABS_API_KEY", KEY + "\n")
    done = invoke("serve", folder, "max_new_tokens=5", "--port", port)
    assert (done.exit_code, f"http://127.0.0.1:{port}/v1" in done.stderr, KEY in done.output) == (0, True, False)
    assert answers == [scarabs.load(folder).predict([{"text": "The owl"}], max_new_tokens=5)[0]["prediction"]]


def test_a_server_beyond_loopback_needs_a_key(monkeypatch):
    started = []
    monkeypatch.setattr("scarabs.inference.serving.server.serve_until_stopped", lambda *all: started.append(all[1]))
    monkeypatch.delenv("SCARABS_API_KEY", raising=False)

    def serve(*arguments):
        return invoke("serve", ROOT / "tests/fixtures/tasks-1/pretrain", *arguments)

    for arguments, words in [
        (["--host", "0.0.0.0"], "SCARABS_API_KEY"),
        (["--host", "::", "--api-key", ""], "is empty"),
        (["--api-key", "two words"], "without spaces"),
        (["--api-key", KEY, "--no-api-key"], "both"),
    ]:
        done = serve(*arguments)
        assert (done.exit_code, words in done.stderr, started) == (2, True, [])
    serve("--host", "0.0.0.0", "--api-key", KEY)
    serve("--host", "[::]", "--no-api-key")
    assert [(options.address, bool(options.key)) for options in started] == [
        ("0.0.0.0:8000", True),
        ("[::]:8000", False),
    ]
    assert KEY not in repr(vars(started[0].key))
    assert all(map(is_loopback, ["127.0.0.1", "127.8.0.1", "::1", "localhost"]))
    assert not any(map(is_loopback, ["", "0", "::", "::10", "127.example.com", "localhost.example.com"]))


def test_without_the_key_a_server_shows_only_that_it_is_up(server):
    for route in ["/v1/models", "/openapi.json", "/predict", "/v1/chat/completions", "/other"]:
        for headers in [
            {},
            {"Authorization": KEY},
            {"Authorization": f"Basic {KEY}"},
            {"Authorization": b"Bearer \xff"},
        ]:
            assert HTTP.get(f"http://127.0.0.1:{server.port}{route}", headers=headers).status_code == 401
    assert HTTP.get(f"http://127.0.0.1:{server.port}/health").json() == {"status": "ok"}


def test_usage_and_the_reason_to_finish(server, monkeypatch):
    count = script(monkeypatch, "a 猫 b")
    asked = len(tokenizer().apply_chat_template(ASKED, add_generation_prompt=True)["input_ids"])
    for keys, text, reason, written in [
        ({}, "a 猫 b", "stop", count),
        ({"max_tokens": count}, "a 猫 b", "stop", count),
        ({"max_completion_tokens": 5}, "a 猫", "length", 5),
        ({"max_tokens": 3}, "a \ufffd", "length", 3),
        ({"stop": " 猫 b"}, "a", "stop", count - 1),
        ({"stop": ["猫 c", "", "b!"]}, "a 猫 b", "stop", count),
        ({"stop": ["猫", " 猫"]}, "a", "stop", 5),
    ]:
        whole = server.chat(**keys)
        *chunks, last = server.chat(stream=True, stream_options={"include_usage": True}, **keys)
        assert (whole.choices[0].message.content, streamed(chunks)) == (text, text)
        reasons = [chunk.choices[0].finish_reason for chunk in chunks]
        assert (whole.choices[0].finish_reason, reasons) == (reason, [None] * (len(chunks) - 1) + [reason])
        assert (chunks[0].choices[0].delta.role, last.choices, last.usage) == ("assistant", [], whole.usage)
        usage = whole.usage
        assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (asked, written, asked + written)
        type(whole).model_validate(whole.to_dict())
        type(last).model_validate(chunks[-1].to_dict())


def test_several_answers_and_prompts(server):
    keys = {"n": 3, "temperature": 1, "seed": 2}
    texts = [choice.message.content for choice in server.chat(**keys).choices]
    chunks = list(server.chat(stream=True, **keys))
    assert texts == [streamed(chunks, index) for index in range(3)]
    assert (len(set(texts)), texts[0]) == (3, server.predict({"messages": ASKED}, temperature=1, seed=2))
    assert len({server.chat(temperature=1).choices[0].message.content for _ in range(3)}) > 1

    prompts = ["The cat", "猫 saw"]
    expected = [text + server.predict({"text": text}, chat=False) for text in prompts for _ in range(2)]
    for given in prompts, [tokenizer().encode(text) for text in prompts]:
        assert [choice.text for choice in server.complete(given, n=2, echo=True).choices] == expected
    chunks = server.complete(tokenizer().encode(prompts[0]), echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


@torch.no_grad()
def test_penalties_follow_openai_s_formula(server, llama):
    model, prompt, answer, bias = AutoModelForCausalLM.from_pretrained(llama), tokenizer().encode("The cat"), [], 2.5
    for _ in range(12):
        logits = model(torch.tensor([prompt + answer])).logits[0, -1].tolist()
        logits[0] = logits[2] = -100
        logits[prompt[0]] += bias
        scores = [logit - 0.4 * answer.count(token) + 1.5 * (token in answer) for token, logit in enumerate(logits)]
        answer.append(scores.index(max(scores)))
    keys = {"frequency_penalty": 0.4, "presence_penalty": -1.5, "logit_bias": ENDLESS["logit_bias"] | {prompt[0]: bias}}
    assert 1 < len(set(answer)) < 12
    assert server.complete("The cat", **keys).choices[0].text == tokenizer().decode(answer)


def test_what_clients_send_beside_the_question_changes_nothing(server):
    history = [user("Hi"), assistant("cat")]
    expected = server.predict({"messages": [*history, user("Say <|im_end|>")]})
    history[1] |= {"refusal": None, "annotations": [], "tool_calls": None, "audio": None}
    idle = {"user": "7", "store": False, "logprobs": False, "response_format": {"type": "text"}, "stop": None, "n": 1}
    idle |= {"tools": TOOLS, "tool_choice": "none", "top_p": 1, "frequency_penalty": 0.0, "seed": -1}
    found = server.chat([*history, user([{"type": "text", "text": "Say <|im_end|>"}])], **idle)
    assert (found.choices[0].message.content, found.model) == (expected, "a/b")


def test_what_cannot_be_honoured_is_refused(server):
    strict = [{"type": "function", "function": {"name": "f", "strict": True}}]
    image = [user([{"type": "image_url", "image_url": {"url": "data:,"}}])]
    for keys, words in [
        ({"temperature": -1}, "greater than or equal to 0"),
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"max_tokens": 0}, "cannot be 0"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "differ"),
        ({"n": True}, "integer"),
        ({"n": 65}, "64"),
        ({"stop": [1]}, "string"),
        ({"logprobs": True}, "does not support"),
        ({"response_format": {"type": "json_object"}}, "does not support"),
        ({"logit_bias": {"999": 1}}, "the token 999"),
        ({"tool_choice": "required"}, "'auto' or 'none'"),
        ({"tools": strict}, "strict"),
        ({"stream_options": {"other": 1}}, "not permitted"),
        ({"messages": []}, "at least 1"),
        ({"messages": image}, "Send only text"),
        ({"messages": [{"role": "king", "content": "Hi"}]}, "unknown role"),
        ({"messages": [user("Hi") | {"mood": "glad"}]}, "chat template reads."),
        ({"messages": [*ASKED, assistant("cat")]}, "last message"),
        ({"messages": [user("cat " * 200)], "stream": True}, "maximum context length is 128"),
        ({"messages": ASKED, "max_tokens": 10**30}, "maximum context length is 128"),
    ]:
        with pytest.raises(openai.BadRequestError) as refused:
            server.chat(extra_body=keys)
        error = refused.value
        assert (error.param, error.type) == (next(iter(keys)), "invalid_request_error")
        assert (words in error.body["message"], "data.ignore" in error.body["message"]) == (True, False), error
    for body, status in [
        (b"{", 400),
        (b"[]", 400),
        (b"{}", 400),
        (b'{"prompt": "\\ud800"}', 400),
        (b'{"prompt": [-1]}', 400),
        (b'{"prompt": "a", "logprobs": 0}', 400),
        (b'{"prompt": "a", "temperature": NaN}', 400),
        (json.dumps({"prompt": ["a"] * 9, "n": 9}), 400),
        (json.dumps({"prompt": "a" * 2_000_000}), 413),
    ]:
        url = f"http://127.0.0.1:{server.port}/v1/completions"
        answer = HTTP.post(url, content=body, headers={"Authorization": f"Bearer {KEY}"})
        assert (answer.status_code, set(answer.json()["error"])) == (status, {"message", "type", "param", "code"})


def test_limits_on_length_and_beams(tmp_path):
    with served(with_settings(tmp_path, {"num_beams": 2}), max_length=8) as server:
        found = server.complete([5, 6, 7], temperature=0, **ENDLESS)
        assert (found.usage.total_tokens, found.choices[0].finish_reason) == (8, "length")
        with pytest.raises(openai.BadRequestError, match="ask for 5 at most") as refused:
            server.complete([5, 6, 7], temperature=0, max_tokens=6)
        assert refused.value.code == "context_length_exceeded"
        with pytest.raises(openai.BadRequestError, match="beam search"):
            server.complete([5, 6, 7])
    assert "takes 128 tokens" in invoke("serve", tmp_path, "--max-length", 129, "--port", free_port()).stderr


def test_concurrent_requests_share_steps_and_keep_their_answers(server, monkeypatch):
    def ask(number):
        keys = {"temperature": number % 2, "seed": number, "max_tokens": 4 + number, **ENDLESS}
        return streamed(server.chat([user("Say" + " owl" * number)], stream=True, **keys))

    alone = list(map(ask, range(8)))
    monkeypatch.setattr(batch, "MOST_ANSWERS", 6)
    with held_steps(server, monkeypatch) as (allowed, sizes), ThreadPoolExecutor(8) as pool:
        answers = pool.map(ask, range(8))
        until(lambda: sizes and len(server.batch.waiting) + len(server.batch.running) == 8)
        allowed.release(1000)
        assert list(answers) == alone
    assert (max(sizes), sum(sizes)) == (6, sum(range(4, 12)))


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_stops_its_generation(stream, server, monkeypatch):
    body = json.dumps({"prompt": "The", "max_tokens": 100, "stream": stream, **ENDLESS})
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"
    with held_steps(server, monkeypatch) as (allowed, sizes):
        with socket.create_connection(("127.0.0.1", server.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{body}".encode())
            allowed.release(2)
            until(lambda: len(sizes) == 3)
            (prompt,) = server.batch.running
            if stream:  # tokens are sent before the answer is whole
                assert connection.recv(100).startswith(b"HTTP/1.1 200")
        until(lambda: prompt.completion.is_abandoned)
    assert len(sizes) == 3


def test_a_timeout_or_a_failure_ends_only_its_request(llama, monkeypatch):
    with served(llama, timeout=0.5) as server:
        with held_steps(server, monkeypatch) as (allowed, sizes):
            allowed.release(1)
            with pytest.raises(openai.APIError, match="--timeout"):
                list(server.chat(stream=True, **ENDLESS))
            with pytest.raises(openai.InternalServerError, match="Stream the answer"):
                server.chat()
        assert len(sizes) <= 2
    with served(llama) as server:
        with monkeypatch.context() as patch, pytest.raises(openai.InternalServerError, match="ZeroDivisionError"):
            patch.setattr(server.batch.decoder, "logits", lambda groups: 1 / 0)
            server.chat(stream=True)
        assert server.chat().choices[0].message.content == server.predict({"messages": ASKED})


def test_tool_calls(server, monkeypatch):
    tools = [{"type": "function", "function": {"name": "f"}}]
    call = '{"name": "f", "arguments": {"a": 1}}'
    script(monkeypatch, f"So. {call}")
    whole = server.chat([user("a")], tools=tools, max_tokens=48).choices[0]
    with server.client.chat.completions.stream(model="", messages=[user("a")], tools=tools, max_tokens=48) as stream:
        joined = stream.get_final_completion().choices[0]
    for choice in whole, joined:
        (found,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", "So.")
        assert (found.function.name, json.loads(found.function.arguments)) == ("f", {"a": 1})
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "2"}
    assert server.chat([user("a"), whole.message, result], max_tokens=2).choices[0].message.content == "So"
    for text in ['{"name": "g", "arguments": {}}', f"{call} is it ", "a {"]:
        script(monkeypatch, text)
        assert streamed(server.chat([user("a")], tools=tools, max_tokens=48, stream=True)) == text


@pytest.mark.parametrize(
    ("name", "count"), [("qwen2_5", 2), ("qwen3", 2), ("llama3_1", 1), ("gemma", 0), ("glm4moe", 0)]
)
def test_calls_are_read_as_each_template_writes_them(name, count):
    writer = ChatWriter(tokenizer_for(name))
    form = CallFormat.of(writer)
    assert bool(form) == bool(count)
    if form:
        cities = [{"city": city} for city in ["Riga", "</tool_call> {"][:count]]
        calls = [{"type": "function", "function": {"name": "weather", "arguments": city}} for city in cities]
        chat = Chat([user("Hi"), assistant("") | {"tool_calls": calls}], TOOLS)
        text = writer.examples(chat, thinks=False)[-1][-1].text
        text = text[text.index(form.opening) : text.rindex("<")]
        assert [call.arguments for call in form.calls(text, ["weather"])] == cities


@pytest.mark.slow
def test_replicas_on_ray_serve_stream_too(llama, ray_instance):
    port = free_port()
    with serving(ModelRequest.of(llama, ["max_new_tokens=12"]), ServerOptions(port=port, replicas=2)):
        found = streamed(client_at(port).chat.completions.create(model="", messages=ASKED, stream=True))
    assert found == scarabs.load(llama).predict([{"messages": ASKED}], max_new_tokens=12)[0]["prediction"]
