import json
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from sklearn.metrics import roc_auc_score
from typer.testing import CliRunner

import scarabs
from docs import generate_keys
from scarabs.cli import app
from scarabs.core.job import Job
from scarabs.core.job_file import load_job
from scarabs.core.settings.base import keys_of
from scarabs.inference.serving.server import serving
from tests.helpers import ROOT, clean_environment, nearly
from tests.language import chats, write_rows
from tests.processes import free_port

README, EXAMPLE_DATA = ROOT / "README.md", ROOT / "docs/example-data.md"
DEVELOPMENT = ROOT / "docs/development.md"  # which has a test file of its own
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]
WALKTHROUGHS = [page for page in PAGES if page.name.startswith("walkthrough-")]


def blocks_of(page):
    blocks = re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)
    assert {language for language, _ in blocks} <= {"yaml", "json", "console", "python", "sh", "text", "mermaid"}, page
    return blocks


def commands_of(session):
    """A command starts with `$ `, and goes on after a backslash or inside quotes. The other lines are its output."""
    commands = re.findall(r"(?m)^\$ ((?:[^'\\\n]|\\\n|'[^']*')*)", session)
    assert commands, session
    return [shlex.split(command.replace("\\\n", "")) for command in commands]


def run_in_a_process(command):
    environment = clean_environment(no_proxy="127.0.0.1")
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, (command, done.stderr)
    return done.stdout


def run_here(command):
    """A new process for each command would take minutes."""
    if command[0] == "curl":
        return run_in_a_process([*command, "--fail"])
    if command[:3] == ["ray", "job", "submit"]:  # the tests' Ray is the cluster; test_real_cluster.py does submit
        command = command[command.index("--") + 1 :]
    result = CliRunner().invoke(app, command[1:])
    assert (command[0], result.exit_code) == ("scarabs", 0), (command, result.exception, result.output)
    return result.stdout


def follow(page, run=run_here, stand_ins=None):
    """Does what a reader of the page would do, and returns what each command printed."""
    printed = []
    for language, code in blocks_of(page):
        for real, stand_in in (stand_ins or {}).items():
            code = code.replace(real, stand_in)
        if named := re.match(r"# (\S+\.(yaml|py))\n", code):
            Path(named[1]).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "console":
            printed += [run(command) for command in commands_of(code)]
    return printed


def test_the_examples_run(tmp_path, monkeypatch, bases, registry, ray_instance, run_trials_here):
    monkeypatch.setattr("scarabs.pretrained.text.text_classification.SMALL_ENCODER", str(bases / "bert"))
    monkeypatch.setattr("scarabs.pretrained.images.image_classification.DEFAULT_MODEL", str(bases / "vit"))
    monkeypatch.chdir(tmp_path)
    run_trials_here()
    follow(EXAMPLE_DATA)
    follow(README, run_in_a_process)
    for page in PAGES:
        if page not in (EXAMPLE_DATA, README, DEVELOPMENT, *WALKTHROUGHS):
            follow(page)
    assert len(Path("scores.csv").read_text().splitlines()) == 201


@contextmanager
def servers_in_the_background(monkeypatch):
    """A server goes on while the next commands run, as in a second terminal."""
    with ExitStack() as servers:
        monkeypatch.setattr(
            "scarabs.inference.serving.server.serve_until_stopped",
            lambda *arguments: servers.enter_context(serving(*arguments)),
        )
        yield


def test_the_walkthroughs_on_clicks_run(tmp_path, monkeypatch, ray_instance):
    monkeypatch.chdir(tmp_path)
    stand_ins = {
        "click_log(20_000,": "click_log(2000,",
        "task: ctr\n": "task: ctr\ntrain: {epochs: 1, refit: false, report: false}\ncluster: {workers: 0}\n",
        "8000": str(free_port()),
    }
    with servers_in_the_background(monkeypatch):
        _, evaluated, _, _, answer = follow(ROOT / "docs/walkthrough-clicks.md", stand_ins=stand_ins)
    scored = pq.read_table("scored.parquet")
    auc = roc_auc_score(scored["click"], scored["probability"])
    assert json.loads(evaluated)["roc_auc"] == pytest.approx(auc)
    assert 0 < json.loads(answer)["predictions"][0]["probability"] < 1

    _, evaluated_on_cluster = follow(ROOT / "docs/walkthrough-cluster.md")
    assert json.loads(evaluated_on_cluster)["roc_auc"] == pytest.approx(auc, abs=0.01)


def follow_the_walkthrough_on_a_recommender(replicas):
    stand_ins = {
        "--candidates 20 --port": f"--replicas {replicas} --candidates 20 --port",
        "shop(20_000, users=500, items=300)": "shop(600, users=20, items=60)",
        "\ndata:\n": "\ntrain: {epochs: 1, refit: false, report: false}\ncluster: {workers: 0}\ndata:\n",
        "8000": str(free_port()),
    }
    answers = follow(ROOT / "docs/walkthrough-recommender.md", stand_ins=stand_ins)[-3:]
    recommended, for_a_visitor, ranked = map(json.loads, answers)
    retriever, ranker, context = scarabs.load("runs/retriever"), scarabs.load("runs/ranker"), {"device": "phone"}
    chained = partial(retriever.recommend, top_k=3, context=context, ranker=ranker, candidates=20)
    assert recommended == nearly(chained(7))
    assert for_a_visitor == nearly(chained("visitor-1", events=[4, 10]))
    assert sorted(ranked["items"]) == [1, 2, 9000]


def test_the_walkthrough_on_a_recommender_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with servers_in_the_background(monkeypatch):
        follow_the_walkthrough_on_a_recommender(replicas=1)


@pytest.mark.slow
def test_the_walkthrough_on_a_recommender_runs_on_ray(tmp_path, monkeypatch, ray_instance):
    monkeypatch.chdir(tmp_path)
    with servers_in_the_background(monkeypatch):
        follow_the_walkthrough_on_a_recommender(replicas=2)


def test_the_walkthrough_on_chats_runs(tmp_path, monkeypatch, capsys, llama):
    monkeypatch.chdir(tmp_path)
    Path("instructions").mkdir()
    write_rows(Path("instructions/train.jsonl"), chats(16))
    write_rows(Path("instructions/valid.jsonl"), chats(3))
    follow(ROOT / "docs/walkthrough-chat.md", stand_ins={"HuggingFaceTB/SmolLM2-135M": llama})
    assert "of 3 answers stop" in capsys.readouterr().out


def test_the_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_page_of_keys_is_current_and_whole():
    page = generate_keys.page()  # fails on a key without a description
    assert generate_keys.PAGE.read_text(encoding="utf-8") == page, "Run `make docs`."
    assert set(keys_of(Job)) <= set(re.findall(r"(?m)^\| `([\w.]+)`", page))


def test_links_lead_somewhere():
    for page in (*PAGES, ROOT / "CHANGELOG.md"):
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page, file, anchor)


def test_the_job_files_load():
    files = [*ROOT.glob("benchmarks/jobs/*.yaml"), *ROOT.glob("jobs/*.yaml")]
    assert files
    assert all(load_job(file, ["data.train=rows.csv"]).task for file in files)


def test_the_demo_says_what_it_is_and_gives_way_to_real_data(files, tmp_path):
    def run(*arguments):
        script = [sys.executable, ROOT / "jobs/ctr.py", "cluster.workers=0", "train.max_steps=2", *arguments]
        return subprocess.run(script, cwd=tmp_path, capture_output=True, text=True)

    demo = run()
    assert (demo.returncode, "simulated" in demo.stderr, "data.train=clicks.csv" in demo.stderr) == (0, True, True)
    own = run(f"data.train={files['train']}")
    assert (own.returncode, "data.labels" in own.stderr, "simulated" in own.stderr) == (2, True, False)
