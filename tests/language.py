"""Tiny language models and their data."""

import json
from functools import cache

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import scarabs
from scarabs.core.job_file import load_job
from scarabs.core.storage import Place
from scarabs.core.task_registry import new_task
from scarabs.data.splits import map_in_threads, open_splits
from scarabs.training.preparation.prepare import prepare

ANIMALS = ["cat", "dog", "owl", "fox", "hen", "élan", "猫"]
CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 128}
GROUPED = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GROUPED,
    "qwen3": GROUPED | {"head_dim": 8, "tie_word_embeddings": True},
    "gpt2": SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "gemma2": GROUPED
    | {"head_dim": 8, "sliding_window": 5, "final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.1},
    "mistral": GROUPED | {"sliding_window": 14},  # shorter than some examples
    "cohere": GROUPED | {"logit_scale": 3.0},
    "granite": GROUPED | {"logits_scaling": 0.25},
    "phi": GROUPED,  # its head has a bias
    "lfm2": GROUPED | {"layer_types": ["conv", "full_attention"]},  # its convolution sees across packed examples
}
SAMPLING = {"rewards": ["pattern_match"], "pattern": "[a-e]", "generations": 3, "max_new_tokens": 5}


def story(seed, sentences=12):
    random = np.random.default_rng(seed)
    return " ".join(f"The {a} saw the {b}." for a, b in random.choice(ANIMALS, (sentences, 2)))


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chats(count):
    asked = [(ANIMALS[row % 7], 1 + row % 3) for row in range(count)]
    return [{"prompt": [user(f"Say {word} {n}")], "completion": [assistant(" ".join([word] * n))]} for word, n in asked]


def pairs(count):
    return [
        {
            "prompt": row["prompt"],
            "chosen": [assistant(f"Please: {row['completion'][0]['content']}")],
            "rejected": row["completion"],
        }
        for row in chats(count)
    ]


def verdicts(count):
    judged = [(row, number % 2 == 0) for number, row in enumerate(pairs(count))]
    return [
        {"prompt": row["prompt"], "completion": row["chosen" if is_good else "rejected"], "label": is_good}
        for row, is_good in judged
    ]


@cache
def tokenizer():
    """Byte-level, with its end token as its padding token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special, letters = ["<|end|>", "<|im_start|>", "<|im_end|>"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=special, initial_alphabet=letters, show_progress=False)
    backend.train_from_iterator([story(0, 200), "user assistant Say Please\n\n" * 50], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<|end|>", chat_template=CHATML
    )


def save_base(folder, kind="llama", **config):
    torch.manual_seed(0)
    ids = {"vocab_size": len(tokenizer()), "bos_token_id": None, "eos_token_id": 0, "pad_token_id": None}
    config = AutoConfig.for_model(kind, **CONFIGS[kind] | ids | {"initializer_range": 0.15} | config)
    model = AutoModelForCausalLM.from_config(config)
    if (bias := model.get_output_embeddings().bias) is not None:
        torch.nn.init.normal_(bias)
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def job(folder, task, base, rows, data=None, model=None, workers=0, **train):
    train = {
        "batch_size": 6,
        "precision": "fp32",
        "log_every": 1,
        "learning_rate": 3e-3,
        "schedule": "constant",
        "warmup_steps": 0,
        "report": False,
        **(SAMPLING if task == "grpo" else {}),
        **train,
    }
    return {
        "task": task,
        "output_dir": str(folder),
        "data": {"train": rows, **({} if "valid" in (data or {}) else {"valid_fraction": 0}), **(data or {})},
        "model": {"name": base, **(model or {})},
        "train": train,
        "cluster": {"workers": workers, "device": "cpu", "cpus_per_worker": 1},
    }


def train(*arguments, **keys):
    return scarabs.train(job(*arguments, **keys))


def prepared(folder, *arguments, **keys):
    checked = load_job(job(folder / "run", *arguments, **keys))
    sources = open_splits(checked, "documents")
    new_task(checked.task).check_input(checked, sources, None)
    return prepare(checked, sources, None, Place.of(folder / "cache"), "key", map_in_threads)


def examples(found):
    split = found.splits["train"]
    return split.take(np.arange(len(split))).to_pylist()


def marked(found, column="tokens"):
    """Each example's text, with what is learnt in «guillemets»."""
    texts, decode = [], found.task().encoder.tokens.tokenizer.decode
    for tokens in (np.array(example[column]) for example in examples(found)):
        runs = np.split(tokens, np.flatnonzero(np.diff(tokens >= 0)) + 1)
        texts.append("".join(f"«{decode(run)}»" if run[0] >= 0 else decode(~run) for run in runs))
    return texts
