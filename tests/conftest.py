import gc
import os
import socket
import sys
from contextlib import ExitStack, closing
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, settings

from scarabs.core.machine import importing
from scarabs.pretrained.libraries import import_bitsandbytes
from scarabs.simulate import click_log
from tests.helpers import train
from tests.in_process import starts_processes
from tests.processes import free_port, running
from tests.warm import WarmProcesses

settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=60, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
os.environ.pop("RAY_ADDRESS", None)  # tests never join a developer's own cluster
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

LONGEST = ["ray", "test_real_cluster", "test_embedded_ray", "warm"]


def pytest_configure(config):
    config.addinivalue_line("markers", "processes: starts other processes, so `make check` leaves it out")
    config.addinivalue_line("markers", "slow: a long variant of another test, which only `make test-all` runs")
    config.addinivalue_line("markers", "public_data: trains on a whole public set, so `make check` leaves it out")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries make a million objects that last. Each full search for garbage would spend a second on them."""
    with importing():
        import_bitsandbytes()  # before a test's own use of peft does so, with a download
        collected = yield
        gc.freeze()
    return collected


def pytest_make_parametrize_id(val, argname):
    """Both lanes must name a test alike, and a file's bytes may hold the time: gzip's do."""
    return argname if isinstance(val, bytes) else None


def group_of(item, warm_files):
    if "ray_instance" in item.fixturenames:
        return "ray"
    # A file stays whole where it can, or both lanes would train the models that its tests share.
    return "warm" if "warm" in item.fixturenames or item.path.stem in warm_files else item.path.stem


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Two lanes take the tests a file at a time, the longest first. Those that share processes stay in one."""
    warm_files = {item.path.stem for item in items if "warm" in item.fixturenames} - set(LONGEST)
    groups = {item: group_of(item, warm_files) for item in items}
    items.sort(key=lambda item: LONGEST.index(groups[item]) if groups[item] in LONGEST else len(LONGEST))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(groups[item]))
        if starts_processes(item):
            item.add_marker(pytest.mark.processes)
        if "real_data" in item.fixturenames:
            item.add_marker(pytest.mark.public_data)


@pytest.fixture(scope="session")
def clicks():
    return click_log(3000, seed=1, users=150, items=60)


@pytest.fixture(scope="session")
def files(clicks, tmp_path_factory):
    """A `data` section. The sizes divide by no batch size or worker count in use."""
    folder = tmp_path_factory.mktemp("clicks")
    for name, rows in {"train": clicks[:2305], "valid": clicks[2305:2708], "test": clicks[2708:]}.items():
        pq.write_table(rows, folder / f"{name}.parquet")
    return {"labels": ["click"], **{name: str(folder / f"{name}.parquet") for name in ("train", "valid", "test")}}


@pytest.fixture(scope="session")
def trained(files, tmp_path_factory):
    """A finished run. Tests must not change it."""
    return train(tmp_path_factory.mktemp("trained"), files, epochs=4, learning_rate=0.01)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    from tests.language import save_base

    return save_base(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture(scope="session")
def bases(tmp_path_factory):
    from tests.tasks import save_bases

    return save_bases(tmp_path_factory.mktemp("bases"))


@pytest.fixture
def registry(monkeypatch):
    """Forgets what a test registers."""
    from transformers import CONFIG_MAPPING

    from scarabs.core import plugins
    from scarabs.core.zoo import ZOO
    from scarabs.models import MODELS

    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(plugins, "IMPORTED", {})
    own = plugins.TASKS, plugins.MODELS, plugins.METRICS, plugins.REWARDS, plugins.CALLBACKS, plugins._OWNERS
    with ExitStack() as stack:
        for entries in (*own, ZOO, MODELS, CONFIG_MAPPING._extra_content):
            stack.enter_context(patch.dict(entries))
        yield
    for name in [name for name in sys.modules if name.startswith(("my_", "scarabs_code"))]:
        del sys.modules[name]


@pytest.fixture(scope="session")
def ray_instance():
    from scarabs.cluster.workarounds import embedded_ray

    with embedded_ray(num_cpus=3):
        yield


@pytest.fixture(scope="session")
def warm(tmp_path_factory):
    with closing(WarmProcesses(tmp_path_factory)) as processes:
        yield processes


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("SCARABS_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not (folder / "bank_marketing").is_dir():
        pytest.skip("the public data sets are absent; set SCARABS_DATA to their folder")
    return folder


@pytest.fixture
def save(tmp_path):
    def write(content, name="rows.csv"):
        (tmp_path / name).parent.mkdir(exist_ok=True, parents=True)
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture(scope="module")
def switch(ray_instance):
    from scarabs.cluster.mailbox import Mailbox

    return Mailbox.remote()


@pytest.fixture
def run_trials_here(switch, monkeypatch):
    """From when it is called, sweeps start no actor."""
    from scarabs.commands.sweep import driver
    from scarabs.core.console import console
    from tests.trials import search_here

    def replace_tune():
        monkeypatch.setattr(driver._Sweep, "_search", lambda sweep, proposer, *_: search_here(sweep, proposer, switch))

    monkeypatch.setattr(console, "quiet", console.quiet)  # a trial silences it
    return replace_tune


@pytest.fixture(scope="session")
def s3_port(tmp_path_factory):
    """Of an S3 server on loopback."""
    port = free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    serve = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with running(serve, tmp_path_factory.mktemp("s3")) as server:
        server.wait_for(is_listening)
        yield port
