import copy

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from scarabs.core.job import Train
from scarabs.training import hardware
from scarabs.training.engines.ddp import DdpEngine
from scarabs.training.progress import Progress
from scarabs.training.schedules import learning_rate
from scarabs.training.world import World
from tests.toy import IDS, VALUES, build

LABELS = torch.tensor([1.0, 0.0, 1.0])

RATE, DECAY, L2, LIMIT = 0.01, 0.1, 0.05, 0.5


def engine_for(model, optimizer, **keys):
    extra = {"adamw": {"betas": (0.9, 0.999)}, "lion": {"betas": (0.9, 0.99)}, "sgd": {"momentum": 0.9}}
    train = Train(optimizer=optimizer, learning_rate=RATE, **{"precision": "fp32", **extra.get(optimizer, {}), **keys})
    return DdpEngine(model, train, World(torch.device("cpu"), distributed=False))


def take_step(engine, rows=slice(None)):
    engine.backward(lambda model: model(IDS[rows], VALUES[rows], LABELS[rows]).loss, is_last=True)
    return engine.step(RATE)


class PaperLion(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                m = self.state[p].get("m", 0)
                p -= group["lr"] * ((0.9 * m + 0.1 * p.grad).sign() + group["weight_decay"] * p)
                self.state[p]["m"] = 0.99 * m + 0.01 * p.grad


class PlainRowWiseAdagrad(torch.optim.Optimizer):
    def __init__(self, groups, lr):
        super().__init__(groups, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                g = p.grad + group["weight_decay"] * p
                squares = torch.stack([row @ row / len(row) for row in g])[:, None] if group["is_table"] else g * g
                self.state[p]["s"] = self.state[p].get("s", 0) + squares
                p -= group["lr"] * g / (self.state[p]["s"].sqrt() + 1e-10)


REFERENCES = {
    "rowwise_adagrad": PlainRowWiseAdagrad,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "sgd": lambda groups, lr: torch.optim.SGD(groups, lr, momentum=0.9),
    "lion": PaperLion,
}


@pytest.mark.parametrize("optimizer", REFERENCES)
def test_steps_match_a_plain_pytorch_loop(optimizer):
    model = build("deepfm").train()
    plain = copy.deepcopy(model)
    engine = engine_for(model, optimizer, weight_decay=DECAY, embedding_l2=L2, max_grad_norm=LIMIT)
    table = plain.embedding.table.weight
    groups = [{"params": [p], "weight_decay": DECAY * (p.ndim > 1), "is_table": p is table} for p in plain.parameters()]
    reference = REFERENCES[optimizer](groups, lr=RATE)
    for rows in (slice(0, 2), slice(2, 3), slice(0, 3), slice(1, 2)):
        loss = plain(IDS[rows], VALUES[rows], LABELS[rows]).loss + L2 / 2 * plain.embedding.table.weight.square().sum()
        reference.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(plain.parameters(), LIMIT)
        reference.step()
        torch.testing.assert_close(take_step(engine, rows), norm)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("optimizer", REFERENCES)
def test_lazy_updates_treat_used_rows_as_dense_ones_do_and_leave_the_rest(optimizer):
    before = build("deepfm").embedding.table.weight
    tables = {}
    for update in ("lazy", "dense"):
        engine = engine_for(build("deepfm"), optimizer, weight_decay=DECAY, embedding_l2=L2, embedding_update=update)
        for _ in range(3):
            take_step(engine, slice(1, 2))
        tables[update] = engine.model.embedding.table.weight
    used = torch.tensor([row in (0, 1, 6, 7, 10) for row in range(12)])
    torch.testing.assert_close(tables["lazy"][used], tables["dense"][used])
    assert torch.equal(tables["lazy"][~used], before[~used])
    assert (tables["dense"] != before).all()


@pytest.mark.parametrize("update", ["dense", "lazy"])
@pytest.mark.parametrize("runs_ahead", [False, True])
@pytest.mark.parametrize("use", ["frozen", "unused", "read directly"])
def test_a_users_model_may_do_as_it_likes_with_a_table(use, runs_ahead, update, monkeypatch):
    def loss_of(model):
        if use == "unused":
            return sum(parameter.square().sum() for name, parameter in model.named_parameters() if "table" not in name)
        return model(IDS, VALUES, LABELS).loss + model.embedding.table.weight[2].square().sum()

    monkeypatch.setattr(hardware, "host_runs_ahead", lambda device: runs_ahead)
    model = build("dnn")
    model.embedding.table.requires_grad_(use != "frozen")
    plain = copy.deepcopy(model)
    loss_of(plain).backward()
    torch.optim.AdamW(plain.parameters(), RATE, weight_decay=0).step()
    engine = engine_for(model, "adamw", embedding_update=update)
    engine.backward(loss_of, is_last=True)
    engine.step(RATE)
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class Reads(TorchDispatchMode):
    """Notes the operations whose results a host must wait for."""

    def __enter__(self):
        super().__enter__()
        self.found = set()
        return self.found

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_by_number = func is torch.ops.aten.index.Tensor and args[1][-1].dtype != torch.bool
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags) and not is_by_number:
            self.found.add(str(func))
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("update", ["dense", "lazy"])
@pytest.mark.parametrize("optimizer", REFERENCES)
def test_the_update_for_a_gpu_is_the_same_and_reads_nothing_back(optimizer, update, monkeypatch):
    found = {}
    for runs_ahead in False, True:
        monkeypatch.setattr(hardware, "host_runs_ahead", lambda device, answer=runs_ahead: answer)
        keys = {"weight_decay": DECAY, "embedding_l2": L2, "max_grad_norm": LIMIT, "embedding_update": update}
        engine, norms = engine_for(build("deepfm"), optimizer, **keys), []
        for rows in [0, 1, 1, 2], [1], [2, 0, 2]:
            engine.backward(lambda model, rows=rows: model(IDS[rows], VALUES[rows], LABELS[rows]).loss, is_last=True)
            with Reads() as reads:
                norms.append(engine.step(RATE))
        assert bool(reads) != runs_ahead, reads
        found[runs_ahead] = norms, engine.model.state_dict(), engine.optimizer_tensors()
    torch.testing.assert_close(found[True], found[False])


def test_tf32_is_for_the_passes_alone():
    before = torch.backends.cuda.matmul.fp32_precision
    with hardware.fast_products("fp32", torch.device("cuda")):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.backends.cuda.matmul.fp32_precision == before != "tf32"


def test_lazy_adam_matches_torchs_sparse_adam():
    model = build("dnn")
    plain = copy.deepcopy(model)
    plain.embedding.table.sparse = True
    table, *others = sorted(plain.parameters(), key=lambda p: p is not plain.embedding.table.weight)
    references = [torch.optim.SparseAdam([table], RATE, eps=1e-10), torch.optim.Adam(others, RATE)]
    engine = engine_for(model, "adamw", embedding_update="lazy")
    for rows in (slice(0, 1), slice(2, 3), slice(1, 2), slice(0, 1)):
        plain.zero_grad()
        plain(IDS[rows], VALUES[rows], LABELS[rows]).loss.backward()
        for reference in references:
            reference.step()
        take_step(engine, rows)
    torch.testing.assert_close(model.embedding.table.weight, table, rtol=0, atol=1e-4)


@pytest.mark.parametrize("update", ["dense", "lazy"])
def test_fp16_skips_a_step_that_overflows(update):
    engine = engine_for(build("deepfm"), "adamw", precision="fp16", embedding_update=update)
    engine.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, backoff_factor=2.0**-20)
    before = copy.deepcopy(engine.model.state_dict())
    take_step(engine)
    torch.testing.assert_close(engine.model.state_dict(), before, rtol=0, atol=0)
    exact = take_step(engine_for(build("deepfm"), "adamw"))
    torch.testing.assert_close(take_step(engine), exact, rtol=0.02, atol=0)
    assert not torch.equal(engine.model.embedding.table.weight, before["embedding.table.weight"])


@pytest.mark.parametrize("schedule", ["constant_with_warmup", "linear", "cosine"])
def test_schedules_match_transformers_after_the_warm_up(schedule):
    train = Train(learning_rate=0.5, schedule=schedule.partition("_")[0], warmup_steps=4)
    factor = transformers.get_scheduler(schedule, torch.optim.SGD([torch.zeros(1)], 0.5), 4, 20).lr_lambdas[0]
    expected = [0.125, 0.25, 0.375, 0.5] + [0.5 * factor(step) for step in range(4, 20)]
    assert [learning_rate(train, step, 20, 0) for step in range(20)] == pytest.approx(expected)


def test_wsd_matches_transformers_after_the_warm_up():
    train = Train(learning_rate=0.5, schedule="wsd", warmup_steps=4)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.5)
    factor = transformers.get_wsd_schedule(optimizer, 4, 8, 20, decay_type="linear").lr_lambdas[0]
    expected = [0.125, 0.25, 0.375, 0.5] + [0.5 * factor(step) for step in range(4, 20)]
    assert [learning_rate(train, step, 20, 0) for step in range(20)] == pytest.approx(expected)


def test_plateau_matches_torch_and_patience_ends_the_run():
    train = Train(learning_rate=1, schedule="plateau", plateau_patience=2, plateau_factor=0.5, early_stopping=5)
    optimizer = torch.optim.SGD([torch.zeros(1)], 1.0)
    reference = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", 0.5, patience=1, threshold=0)
    progress = Progress()
    for progress.step, score in enumerate([1, 2, 2, 1, 1, 3, 1, 1, 1, 1, 1], 1):
        assert not progress.stopped_early
        progress.note_evaluation({}, score, True, train)
        reference.step(score)
        assert learning_rate(train, progress.step, 99, progress.plateau_cuts) == optimizer.param_groups[0]["lr"]
    assert (progress.stopped_early, progress.best_step) == (True, 6)
