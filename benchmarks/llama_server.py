"""llama.cpp's server on this machine's loopback interface, for comparing it with transformers. Tests use it too."""

import json
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

GREEDY = {"temperature": 0, "cache_prompt": False}
A_LETTER = {"grammar": "root ::= [a-z]"}  # the server holds back or rejects an answer that ends within a letter
TEXTS = [
    "Once upon a time, there was a cat.",
    "I'm sure they've SEEN it; DON'T you think she'll say he'D know?",
    "Ünïcödé façade, İstanbul, straße, ǅ and ʰ",
    "Привет, мир! Γειά σου κόσμε. שלום עולם. مرحبا بالعالم",  # noqa: RUF001
    "你好，世界。こんにちは、カタカナ。안녕하세요. สวัสดีครับ नमस्ते दुनिया",  # noqa: RUF001
    "😀😃 👨‍👩‍👧‍👦 🇳🇴 ❤️ 𝒳𝔶 \U0001fae0",  # noqa: RUF001
    "3.14159 1234567890 1,000,000 0x1F 2024-01-31 ٣٤٥ ²³ ½ Ⅷ ７８ a1b22c333",  # noqa: RUF001
    "a  b   c    d" + " " * 17 + "e" + " " * 70 + "f   ",
    "a\n\nb\n\n\n  c \n \n\td\t\t\r\n\r\ne\xa0f\u3000g\u2028h\n",
    "def f(x):\n    if x >= 1:\n        return {'a': [x**2]}  # ok!!!\n\n\n",
    "https://example.com/a_b?c=1&d=<e>|f~g `h` \\n <0x41> [PAD7]",
    " a leading space",
    "\n\na leading line",
    "",
]


@dataclass
class Server:
    port: int

    def call(self, path: str, **body: Any) -> Any:
        with closing(HTTPConnection("127.0.0.1", self.port, timeout=600)) as connection:
            connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
            response = connection.getresponse()
            answer = json.loads(response.read())
        if response.status != 200:
            raise ConnectionError(answer)
        return answer

    def ids(self, text: str) -> list[int]:
        return self.call("/tokenize", content=text, add_special=True)["tokens"]

    def continued(self, prompt: str | list[int], tokens: int) -> dict[str, Any]:
        return self.call("/completion", prompt=prompt, n_predict=tokens, return_tokens=True, **GREEDY)

    def log_probabilities(self, prompt: list[int], top: int) -> dict[int, float]:
        """Of the likeliest next tokens."""
        answer = self.call("/completion", prompt=prompt, n_predict=1, n_probs=top, **GREEDY, **A_LETTER)
        return {entry["id"]: entry["logprob"] for entry in answer["completion_probabilities"][0]["top_logprobs"]}

    def chat(self, messages: list[dict[str, Any]], tokens: int, **options: Any) -> dict[str, Any]:
        return self.call("/v1/chat/completions", messages=messages, max_tokens=tokens, **GREEDY, **options)

    def chat_ids(self, messages: list[dict[str, Any]]) -> list[int]:
        """The prompt that `chat` gives the model."""
        ids = self.ids(self.call("/apply-template", messages=messages)["prompt"])
        assert len(ids) == self.chat(messages, 1, **A_LETTER)["usage"]["prompt_tokens"]
        return ids


@contextmanager
def llama_server(file: object, *options: str) -> Iterator[Server]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        server = Server(probe.getsockname()[1])
    command = ["llama-server", "--model", str(file), "--host", "127.0.0.1", "--port", str(server.port), "--jinja"]
    command += ["--offline", "--no-warmup", "--threads", "1", "--parallel", "1", "--threads-http", "2", *options]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with suppress(OSError):
                    server.call("/health")
                    break
                time.sleep(0.02)
            else:
                log.seek(0)
                raise RuntimeError(f"llama-server did not start: {log.read()[-2000:]}")
            yield server
        finally:
            process.kill()
            process.wait()
