"""Real DeepSpeed on CPU workers, against one plain worker. One launch runs all the jobs."""

import json
import os
import re
from collections import defaultdict
from unittest.mock import patch

import numpy as np
import pytest
import torch
import xxhash
from transformers import AutoModelForCausalLM

import scarabs
from tests.helpers import assert_same_weights, last_checkpoint, losses, tensors_in, weights
from tests.language import CONFIGS, GROUPED, chats, job, pairs, save_base, story, verdicts, write_rows
from tests.pretrained.causal import test_experts

LORA = {"lora": {"rank": 2}}
OWN = {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}}
BF16 = {"max_steps": 6, "precision": "bf16", "eval_every": 3}
# For each case: its task, its `model` and `train` keys, and what it adds to them on two workers.
CASES = {
    "ddp": ("sft", {}, {}, {"engine": "ddp"}),
    **{f"zero-{stage}": ("sft", {}, {}, {"zero_stage": stage}) for stage in (1, 2, 3)},
    "own-json": (
        "sft",
        {"add_tokens": ["<new>"]},
        {"max_steps": 6, "optimizer": "sgd", "momentum": 0.5},
        {"deepspeed": OWN},
    ),
    "offload": ("sft", {}, {"max_steps": 6}, {"offload": "optimizer"}),
    "offload-all": ("sft", {}, {"max_steps": 6}, {"offload": "all", "gradient_checkpointing": True}),
    "bf16": ("sft", {}, BF16, {"zero_stage": 3}),
    "bf16-zero-2": ("sft", {}, BF16, {"zero_stage": 2}),
    "experts": ("sft", {"name": "mixtral"}, {"max_steps": 6}, {"zero_stage": 3, "gradient_checkpointing": True}),
    "experts-ddp": ("sft", {"name": "mixtral"}, {"max_steps": 6}, {"engine": "ddp"}),
    "scratch": ("pretrain", {"name": "llama", "config": GROUPED}, {"max_steps": 6}, {"zero_stage": 3}),
    "past-its-best": (
        "sft",
        {},
        {"max_steps": 2, "eval_every": 1, "optimizer": "sgd", "learning_rate": 30},
        {"zero_stage": 3},
    ),
    "new-rows": ("sft", LORA | {"add_tokens": ["<new>"]}, {"max_steps": 3}, {"deepspeed": OWN}),
    "bf16-lora": ("sft", LORA, BF16 | {"max_steps": 3}, {"deepspeed": OWN}),
    "nf4": ("sft", LORA | {"quantize": "nf4"}, {"max_steps": 3}, {"zero_stage": 2}),
    "nf4-ddp": ("sft", LORA | {"quantize": "nf4"}, {"max_steps": 3}, {"engine": "ddp"}),
    "dpo-lora": ("dpo", LORA, {"max_steps": 6}, {"deepspeed": OWN}),
    # The workers' answers end after different numbers of passes.
    "grpo": ("grpo", LORA, {"max_steps": 5, "beta": 0.1, "optimizer": "sgd"}, {"deepspeed": OWN}),
    "kto": ("kto", {}, {"max_steps": 5, "optimizer": "sgd"}, {"zero_stage": 3}),
    "reward": ("reward", {}, {"max_steps": 2, "optimizer": "sgd"}, {"zero_stage": 3}),
    "taught": (
        "sft",
        {"teacher": "mixtral"},
        {"max_steps": 2, "metrics": ["exact_match"], "max_new_tokens": 3},
        {"deepspeed": OWN},
    ),
}
PROGRAM = """
import json, os, sys, scarabs
from scarabs.models import tensor_files
from scarabs.pretrained import building

def loaded(*arguments, load=building.loaded, **keys):
    model = load(*arguments, **keys)
    held = sum(parameter.numel() for parameter in model.parameters())
    os.write(1, f"{os.path.basename(job['output_dir'])} holds {held}\\n".encode())
    return model

def read(piece, start, stop, read=tensor_files._Piece.read):
    found = read(piece, start, stop)
    if piece.file.name.startswith("optimizer"):
        os.write(1, f"{os.path.basename(job['output_dir'])} reads {found.numel()}\\n".encode())
    return found

building.loaded, tensor_files._Piece.read = loaded, read
tensor_files.LARGEST_FILE_BYTES = 20_000  # so that both workers merge shards
for job in json.load(open(sys.argv[1])):
    scarabs.train(job)
"""


@pytest.fixture(scope="module")
def jobs(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    with patch.dict(CONFIGS, mixtral=test_experts.CONFIGS["mixtral"]):
        mixtral = save_base(folder / "mixtral", "mixtral")
    rows = {"sft": chats(29), "dpo": pairs(29), "pretrain": [{"text": story(seed, 30)} for seed in range(9)]}
    rows |= {"grpo": rows["sft"], "reward": rows["dpo"], "kto": verdicts(29)}

    def make(name, case, workers, **changes):
        task, model, train, shared = CASES[case]
        # The workers' shares differ in their number of passes, and one has nothing of an epoch's last batch.
        keys = {
            "max_steps": 30,
            "batch_size": 7,
            "micro_batch_size": 3,
            "weight_decay": 0.1,
            "eval_every": 20,
            "save_every": 20,
        }
        keys |= train | (shared if workers is None else {}) | changes
        paths = [write_rows(folder / f"{task}-{size}.jsonl", rows[task][:size]) for size in (29, 7)]
        model = model | ({"tokenizer": llama} if task == "pretrain" else {})
        model = {key: mixtral if value == "mixtral" else value for key, value in model.items()}
        return job(folder / name, task, llama, paths[0], {"valid": paths[1], "test": paths[1]}, model, workers, **keys)

    return folder, make


@pytest.fixture(scope="module")
def launched(warm, jobs):
    folder, make = jobs
    scarabs.train(make("moved", "ddp", 0, max_steps=5))
    shared = [make(case, case, None) for case in CASES]
    shared += [make("moved", f"zero-{stage}", None, max_steps=steps) for stage, steps in ((1, 10), (3, 15), (2, 20))]
    shared += [make("continued", "zero-3", None, max_steps=steps) for steps in (11, 30)]
    shared += [make("adapter", "dpo-lora", None, max_steps=steps) for steps in (2, 6)]
    shared += [make("continued-bf16", "bf16", None, max_steps=steps) for steps in (2, 6)]
    (folder / "jobs.json").write_text(json.dumps(shared))
    done = warm.run_workers(2, PROGRAM, folder / "jobs.json")
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


@pytest.mark.parametrize("case", CASES)
def test_two_workers_learn_what_one_plain_worker_does(case, jobs, launched):
    (folder, make), tolerance = jobs, 0.03 if "bf16" in case else 1e-3
    plain = f"plain-{case}" if CASES[case][2] else "plain"
    expected = scarabs.train(make(plain, case, 0))
    np.testing.assert_allclose(losses(folder / case), losses(folder / plain), rtol=0, atol=tolerance)
    assert_same_weights(folder / case, folder / plain, tolerance)
    ours, theirs = (tensors_in(last_checkpoint(folder / name), "optimizer") for name in (case, plain))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)
    report = json.loads((folder / case / "result.json").read_text())
    assert report["test"] == pytest.approx(expected.metrics["test"], rel=10 * tolerance, abs=tolerance)


@pytest.mark.parametrize("case", ["bf16", "bf16-zero-2"])
def test_weights_saved_after_a_validation_in_bf16_are_not_rounded(case, jobs, launched):
    assert [name for name, x in weights(jobs[0] / case).items() if (x == x.bfloat16()).float().mean() > 0.1] == []


def test_under_zero_3_no_worker_loads_the_whole_model_to_train_or_to_prove_it(launched, llama):
    held = defaultdict(list)
    for name, size in re.findall(r"(\S+) holds (\d+)", launched):
        held[name].append(int(size))
    assert set(held["zero-2"]) == {AutoModelForCausalLM.from_pretrained(llama).num_parameters()}
    assert set(held["zero-3"]) == set(held["continued"]) == {0}
    assert len(held["zero-3"]) >= 4  # each worker, at the start and for the proof


@pytest.mark.parametrize(("name", "resumptions"), [("continued", 1), ("moved", 3)])
def test_between_them_the_workers_read_each_moment_once(name, resumptions, launched, llama):
    weights = AutoModelForCausalLM.from_pretrained(llama).num_parameters()
    read = sum(map(int, re.findall(rf"^{name} reads (\d+)", launched, re.MULTILINE)))
    assert read == resumptions * (2 * weights + 2)  # two moments, and the step on each worker


def test_merged_files_have_their_checksums_and_no_scratch_is_left(jobs, launched):
    model = jobs[0] / "zero-3/model"
    listed = json.loads((model / "checksums.json").read_text())["files"]
    files = [file for file in model.iterdir() if file.name not in ("checksums.json", "README.md")]
    assert listed == {file.name: xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in files}
    assert len(list(model.glob("model-0*.safetensors"))) > 1
    assert not list(model.parent.rglob("*.partial"))


@pytest.mark.parametrize("case", ["zero-1", "zero-2", "zero-3", "experts"])
def test_each_worker_saves_a_part_that_transformers_loads_with_the_others(case, jobs, launched):
    best_step = json.loads((jobs[0] / case / "result.json").read_text())["best_step"]
    checkpoint = jobs[0] / case / f"checkpoints/step-{best_step}"
    for kind in "model", "optimizer":
        sizes = [file.stat().st_size for file in checkpoint.glob(f"{kind}-shard-*-of-00002.safetensors")]
        assert (len(sizes), min(sizes) > 0.25 * sum(sizes)) == (2, True)
    model, report = AutoModelForCausalLM.from_pretrained(checkpoint, output_loading_info=True)
    assert not any(report.values())
    whole = AutoModelForCausalLM.from_pretrained(jobs[0] / case / "model")
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_run_moves_between_engines_and_worker_counts(jobs, launched):
    folder, make = jobs
    assert scarabs.train(make("moved", "zero-2", 0, zero_stage=2, max_steps=25)).resumed_from_step == 20
    assert "LOCAL_RANK" not in os.environ
    assert scarabs.train(make("moved", "ddp", 0)).resumed_from_step == 25
    np.testing.assert_allclose(losses(folder / "moved"), losses(folder / "ddp"), rtol=0, atol=1e-3)


def test_a_sharded_run_continues_bit_for_bit_and_loads_in_transformers(jobs, launched):
    folder, _ = jobs
    assert_same_weights(folder / "continued", folder / "zero-3")
    assert_same_weights(folder / "continued-bf16", folder / "bf16")
    assert_same_weights(folder / "adapter", folder / "dpo-lora")
    model, report = AutoModelForCausalLM.from_pretrained(folder / "zero-3/model", output_loading_info=True)
    assert not report["missing_keys"]
    assert model.lm_head.weight is model.model.embed_tokens.weight
