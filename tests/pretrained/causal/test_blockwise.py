"""Attention in blocks, against torch's own."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from scarabs.pretrained.causal import blockwise
from tests.language import save_base


@pytest.mark.parametrize(("length", "key_heads"), [(1, 4), (8, 4), (11, 2), (13, 1)])
def test_outputs_and_gradients_are_those_of_causal_attention(length, key_heads, monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK", 4)
    torch.manual_seed(0)
    shapes = (4, 6), (key_heads, 6), (key_heads, 5)
    states = [torch.randn(2, heads, length, width, requires_grad=True) for heads, width in shapes]
    found = blockwise.causal_attention(*states, 0.3)
    expected = F.scaled_dot_product_attention(*states, is_causal=True, scale=0.3, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(found, expected)
    shares = torch.randn_like(found)
    torch.testing.assert_close(
        torch.autograd.grad(found, states, shares), torch.autograd.grad(expected, states, shares)
    )


@pytest.mark.parametrize(
    ("kind", "config", "layers_in_blocks"),
    [("qwen3", {}, 2), ("gpt2", {}, 2), ("mistral", {}, 0), ("llama", {"attention_dropout": 1e-9}, 0)],
)
def test_it_serves_only_plain_causal_attention_in_training(kind, config, layers_in_blocks, tmp_path, monkeypatch):
    def logits():
        with torch.autocast("cpu", torch.bfloat16):
            return model(torch.arange(3, 23)[None], use_cache=False).logits.float()

    monkeypatch.setattr(blockwise, "_is_faster", lambda: True)
    model = AutoModelForCausalLM.from_pretrained(save_base(tmp_path, kind, **config))
    expected = logits()
    blockwise.attend_in_blocks(model)
    assert torch.equal(logits(), expected)
    model.train()
    with patch.object(blockwise, "causal_attention", wraps=blockwise.causal_attention) as in_blocks:
        assert (logits() - expected).norm() < 0.03 * expected.norm()
    assert in_blocks.call_count == layers_in_blocks
