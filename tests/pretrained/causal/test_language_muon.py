"""Muon on models of transformers, and as the default of the built-in Llama."""

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

import scarabs
from scarabs.core.errors import InputError
from scarabs.core.job import Job, Train
from scarabs.core.task_registry import new_task
from scarabs.training.engines.choice import choose_engine
from scarabs.training.engines.ddp import DdpEngine
from scarabs.training.engines.muon import ITERATIONS, mark_layer_matrices
from scarabs.training.world import World
from tests.helpers import assert_same_weights
from tests.language import CONFIGS, GROUPED, job, story
from tests.tasks import RESNET

TOKENS = torch.randint(50, (4, 24), generator=torch.Generator().manual_seed(0))
ROWS = [{"text": story(seed)} for seed in range(9)]


def drawn(kind, **config):
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, vocab_size=50, **config))


def engine_for(model, precision="fp32"):
    train = Train(optimizer="muon", learning_rate=0.01, betas=(0.9, 0.95), weight_decay=0.1, precision=precision)
    return DdpEngine(model, train, World(torch.device("cpu"), distributed=False))


def take_step(engine, parts=1, factor=1.0):
    for tokens in TOKENS.chunk(parts):
        engine.backward(lambda model, tokens=tokens: model(tokens, labels=tokens).loss * factor / parts, is_last=True)
    engine.step(0.01)


def built_in_llama(folder, **train):
    model = {"config": GROUPED, "tokenizer": {"vocab_size": 280}}
    keys = job(folder, "pretrain", None, ROWS, {"max_length": 32}, model)
    return keys | {"train": {"max_steps": 4, "precision": "fp32", "report": False, **train}}


def written(folder):
    return yaml.safe_load((folder / "job.yaml").read_text())["train"]


def test_the_layers_matrices_move_as_under_torch_s_muon_and_the_rest_as_under_adamw():
    model, plain, start = (drawn("llama", **GROUPED) for _ in range(3))
    named = dict(plain.named_parameters())
    hidden = [named[name] for name in named if name.endswith("_proj.weight")]
    rest = [
        {"params": [named[name]], "weight_decay": 0.1 * ("norm" not in name)} for name in named if "_proj" not in name
    ]
    references = [
        torch.optim.Muon(hidden, 0.01, weight_decay=0.1, ns_steps=ITERATIONS, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.95)),
    ]
    take_step(engine_for(model))
    plain(TOKENS, labels=TOKENS).loss.backward()
    for reference in references:
        reference.step()
    for own, expected, before in zip(model.parameters(), plain.parameters(), start.parameters(), strict=True):
        assert (own - expected).norm() <= 0.1 * (expected - before).norm()  # torch's iterates in bf16


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_the_step_does_not_depend_on_how_the_batch_is_shared_out(precision, tolerance):
    whole, halved, start = (drawn("llama", **GROUPED) for _ in range(3))
    take_step(engine_for(whole, precision))
    take_step(engine_for(halved, precision), parts=2)
    for one, other, before in zip(whole.parameters(), halved.parameters(), start.parameters(), strict=True):
        if getattr(one, "is_hidden", False):
            assert (one - other).norm() <= tolerance * (one - before).norm()


def test_a_step_that_overflows_in_fp16_is_skipped():
    engine = engine_for(model := drawn("llama", **GROUPED), "fp16")
    take_step(engine, factor=1e9)
    torch.testing.assert_close(model.state_dict(), drawn("llama", **GROUPED).state_dict(), rtol=0, atol=0)
    assert not any(tensor.any() for tensor in engine.optimizer_tensors().values())


@pytest.mark.parametrize(
    ("kind", "config", "expected"),
    [
        ("gpt2", CONFIGS["gpt2"], {"c_attn.weight", "c_proj.weight", "c_fc.weight"}),
        (
            "gpt_oss",
            GROUPED | {"num_local_experts": 4, "head_dim": 8},
            {"experts.gate_up_proj", "experts.down_proj", *(f"{letter}_proj.weight" for letter in "qkvo")},
        ),
    ],
)
def test_other_kinds_of_layers_are_found_without_their_biases(kind, config, expected):
    mark_layer_matrices(model := drawn(kind, **config), "fp32")
    marked = [name for name, weight in model.named_parameters() if hasattr(weight, "is_hidden")]
    assert {".".join(name.split(".")[-2:]) for name in marked} == expected


def test_a_model_without_such_matrices_is_refused():
    with pytest.raises(InputError, match="no matrix in a stack of layers"):
        engine_for(AutoModel.from_config(AutoConfig.for_model("resnet", **RESNET)))


def test_deepspeed_is_refused_and_never_chosen():
    keys = {"task": "sft", "data": {"train": "chats.jsonl"}}
    with pytest.raises(InputError, match=r"needs whole matrices.*Remove train\.zero_stage"):
        Job(**keys, train={"optimizer": "muon", "zero_stage": 2})
    gpus = type("World", (), {"device": torch.device("cuda"), "size": 2})
    assert choose_engine(Job(**keys, train={"optimizer": "muon"}), gpus) is DdpEngine


def test_it_is_the_default_only_where_deepspeed_has_no_place():
    def default(task="pretrain", is_large=False, **sections):
        source = new_task(task).model_source
        source.is_large = is_large
        return source.default_optimizer(Job(task=task, data={"train": "rows.jsonl"}, **sections), 100, None)

    assert default() == "muon"
    assert default("sft") == default(model={"name": "llama"}) == "adamw"
    assert default(is_large=True) == default(train={"zero_stage": 1}) == "adamw"


def test_the_built_in_llama_continues_to_the_same_weights(tmp_path):
    keys = {"precision": "bf16", "warmup_steps": 3}
    scarabs.train(built_in_llama(tmp_path / "unbroken", **keys))
    scarabs.train(built_in_llama(tmp_path / "continued", max_steps=2, **keys))
    assert scarabs.train(built_in_llama(tmp_path / "continued", **keys)).resumed_from_step == 2
    assert_same_weights(tmp_path / "unbroken", tmp_path / "continued")
    assert [written(tmp_path / "unbroken")[key] for key in ("optimizer", "schedule")] == ["muon", "wsd"]
    with pytest.raises(InputError, match="needs whole matrices"):
        scarabs.train(built_in_llama(tmp_path / "continued", max_steps=5, zero_stage=2, **keys))


def test_a_run_that_began_with_adamw_keeps_it_and_its_defaults(tmp_path):
    """As one does that began under DeepSpeed."""
    scarabs.train(built_in_llama(tmp_path, max_steps=1, optimizer="adamw"))
    assert scarabs.train(built_in_llama(tmp_path, max_steps=2)).resumed_from_step == 1
    assert [written(tmp_path)[key] for key in ("optimizer", "schedule", "learning_rate")] == ["adamw", "linear", 2e-3]
