"""Losses and gradients against transformers' and TRL's own."""

from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

import scarabs
from scarabs.pretrained.causal import loss
from scarabs.pretrained.causal.attention import attend_by_example
from scarabs.pretrained.causal.head import Scoring, Wanted, keeps_packed_examples_apart
from scarabs.pretrained.causal.packing import packed
from tests.helpers import losses, weights
from tests.language import CONFIGS, assistant, chats, pairs, save_base, tokenizer, train

ONE_STEP = {"max_steps": 1, "optimizer": "sgd", "learning_rate": 1.0, "max_grad_norm": 0}


def plain(base):
    return AutoModelForCausalLM.from_pretrained(base, attn_implementation="eager")


def labelled_alone(prompt, answer):
    asked = tokenizer().apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    tokens = tokenizer().apply_chat_template(prompt + answer)["input_ids"][:-1]  # the line end after the marker
    return {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([[-100] * len(asked) + tokens[len(asked) :]])}


def assert_took_the_step(model, folder):
    trained, parameters = plain(folder / "model").state_dict(), dict(model.named_parameters())
    steps = {name: parameter - trained[name] for name, parameter in parameters.items()}
    torch.testing.assert_close(steps, {name: x.grad for name, x in parameters.items()}, rtol=1e-3, atol=5e-6)


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_packed_step_has_the_loss_and_gradient_of_its_examples_alone(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(loss.CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setattr(loss, "TILE", 100)
    base, rows = save_base(tmp_path / "base", kind), chats(40)
    train(tmp_path / "run", "sft", base, rows, batch_size=40, micro_batch_size=20, **ONE_STEP)
    model, batches = plain(base), [labelled_alone(row["prompt"], row["completion"]) for row in rows]
    count = sum(int((batch["labels"] >= 0).sum()) for batch in batches)
    expected = sum(model(**batch, num_items_in_batch=count).loss for batch in batches)
    expected.backward()
    assert losses(tmp_path / "run") == pytest.approx([expected.item()], rel=1e-5)
    assert_took_the_step(model, tmp_path / "run")


def test_a_convolution_that_has_yet_to_learn_still_keeps_examples_out_of_one_row(llama, tmp_path):
    model = plain(save_base(tmp_path, "lfm2"))
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv1d):
            torch.nn.init.zeros_(layer.weight)
    assert not keeps_packed_examples_apart(model)
    assert keeps_packed_examples_apart(plain(llama))


def test_attention_by_example_is_by_example_and_leaves_other_masks_alone(llama):
    model, tokens, lengths = AutoModelForCausalLM.from_pretrained(llama), torch.arange(3, 12)[None], []
    inputs = [
        {"position_ids": torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3, 4]])},
        *({"attention_mask": (torch.arange(9) != hidden)[None]} for hidden in (0, 4, 8)),
    ]
    expected = [model(tokens, use_cache=False, **keys).logits for keys in inputs]
    assert attend_by_example(model)
    for keys, logits in zip(inputs, expected, strict=True):
        with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as attention:
            torch.testing.assert_close(model(tokens, use_cache=False, **keys).logits, logits)
        lengths.append({call.args[1].shape[2] for call in attention.call_args_list})
    assert lengths == [{3, 1, 5}, {1, 8}, {9}, {9}]


@pytest.mark.parametrize("kind", ["llama", "gemma2", "cohere", "granite", "phi"])
@pytest.mark.parametrize("summed", [True, False])
def test_heads_that_scale_cap_or_shift_need_no_full_logits(kind, summed, tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "TILE", 8)

    def gradient(of):
        return torch.cat([x.flatten() for x in torch.autograd.grad(of, list(model.parameters()))])

    model, tokens = plain(save_base(tmp_path, kind)), torch.arange(3, 13)[None]
    shares = torch.ones(9) if summed else torch.linspace(-1, 2, 9)
    expected = model(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens.T[1:])[:, 0] @ shares
    theirs = gradient(expected)
    assert Scoring(model).squash is not None
    for dtype, tolerance in (torch.float32, 1e-4), (torch.bfloat16, 0.06):
        with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
            found = model(input_ids=tokens, wanted=Wanted(torch.arange(9), tokens[0, 1:], summed))
        found = found[0] if summed else found @ shares
        assert found.item() == pytest.approx(expected.item(), rel=tolerance)
        assert (gradient(found) - theirs).norm() < tolerance * theirs.norm()


@pytest.mark.parametrize(("size", "offset"), [(1, 0), (1, 30), (1, -30), (1, -200), (30, 0)])
def test_small_and_large_logits_give_the_loss_and_gradients_of_cross_entropy(size, offset, monkeypatch):
    monkeypatch.setattr(loss, "TILE", 256)
    torch.manual_seed(0)
    inputs = [size * torch.randn(300, 8), 0.2 * torch.randn(600, 8), offset + 0.1 * torch.randn(600)]
    inputs, targets = [x.requires_grad_() for x in inputs], torch.randint(600, (300,))
    assert loss._has_small_logits(*inputs, loss.Squash()) == (size == 1 and offset != -200)
    found = loss.log_probabilities(*inputs, targets, loss.Squash(), summed=True)[0]
    expected = -F.cross_entropy(F.linear(*(x.double() for x in inputs)), targets, reduction="sum")
    assert found.item() == pytest.approx(expected.item(), rel=1e-5)
    for ours, theirs in zip(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs), strict=True):
        assert (ours - theirs).norm() < 1e-4 * theirs.norm()


def test_a_model_with_an_unknown_rule_for_its_logits_keeps_it(llama):
    def squared(*inputs, **keys):
        output = forward(*inputs, **keys)
        output.logits = output.logits**2
        return output

    model, tokens = plain(llama), torch.arange(3, 13)[None]
    forward, model.forward = model.forward, squared
    expected = model(tokens).logits[0, :-1].log_softmax(1).gather(1, tokens.T[1:])[:, 0]
    Scoring(model)
    torch.testing.assert_close(model(input_ids=tokens, wanted=Wanted(torch.arange(9), tokens[0, 1:], False)), expected)


def trl_loss(kind, model, rows, folder, **extra):
    import datasets
    import trl

    keys = {"output_dir": folder, "use_cpu": True, "bf16": False, "report_to": [], "activation_checkpointing": False}
    arguments, data = getattr(trl, f"{kind}Config")(**keys), datasets.Dataset.from_list(rows)
    trainer = getattr(trl, f"{kind}Trainer")(
        model, args=arguments, train_dataset=data, processing_class=tokenizer(), **extra
    )
    return trainer.compute_loss(trainer.model.train(), trainer.data_collator(list(trainer.train_dataset)))


def test_sft_is_trls(llama, tmp_path):
    rows = [{"prompt": f"Say {word}:", "completion": f" the {word}"} for word in ("cat", "élan and dog", "owl")]
    train(tmp_path / "run", "sft", llama, rows, **ONE_STEP)
    model = plain(llama)
    expected = trl_loss("SFT", model, rows, tmp_path / "trl")
    expected.backward()
    assert losses(tmp_path / "run") == pytest.approx([expected.item()], rel=1e-5)
    assert_took_the_step(model, tmp_path / "run")


def test_dpo_is_trls_once_the_model_has_left_its_reference(llama, tmp_path):
    rows = [
        {"prompt": f"Say {word}:", "chosen": f" the {word}", "rejected": " hen" * n}
        for n, word in enumerate(("cat", "élan", "owl"), 1)
    ]
    keys = ONE_STEP | {"learning_rate": 0.01}
    train(tmp_path / "run", "dpo", llama, rows, **keys)
    model = plain(tmp_path / "run/model")
    expected = trl_loss("DPO", model, rows, tmp_path / "trl", ref_model=plain(llama))
    expected.backward()
    train(tmp_path / "run", "dpo", llama, rows, **keys | {"max_steps": 2})
    assert losses(tmp_path / "run") == pytest.approx([np.log(2), expected.item()], rel=1e-4)
    assert expected.item() < 0.68
    for name, after in weights(tmp_path / "run").items():
        parameter = model.get_parameter(name)
        torch.testing.assert_close(parameter - after, 0.01 * parameter.grad, rtol=1e-2, atol=1e-6)


def test_dpo_compares_the_answers_of_a_chat(llama, tmp_path):
    def odds(model, row):
        batches = [labelled_alone(row["prompt"], row[side]) for side in ("chosen", "rejected")]
        chosen, rejected = (-model(**batch, num_items_in_batch=1).loss.item() for batch in batches)
        return chosen - rejected

    rows = pairs(7)
    result = train(tmp_path, "dpo", llama, rows, {"valid": rows}, max_steps=4, beta=0.3)
    before, after = plain(llama), plain(result.model_dir)
    margin = np.mean([0.3 * (odds(after, row) - odds(before, row)) for row in rows])
    assert result.metrics["valid"]["reward_margin"] == pytest.approx(margin, rel=1e-3)
    assert result.metrics["valid"]["reward_accuracy"] == 1
    with_prompts = [{side: row["prompt"] + row[side] for side in ("chosen", "rejected")} for row in rows]
    with_prompts.append({"chosen": [*rows[0]["prompt"], assistant(" ")], "rejected": with_prompts[0]["rejected"]})
    assert scarabs.load(result.model_dir).evaluate(with_prompts) == pytest.approx(result.metrics["valid"], rel=1e-3)


@given(
    st.lists(st.lists(st.integers(-50, 49), min_size=2, max_size=40), min_size=1, max_size=12),
    st.sampled_from(["apart", "rows", "flat", "masked"]),
)
def test_packing_keeps_each_target_after_its_own_tokens(sequences, layout):
    batch = packed([np.array(tokens, np.int32) for tokens in sequences], layout, 64)
    inputs, positions, found = batch["input_ids"].ravel(), batch["position_ids"].ravel(), []
    for place, target, owner in zip(batch["places"], batch["targets"], batch["owners"], strict=True):
        found.append((owner, inputs[place - positions[place] : place + 1].tolist(), target))
    expected = [
        (owner, [max(token, ~token) for token in tokens[:at]], tokens[at])
        for owner, tokens in enumerate(sequences)
        for at in range(1, len(tokens))
        if tokens[at] >= 0
    ]
    assert found == expected
    assert layout in ("flat", "masked") or batch["input_ids"].shape[1] <= 64
    assert positions.max() == max(map(len, sequences)) - 2


def test_padding_does_not_tip_a_model_into_its_scaling_for_long_texts(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "factor": 8.0}
    model = plain(save_base(tmp_path, rope_parameters=rope | {"original_max_position_embeddings": 16}))
    sequences = [np.arange(3, 3 + length, dtype=np.int32) for length in (15, 15, 5)]
    batch = {name: torch.tensor(array) for name, array in packed(sequences, "rows", 24).items()}
    assert batch["input_ids"].shape == (2, 18)
    found = model(batch["input_ids"], position_ids=batch["position_ids"], use_cache=False).logits
    alone = [model(torch.tensor(tokens[None, :-1])).logits[0] for tokens in sequences]
    torch.testing.assert_close(found.flatten(0, 1)[batch["places"]], torch.cat(alone))
