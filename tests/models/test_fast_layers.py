"""The layers that take a short cut on a CPU, against torch's own."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from scarabs.models.layers import linear
from scarabs.models.layers.dropout import Dropout, ReLUDropout, cheapen_dropout


def cheapened(rate):
    cheapen_dropout(layer := torch.nn.Dropout(rate))
    return layer


@pytest.mark.parametrize("kind", [Dropout, ReLUDropout, cheapened])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_its_rate_and_the_mean_and_drops_units_independently(kind, rate):
    torch.manual_seed(0)
    dropped = kind(rate)(torch.ones(40_001, 64))
    assert dropped.unique().tolist() == pytest.approx([0, 1 / (1 - rate)], rel=1e-5)
    np.testing.assert_allclose((dropped == 0).float().mean(0), rate, atol=0.012)
    assert dropped.mean().item() == pytest.approx(1, abs=0.003)
    np.testing.assert_allclose(np.corrcoef(dropped.numpy().T), np.eye(64), atol=0.03)
    assert kind(rate).eval()(torch.ones(9)).eq(1).all()


def test_a_mask_follows_from_the_seed_alone():
    def drawn(seed):
        torch.manual_seed(seed)
        return Dropout(0.5)(torch.ones(3, 7, 50))

    assert torch.equal(drawn(1), drawn(1))
    assert (drawn(1) == drawn(2)).float().mean() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rate", [0.0, 0.5])
@pytest.mark.parametrize("broadcast", [False, True])
def test_relu_with_dropout_has_the_gradient_of_the_two(dtype, rate, broadcast):
    torch.manual_seed(0)
    values, shares = torch.randn(300, 7, dtype=dtype), torch.randn(300, 7, dtype=dtype)
    values[0], values[1] = 0.0, -0.0
    output = ReLUDropout(rate)(values.requires_grad_() * 1)
    expected = F.relu(values) * (output != 0) / (1 - rate)
    assert torch.equal(output, expected)
    shares = shares[:1].expand(300, 7) if broadcast else shares
    assert torch.equal(*(torch.autograd.grad(found, values, shares)[0] for found in (output, expected)))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_linear_layer_through_onednn_is_torchs(dtype, monkeypatch):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this processor")
    monkeypatch.setattr(linear, "_is_faster", lambda dtype: True)
    torch.manual_seed(0)
    layer, rows = linear.Linear(13, 9), torch.randn(13, 301, requires_grad=True)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        ours, theirs = layer(rows.T), F.linear(rows.T, layer.weight, layer.bias)
    assert "Product" in ours.grad_fn.name()
    for shares in torch.randn(301, 9), torch.randn(9, 301).T, torch.randn(9).expand(301, 9):
        found = [
            (output, *torch.autograd.grad(output, [rows, *layer.parameters()], shares.to(dtype), retain_graph=True))
            for output in (ours, theirs)
        ]
        tolerance = 1e-4 if dtype == torch.float32 else 0.03
        torch.testing.assert_close(*found, atol=tolerance, rtol=tolerance)
