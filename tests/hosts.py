"""Hosts made of namespaces, each with its own address and name. They reach each other, and nothing else."""

import os
import shutil
import subprocess
from contextlib import contextmanager
from itertools import count

import pytest

IS_ROOT = os.geteuid() == 0
SUBNET = "192.0.2"  # kept for documentation, so it is nobody's


@contextmanager
def _held(*unshare):
    """New namespaces, by the id of a process in them. It ends when its pipe closes, as when the tests are killed."""
    with subprocess.Popen(
        [*unshare, "sh", "-c", "echo; exec cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as holder:
        assert holder.stdout.readline()
        yield holder.pid


def _entering(pid, *kinds):
    return ["nsenter", f"--target={pid}", *([] if IS_ROOT else ["--user", "--preserve-credentials"]), *kinds]


def _shell(entering, *lines):
    subprocess.run([*entering, "sh", "-ec", "\n".join(lines)], check=True)


class Host:
    def __init__(self, number, pid, switch):
        self.name, self.address, self.switch = f"host{number}", f"{SUBNET}.{number}", switch
        self.entering = _entering(pid, "--net", "--mount", "--uts")

    def command(self, *words, cwd="/"):
        return [*self.entering, "env", f"--chdir={cwd}", *map(str, words)]

    def shell(self, *lines):
        _shell(self.entering, *lines)

    def cut_off(self):
        """Its processes live on, and its packets vanish without a word to either side."""
        _shell(self.switch, f"ip link set dev {self.name} nomaster")


class Network:
    def __init__(self, pid, folder):
        self.switch, self.folder, self.numbers = _entering(pid, "--net"), folder, count(1)
        self.local_disk = folder / "local"  # the same path on every host, and on each another folder
        self.local_disk.mkdir()
        _shell(self.switch, "ip link add name switch type bridge", "ip link set dev switch up")

    @contextmanager
    def host(self):
        with _held(*self.switch, "unshare", "--net", "--mount", "--uts") as pid:
            host = Host(next(self.numbers), pid, self.switch)
            (own := self.folder / host.name).mkdir()
            (own / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n")  # as on Ubuntu
            (own / "resolv.conf").write_text("nameserver 127.0.0.1\n")
            _shell(
                self.switch,
                f"ip link add name {host.name} type veth peer name eth0 netns {pid}",
                f"ip link set dev {host.name} master switch up",
            )
            host.shell(
                f"hostname {host.name}",
                f"mount --bind {own}/hosts /etc/hosts",
                f"[ ! -e /etc/resolv.conf ] || mount --bind {own}/resolv.conf /etc/resolv.conf",
                f"mount --bind {own} {self.local_disk}",
                "ip link set dev lo up",
                f"ip address add {host.address}/24 dev eth0",
                "ip link set dev eth0 up",
            )
            yield host


@contextmanager
def network(folder):
    """Skips the test where the machine allows none."""
    unshare = ["unshare", *([] if IS_ROOT else ["--map-root-user"]), "--net"]
    trial = [*unshare, "--mount", "--uts", "sh", "-ec", "ip link add type bridge; ip link add type veth"]
    has_tools = all(map(shutil.which, ("unshare", "nsenter", "ip", "hostname")))
    if not has_tools or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs iproute2, and network namespaces with bridges")
    with _held(*unshare) as pid:
        yield Network(pid, folder)
