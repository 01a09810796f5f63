import gzip
import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest

from tests import language
from tests.helpers import ROOT, assert_same_weights, clean_environment, command, job, logged, losses, write_job
from tests.processes import running, wait_until

# No packet can leave this namespace, so each call is seen without being made to anyone.
ISOLATED = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
ISOLATED += ["sh", "-c", 'ip link set lo up && exec "$@"', "isolated"]
TRACED = [
    "strace",
    "-f",
    "--seccomp-bpf",
    "-qq",
    "-e",
    "trace=bind,connect,sendto,sendmsg,sendmmsg",
    "-e",
    "signal=none",
]


def trace(arguments, folder):
    """The calls of a command that name an address other than loopback, or a name server."""
    if not (shutil.which("strace") and shutil.which("unshare")) or subprocess.run([*ISOLATED, "true"]).returncode:
        assert not os.environ.get("CI"), "CI must be able to watch system calls"
        pytest.skip("needs strace, iproute2 and network namespaces")
    (folder / "home").mkdir()
    done = subprocess.run(
        [*ISOLATED, *TRACED, "-o", folder / "calls", *arguments],
        env=clean_environment(HOME=str(folder / "home")),
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr
    calls, offending = 0, []
    for line in (folder / "calls").read_text().splitlines():
        for text in re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"', line):
            address, calls = ipaddress.ip_address(text), calls + 1
            if not (getattr(address, "ipv4_mapped", None) or address).is_loopback or "port=htons(53)" in line:
                offending.append(line)
    return done, calls, offending


def test_the_watch_notices_an_open_port(tmp_path):
    code = "import socket; socket.socket().bind(('127.0.0.1', 0)); socket.socket().bind(('', 0))"
    _, calls, offending = trace([sys.executable, "-c", code], tmp_path)
    assert (calls, len(offending)) == (2, 1)


# A program may well import Ray first, after which Ray no longer reads its environment. It may also start it twice.
TRAIN_AND_SERVE = """
import ray, sys, scarabs, scarabs.commands.driver, urllib.request
from scarabs.inference.opening import ModelRequest
from scarabs.inference.serving.options import ServerOptions
from scarabs.inference.serving.server import serving
scarabs.commands.driver.Inputs.are_small = lambda inputs: False
with serving(ModelRequest.of(scarabs.train(sys.argv[1]).model_dir, []), ServerOptions(replicas=2)):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open("http://127.0.0.1:8000/health")
assert not ray.is_initialized()
"""


def test_a_run_and_a_server_stay_on_loopback_and_keep_ray_quiet(files, tmp_path):
    path = write_job(tmp_path / "job.yaml", job(tmp_path / "run", files, workers=2))
    done, calls, offending = trace([sys.executable, "-c", TRAIN_AND_SERVE, path], tmp_path)
    assert calls > 20
    assert "Dataset" in (tmp_path / "run/ray.log").read_text()
    assert offending == []
    assert done.stdout == ""
    assert not re.search(r"INFO|WARN|pid=|\bray\b", done.stderr.replace(str(tmp_path), ""), re.IGNORECASE), done.stderr
    assert not list((tmp_path / "home").glob(".ray*"))


# While it scores, the driver must keep the environment of the embedded Ray, and afterwards have its own back.
PREDICT = """
import os, sys
from scarabs.data.formats import text
from scarabs.inference import batch
from scarabs.inference.opening import ModelRequest
def cut(sources, cut=batch.cut_into_pieces):
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0" and os.environ["RAY_AUTH_TOKEN"]
    return cut(sources)
batch.cut_into_pieces, text.BLOCK_BYTES = cut, 10_000
print(batch.write_predictions(ModelRequest.of(sys.argv[1], [sys.argv[2], "cluster.workers=1"]), sys.argv[3]))
assert "RAY_BACKEND_LOG_LEVEL" not in os.environ
"""


@pytest.mark.slow
def test_a_compressed_file_is_scored_in_pieces_on_loopback_and_quietly(trained, clicks, tmp_path):
    lines = "".join(f"{json.dumps(row, default=str)}\n" for row in clicks[:200].to_pylist())
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    arguments = trained.model_dir, tmp_path / "in.jsonl.gz", tmp_path / "out.csv"
    done, _, offending = trace([sys.executable, "-c", PREDICT, *arguments], tmp_path)
    assert (done.stdout, offending) == ("200\n", [])
    assert re.fullmatch(r"Scoring \d+ pieces of input on Ray Data, with 1 worker.\n", done.stderr), done.stderr


# Every process of Ray that is written in Python begins late. The raylet alone would wait 15 seconds for its agents.
LATE = "import sys, time\nif '--node-ip-address' in ' '.join(sys.orig_argv): time.sleep(17)"
BUSY_START = """
import ray
from scarabs.cluster.workarounds import embedded_ray
from scarabs.core.machine import threads_for
with embedded_ray(num_cpus=2):
    print(ray.get(ray.remote(num_cpus=2)(lambda: threads_for(2)).remote()))
"""


def test_ray_is_waited_for_and_its_workers_keep_to_the_users_threads(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE)
    environment = clean_environment(PYTHONPATH=f"{tmp_path}:{ROOT}", OMP_NUM_THREADS="1", PYTHONWARNINGS="ignore")
    done = subprocess.run([sys.executable, "-c", BUSY_START], env=environment, capture_output=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, b"1\n"), done.stderr


@pytest.mark.parametrize("program", ["GCS_SERVER", "RAYLET"])
def test_a_process_of_ray_that_has_ended_is_not_waited_for(program, files, tmp_path):
    path = write_job(tmp_path / "job.yaml", job(tmp_path / "run", files, workers=1))
    code = f"import ray._private.services as s, scarabs.cli\ns.{program}_EXECUTABLE = 'false'\nscarabs.cli.main()"
    arguments = [sys.executable, "-c", code, "train", path]
    done = subprocess.run(arguments, env=clean_environment(), capture_output=True, text=True, timeout=300)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    assert "Ray ended while starting" in done.stderr


@pytest.mark.parametrize("moment", ["starting", "training"])
def test_ctrl_c_stops_every_process(files, tmp_path, moment):
    path = write_job(tmp_path / "job.yaml", job(tmp_path / "run", files, workers=1, epochs=10_000, log_every=1))
    with running(command("train", path), tmp_path) as run:
        if moment == "starting":
            run.wait_for(lambda: len(run.descendants()) >= 2)
        else:
            run.wait_for(lambda: "epoch 1," in run.output)
        os.killpg(run.process.pid, signal.SIGINT)  # as a terminal does
        assert run.finish() == 130, run.output
        wait_until(lambda: not run.descendants(), 20)
    assert "Traceback" not in run.output
    if moment == "training":
        step = logged(tmp_path / "run")[-1][0]
        assert f"saved at step {step:,}" in run.output
        assert (tmp_path / f"run/checkpoints/step-{step}/state.json").exists()


def test_a_run_on_ray_survives_a_killed_worker_a_killed_driver_and_sigterm(warm, files, tmp_path):
    def arguments(name):
        keys = {"max_steps": 500, "save_every": 20, "eval_every": 100, "log_every": 7, "config": {"dropout": 0.2}}
        return command("train", write_job(tmp_path / f"{name}.json", job(tmp_path / name, files, workers=2, **keys)))

    def saved():
        return max((int(path.name[5:]) for path in tmp_path.glob("run/checkpoints/step-*")), default=0)

    with running(arguments("run"), tmp_path) as run:
        run.wait_for(saved)
        next(process for process in run.descendants() if "RayTrainWorker" in " ".join(process.cmdline())).kill()
        run.wait_for(lambda: "Continuing from step" in run.output)
        run.process.kill()
        wait_until(lambda: not run.descendants(), 20)
    with running(arguments("run"), tmp_path) as run:
        run.wait_for(lambda: "Continuing from step" in run.output)
        os.killpg(run.process.pid, signal.SIGTERM)  # as `timeout` does
        assert (run.finish(), f"saved at step {saved():,}" in run.output) == (143, True), run.output
    both = "import sys, scarabs\nfor job in sys.argv[1:]: scarabs.train(job)"
    # The same two workers, which start sooner this way.
    done = warm.run_workers(2, both, arguments("run")[-1], arguments("unbroken")[-1])
    assert done.returncode == 0, done.stderr
    assert_same_weights(tmp_path / "run", tmp_path / "unbroken")
    assert logged(tmp_path / "run") == logged(tmp_path / "unbroken")


@pytest.mark.slow
def test_zero_3_on_ray_survives_a_killed_worker(llama, tmp_path):
    rows, keys = language.write_rows(tmp_path / "rows.jsonl", language.chats(29)), {"max_steps": 60, "save_every": 5}
    path = write_job(
        tmp_path / "job.json", language.job(tmp_path / "run", "sft", llama, rows, workers=2, zero_stage=3, **keys)
    )
    with running(command("train", path), tmp_path) as run:
        run.wait_for(lambda: list(tmp_path.glob("run/checkpoints/step-*")))
        next(process for process in run.descendants() if "RayTrainWorker" in " ".join(process.cmdline())).kill()
        assert run.finish() == 0, run.output
    assert "Continuing from step" in run.output
    assert "Dataset" not in (tmp_path / "run/ray.log").read_text()  # so small an input is prepared by the driver
    language.train(tmp_path / "alone", "sft", llama, rows, **keys)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "alone"), abs=1e-3)
