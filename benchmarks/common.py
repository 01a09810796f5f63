"""What the benchmarks share."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import psutil
import torch

import scarabs
from scarabs.core.console import console
from scarabs.core.job_file import load_job
from scarabs.core.machine import cores
from scarabs.training.hardware import best_precision

HERE = Path(__file__).parent
# Plain Adam and no regulariser, as the peers are run.
BARE = {"batch_size": 4096, "learning_rate": 1e-3, "embedding_l2": 0, "id_dropout": 0}
BARS = load_job(HERE / "jobs/deepfm.yaml", ["data.train=unused"])
BARS_REGULARISERS = {key: BARS.model.config[key] for key in ("dropout", "batch_norm")} | {
    "embedding_l2": BARS.train.embedding_l2
}
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
PRECISIONS = list(dict.fromkeys([best_precision(DEVICE), "fp32"]))
HAS_RAY = find_spec("ray") is not None
CLUSTERS = ({"scarabs": {}} if HAS_RAY else {}) | {"scarabs without Ray": {"workers": 0}}


def arguments(description: str | None, data: bool = False, peers: bool = False) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("data", type=Path, help="the folder of the public data sets")
    if peers:
        parser.add_argument("--peers", default=".venv-peers/bin/python", help="the Python that `make peers` sets up")
    return parser


def data_section(folder: Path, **extra: Any) -> dict[str, Any]:
    return {path.stem: path for path in folder.glob("*.parquet")} | {"labels": ["label"], **extra}


def train(job: dict[str, Any]) -> scarabs.Result:
    """Train quietly in a folder that is thrown away."""
    console.quiet = True
    keys = {"task": "ctr", **job, "train": {"report": False, **job.get("train", {})}}
    if not HAS_RAY:
        keys["cluster"] = {"workers": 0}
    with tempfile.TemporaryDirectory() as folder:
        return scarabs.train(keys | {"output_dir": folder})


def own_tokenizer(data: Path, folder: Path) -> str:
    """A SentencePiece tokenizer, which does not split a text into words."""
    text = data / "fairy_tales" / "train.jsonl.gz"
    command = [sys.executable, "-m", "scarabs", "tokenizer", text, "--vocab-size", 4096, "--output", folder]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return str(folder)


def run_timed(*command: object, is_peer: bool = False) -> tuple[float, Any]:
    """A process's wall time, and the JSON on the last line that it printed."""
    environment = os.environ | {"THREADS": str(cores())}
    if is_peer:  # importing scarabs has shortened the time that OpenMP's threads spin, which could slow a peer
        environment.pop("GOMP_SPINCOUNT", None)
    # Into files, since a pipe would stay open for as long as any process that the command has left behind.
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        done = subprocess.run(list(map(str, command)), stdout=output, stderr=errors, env=environment)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if done.returncode:
            sys.exit(f"This failed: {command}\n{errors.read()}")
        return seconds, json.loads(output.readlines()[-1])


@contextmanager
def server(model: str, *arguments: object) -> Iterator[tuple[str, psutil.Process]]:
    """`scarabs serve` with its address, once it answers."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    command = [sys.executable, "-m", "scarabs", "serve", model, "--port", str(port), *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | {"SCARABS_API_KEY": ""}) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def cpu_seconds(process: psutil.Process) -> float:
    """With that of its living children."""
    total = 0.0
    for each in (process, *process.children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(each.cpu_times()[:2])
    return total


def run_workers(script: str, workers: int, jobs: list[dict[str, Any]]) -> None:
    """Start `script --work JOBS` under torchrun, on this machine's loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={workers}"]
    command = [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", script, "--work", json.dumps(jobs)]
    subprocess.run(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, check=True)


def run_peer(python: str, script: str, job: dict[str, Any]) -> tuple[float, Any] | None:
    if not Path(python).exists():
        print(f"{script} is left out: {python} is missing. Run `make peers`, or pass --peers.", file=sys.stderr)
        return None
    return run_timed(python, HERE / "peers" / script, json.dumps(job, default=str), is_peer=True)


def report(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    name = torch.cuda.get_device_name() if DEVICE.type == "cuda" else torch.cpu.get_capabilities().get("cpu_name")
    print(f"{name}, {cores()} cores, fastest precision {PRECISIONS[0]}, torch {torch.__version__}\n")
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header))
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
