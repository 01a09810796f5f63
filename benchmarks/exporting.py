"""CPU seconds and peak memory of `scarabs export`, for a Llama with random weights in bf16 and an adapter on it."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SIZES = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 16, "num_attention_heads": 12}
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTS = [("base", "gguf", "f16"), ("base", "gguf", "q8_0"), ("adapter", "gguf", "f16"), ("adapter", "merged", "bf16")]


def save_models(folder: Path) -> None:
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = LlamaConfig(**SIZES, vocab_size=len(tokenizer), name_or_path=str(folder / "base"))
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder / "base")
    tokenizer.save_pretrained(folder / "base")
    adapter = LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False)
    get_peft_model(model, adapter).save_pretrained(folder / "adapter")


def measured(model: Path, format: str, dtype: str) -> list[str]:
    with tempfile.TemporaryDirectory() as output:
        command = ["-m", "scarabs", "export", str(model), "--format", format, "--dtype", dtype, "--output", output]
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, *command], stderr=subprocess.DEVNULL).pid, 0)
        if status:
            sys.exit(f"This failed: {command}")
        size = sum(file.stat().st_size for file in Path(output).iterdir())
    seconds, peak = usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024
    return [model.name, f"`{format}`, {dtype}", f"{size / 1e6:,.0f}", f"{seconds:.0f}", f"{peak / 1e6:,.0f}"]


if __name__ == "__main__":
    if sys.argv[1:2] == ["--save"]:
        sys.exit(save_models(Path(sys.argv[2])))
    with tempfile.TemporaryDirectory() as scratch:
        # A child's peak starts at its parent's, so this process stays small until all have run.
        subprocess.run([sys.executable, __file__, "--save", scratch], check=True)
        rows = [measured(Path(scratch, name), format, dtype) for name, format, dtype in EXPORTS]
    from common import report

    report(["Model", "Format", "MB written", "CPU seconds", "Peak MB"], rows)
