"""A head from `ray start`, and further nodes on this machine. None of them has scarabs installed."""

import json
import os
import re
import secrets
import subprocess
import sysconfig
import tempfile
import time
import venv
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import scarabs
from tests.helpers import ROOT, clean_environment, command, job, losses, train, write_job
from tests.processes import free_port, running

RAY = ["-m", "ray.scripts.scripts"]
# `ray start --address` refuses to join a cluster that is kept to loopback.
NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
options = RayParams(gcs_address=sys.argv[1], num_cpus=1, object_store_memory=10**8, dashboard_agent_listen_port=0)
node = Node(options, head=False)
print("joined", flush=True)
signal.pause()
"""


class Head:
    def __init__(self, home):
        self.home, self.python = home, str(home / "bare/bin/python")
        # The same libraries, but without the `.pth` file of an editable install.
        venv.create(home / "bare")
        (next(home.glob("bare/lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")  # or Ray asks clouds where it is
        self.address, self.dashboard = f"127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}"
        self.environment = clean_environment(
            HOME=str(home),
            PATH=f"{home}/bare/bin:{os.environ['PATH']}",
            RAY_TMPDIR=str(home),
            RAY_AUTH_MODE="token",
            RAY_AUTH_TOKEN=secrets.token_hex(16),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="10",
            RAY_health_check_period_ms="500",
            GLOO_SOCKET_IFNAME="lo",
        )
        self.environment.pop("PYTHONPATH", None)

    @contextmanager
    def node(self, *wrapper):
        with running(
            [*wrapper, self.python, "-c", NODE, self.address], self.home, env=self.environment, cwd="/"
        ) as node:
            node.wait_for(lambda: "joined" in node.output)
            yield node

    def submit(self, *arguments):
        submit = [self.python, *RAY, "job", "submit", "--address", self.dashboard, *arguments]
        done = subprocess.run(submit, env=self.environment, cwd=ROOT, capture_output=True, text=True, timeout=400)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def driver(self, folder, keys):
        environment = self.environment | {"RAY_ADDRESS": self.address}
        return running(command("train", write_job(folder / "job.json", keys)), folder, env=environment, cwd=folder)


@pytest.fixture(scope="module")
def head():
    with tempfile.TemporaryDirectory(dir="/tmp") as home:  # short, for the paths of Ray's sockets
        head = Head(Path(home))
        ports = [f"--port={head.address.rpartition(':')[2]}", f"--dashboard-port={head.dashboard.rpartition(':')[2]}"]
        ports += [f"--ray-client-server-port={free_port()}", f"--dashboard-agent-listen-port={free_port()}"]
        start = [head.python, *RAY, "start", "--head", "--block", "--num-cpus=1", "--object-store-memory=200000000"]
        with running([*start, *ports], home, env=head.environment | {"PYTHONUNBUFFERED": "1"}, cwd=ROOT) as started:
            started.wait_for(lambda: "Ray runtime started" in started.output)
            yield head


def test_a_sweep_is_submitted_to_a_head_in_a_checkout(head, tmp_path):
    head.submit("--", "python", "jobs/sweep.py", "train.max_steps=3", "tune.trials=2", f"output_dir={tmp_path}")
    assert json.loads((tmp_path / "result.json").read_text())["steps"] == 3


def test_a_job_with_a_working_dir_spans_nodes_and_keeps_its_results(head):
    with head.node():
        output = head.submit(
            "--working-dir", ".", "--", "python", "jobs/ctr.py", "train.max_steps=3", "cluster.workers=2"
        )
    folder = Path(re.search(r"so output_dir is (\S+) on", output)[1])
    assert folder.is_relative_to(head.home / "scarabs-output")
    assert "2 workers" in output
    assert scarabs.load(folder).model.config.model_type == "scarabs_deepfm"


def test_a_path_that_a_node_cannot_see_is_refused(head, files, tmp_path):
    (hidden := tmp_path / "hidden").mkdir()
    wrapper = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else []), "sh", "-c"]
    wrapper += [f'mount -t tmpfs none {hidden} && exec "$@"', "node"]
    if subprocess.run([*wrapper, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    with head.node(*wrapper), head.driver(tmp_path, job(hidden / "run", files, workers=1)) as run:
        assert run.finish() == 2, run.output
    assert re.fullmatch(r"Error: The node \S+ cannot see output_dir .*s3://.*\n", run.output), run.output
    assert list(hidden.iterdir()) == []


@pytest.mark.parametrize("workers", [[1, 2], 2], ids=["elastic", "fixed"])
def test_a_run_outlives_a_node(head, files, tmp_path, workers):
    keys = {"max_steps": 150, "log_every": 1, "save_every": 10, "eval_every": 1000, "learning_rate": 1e-4}
    with head.node() as node:
        if workers != 2:  # Ray tells an elastic run of the nodes that it saw up to 20 s ago
            time.sleep(20)
        with head.driver(tmp_path, job(tmp_path / "run", files, workers=workers, **keys)) as run:
            run.wait_for(lambda: list(tmp_path.glob("run/checkpoints/step-*")))
            node.kill()
            assert run.finish() == 0, run.output
    assert re.findall(r"on (\d) worker", run.output) == ["2", "1" if workers != 2 else "2"], run.output
    assert json.loads((tmp_path / "run/result.json").read_text())["resumed_from_step"] >= 10
    train(tmp_path / "alone", files, **keys)
    np.testing.assert_allclose(losses(tmp_path / "run"), losses(tmp_path / "alone"), rtol=0, atol=1e-4)
