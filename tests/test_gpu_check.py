"""`make gpu-check`, as far as it goes without a GPU."""

import runpy
import sys

import pytest
import torch

from scarabs.core.console import console
from tests.helpers import ROOT


def test_the_rates_are_printed_beside_those_of_plain_pytorch(registry, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", ["plain_pytorch.py", "--small"])
    monkeypatch.setattr(console, "quiet", console.quiet)
    monkeypatch.setattr("scarabs.core.machine.machine_cores", torch.get_num_threads)
    runpy.run_path(str(ROOT / "benchmarks/plain_pytorch.py"), run_name="__main__")
    rows = [line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines() if " | fp32 | " in line]
    assert [row[0] for row in rows] == ["DeepFM, rows", "Llama, tokens"]
    assert all(float(rate.replace(",", "")) > 0 for row in rows for rate in row[2:4])


@pytest.mark.parametrize(("hidden", "words"), [([], "There is no GPU"), (["ruamel"], "lacks ruamel.yaml. Install")])
def test_it_says_what_the_machine_lacks(hidden, words, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("importlib.util.find_spec", lambda name: name not in hidden)
    with pytest.raises(SystemExit, match=words):
        runpy.run_path(str(ROOT / "benchmarks/gpu_check.py"), run_name="__main__")
