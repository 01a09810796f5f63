"""A tiny job for every registered task."""

import copy
from functools import cache

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForMaskedLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
    ViTImageProcessorPil,
)

import scarabs
from scarabs.core.task_registry import IMAGE_TASKS, LANGUAGE_TASKS, TABULAR_TASKS
from scarabs.simulate import click_log, findings, shapes
from tests import helpers, language

BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
STILL = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
TRANSFORMER = {"hidden_size": 32, "intermediate_size": 48, "encoder_layers": 1, "decoder_layers": 2, "dropout": 0.0}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2, "dropout_rate": 0.0}
RESNET = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
TEXT_TASKS = [
    "text_classification",
    "text_matching",
    "token_classification",
    "information_extraction",
    "question_answering",
]
# For each task that predicts a table's label, its column in `click_log`.
LABELS = {"ctr": "click", "tabular_classification": "device", "tabular_regression": "position"}


@cache
def tokenizer():
    """WordPiece, which cuts the longer words in two."""
    words = {
        word
        for row in findings(300)
        for key in ("text", "question", "sentence2", "target")
        for word in row[key].split()
    }
    words = sorted(word.strip(".?") for word in words)
    pieces = [piece for word in words for piece in ([word[:4], f"##{word[4:]}"] if len(word) > 5 else [word]) if piece]
    vocabulary = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", ".", "?", ",", *"北京上海在的人", *pieces])
    backend = Tokenizer(models.WordPiece({piece: at for at, piece in enumerate(vocabulary)}, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=False)
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=names, **special)


def save_bases(folder):
    """Models with no head, as on the hub."""
    torch.manual_seed(0)
    size = {"vocab_size": len(tokenizer())}
    bert = AutoConfig.for_model("bert", **BERT | STILL | size, max_position_embeddings=64, initializer_range=0.1)
    AutoModel.from_config(bert, add_pooling_layer=False).save_pretrained(folder / "bert")
    t5 = AutoConfig.for_model("t5", **T5 | size, eos_token_id=3, decoder_start_token_id=0)
    AutoModelForSeq2SeqLM.from_config(t5).save_pretrained(folder / "t5")
    tokenizer().save_pretrained(folder / "bert")
    (ended := copy.deepcopy(tokenizer())).eos_token = "[SEP]"
    ended.save_pretrained(folder / "t5")
    AutoModel.from_config(AutoConfig.for_model("vit", **BERT, image_size=32, patch_size=8)).save_pretrained(
        folder / "vit"
    )
    ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder / "vit")
    (folder / "llama").mkdir()
    language.save_base(folder / "llama", tie_word_embeddings=True)
    (masking := copy.deepcopy(tokenizer())).add_special_tokens({"mask_token": "[MASK]"})
    masking.save_pretrained(folder / "masked")
    bert.vocab_size = len(masking)
    AutoModelForMaskedLM.from_config(bert).save_pretrained(folder / "masked")
    return folder


def write_photos(folder, count):
    for number, row in enumerate(shapes(count)):
        (folder / row["label"]).mkdir(parents=True, exist_ok=True)
        (folder / row["label"] / f"{number:02}.png").write_bytes(row["image"])
    return str(folder)


def train(*arguments, **keys):
    return scarabs.train(job(*arguments, **keys))


def rows_of(task, count, seed=0):
    if task == "pretrain":
        return [{"text": language.story(seed + row, 4)} for row in range(count)]
    if task in LANGUAGE_TASKS:
        return {"dpo": language.pairs, "reward": language.pairs, "kto": language.verdicts}.get(task, language.chats)(
            count
        )
    if task in (*TEXT_TASKS, "seq2seq"):
        return findings(count, seed)
    if task == "masked_lm":
        return [{"text": row["text"]} for row in findings(count, seed)]
    if task in IMAGE_TASKS:
        return shapes(count, seed)
    return click_log(count, seed, users=9, items=12).drop_columns(["time", "price"]).to_pylist()


def job(folder, task, bases, rows=29, data=None, model=None, workers=0, **train):
    """`rows` is their number, or the rows themselves."""
    splits = (
        {"train": rows_of(task, rows), "valid": rows_of(task, rows)[:11]} if isinstance(rows, int) else {"train": rows}
    )
    base = "t5" if task == "seq2seq" else "vit" if task in IMAGE_TASKS else "bert" if task in TEXT_TASKS else "llama"
    base = "masked" if task == "masked_lm" else base
    keys = language.job(
        folder, task, str(bases / base), splits["train"], splits | (data or {}), model, workers, **train
    )
    if task in TABULAR_TASKS:
        assert task in LABELS, f"Add {task} to LABELS in tests/tasks.py."
        keys["data"]["labels"], keys["model"] = [LABELS[task]], {"config": helpers.SMALL}
    elif task == "retrieval":
        keys["model"] = {"config": helpers.SMALL}
    elif task == "pretrain":
        keys["data"]["max_length"] = 32
    return keys
