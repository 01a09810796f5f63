"""The export to GGUF, read back by other programs. Tests of llama.cpp itself need `llama-server` on the PATH."""

import json
import shutil
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast
from typer.testing import CliRunner

import scarabs
from benchmarks.llama_server import TEXTS, llama_server
from scarabs.cli import app
from scarabs.core.errors import InputError
from scarabs.core.settings.tokenizer import TokenizerSettings
from scarabs.inference.gguf import export_gguf
from scarabs.pretrained.causal.chats.template import INSTRUCTION_TEMPLATE
from scarabs.pretrained.tokenizer.chat import CHAT_TEMPLATE
from scarabs.pretrained.tokenizer.fast import fast_tokenizer
from scarabs.pretrained.tokenizer.pieces import learn_pieces
from tests.language import CHATML, CONFIGS, GROUPED, assistant, chats, save_base, story, tokenizer, train, user

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 32}
MODELS = {
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "llama3": (
        "llama",
        {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0, "original_max_position_embeddings": 32}},
    ),
    "linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 100.0, "factor": 2.0}}),
    "dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 2.0}}),
    "mistral": ("mistral", {"sliding_window": 64}),
    "qwen2": ("qwen2", {"rope_parameters": YARN}),
    "qwen3": ("qwen3", {"head_dim": 16, "vocab_size": 352}),
}
SIZE = len(tokenizer())
TOKENS = torch.randint(3, SIZE, (1, 48), generator=torch.Generator().manual_seed(0))
CONVERSATION = [user("Say cat 2"), assistant("cat cat"), user(" and  élan 猫\n")]


@pytest.fixture(autouse=True)
def qwen2(monkeypatch):
    monkeypatch.setitem(CONFIGS, "qwen2", GROUPED)


@pytest.fixture(scope="module")
def serve():
    """Serves a file with llama.cpp, which keeps keys and values in f32 as transformers does."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is not on the PATH")
    subprocess.run(["llama-server", "--version"], check=True, capture_output=True)
    return lambda file: llama_server(file, "--flash-attn", "off", "-ctk", "f32", "-ctv", "f32", "--ctx-size", "256")


def export(folder, dtype=None):
    return export_gguf(str(folder), f"{folder}.gguf", dtype=dtype).path


def fields(file):
    return {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}


def tensors(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def save_model(folder, name):
    """With norms and biases that matter."""
    kind, config = MODELS[name]
    model = AutoModelForCausalLM.from_pretrained(save_base(folder, kind, **config)).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model


def save_with(folder, words, **config):
    save_base(folder, vocab_size=len(words), eos_token_id=words.eos_token_id, **config)
    (folder / "chat_template.jinja").unlink()
    words.save_pretrained(folder)
    return folder


@contextmanager
def edited(file):
    content = json.loads(Path(file).read_text())
    yield content
    Path(file).write_text(json.dumps(content))


def split_by(pattern):
    letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), letters])


@cache
def merges_across_words():
    """Learnt without a pre-tokenizer's cuts, so that a cut in another place gives other ids."""
    backend, letters = Tokenizer(models.BPE()), pre_tokenizers.ByteLevel.alphabet()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=letters,
        max_token_length=4,
        show_progress=False,
    )
    backend.train_from_iterator(TEXTS, trainer)
    return backend.to_str()


def byte_level(splitter, takes_whole_words=False, normalizer=None, starts=False, added=(), **keys):
    backend = Tokenizer.from_str(merges_across_words())
    backend.pre_tokenizer, backend.normalizer, backend.decoder = splitter, normalizer, decoders.ByteLevel()
    backend.model.ignore_merges = takes_whole_words
    backend.add_tokens(list(added))
    if starts:
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    start = {"bos_token": "<s>"} if starts else {}
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", **start, **keys)


GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
BYTE_LEVEL = {
    "gpt-2": {"splitter": GPT2, "added": ["<new>", "two words"]},
    "smollm": {"splitter": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), GPT2])},
    # Another spelling of Qwen's pattern
    "qwen2": {"splitter": split_by(LLAMA3_WORDS.replace("{1,3}", "{1}")), "normalizer": normalizers.NFC()},
    "llama-bpe": {"splitter": split_by(LLAMA3_WORDS), "takes_whole_words": True, "starts": True},
    "smaug-bpe": {"splitter": split_by(LLAMA3_WORDS)},
}


@cache
def pieces(*special):
    return learn_pieces([story(0, 50), *TEXTS], TokenizerSettings(vocab_size=520, special_tokens=list(special)))


def ours(*special, template=None):
    words = fast_tokenizer(pieces(*special))
    words.chat_template = template
    return words


def chat_prompt(words):
    return words.apply_chat_template(CONVERSATION, add_generation_prompt=True)["input_ids"]


# The weights


@pytest.mark.parametrize("name", ["llama3", "qwen3"])
def test_the_file_describes_the_model(name, tmp_path):
    save_model(tmp_path / "model", name)
    with edited(tmp_path / "model/generation_config.json") as settings:
        settings |= {"do_sample": True, "temperature": 0.5, "top_k": 20, "eos_token_id": [0, 7]}
    found, kind = fields(file := export(tmp_path / "model")), MODELS[name][0]
    assert (found["general.architecture"], found["general.file_type"]) == (kind, gguf.LlamaFileType.MOSTLY_F16)
    sizes = ("block_count", "context_length", "feed_forward_length", "attention.head_count_kv", "attention.key_length")
    assert [found[f"{kind}.{key}"] for key in sizes] == [2, 128, 48, 2, 16 if kind == "qwen3" else 8]
    assert (found["general.sampling.temp"], found["general.sampling.top_k"]) == (0.5, 20)
    assert [found[f"tokenizer.ggml.{role}_token_id"] for role in ("eos", "eot", "eom")] == [0, 2, 7]
    assert found["tokenizer.chat_template"] == CHATML
    assert found["tokenizer.ggml.tokens"][:SIZE] == tokenizer().convert_ids_to_tokens(range(SIZE))
    types = [gguf.TokenType(number).name for number in found["tokenizer.ggml.token_type"]]
    assert types == ["CONTROL"] * 3 + ["NORMAL"] * (SIZE - 3) + ["UNUSED"] * (352 - SIZE if kind == "qwen3" else 0)
    assert ("output.weight" in tensors(file), "rope_freqs.weight" in tensors(file)) == (kind == "llama",) * 2


@pytest.mark.parametrize(("dtype", "error"), [("fp32", 0), ("f16", 2**-11), ("bfloat16", 2**-8), ("Q8_0", 2**-7)])
def test_weights_are_rounded_to_the_type_and_ordered_for_llama_cpp(dtype, error, tmp_path):
    model = save_model(tmp_path / "model", "biases")
    found, layer = tensors(export(tmp_path / "model", dtype)), model.model.layers[1]
    side_by_side = [head * 16 + half * 8 + row for head in range(2) for row in range(8) for half in range(2)]
    expected = {
        "output.weight": model.lm_head.weight,
        "blk.1.attn_k.weight": layer.self_attn.k_proj.weight[side_by_side],
        "blk.1.attn_k.bias": layer.self_attn.k_proj.bias[side_by_side],
        "blk.1.attn_v.weight": layer.self_attn.v_proj.weight,
        "blk.1.ffn_down.weight": layer.mlp.down_proj.weight,
        "blk.1.ffn_norm.weight": layer.post_attention_layernorm.weight,
    }
    for name, weight in expected.items():
        values = gguf.dequantize(found[name].data, found[name].tensor_type)
        np.testing.assert_allclose(values, weight, rtol=0, atol=error * weight.abs().max().item(), err_msg=name)
    wanted = {"fp32": "F32", "bfloat16": "BF16"}.get(dtype, dtype.upper())
    of_odd_rows = "F16" if dtype == "Q8_0" else wanted
    assert [found[name].tensor_type.name for name in expected] == [wanted, wanted, "F32", wanted, of_odd_rows, "F32"]
    assert len(found) == len(model.state_dict())


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_computes_what_transformers_does(name, serve, tmp_path):
    model = save_model(tmp_path / "model", name)
    expected = model(TOKENS).logits[0].log_softmax(-1)
    with serve(export(tmp_path / "model", "f32")) as server:
        for length in (1, 48):
            found = server.log_probabilities(TOKENS[0, :length].tolist(), top=50)
            np.testing.assert_allclose(list(found.values()), expected[length - 1, list(found)], atol=1e-3)


def test_the_context_ends_where_the_window_would_slide(tmp_path):
    assert fields(export(save_base(tmp_path / "model", "mistral")))["llama.context_length"] == 14


# Tokenizers


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_a_pre_tokenizer_is_known_by_what_it_does(name, tmp_path):
    found = fields(export(save_with(tmp_path / "model", byte_level(**BYTE_LEVEL[name]))))
    assert (found["tokenizer.ggml.pre"], found["tokenizer.ggml.add_bos_token"]) == (name, name == "llama-bpe")


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_llama_cpp_gives_the_ids_of_a_byte_level_tokenizer(name, serve, tmp_path):
    words = byte_level(**BYTE_LEVEL[name], chat_template=INSTRUCTION_TEMPLATE)
    texts = [*TEXTS, "a</s>b </s> c<new>two words <new>\n"]
    with serve(export(save_with(tmp_path / "model", words))) as server:
        assert list(map(server.ids, texts)) == words(texts).input_ids
        assert server.chat_ids(CONVERSATION) == chat_prompt(words)


def test_our_tokenizer_has_the_scores_of_sentencepiece(tmp_path):
    found = fields(export(save_with(tmp_path / "model", ours("<|sep|>"))))
    tokens, scores = found["tokenizer.ggml.tokens"], found["tokenizer.ggml.scores"]
    assert tokens == [piece.piece for piece in pieces("<|sep|>").pieces]
    merged = [
        (piece.score, scores[at]) for at, piece in enumerate(pieces("<|sep|>").pieces[260:], 260) if piece.piece[1:]
    ]
    assert [ours for _, ours in sorted(merged)] == sorted({ours for _, ours in merged})
    assert [gguf.TokenType(found["tokenizer.ggml.token_type"][at]).name for at in (2, 3, 258, 259, 260)] == [
        *("CONTROL", "BYTE", "BYTE", "CONTROL", "NORMAL")
    ]
    assert (found["tokenizer.ggml.add_space_prefix"], found["tokenizer.ggml.add_bos_token"]) == (True, True)


def test_llama_cpp_continues_text_as_a_model_pretrained_here_does(serve, tmp_path):
    model = {"tokenizer": {"vocab_size": 400}, "config": GROUPED}
    rows = [{"text": text} for text in [story(0, 200), *TEXTS[:-1]]]
    folder = train(tmp_path / "run", "pretrain", "llama", rows, {"max_length": 32}, model, max_steps=20).model_dir
    words, asked = AutoTokenizer.from_pretrained(folder), {"text": "The cat"}
    expected = scarabs.load(folder).predict(asked, max_new_tokens=12)[0]["prediction"]
    with serve(export(tmp_path / "run")) as server:
        assert list(map(server.ids, TEXTS)) == words(TEXTS).input_ids
        assert server.continued("The cat", 12)["content"] == expected != ""


CHAT_TOKENIZERS = {
    "ours": ((), CHAT_TEMPLATE),
    "special roles": (("<|user|>", "<|assistant|>"), CHAT_TEMPLATE),
    "starts with text": (
        (),
        "{% for m in messages %}{{ m.role }}: {{ m.content + eos_token + pad_token }}{% endfor %}",
    ),
}


@pytest.mark.parametrize("name", CHAT_TOKENIZERS)
def test_llama_cpp_gives_a_chat_the_ids_of_our_tokenizer(name, serve, tmp_path, capsys):
    special, template = CHAT_TOKENIZERS[name]
    words = ours(*special, template=template)
    with serve(export(save_with(tmp_path / "model", words))) as server:
        assert server.chat_ids(CONVERSATION) == chat_prompt(words)
        texts = [*TEXTS[:-1], "a</s>b </s> c"]
        plain = [[token for token in ids if token != 1] for ids in words(texts).input_ids]
        assert [[token for token in server.ids(f" {text}") if token != 1] for text in texts] == plain
    assert "Begin a plain prompt with a space" in capsys.readouterr().err


def with_rules(words, **rules):
    for name, rule in rules.items():
        setattr(words.backend_tokenizer, name, rule)
    return words


def with_fewer_merges():
    rules = json.loads(ours().backend_tokenizer.to_str())
    del rules["model"]["merges"][::2]
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(json.dumps(rules)), eos_token="</s>")


UNLIKE = {
    "four digits": (lambda: byte_level(split_by(LLAMA3_WORDS.replace("{1,3}", "{1,4}"))), "pre-tokenizer"),
    "marks in words": (lambda: byte_level(split_by(LLAMA3_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+"))), "pre-tok"),
    "one more letter": (lambda: byte_level(split_by(f"ꙮ|{LLAMA3_WORDS}")), "pre-tokenizer"),
    "a space first": (lambda: byte_level(pre_tokenizers.ByteLevel(add_prefix_space=True)), "pre-tokenizer"),
    "whole words": (lambda: byte_level(GPT2, takes_whole_words=True), "pre-tokenizer"),
    "NFKC": (lambda: byte_level(GPT2, normalizer=normalizers.NFKC()), "normalizer"),
    "rstrip": (lambda: byte_level(GPT2, added=[AddedToken("<a>", rstrip=True)]), "'<a>' removes the spaces"),
    "single word": (lambda: byte_level(GPT2, added=[AddedToken("ab", single_word=True)]), "'ab' is not recognised"),
    "split pieces": (lambda: with_rules(ours(), pre_tokenizer=pre_tokenizers.Metaspace()), "unlike SentencePiece"),
    "fewer merges": (with_fewer_merges, "unlike SentencePiece"),
    "unigram": (lambda: with_rules(ours(), model=models.Unigram([(str(n), 0.0) for n in range(9)])), "is Unigram"),
}


@pytest.mark.parametrize("name", UNLIKE)
def test_a_tokenizer_that_llama_cpp_cannot_reproduce_is_refused(name, tmp_path):
    make, reason = UNLIKE[name]
    with pytest.raises(InputError, match=f"cannot give the ids .*{reason}"):
        export(save_with(tmp_path / "model", make()))
    assert not list(tmp_path.glob("*.gguf"))


# Adapters, and the command


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """An adapter with tokens of its own, one of which ends a turn."""
    folder = tmp_path_factory.mktemp("tuned")
    template = CHATML.replace("<|im_end|>", "<over>")
    model = {"lora": {"rank": 8}, "add_tokens": ["<new>", "<over>"], "chat_template": template}
    rows = [{"messages": [user("Say <new>"), assistant("cat <new>")]}] * 2
    train(folder / "run", "sft", save_base(folder / "base"), rows, None, model, max_steps=25, learning_rate=0.03)
    return folder / "run"


def command(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)])


def test_an_adapter_is_folded_in(tuned, tmp_path):
    assert command(tuned, "--format", "gguf", "--dtype", "f32", "--output", tmp_path / "out").exit_code == 0
    found, model = tensors(tmp_path / "out/model.gguf"), scarabs.load(tuned).model
    np.testing.assert_array_equal(found["blk.0.ffn_up.weight"].data, model.model.layers[0].mlp.up_proj.weight.data)
    np.testing.assert_array_equal(found["output.weight"].data, model.lm_head.weight.data)
    described = fields(tmp_path / "out/model.gguf")
    assert described["tokenizer.ggml.tokens"][SIZE:] == ["<new>", "<over>"]
    assert described["tokenizer.ggml.token_type"][SIZE:] == [gguf.TokenType.USER_DEFINED, gguf.TokenType.CONTROL]
    assert (described["tokenizer.ggml.eot_token_id"], described["llama.vocab_size"]) == (SIZE + 1, SIZE + 2)


def test_an_adapter_on_a_base_in_4_bits_is_folded_into_that(tmp_path):
    model = {"lora": {"rank": 2}, "quantize": "nf4"}
    train(tmp_path / "run", "sft", save_base(tmp_path / "base"), chats(6), None, model, max_steps=2, learning_rate=0.03)
    found = torch.tensor(tensors(export(tmp_path / "run", "f32"))["blk.1.ffn_up.weight"].data)
    layer = scarabs.load(tmp_path / "run").model.model.layers[1].mlp.up_proj
    torch.testing.assert_close(found, layer(torch.eye(32)).T)


def test_llama_cpp_answers_as_the_tuned_model_does_and_stops(tuned, serve):
    with serve(export(tuned)) as server:
        (choice,) = server.chat([user("Say <new>")], 20)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("cat <new>", "stop")


@pytest.mark.parametrize(
    ("kind", "config", "reason"),
    [
        ("gpt2", {}, "is a 'gpt2' model, and the export to GGUF takes 'llama'"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 8.0}}, "YaRN's beta_fast"),
        ("llama", {"vocab_size": 300}, f"{SIZE} tokens, and the model has rows for 300"),
        ("qwen3", MODELS["llama3"][1], "rope_type is 'llama3'"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen2", {"head_dim": 16}, "head_dim is 16"),
    ],
)
def test_a_model_that_llama_cpp_would_compute_differently_is_refused_unread(kind, config, reason, tmp_path):
    folder = save_base(tmp_path / "model", kind, **config)
    Path(folder, "model.safetensors").write_bytes(b"not read")
    with pytest.raises(InputError, match=reason):
        export(folder)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda weights: weights["lm_head.weight"][3].fill_(1e5), "output.weight has values up to 1e.05.*bf16"),
        (lambda weights: weights["lm_head.weight"][3].fill_(torch.nan), "output.weight has values that are not finite"),
        (lambda weights: weights.pop("model.norm.weight"), "lacks the weights 'model.norm.weight'"),
    ],
    ids=["large", "nan", "missing"],
)
def test_bad_weights_are_refused_and_an_earlier_file_stays(change, reason, tmp_path):
    folder = save_base(tmp_path / "model")
    (tmp_path / "model.gguf").write_text("earlier")
    weights = load_file(f"{folder}/model.safetensors")
    change(weights := {name: weight.clone() for name, weight in weights.items()})
    save_file(weights, f"{folder}/model.safetensors")
    with pytest.raises(InputError, match=reason):
        export(folder)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model", "model.gguf"]
    assert (tmp_path / "model.gguf").read_text() == "earlier"


def test_the_command_names_what_is_wrong(llama, trained, tmp_path):
    def refusal(model, *options, output=tmp_path / "out"):
        done = command(model, "--output", output, *options)
        assert done.exit_code == 2, done.exception
        return done.output

    assert "no --dtype 'q4_k'" in refusal(llama, "--format", "gguf", "--dtype", "q4_k")
    assert "no --dtype 'q8_0'" in refusal(llama, "--format", "merged", "--dtype", "q8_0")
    assert "no --dtype 'f16'" in refusal(llama, "--format", "llama2c", "--dtype", "f16")
    assert "a model for 'ctr'" in refusal(trained.model_dir, "--format", "gguf")
    assert "holds other files" in refusal(llama, "--format", "gguf", output=llama)
    assert "is not a folder" in refusal(tmp_path / "absent", "--format", "gguf")
    assert "pass --dtype" in refusal(llama, "--format", "merged")
    with edited(f"{save_base(tmp_path / 'scorer')}/config.json") as config:
        config["architectures"] = ["LlamaForSequenceClassification"]
    assert "takes causal language models" in refusal(tmp_path / "scorer", "--format", "gguf")


# --format merged, in other types


def types_in(folder):
    return {weight.dtype for weight in load_file(f"{folder}/model.safetensors").values()}


def test_a_merged_model_has_the_type_of_its_base(llama, tmp_path):
    assert command(llama, "--format", "merged", "--dtype", "bf16", "--output", tmp_path / "base").exit_code == 0
    assert types_in(tmp_path / "base") == {torch.bfloat16}
    assert scarabs.load(tmp_path / "base").predict({"prompt": "Say"}, max_new_tokens=1)
    first = train(tmp_path / "first", "sft", str(tmp_path / "base"), chats(6), None, {"lora": {}}, max_steps=1)
    second = train(tmp_path / "second", "sft", first.model_dir, chats(6), None, {"lora": {}}, max_steps=1)
    assert command(second.model_dir, "--format", "merged", "--output", tmp_path / "own").exit_code == 0
    assert command(second.model_dir, "--format", "merged", "--dtype", "f32", "-o", tmp_path / "exact").exit_code == 0
    assert (types_in(tmp_path / "own"), types_in(tmp_path / "exact")) == ({torch.bfloat16}, {torch.float32})
    own, exact = (AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in ("own", "exact"))
    torch.testing.assert_close(own.state_dict(), exact.bfloat16().state_dict(), rtol=0, atol=0)


def test_a_whole_model_or_its_checkpoint_is_exported_in_another_type(llama, tmp_path):
    result = train(tmp_path / "run", "sft", llama, chats(6), max_steps=1)
    (checkpoint,) = (tmp_path / "run/checkpoints").iterdir()
    expected = pytest.approx(scarabs.load(result.model_dir).evaluate(chats(6)), rel=5e-3)
    for name, folder in {"model": result.model_dir, "checkpoint": checkpoint}.items():
        assert command(folder, "--format", "merged", "--dtype", "fp16", "--output", tmp_path / name).exit_code == 0
        assert types_in(tmp_path / name) == {torch.float16}
        assert [file.name for file in (tmp_path / name).glob("*.safetensors")] == ["model.safetensors"]
        assert scarabs.load(tmp_path / name).evaluate(chats(6)) == expected
