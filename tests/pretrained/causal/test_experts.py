"""Mixtures of experts, against transformers' loss of the whole batch in one padded pass."""

import json

import pytest
import torch
from peft import PeftModel
from torch.nn.utils.rnn import pad_sequence
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM

import scarabs
from scarabs.core.errors import InputError
from scarabs.pretrained.causal.experts import autocast_experts
from scarabs.training.hardware import emulation
from tests import language
from tests.helpers import losses, weights
from tests.language import GROUPED, chats, pairs, save_base, train
from tests.pretrained.causal.test_language_loss import ONE_STEP, assert_took_the_step, labelled_alone, plain

MIXTURE = GROUPED | {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16, "attn_layer_indices": [1]}
CONFIGS = {
    "mixtral": MIXTURE | {"num_local_experts": 4},
    "qwen2_moe": MIXTURE | {"num_experts": 4, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "qwen3_moe": MIXTURE | {"num_experts": 4, "moe_intermediate_size": 16, "mlp_only_layers": [0]},
    "olmoe": MIXTURE | {"num_experts": 4},
    "gpt_oss": MIXTURE | {"num_local_experts": 4, "head_dim": 8, "sliding_window": 5},
    "granitemoe": MIXTURE | {"num_local_experts": 4},
    "bamba": GROUPED | MAMBA | {"z_loss_coefficient": 0.1},
    "llama4_text": MIXTURE | {"num_local_experts": 2, "head_dim": 8, "intermediate_size_mlp": 8},
}


@pytest.fixture(autouse=True)
def configs(monkeypatch):
    for kind, config in CONFIGS.items():
        monkeypatch.setitem(language.CONFIGS, kind, config)


def padded(conversations):
    alone = [labelled_alone(*conversation) for conversation in conversations]
    tokens, labels = ([example[name][0] for example in alone] for name in ("input_ids", "labels"))
    return {
        "input_ids": pad_sequence(tokens, batch_first=True),
        "attention_mask": pad_sequence(list(map(torch.ones_like, tokens)), batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


def output_for(model, rows, **keys):
    return model(**padded((row["prompt"], row["completion"]) for row in rows), use_cache=False, **keys)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("mixtral", {}),
        ("qwen2_moe", {"micro_batch_size": 2}),
        ("qwen3_moe", {"micro_batch_size": 1}),
        ("olmoe", {"micro_batch_size": 4, "gradient_checkpointing": True}),
        ("gpt_oss", {"micro_batch_size": 4}),  # whose rows are padded
        ("granitemoe", {}),
    ],
)
def test_a_step_has_the_loss_and_gradient_of_the_whole_batch(kind, keys, tmp_path):
    base, rows = save_base(tmp_path / "base", kind), chats(7)
    train(tmp_path / "run", "sft", base, rows, batch_size=7, **ONE_STEP | keys)
    expected = output_for(model := plain(base), rows, output_router_logits=True)
    expected.loss.backward()
    assert losses(tmp_path / "run") == pytest.approx([expected.loss.item()], rel=1e-5)
    assert_took_the_step(model, tmp_path / "run")
    logged = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[0])
    assert logged["aux_loss"] == pytest.approx(expected.aux_loss.item(), rel=1e-5)


def test_an_adapter_learns_from_the_balance_too(tmp_path):
    base, rows = save_base(tmp_path / "base", "mixtral"), chats(6)
    keys = ONE_STEP | {"micro_batch_size": 3, "gradient_checkpointing": True, "learning_rate": 1e-9}
    train(tmp_path / "run", "sft", base, rows, model={"lora": {"rank": 2, "dropout": 0}}, **keys)
    model = PeftModel.from_pretrained(plain(base), tmp_path / "run/model", is_trainable=True)
    # The B matrices start at zero, so they hold the whole of a step that is too small to move anything else.
    trained = {name: parameter for name, parameter in model.named_parameters() if "lora_B" in name}
    steps = {name: -parameter.detach() / 1e-9 for name, parameter in trained.items()}
    output_for(model, rows, output_router_logits=True).loss.backward()
    torch.testing.assert_close(steps, {name: x.grad for name, x in trained.items()}, rtol=1e-3, atol=5e-6)


def test_dpo_adds_the_balance_of_both_answers_as_trl_does(tmp_path):
    base, rows = save_base(tmp_path / "base", "mixtral"), pairs(6)
    train(tmp_path / "run", "dpo", base, rows, micro_batch_size=3, **ONE_STEP)
    batch = padded((row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected"))
    balance = plain(base)(**batch, output_router_logits=True).aux_loss
    assert losses(tmp_path / "run") == pytest.approx([(torch.tensor(2.0).log() + 0.5 * balance).item()], rel=1e-4)


def test_the_z_loss_is_a_mean_over_tokens_without_padding(tmp_path):
    base, rows = save_base(tmp_path / "base", "bamba"), chats(3)
    train(tmp_path / "run", "sft", base, rows, micro_batch_size=2, **ONE_STEP)
    model, batches = plain(base), [labelled_alone(row["prompt"], row["completion"]) for row in rows]
    targets = sum(int((batch["labels"] >= 0).sum()) for batch in batches)
    tokens, expected = sum(batch["labels"].numel() for batch in batches), 0
    for batch in batches:  # transformers would count the padding
        model.z_loss_coefficient = 0.1 * batch["labels"].numel() / tokens
        expected += model(**batch, num_items_in_batch=targets, use_cache=False).loss
    expected.backward()
    assert losses(tmp_path / "run") == pytest.approx([expected.item()], rel=1e-5)
    assert_took_the_step(model, tmp_path / "run")


@pytest.mark.parametrize(
    ("config", "coefficient"),
    [({"router_aux_loss_coef": 2.0, "output_router_logits": True}, 2), ({"output_router_logits": False}, 0)],
)
def test_the_job_sets_the_coefficient_and_validation_leaves_the_balance_out(config, coefficient, tmp_path):
    base, rows = save_base(tmp_path / "base", "mixtral"), chats(6)
    result = train(tmp_path / "run", "sft", base, rows, {"valid": rows}, {"config": config}, max_steps=1)
    loss, balance = (
        output_for(plain(base), rows).loss,
        output_for(plain(base), rows, output_router_logits=True).aux_loss,
    )
    assert losses(tmp_path / "run") == pytest.approx([(loss + coefficient * balance).item()], rel=1e-5)
    assert json.loads((tmp_path / "run/result.json").read_text())["start"]["loss"] == pytest.approx(
        loss.item(), rel=1e-5
    )
    assert len(scarabs.load(result.model_dir).predict(rows[:2], max_new_tokens=3)) == 2


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("mixtral", {"router_aux_loss_coef": 0.1, "output_router_logits": False}),
        ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 0.0}),
        ("llama4_text", {"router_aux_loss_coef": 0.1}),
        ("llama4_text", {"router_jitter_noise": 0.1}),
        ("llama", {"torch_dtype": "bfloat16"}),
        ("llama", {"use_cache": False}),
        ("llama", {"attn_implementation": "eager"}),
        ("mixtral", {"experts_implementation": "eager"}),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused_by_name(kind, config, tmp_path):
    with pytest.raises(InputError, match=rf"model\.config\.{next(iter(config))}\b"):
        train(tmp_path / "run", "sft", save_base(tmp_path / "base", kind), chats(6), model={"config": config})


class Products(TorchDispatchMode):
    """Notes the types that matrices are multiplied in."""

    def __enter__(self):
        super().__enter__()
        self.found = set()
        return self.found

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.partition(".")[0] in ("mm", "addmm", "_grouped_mm"):
            self.found.add(args[1].dtype)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize(("kind", "width"), [("mixtral", 48), ("gpt_oss", 48), ("mixtral", 12)])
def test_experts_multiply_in_the_precision_of_training(kind, width, tmp_path):
    def gradient(loss):
        experts = [parameter for name, parameter in model.named_parameters() if "experts" in name]
        return torch.cat([x.flatten() for x in torch.autograd.grad(loss, experts)])

    # Every token goes to every expert, so that rounding cannot change its route.
    base = save_base(tmp_path, kind, intermediate_size=width, num_experts_per_tok=4, initializer_range=0.05)
    model = AutoModelForCausalLM.from_pretrained(base)
    expected = gradient(output_for(model, chats(3)).loss)
    autocast_experts(model)
    with emulation("bf16", model.device), Products() as types:
        with torch.autocast("cpu", torch.bfloat16):
            loss = output_for(model, chats(3)).loss
        found = gradient(loss)
    assert types == {torch.bfloat16}
    assert (found - expected).norm() < 0.03 * expected.norm()


def test_a_run_in_bf16_has_its_experts_in_bf16_and_saves_a_plain_config(tmp_path, monkeypatch):
    def noted(left, right, **keys):
        if left.requires_grad:
            types.add(right.dtype)
        return multiply(left, right, **keys)

    multiply, types = torch.nn.functional.grouped_mm, set()
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", noted)
    result = train(tmp_path / "run", "sft", save_base(tmp_path / "base", "olmoe"), chats(6), precision="bf16", epochs=1)
    assert types == {torch.bfloat16}
    assert {tensor.dtype for tensor in weights(tmp_path / "run").values()} == {torch.float32}
    assert "autocast" not in str(plain(result.model_dir).get_experts_implementation())
