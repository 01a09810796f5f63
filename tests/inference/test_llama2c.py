"""The export against a reader that knows only the two files, and computes as llama2.c's `run` does."""

import json
import random
import shutil
import struct

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from scarabs.inference import llama2c
from scarabs.models.loading import save_model
from scarabs.pretrained.tokenizer.pieces import model_format
from tests.commands.test_cli import invoke
from tests.helpers import snapshot
from tests.pretrained.test_tokenizer import BITS, CORPUS, ODD, learn

SIZES = {
    "vocab_size": 600,
    "hidden_size": 32,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16,
}


def logits_from_file(path, tokens):
    dim, hidden, layers, heads, kv_heads, vocab, length = np.fromfile(path, "<i4", 7)
    size, rest = dim // heads, np.fromfile(path, "<f4", offset=28).astype(float)

    def take(*shape):
        nonlocal rest
        taken, rest = np.split(rest, [np.prod(shape)])
        return taken.reshape(shape)

    def norm(x, weight):
        return weight * x / np.sqrt(np.mean(x * x, -1, keepdims=True) + 1e-5)

    embedding, before_attention = take(abs(vocab), dim), take(layers, dim)
    wq, wk, wv, wo = (take(layers, rows, dim) for rows in (dim, kv_heads * size, kv_heads * size, dim))
    before_mlp = take(layers, dim)
    w1, w2, w3 = take(layers, hidden, dim), take(layers, dim, hidden), take(layers, hidden, dim)
    last_norm, (cosines, sines) = take(dim), take(2, length, size // 2)
    head = embedding if vocab > 0 else take(-vocab, dim)
    assert not len(rest)
    turns = np.exp(1j * np.outer(range(length), 10000 ** -(np.arange(0, size, 2) / size)))
    np.testing.assert_allclose(cosines + 1j * sines, turns, atol=1e-5)

    x, count = embedding[tokens], len(tokens)
    for layer in range(layers):
        q, k, v = (
            (norm(x, before_attention[layer]) @ weight[layer].T).reshape(count, -1, size) for weight in (wq, wk, wv)
        )
        q, k = ((part.view(complex) * turns[:count, None]).view(float) for part in (q, k))
        mixed = []
        for number in range(heads):
            shared = number // (heads // kv_heads)
            weights = np.tril(np.exp(q[:, number] @ k[:, shared].T / np.sqrt(size)))
            mixed.append(weights / weights.sum(1, keepdims=True) @ v[:, shared])
        x = x + np.hstack(mixed) @ wo[layer].T
        gate, up = (norm(x, before_mlp[layer]) @ weight[layer].T for weight in (w1, w3))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w2[layer].T
    return norm(x, last_norm) @ head.T


def pieces_from_file(path):
    with path.open("rb") as file:
        (longest,), pieces = struct.unpack("<i", file.read(4)), []
        while entry := file.read(8):
            score, length = struct.unpack("<fi", entry)
            assert 0 < length <= longest
            pieces.append((file.read(length), score))
    return pieces


def encode(pieces, text):
    ids = {piece: number for number, (piece, _) in enumerate(pieces)}
    tokens = [1]
    for letter in map(str.encode, f" {text}"):
        tokens += [ids[letter]] if letter in ids else [byte + 3 for byte in letter]
    while True:
        joined = [ids.get(pieces[tokens[at]][0] + pieces[tokens[at + 1]][0]) for at in range(len(tokens) - 1)]
        scores = [-np.inf if number is None else pieces[number][1] for number in joined]
        if max(scores) <= -1e10:
            return tokens
        at = int(np.argmax(scores))
        tokens[at : at + 2] = [joined[at]]


def saved_model(folder, tokenizer, kind="llama", dtype=torch.float32, **config):
    shutil.copytree(tokenizer, folder)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **SIZES | config)).requires_grad_(False)
    for name, weight in model.named_parameters():
        # Embeddings small enough for the norm's epsilon to matter, and no weight that is all ones.
        weight.normal_(*(1, 0.3) if "norm" in name else (0, 0.005 if "embed" in name else 0.2))
        weight.copy_(weight.to(dtype))
    save_model(model, folder)
    if dtype != torch.float32:
        weights = {name: weight.to(dtype) for name, weight in load_file(folder / "model.safetensors").items()}
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        edit_config(folder, dtype=str(dtype).removeprefix("torch."))
    return model


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def export(folder, output):
    return invoke("export", folder, "--format", "llama2c", "--output", output)


def assert_refused(folder, message):
    before = snapshot(folder.parent)
    done = export(folder, folder.parent / "out")
    assert (done.exit_code, message in done.stderr) == (2, True), done.stderr
    assert snapshot(folder.parent) == before


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    learn(folder, CORPUS, vocab_size=600, special_tokens=["<|pad|>"])
    return folder


@pytest.fixture
def folder(tmp_path, tokenizer):
    saved_model(tmp_path / "model", tokenizer)
    return tmp_path / "model"


@pytest.mark.parametrize(
    "keys",
    [
        {"tie_word_embeddings": True, "rms_norm_eps": 1e-5},
        {"tie_word_embeddings": True, "rms_norm_eps": 1e-6, "num_key_value_heads": 1},
        {"tie_word_embeddings": False, "rms_norm_eps": 1e-4, "num_key_value_heads": 4},
        {"dtype": torch.bfloat16},
        {"kind": "mistral"},
    ],
    ids=str,
)
def test_the_file_gives_transformers_logits(tmp_path, tokenizer, keys):
    model = saved_model(tmp_path / "run/model", tokenizer, **keys)
    assert export(tmp_path / "run", tmp_path / "out").exit_code == 0
    tokens = random.Random(0).choices(range(600), k=16)
    expected = model(torch.tensor([tokens])).logits[0].numpy()
    found = logits_from_file(tmp_path / "out/model.bin", tokens)
    np.testing.assert_allclose(found, expected, atol=1e-4 * expected.std())
    assert (np.fromfile(tmp_path / "out/model.bin", "<i4", 7)[5] > 0) == model.config.tie_word_embeddings


def test_the_tokenizers_file_gives_transformers_ids(folder, tmp_path):
    export(folder, tmp_path / "out")
    pieces, fast = pieces_from_file(tmp_path / "out/tokenizer.bin"), AutoTokenizer.from_pretrained(folder)
    draw = random.Random(0)
    for _ in range(100):
        text = "a" * draw.randint(0, 1) + "".join(draw.choices(BITS + ODD, k=12)) + " "
        assert encode(pieces, text) == fast.encode(text)


def test_added_tokens_and_spare_rows_get_entries(tmp_path, tokenizer):
    saved_model(tmp_path / "model", tokenizer, vocab_size=603)
    fast = AutoTokenizer.from_pretrained(tokenizer)
    fast.add_tokens(["<|new|>"])
    fast.save_pretrained(tmp_path / "model")
    export(tmp_path / "model", tmp_path / "out")
    pieces = pieces_from_file(tmp_path / "out/tokenizer.bin")
    assert [text for text, _ in pieces[600:]] == [b"<|new|>", b"<unused 601>", b"<unused 602>"]
    assert all(score < -1e10 for _, score in pieces[:260] + pieces[600:])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3"}, "model_type is 'qwen3'"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "it is a LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "code of its own"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantized"),
        ({"attention_bias": True, "mlp_bias": True}, "no biases; mlp_bias is true"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"rms_norm_eps": 0.0}, "rms_norm_eps is 0"),
        ({"rope_parameters": None, "rope_theta": 5e5}, "rope_theta is 500000"),
        ({"rope_parameters": None, "rope_scaling": {"type": "linear", "factor": 2.0}}, "rope_type is 'linear'"),
        ({"head_dim": 16}, "head_dim is 16"),
        ({"num_key_value_heads": 3}, "does not divide"),
        ({"model_type": "mistral", "architectures": None, "sliding_window": 8}, "sliding_window is 8"),
        ({"max_position_embeddings": 2**26}, "32-bit index of keys"),
        ({"vocab_size": 2**26}, "32-bit index of embeddings"),
        ({"bos_token_id": 5, "eos_token_id": [6, 7]}, "bos_token_id is 5, not 1; eos_token_id is [6, 7], not 2"),
        ({"vocab_size": 599}, "600 tokens, but vocab_size is 599"),
        ({"num_hidden_layers": 3}, "do not fit its config.json"),
        ({"hidden_size": "wide"}, "config.json"),
    ],
)
def test_a_model_that_would_run_differently_is_refused(folder, changes, message):
    edit_config(folder, **changes)
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("part", "key", "value", "message"),
    [
        ("trainer_spec", "model_type", 1, "is not a BPE model"),
        ("trainer_spec", "bos_id", -1, "ids 0, 1 and 2"),
        (3, "piece", "<mask>", "bytes at ids 3 to 258"),
        ("normalizer_spec", "add_dummy_prefix", False, "a space before the text"),
        ("normalizer_spec", "remove_extra_whitespaces", True, "normalizes the text"),
        (300, "piece", "other", "id 300 is 'other' in tokenizer.model"),
    ],
)
def test_a_tokenizer_that_would_encode_differently_is_refused(folder, part, key, value, message):
    model = model_format().FromString((folder / "tokenizer.model").read_bytes())
    setattr(model.pieces[part] if isinstance(part, int) else getattr(model, part), key, value)
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    assert_refused(folder, message)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.model", "tokenizer.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_refused(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:100])
    assert_refused(folder, "Copy the whole folder again")
    (folder / name).unlink()
    if name != "tokenizer.json":
        assert_refused(folder, name)


def test_an_adapter_must_be_merged_first(folder):
    (folder / "adapter_config.json").write_text("{}")
    assert_refused(folder, "--format merged")


def test_only_a_whole_export_replaces_only_an_export(folder, tmp_path, monkeypatch):
    assert [export(folder, tmp_path / "out").exit_code for _ in range(2)] == [0, 0]
    before = snapshot(tmp_path)
    assert "holds other files" in export(folder, folder).stderr

    def disk_is_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(llama2c, "_write_tokenizer", disk_is_full)
    assert export(folder, tmp_path / "out").exit_code == 1
    assert snapshot(tmp_path) == before
