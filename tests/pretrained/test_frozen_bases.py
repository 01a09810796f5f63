"""Frozen models in half precision and in 4 bits, beside transformers' own with the same values in fp32."""

import sys
from unittest.mock import patch

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import scarabs
from scarabs.core.errors import InputError
from scarabs.inference.merged import export_merged
from scarabs.pretrained import building, compact_layers
from scarabs.pretrained.frozen import Frozen
from scarabs.pretrained.named import Named
from tests import language, tasks
from tests.helpers import assert_same_weights, weights
from tests.language import chats, pairs, train
from tests.pretrained.causal import test_experts
from tests.pretrained.causal.test_language_loss import ONE_STEP, labelled_alone

LORA = {"lora": {"rank": 2}}
QLORA = LORA | {"quantize": "nf4"}
TOKENS = torch.tensor([[5, 6, 7, 8, 9]])


def save_in_bf16(folder, kind="llama", **config):
    with patch.dict(language.CONFIGS, test_experts.CONFIGS):
        language.save_base(folder, kind, **config)
    AutoModelForCausalLM.from_pretrained(folder).bfloat16().save_pretrained(folder / "bf16")
    language.tokenizer().save_pretrained(folder / "bf16")
    return str(folder / "bf16")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """It ends its turns already, so an adapter trains no rows of its embeddings."""
    return save_in_bf16(tmp_path_factory.mktemp("half"), hidden_size=64, tie_word_embeddings=True, eos_token_id=2)


def in_fp32(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@torch.no_grad()
def dequantised(folder):
    model = in_fp32(folder)
    for name, weight in model.named_parameters():
        if weight.ndim > 1 and (".layers." in name or ".h." in name) and not name.endswith("mlp.gate.weight"):
            matrix = weight.T if ".h." in name else weight  # GPT-2 stores them transposed
            matrix.copy_(dequantize_4bit(*quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")))
    return model


def bytes_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def outputs_and_gradient(model):
    states = torch.randn(1, 5, model.config.hidden_size, generator=torch.Generator().manual_seed(0)).requires_grad_()
    logits = model(inputs_embeds=states).logits
    return model(TOKENS).logits, logits, torch.autograd.grad(logits.float().square().sum(), states)[0]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral"])
def test_a_frozen_model_computes_what_the_whole_one_does(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(compact_layers, "_WEIGHTS_IN_A_TILE", 512)
    folder = save_in_bf16(tmp_path, kind)
    for frozen, whole, share in (Frozen(), in_fp32(folder), 0.6), (Frozen(quantize=True), dequantised(folder), 0.42):
        model = building.loaded(Named(folder), {}, frozen=frozen)
        assert bytes_of(model) < share * bytes_of(whole)
        torch.testing.assert_close(outputs_and_gradient(model), outputs_and_gradient(whole), rtol=1e-4, atol=1e-3)


def test_rounding_a_base_beforehand_is_what_autocast_does(base, llama):
    with torch.autocast("cpu", torch.bfloat16):
        for folder in base, llama:
            model, whole = building.loaded(Named(folder), {}, frozen=Frozen(torch.bfloat16)), in_fp32(folder)
            assert {weight.dtype for weight in model.parameters() if weight.ndim > 1} == {torch.bfloat16}
            assert torch.equal(outputs_and_gradient(model)[1], outputs_and_gradient(whole)[1])


def test_the_4_bit_weights_are_those_that_transformers_makes(base):
    settings = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    theirs = AutoModelForCausalLM.from_pretrained(base, quantization_config=settings).model.layers[1].mlp.up_proj.weight
    ours = building.loaded(Named(base), {}, frozen=Frozen(quantize=True)).model.layers[1].mlp.up_proj
    assert torch.equal(ours.stored, theirs.data.flatten())
    assert torch.equal(ours.scales, theirs.quant_state.absmax)


def test_no_expanded_matrix_is_kept_for_the_backward_pass(base):
    model, kept = building.loaded(Named(base), {}, frozen=Frozen(quantize=True)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        model(inputs_embeds=torch.ones(1, 2, 64, requires_grad=True))
    assert 0 < max(kept) < 32 * 64


@pytest.mark.parametrize(
    ("kind", "precision", "tolerance"), [("llama", "fp32", 1e-4), ("llama", "bf16", 0.05), ("mixtral", "fp32", 1e-4)]
)
def test_gradients_after_a_validation_are_those_of_the_dequantised_model(kind, precision, tolerance, tmp_path):
    base = save_in_bf16(tmp_path / "base", kind, **{"router_aux_loss_coef": 0.0} if kind == "mixtral" else {})
    tmp_path = tmp_path / "run"
    rows, keys = chats(4), ONE_STEP | {"learning_rate": 1e-9, "precision": precision}
    result = train(tmp_path, "sft", base, rows, {"valid": rows[:2]}, QLORA, **keys)
    assert result.start  # which was scored before the step
    model = PeftModel.from_pretrained(dequantised(base), tmp_path / "model", is_trainable=True)
    batches = [labelled_alone(row["prompt"], row["completion"]) for row in rows]
    targets = sum(int((batch["labels"] >= 0).sum()) for batch in batches)
    sum(model(**batch, num_items_in_batch=targets).loss for batch in batches).backward()
    # The B matrices start at zero, so they hold the whole of a step that is too small to move anything else.
    trained = [parameter for name, parameter in model.named_parameters() if "lora_B" in name]
    step, gradient = (torch.cat([x.flatten() for x in own]) for own in (trained, [x.grad for x in trained]))
    assert (step / -1e-9 - gradient).norm() < tolerance * gradient.norm()


@pytest.mark.parametrize(("model", "most"), [(LORA, 0.55), (QLORA | {"add_tokens": ["<new>"]}, 0.6), (QLORA, 0.33)])
def test_a_run_never_holds_its_base_whole_and_continues_exactly(model, most, base, tmp_path):
    whole, held, compact = bytes_of(in_fp32(base)), [], building.compact

    def measured(model, dtype):
        model = compact(model, dtype)
        held.append(bytes_of(model) - sum(x.nbytes for x in model.parameters() if x.requires_grad and x.ndim > 1))
        return model

    with (
        patch("scarabs.pretrained.frozen.compact", measured),
        patch.object(building, "compact", measured),
        patch.object(building, "with_cloned_weights", None),  # through which any model in fp32 comes
    ):
        for name, steps in ("broken", 1), ("broken", 2), ("whole", 2):
            train(tmp_path / name, "sft", base, chats(6), model=model, precision="bf16", max_steps=steps)
    assert len(held) == 6  # each run's model, and its proof's
    assert max(held[::2]) < most * whole
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")


@pytest.fixture(scope="module")
def qlora(base, tmp_path_factory):
    rows = chats(6)
    return train(tmp_path_factory.mktemp("qlora"), "sft", base, rows, {"valid": rows}, QLORA, max_steps=3)


def test_a_4_bit_run_is_scored_and_merged_on_the_base_that_it_learnt_on(qlora, base, tmp_path):
    export_merged(qlora.model_dir, str(tmp_path / "merged"), False)
    adapter, merged = scarabs.load(qlora.model_dir), scarabs.load(tmp_path / "merged")
    assert bytes_of(adapter.model) < 0.4 * bytes_of(in_fp32(base))
    assert adapter.evaluate(chats(6)) == pytest.approx(qlora.metrics["valid"], rel=1e-4)
    assert merged.evaluate(chats(6))["loss"] == pytest.approx(qlora.metrics["valid"]["loss"], abs=0.01)
    expected = PeftModel.from_pretrained(dequantised(base), qlora.model_dir)
    torch.testing.assert_close(adapter.model(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=1e-4)
    assert adapter.predict([{"prompt": "Say cat 1"}], max_new_tokens=3)[0]["prediction"]
    with pytest.raises(InputError, match="would round most of the adapter away"):
        train(tmp_path / "again", "sft", str(tmp_path / "merged"), chats(6), model=QLORA)


def test_a_4_bit_run_can_be_merged_into_its_original_base(qlora, base, tmp_path):
    export_merged(qlora.model_dir, str(tmp_path / "merged"), False, "f32", original_base=True)
    merged, expected = scarabs.load(tmp_path / "merged"), PeftModel.from_pretrained(in_fp32(base), qlora.model_dir)
    torch.testing.assert_close(merged.model(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=1e-4)
    assert train(tmp_path / "again", "sft", str(tmp_path / "merged"), chats(6), model=QLORA, max_steps=1).steps == 1


def test_adapted_experts_stay_in_4_bits(tmp_path):
    base = save_in_bf16(tmp_path, "mixtral", eos_token_id=2)
    folder = train(tmp_path / "run", "sft", base, chats(6), model=QLORA, max_steps=2).model_dir
    model, expected = scarabs.load(folder).model, PeftModel.from_pretrained(dequantised(base), folder)
    assert model.model.layers[0].mlp.experts.down_proj.dtype == torch.uint8
    for found in model, building.loaded(Named(folder), {}):
        torch.testing.assert_close(found(TOKENS).logits, expected(TOKENS).logits, rtol=0, atol=1e-4)


def test_a_second_4_bit_run_keeps_what_the_first_has_learnt(qlora, tmp_path):
    result = train(tmp_path / "sft", "sft", qlora.model_dir, chats(6), {"valid": chats(6)}, QLORA, max_steps=1)
    assert result.start["loss"] == pytest.approx(qlora.metrics["valid"]["loss"], rel=1e-5)
    result = train(tmp_path / "dpo", "dpo", qlora.model_dir, pairs(6), {"valid": pairs(6)}, QLORA, max_steps=1)
    assert scarabs.load(result.model_dir).evaluate(pairs(6)) == pytest.approx(result.metrics["valid"], abs=1e-4)


@pytest.mark.parametrize("task", ["text_classification", "seq2seq"])
def test_other_tasks_train_on_4_bits(task, bases, tmp_path):
    keys = tasks.job(tmp_path, task, bases, 12, model=QLORA, max_steps=2)
    result = scarabs.train(keys)
    assert any(tensor.any() for name, tensor in weights(tmp_path).items() if "lora_B" in name)
    found = scarabs.load(result.model_dir).evaluate(keys["data"]["valid"])
    assert found == pytest.approx(result.metrics["valid"], rel=1e-4, abs=1e-6)


def test_a_model_that_would_not_fit_in_fp32_is_used_as_stored(base, monkeypatch):
    whole = scarabs.load(base).model
    monkeypatch.setattr(building, "memory_at_hand", lambda: bytes_of(whole))
    model = scarabs.load(base).model
    assert bytes_of(model) < 0.55 * bytes_of(whole)
    torch.testing.assert_close(model(TOKENS).logits, whole(TOKENS).logits)


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [({"quantize": "nf4"}, {}, "Add model.lora"), (QLORA, {"zero_stage": 3}, "Use train.zero_stage=2")],
)
def test_what_cannot_be_quantised_is_refused(model, keys, message, base, tmp_path):
    with pytest.raises(InputError, match=message):
        train(tmp_path, "sft", base, chats(6), model=model, **keys)


def test_bitsandbytes_has_fetched_no_kernel():
    assert getattr(sys.modules["bitsandbytes.backends.cpu.ops"], "gemm_4bit_forward_kernel", None) is None
