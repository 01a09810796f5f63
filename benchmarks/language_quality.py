"""A small Llama from scratch on fairy tales; and a small chat model tuned to instructions, and to politeness."""

import tempfile
from pathlib import Path
from typing import Any

from common import arguments, report

import scarabs
from scarabs.core.console import console

PARTS = ["pretrain", "sft", "adapter", "dpo"]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def trained(task: str, data: Path, output: Path, name: str, **sections: Any) -> scarabs.Result:
    splits = {path.name.partition(".")[0]: path for path in data.glob("*.jsonl.gz")}
    job = {"task": task, "data": splits, "output_dir": output / name, "cluster": {"workers": 0}}
    return scarabs.train(job | sections)


def pretrain(data: Path, output: Path) -> list[str]:
    result = trained("pretrain", data / "fairy_tales", output, "tales")
    (sample,) = scarabs.load(result.model_dir).predict(
        {"text": "Once upon a time"}, max_new_tokens=60, temperature=0.7, seed=1
    )
    return [
        "`fairy_tales`",
        f"Test bits per byte {result.metrics['test']['bits_per_byte']:.3f}",
        f"{result.train_seconds:.0f}",
        repr(sample["prediction"]),
    ]


def sft(data: Path, output: Path) -> list[str]:
    folder = data / "instructions_sft"
    before, after = (
        trained("sft", folder, output, name, train=keys)
        for name, keys in (("start", {"max_steps": 0}), ("sft", {"epochs": 1}))
    )
    losses = " to ".join(f"{result.metrics['valid']['loss']:.3f}" for result in (before, after))
    return [
        "`instructions_sft`",
        f"Validation loss {losses}",
        f"{after.train_seconds:.0f}",
        stopping(after, folder),
    ]


def adapter(data: Path, output: Path) -> list[str]:
    """On the base model, which has never written the end of a turn."""
    folder = data / "instructions_sft"
    model = {"name": "HuggingFaceTB/SmolLM2-135M", "chat_template": CHATML, "lora": {}}
    result = trained("sft", folder, output, "adapter", model=model, train={"epochs": 1})
    loss = f"Validation loss {result.start['loss']:.3f} to {result.metrics['valid']['loss']:.3f}"
    return ["`instructions_sft`, an adapter", loss, f"{result.train_seconds:.0f}", stopping(result, folder)]


def stopping(result: scarabs.Result, folder: Path) -> str:
    """An answer that one more token leaves as it was has ended by itself."""
    model, asked = scarabs.load(result.model_dir), str(folder / "valid.jsonl.gz")
    short, long = (model.predict(asked, max_new_tokens=most, temperature=0) for most in (96, 97))
    stopped = sum(one["prediction"] == other["prediction"] for one, other in zip(short, long, strict=True))
    return f"{stopped} of {len(short)} answers end within 96 tokens"


def dpo(data: Path, output: Path) -> list[str]:
    result = trained("dpo", data / "politeness_dpo", output, "dpo", train={"max_steps": 20})
    return [
        "`politeness_dpo`",
        f"Validation reward accuracy {result.metrics['valid']['reward_accuracy']:.3f}",
        f"{result.train_seconds:.0f}",
        "",
    ]


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--keep", type=Path, help="a folder for the runs")
    options, console.quiet = parser.parse_args(), True
    with tempfile.TemporaryDirectory() as scratch:
        rows = (globals()[part](options.data, options.keep or Path(scratch)) for part in options.only)
        report(["Data", "Result", "Seconds of steps", "Answers"], rows)
