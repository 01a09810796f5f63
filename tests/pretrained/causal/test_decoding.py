"""Answers that are decoded together get the logits of a plain pass over each."""

import numpy as np
import pytest
import torch

from scarabs.pretrained import building
from scarabs.pretrained.causal.decoding import Decoder, Group
from scarabs.pretrained.named import Named
from tests.language import CONFIGS, save_base


@pytest.mark.parametrize("kind", CONFIGS)
def test_groups_that_join_and_leave_get_the_logits_of_a_plain_pass(kind, tmp_path):
    model = building.loaded(Named(save_base(tmp_path, kind)), {}).eval()
    decoder, random = Decoder(model), np.random.default_rng(0)
    assert decoder.shares_passes == (kind not in ("gemma2", "lfm2"))  # a cap on the scores, and a convolution
    waiting = [Group(random.integers(300, size=length).tolist(), size) for length, size in [(70, 3), (1, 4), (9, 1)]]
    groups, checked = [], 0
    for _ in range(9):
        groups = [group for group in groups if group.running] + waiting[:1]
        waiting = waiting[1:]
        for group, logits in zip(groups, decoder.logits(groups), strict=True):
            with torch.no_grad():
                rows = torch.tensor([group.prompt + group.answers[number] for number in group.running])
                torch.testing.assert_close(logits, model(rows).logits[:, -1], rtol=1e-3, atol=1e-4)
            ends = [number + 1 == group.length for number in group.running[:-1]] + [False]
            group.extend(random.integers(300, size=len(logits)).tolist(), ends)
            checked += len(logits)
    assert checked > 30
