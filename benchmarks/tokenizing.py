"""Seconds from a JSON Lines file to tokens on disk, as a whole process, beside `datasets.map`."""

import json
import sys
import tempfile
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M"


def with_datasets(name: str, file: str, processes: int) -> None:
    """At its best it has a process a core, and stores nothing but the ids."""
    import datasets
    from transformers import AutoTokenizer

    tokenizer, keys = AutoTokenizer.from_pretrained(name), {"return_attention_mask": False} if processes else {}
    with tempfile.TemporaryDirectory() as cache:
        rows = datasets.load_dataset("json", data_files=file, split="train", cache_dir=cache)
        rows = rows.map(
            lambda batch: tokenizer(batch["text"], **keys),
            batched=True,
            remove_columns=rows.column_names,
            num_proc=processes or None,
        )
        print(sum(len(chunk.flatten()) for chunk in rows.data["input_ids"].chunks))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--one"]:
        sys.exit(with_datasets(sys.argv[2], sys.argv[3], int(sys.argv[4])))
    from common import HERE, arguments, own_tokenizer, report, run_timed
    from made_up import repeated_text

    from scarabs.core.machine import cores

    parser = arguments(__doc__, data=True)
    parser.add_argument("--megabytes", type=int, default=100)
    parser.add_argument("--only", choices=["SmolLM2", "SentencePiece"])
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        text = str(repeated_text(options.data, options.megabytes, Path(folder, "text.jsonl")))
        for kind in [options.only] if options.only else ["SmolLM2", "SentencePiece"]:
            name = MODEL if kind == "SmolLM2" else own_tokenizer(options.data, Path(folder, "tokenizer"))
            model = {"name": "llama", "tokenizer": name}
            job = {"task": "pretrain", "data": {"train": text, "valid_fraction": 0}, "model": model}
            peer = sys.executable, __file__, "--one", name, text
            runs = {
                "`datasets.map`, batched": run_timed(*peer, 0, is_peer=True),
                "`datasets.map`, a process a core": run_timed(*peer, cores(), is_peer=True),
                "scarabs": run_timed(sys.executable, HERE / "prepare_only.py", json.dumps(job)),
            }
            best = min(seconds for tool, (seconds, _) in runs.items() if tool != "scarabs")
            rows += [
                [kind, tool, f"{took:.1f}", f"{best / took:.2f}", f"{count:,}"] for tool, (took, count) in runs.items()
            ]
    report(["Tokenizer", "Tokenized by", "Seconds", "Times `datasets` at its best", "Tokens"], rows)
