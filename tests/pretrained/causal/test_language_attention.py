"""Packed examples under flash attention, which gets no mask. A stand-in honours only what the real one is given."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.masking_utils import flash_attention_mask

from scarabs.pretrained.causal import attention
from scarabs.pretrained.causal.head import keeps_packed_examples_apart
from tests import language
from tests.helpers import assert_same_weights, losses
from tests.language import GROUPED, SIZES, chats, pairs, save_base, train

STAND_IN = "flash_stand_in"
CONFIGS = {
    "gpt_bigcode": SIZES | {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "persimmon": SIZES | {"intermediate_size": 48},
    "llama4_text": GROUPED | {"head_dim": 8, "intermediate_size_mlp": 8, "moe_layers": [], "attention_chunk_size": 8},
}


def flash_stand_in(module, query, key, value, attention_mask, scaling=None, sliding_window=None, **keys):
    """As transformers calls flash attention: by the boundaries, else by one row's positions, else each row whole."""
    assert attention_mask is None
    edges, positions = [0, query.shape[2]], keys.get("position_ids")
    if all(keys.get(name) is not None for name in attention.BOUNDARY_KEYS):
        edges = keys["cu_seq_lens_q"].tolist()
        assert (len(query), edges[-1], keys["cu_seq_lens_q"].dtype) == (1, query.shape[2], torch.int32)
        assert keys["max_length_q"] == max(end - start for start, end in pairwise(edges))
    elif positions is not None and len(query) == 1:
        edges = [*(positions.flatten() == positions.min()).nonzero()[:, 0].tolist(), query.shape[2]]
    sees = torch.block_diag(*(torch.ones(end - start, end - start) for start, end in pairwise(edges))).tril()
    sees = sees.triu(1 - sliding_window) if sliding_window else sees
    attended = F.scaled_dot_product_attention(query, key, value, sees.bool(), scale=scaling, enable_gqa=True)
    return attended.transpose(1, 2).contiguous(), None


@pytest.fixture
def use_flash(monkeypatch):
    """Sets what the runs that follow use for flash attention. It is there from the start, so fp32 gets it too."""
    for kind, config in CONFIGS.items():
        monkeypatch.setitem(language.CONFIGS, kind, config)
    load, rows = AutoModelForCausalLM.from_pretrained, set()

    def loaded(*arguments, **keys):
        model, report = load(*arguments, **keys)
        model.config._attn_implementation = STAND_IN
        return model, report

    def use(function):
        def attend(module, query, *rest, **keys):
            if module.training:
                rows.add(len(query))
            return function(module, query, *rest, **keys)

        AttentionInterface.register(STAND_IN, attend)
        AttentionMaskInterface.register(STAND_IN, flash_attention_mask)
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", loaded)
        return rows

    return use


def assert_learns_as_alone(kind, task, folder, switch):
    base, rows = save_base(folder / "base", kind), chats(6) if task == "sft" else pairs(6)
    keys = {"max_steps": 2, "optimizer": "sgd", "learning_rate": 0.01}
    train(folder / "alone", task, base, rows, micro_batch_size=1, **keys)
    switched = switch()
    train(folder / "packed", task, base, rows, **keys)
    assert losses(folder / "packed") == pytest.approx(losses(folder / "alone"), rel=1e-4)
    assert_same_weights(folder / "packed", folder / "alone", 1e-5)
    return switched


@pytest.mark.parametrize(("kind", "task"), [("gpt_bigcode", "sft"), ("persimmon", "dpo"), ("mistral", "sft")])
def test_examples_in_one_row_stay_apart_under_flash_attention(kind, task, use_flash, tmp_path):
    assert assert_learns_as_alone(kind, task, tmp_path, lambda: use_flash(flash_stand_in)) == {1}


def test_a_run_in_bf16_tries_its_packing_after_it_has_switched_to_flash_attention(use_flash, monkeypatch, tmp_path):
    def switch(model):
        model.config._attn_implementation = STAND_IN

    base, load = save_base(tmp_path / "base", "persimmon"), AutoModelForCausalLM.from_pretrained
    train(tmp_path / "sdpa", "sft", base, chats(6), max_steps=1)
    rows = use_flash(flash_stand_in)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load)
    monkeypatch.setattr(attention, "attend_with_flash", switch)
    train(tmp_path / "flash", "sft", base, chats(6), max_steps=1, precision="bf16")
    assert rows == {1}
    assert losses(tmp_path / "flash") == pytest.approx(losses(tmp_path / "sdpa"), abs=0.02)


def test_a_model_that_hands_on_no_boundaries_gets_a_row_for_each_example(use_flash, tmp_path):
    def without_boundaries(*arguments, scaling, **keys):
        return flash_stand_in(*arguments, scaling=scaling)

    assert assert_learns_as_alone("llama", "sft", tmp_path, lambda: use_flash(without_boundaries)) == {6}


def test_chunked_attention_would_cut_packed_examples_elsewhere(use_flash, tmp_path):
    assert not keeps_packed_examples_apart(AutoModelForCausalLM.from_pretrained(save_base(tmp_path, "llama4_text")))
