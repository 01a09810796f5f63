"""A cluster from `ray start`, on hosts that meet only over a network. None of them has scarabs installed."""

import json
import re
import secrets
import sysconfig
import tempfile
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import ray

import scarabs
from tests import language
from tests.helpers import ROOT, clean_environment, job, losses, train, write_job
from tests.hosts import network
from tests.processes import running

RAY = ["python", "-m", "ray.scripts.scripts"]
NO_AUTOSCALER = {"provider": {"type": "local"}}
TOKEN = "hf_" + secrets.token_hex(16)
CALLBACKS = """
import hashlib, os, time
from pathlib import Path
import scarabs

HERE = Path(__file__).parent

@scarabs.register_callback("witness")
class Witness(scarabs.Callback):
    def on_start(self, run):
        from huggingface_hub import get_token
        (HERE / f"{os.uname().nodename}.token").write_text((get_token() or "")[::-1])

@scarabs.register_callback("held")
class Held(scarabs.Callback):
    '''Stands still twice, so that no host comes or goes too late.'''
    def on_step(self, run):
        from torch.distributed import get_world_size
        if run.step in (25, 55):
            (HERE / f"step-{run.step}-on-{get_world_size()}").touch()
        while (run.step == 25 and not (HERE / "cut").exists()) or (run.step == 55 and get_world_size() == 1):
            time.sleep(0.1)
"""


class RayCluster:
    def __init__(self, home, hosts, head):
        self.home, self.hosts, self.head, self.address = home, hosts, head, f"{head.address}:6379"
        # The same libraries, but without the `.pth` file of an editable install.
        venv.create(home / "bare")
        libraries = f"{Path(ray.__file__).parents[1]}\n{sysconfig.get_path('purelib')}"  # Ray may be another
        (next(home.glob("bare/lib/*/site-packages")) / "libraries.pth").write_text(libraries)
        self.launched_as(NO_AUTOSCALER)
        self.environment = clean_environment(
            HOME=str(home),
            PYTHONUNBUFFERED="1",
            CUDA_VISIBLE_DEVICES="-1",
            RAY_TMPDIR=str(hosts.local_disk),
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
            RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="8",
            RAY_health_check_period_ms="500",
            RAY_health_check_timeout_ms="2000",
            HF_HUB_OFFLINE="1",
        )
        self.environment["PATH"] = f"{home}/bare/bin:{self.environment['PATH']}"
        for name in "PYTHONPATH", "HF_TOKEN":
            self.environment.pop(name, None)

    def launched_as(self, config):
        """What `ray up` leaves on a head. Without this file, Ray asks the clouds where it is."""
        (self.home / "ray_bootstrap_config.yaml").write_text(json.dumps(config))

    def run(self, host, *words, cwd="/", **variables):
        return running(host.command(*words, cwd=cwd), self.home, env=self.environment | variables)

    @contextmanager
    def ray_on(self, host, *options, cwd="/"):
        size = ["--num-cpus=1", "--object-store-memory=200000000"]
        start = [*RAY, "start", "--block", f"--node-ip-address={host.address}", *size, *options]
        with self.run(host, *start, cwd=cwd) as started:
            started.wait_for(lambda: "Ray runtime started" in started.output)
            yield started

    @contextmanager
    def node(self, *options, prepare=()):
        with self.hosts.host() as host:
            host.shell(*prepare)
            with self.ray_on(host, f"--address={self.address}", *options) as host.ray:
                yield host
        self.wait_until_alone()

    def wait_until_alone(self):
        """Or the next job would plan for a node that has gone."""
        code = "import ray, time\nray.init()\nwhile sum(node['Alive'] for node in ray.nodes()) > 1: time.sleep(0.2)"
        with self.run(self.head, "python", "-c", code, RAY_ADDRESS=self.address) as waiting:
            assert waiting.finish() == 0, waiting.output

    def submit(self, *arguments):
        return self.run(self.head, *RAY, "job", "submit", "--address=http://127.0.0.1:8265", *arguments, cwd=ROOT)

    def driver(self, folder, keys, **variables):
        words = ["python", "-m", "scarabs", "train", write_job(folder / "job.json", keys)]
        return self.run(self.head, *words, cwd=folder, RAY_ADDRESS=self.address, PYTHONPATH=str(ROOT), **variables)


@pytest.fixture(scope="module")
def cluster():
    # A short path, for Ray's sockets.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, network(Path(home)) as hosts, hosts.host() as head:
        cluster = RayCluster(Path(home), hosts, head)
        with cluster.ray_on(head, "--head", cwd=ROOT):
            yield cluster


@pytest.fixture
def callbacks(tmp_path):
    (tmp_path / "my_callbacks.py").write_text(CALLBACKS)
    return str(tmp_path / "my_callbacks.py")


def finished(run):
    assert run.finish() == 0, run.output
    return run.output


def worker_counts(output):
    return [int(count) for count in re.findall(r"on (\d) worker", output)]


def test_a_sweep_is_submitted_to_a_head_in_a_checkout(cluster, tmp_path):
    keys = ["train.max_steps=3", "tune.trials=2", f"output_dir={tmp_path}"]
    with cluster.submit("--", "python", "jobs/sweep.py", *keys) as run:
        finished(run)
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 3


def test_a_job_with_a_working_dir_spans_hosts_without_their_unusable_gpu_and_keeps_its_results(cluster):
    arguments = ["--working-dir", ".", "--", "python", "jobs/ctr.py", "train.max_steps=3", "cluster.workers=2"]
    with cluster.node("--num-gpus=1") as host, cluster.submit(*arguments) as run:
        output = finished(run)
    folder = Path(re.search(r"so output_dir is (\S+) on", output)[1])
    assert folder.is_relative_to(cluster.home / "scarabs-output")
    assert "2 workers" in output
    assert f"Ray counts a GPU on '{host.address}', but torch cannot use it, so the job runs on the CPU" in output
    assert scarabs.load(folder).model.config.model_type == "scarabs_deepfm"


def test_a_path_that_a_host_cannot_see_is_refused(cluster, files, llama, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    rows = language.write_rows(tmp_path / "rows.jsonl", language.chats(6))
    with cluster.node(prepare=[f"mount -t tmpfs none {hidden}", f"mount -t tmpfs none {llama}"]):
        for key, keys in {
            "output_dir": job(hidden / "run", files, workers=1),
            "model.name": language.job(tmp_path / "run", "sft", llama, rows, workers=1),
        }.items():
            with cluster.driver(tmp_path, keys) as run:
                assert run.finish() == 2, run.output
            assert re.fullmatch(rf"Error: The node \S+ cannot see {key} .*s3://.*\n", run.output), run.output
    assert list(hidden.iterdir()) == []


def train_worker_on(host):
    for process in host.ray.descendants():
        with suppress(psutil.Error):
            if "RayTrainWorker" in " ".join(process.cmdline()):
                return process


def test_zero_3_waits_for_the_autoscaler_outlives_a_failed_start_and_gets_the_token(
    cluster, llama, callbacks, tmp_path, request
):
    request.addfinalizer(lambda: cluster.launched_as(NO_AUTOSCALER))
    types = {name: {"resources": {"CPU": 1}, "max_workers": most} for name, most in {"head": 0, "other": 1}.items()}
    cluster.launched_as(NO_AUTOSCALER | {"head_node_type": "head", "available_node_types": types})
    rows, keys = language.write_rows(tmp_path / "rows.jsonl", language.chats(29)), {"max_steps": 10, "save_every": 5}
    spread = language.job(tmp_path / "run", "sft", llama, rows, zero_stage=3, callbacks=["witness"], **keys)
    spread |= {"code": callbacks, "cluster": {"workers": 2}}
    with cluster.driver(tmp_path, spread, HF_TOKEN=TOKEN) as run:
        run.wait_for(lambda: "Still waiting for room for 2 workers with cpus_per_worker=1" in run.output)
        with cluster.node() as host:
            run.wait_for(lambda: train_worker_on(host))
            train_worker_on(host).kill()  # seconds before it has imported torch
            output = finished(run)
    assert ("Restart 1 of 10" in output, worker_counts(output)) == (True, [2]), output
    language.train(tmp_path / "alone", "sft", llama, rows, **keys)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)
    seen = {file.stem: file.read_text()[::-1] for file in tmp_path.glob("*.token")}
    assert seen == {cluster.head.name: TOKEN, host.name: TOKEN}
    stored = [file for folder in (tmp_path, cluster.home) for file in folder.rglob("*") if file.is_file()]
    assert [file for file in stored if TOKEN.encode() in file.read_bytes()] == []


STEADY = {"max_steps": 150, "log_every": 1, "save_every": 10, "eval_every": 1000, "learning_rate": 1e-4}


def assert_learnt_as_alone(folder, files, least_step, **keys):
    assert json.loads((folder / "run/result.json").read_text())["resumed_from_step"] >= least_step
    train(folder / "alone", files, **STEADY, **keys)
    np.testing.assert_allclose(losses(folder / "run"), losses(folder / "alone"), rtol=0, atol=1e-4)


def test_an_elastic_run_outlives_a_host_that_is_cut_off_and_takes_a_new_one(cluster, files, callbacks, tmp_path):
    sharded = {"embedding_sharding": "rows", "embedding_update": "lazy"}
    keys = job(tmp_path / "run", files, workers=[1, 2], callbacks=["held"], **STEADY, **sharded) | {"code": callbacks}
    overrides = [f"{key}={json.dumps(value)}" for key, value in keys.items()]
    with cluster.node() as host, cluster.submit("--", "python", "jobs/ctr.py", *overrides) as run:
        run.wait_for((tmp_path / "step-25-on-2").exists)
        host.cut_off()
        (tmp_path / "cut").touch()
        run.wait_for((tmp_path / "step-55-on-1").exists)
        with cluster.node():
            output = finished(run)
    assert worker_counts(output)[-3:] == [2, 1, 2], output  # Ray may tell it of the second host only after the start
    assert_learnt_as_alone(tmp_path, files, 40, embedding_update="lazy")


@pytest.mark.slow
def test_a_run_of_a_fixed_size_outlives_a_killed_host(cluster, files, tmp_path):
    with cluster.node() as host, cluster.driver(tmp_path, job(tmp_path / "run", files, workers=2, **STEADY)) as run:
        run.wait_for(lambda: list(tmp_path.glob("run/checkpoints/step-*")))
        host.ray.kill()
        output = finished(run)
    assert worker_counts(output) == [2, 2], output
    assert_learnt_as_alone(tmp_path, files, 10)


def test_torchrun_spans_hosts(cluster, files, tmp_path):
    path = write_job(tmp_path / "job.json", job(tmp_path / "run", files, workers=None, max_steps=3))
    launch = ["python", "-m", "torch.distributed.run", "--nnodes=2", f"--master-addr={cluster.head.address}"]
    with (
        cluster.hosts.host() as other,
        cluster.run(cluster.head, *launch, "--node-rank=0", "-m", "scarabs", "train", path, cwd=ROOT) as first,
        cluster.run(other, *launch, "--node-rank=1", "-m", "scarabs", "train", path, cwd=ROOT) as second,
    ):
        assert worker_counts(finished(first)) == [2]
        finished(second)
