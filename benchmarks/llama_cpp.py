"""How closely llama.cpp follows transformers on models that were exported to GGUF. Needs `llama-server` on the PATH."""

import gzip
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import arguments, report
from language_quality import trained
from llama_server import TEXTS, Server, llama_server
from transformers import AutoModelForCausalLM, AutoTokenizer

from scarabs.core.console import console
from scarabs.inference.gguf import export_gguf

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, NEW_TOKENS = 20, 40


def column(file: Path, name: str) -> list[Any]:
    with gzip.open(file, "rt", encoding="utf-8") as lines:
        return [json.loads(line)[name] for line in lines]


def texts_of(data: Path) -> list[str]:
    """Made-up ones with many scripts and odd white space; then stories, sums and Chinese headlines."""
    tales = [part for tale in column(data / "fairy_tales/valid.jsonl.gz", "text") for part in tale.split("\n\n")]
    sums = [turn[0]["content"] for turn in column(data / "gsm8k_sft/valid.jsonl.gz", "completion")]
    headlines = column(data / "thucnews_titles/valid.jsonl.gz", "text")
    return [*TEXTS[:-1], *tales[:400], *sums[:200], *headlines[:400]]


class Reference:
    """A model under transformers in fp32, with its greedy answers. A prompt is text or a list of messages."""

    def __init__(self, name: str, prompts: list[Any]) -> None:
        self.tokenizer, self.prompts = AutoTokenizer.from_pretrained(name), prompts
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        self.prompt_ids = [self._ids(prompt) for prompt in prompts]
        self.answers = []
        for ids in self.prompt_ids:
            tokens = model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, do_sample=False)[0].tolist()
            before, after = (self.tokenizer.decode(part, skip_special_tokens=True) for part in (ids, tokens))
            self.answers.append(after[len(before) :])

    def _ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            return self.tokenizer(prompt).input_ids
        return self.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]

    def same_ids(self, server: Server, texts: list[Any]) -> str:
        same = sum((server.ids if isinstance(one, str) else server.chat_ids)(one) == self._ids(one) for one in texts)
        return f"{same:,} of {len(texts):,}"

    def same_answers(self, server: Server) -> str:
        same = 0
        for prompt, expected in zip(self.prompts, self.answers, strict=True):
            if isinstance(prompt, str):
                same += server.continued(prompt, NEW_TOKENS)["content"] == expected
            else:
                same += server.chat(prompt, NEW_TOKENS)["choices"][0]["message"]["content"] == expected
        return f"{same} of {len(self.prompts)}"


def compared(title: str, name: str, texts: list[Any], prompts: list[Any], scratch: Path) -> list[str]:
    reference, row = Reference(name, prompts), [title]
    for dtype in ("f16", "q8_0"):
        file = export_gguf(name, str(scratch / "model.gguf"), dtype=dtype).path
        with llama_server(file, "--ctx-size", "1024") as server:
            if dtype == "f16":
                row.append(reference.same_ids(server, texts))
            row += [reference.same_answers(server), f"{os.path.getsize(file) / 1e6:,.1f}"]
    return row


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options, console.quiet = parser.parse_args(), True
    texts, chats = texts_of(options.data), column(options.data / "instructions_sft/valid.jsonl.gz", "prompt")
    openings = [" ".join(tale.split()[:8]) for tale in column(options.data / "fairy_tales/test.jsonl.gz", "text")]
    with tempfile.TemporaryDirectory() as folder:
        scratch, runs = Path(folder), options.keep or Path(folder)
        base = trained("pretrain", options.data / "fairy_tales", runs, "tales", train={"max_steps": 200}).model_dir
        tuning = {"model": {"name": base}, "train": {"epochs": 2, "learning_rate": 1e-3}}
        tuned = trained("sft", options.data / "instructions_sft", runs, "tuned", **tuning).model_dir
        asked = [[{"role": "user", "content": text}] for text in TEXTS[:-1]] + chats[:PROMPTS]
        cases = [
            ("SmolLM2-135M-Instruct", SMOL, [*texts, *asked], chats[:PROMPTS]),
            ("A small Llama, pretrained", base, texts, openings[:PROMPTS]),
            ("That Llama after `sft`", tuned, [*asked, *chats[PROMPTS:]], chats[:PROMPTS]),
        ]
        header = ["Model", "Same ids", "Same text, f16", "MB", "Same text, Q8_0", "MB"]
        report(header, (compared(*case, scratch) for case in cases))
