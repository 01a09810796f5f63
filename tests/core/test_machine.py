"""Threads and memory, on a made-up /proc and /sys/fs/cgroup."""

import json
import os

import pytest
import torch

import scarabs
from scarabs.cluster.resources import Workers
from scarabs.core import machine
from scarabs.training.loop import Loop
from tests.helpers import job

GB = 2**30
TORCHRUN = {"TORCHELASTIC_RUN_ID": "a", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
RAY = {"RAY_RAYLET_PID": "7", "OMP_NUM_THREADS": "1"}
RAY_UP = {"OMP_NUM_THREADS": "1", "PYTHONWARNINGS": "ignore"}
SUBMITTED = json.dumps({"runtime_env": {"env_vars": {"OMP_NUM_THREADS": "3"}}})


@pytest.fixture(autouse=True)
def eight_cores(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("OMP_", "MKL_", "RAY_RAYLET", "SCARABS_THREAD"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)


def environ(variables):
    return "".join(f"{name}={value}\0" for name, value in variables.items())


@pytest.mark.parametrize(
    ("variables", "launchers", "threads"),
    [
        ({}, {}, 8),
        *[({"OMP_NUM_THREADS": text}, {}, count) for text, count in {"1": 1, " 3 ": 3, "4,2": 4, "64": 8}.items()],
        *[({"OMP_NUM_THREADS": junk}, {}, 8) for junk in ("", "0", "-1", "many", "2.5", "²")],
        ({"MKL_NUM_THREADS": "2"}, {}, 2),
        ({"OMP_NUM_THREADS": "4", "OMP_THREAD_LIMIT": "3"}, {}, 3),
        (TORCHRUN, {}, 8),
        (TORCHRUN, {"OMP_NUM_THREADS": "1"}, 1),
        (TORCHRUN | {"OMP_NUM_THREADS": "2"}, {}, 2),
        (TORCHRUN | {"LOCAL_WORLD_SIZE": "1"}, {}, 1),
        (RAY, {}, 8),
        (RAY, {"OMP_NUM_THREADS": "1"}, 1),
        (RAY, RAY_UP, 8),
        (RAY | {"RAY_JOB_CONFIG_JSON_ENV_VAR": SUBMITTED}, {}, 3),
        (RAY_UP, {}, 1),
    ],
)
def test_only_the_users_own_limit_on_threads_counts(variables, launchers, threads, save, monkeypatch):
    for process in (7, os.getppid()):
        save(environ(launchers), f"proc/{process}/environ")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert (machine.cores(), Workers(1, 8, False).threads, machine.machine_cores()) == (threads, threads, 8)


def test_a_script_between_torchrun_and_us_is_not_taken_for_the_user(save, monkeypatch):
    save(environ(TORCHRUN), f"proc/{os.getppid()}/environ")
    save("Name:\tsh\nPPid:\t7\n", f"proc/{os.getppid()}/status")
    save(environ({"PATH": "/bin"}), "proc/7/environ")
    for name, value in TORCHRUN.items():
        monkeypatch.setenv(name, value)
    assert machine.cores() == 8


def test_rays_launcher_is_not_taken_for_the_user_on_its_head(save, monkeypatch):
    save("", "ray_bootstrap_config.yaml")
    for name, value in RAY_UP.items():
        monkeypatch.setenv(name, value)
    assert machine.cores() == 8


@pytest.mark.parametrize(("setting", "cpus", "threads"), [("1", None, 1), ("1", 4, 1), ("2", None, 2), ("2", 1, 1)])
def test_training_keeps_to_the_limit(setting, cpus, threads, files, tmp_path, monkeypatch):
    seen, step = set(), Loop.step

    def watched(*arguments):
        seen.add(torch.get_num_threads())
        return step(*arguments)

    monkeypatch.setattr(Loop, "step", watched)
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    cluster = {"workers": 0, "device": "cpu", "cpus_per_worker": cpus}
    scarabs.train(job(tmp_path / "run", files, max_steps=1) | {"cluster": cluster})
    assert seen == {threads}


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/job/step", {"job/cpu.max": "300000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("3:cpu,cpuacct:/docker/a", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_a_quota_bounds_the_cores(groups, files, cores, save):
    save(groups, "proc/self/cgroup")
    for name, content in files.items():
        save(content, f"cgroup/{name}")
    assert machine.cores() == cores


@pytest.mark.parametrize(
    ("groups", "files", "gigabytes"),
    [
        ("0::/", {"memory.max": "max", "memory.current": GB}, 10),
        ("0::/", {"memory.max": 64 * GB, "memory.current": GB}, 10),
        ("0::/a/b", {"a/memory.max": 4 * GB, "a/memory.current": 3 * GB, "a/memory.stat": f"inactive_file {GB}"}, 2),
        (
            "4:memory:/docker/a",
            {
                "memory/memory.limit_in_bytes": 8 * GB,
                "memory/memory.usage_in_bytes": 7 * GB,
                "memory/memory.stat": f"active_file 1\ntotal_active_file {2 * GB}",
            },
            3,
        ),
    ],
)
def test_a_limit_bounds_the_memory_and_cached_files_count_as_free(groups, files, gigabytes, save):
    save(f"MemTotal: {16 * 2**20} kB\nMemAvailable: {10 * 2**20} kB\n", "proc/meminfo")
    save(groups, "proc/self/cgroup")
    for name, content in files.items():
        save(str(content), f"cgroup/{name}")
    assert machine.memory_at_hand() == gigabytes * GB
