import re
import shlex
import subprocess
import sys
from pathlib import Path

from typer.testing import CliRunner

from docs import generate_keys
from scarabs.cli import app
from scarabs.core.job import Job
from scarabs.core.job_file import load_job
from scarabs.core.settings.base import keys_of
from scarabs.simulate import click_log, findings
from tests.helpers import ROOT, clean_environment
from tests.language import write_rows
from tests.stories import write_stories
from tests.tasks import write_photos

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_examples_run(tmp_path, monkeypatch, bases, registry, ray_instance):
    monkeypatch.setattr("scarabs.pretrained.text.text_classification.SMALL_ENCODER", str(bases / "bert"))
    monkeypatch.setattr("scarabs.pretrained.images.image_classification.DEFAULT_MODEL", str(bases / "vit"))
    monkeypatch.chdir(tmp_path)
    frame = click_log(1200, users=50, items=30).to_pandas()
    frame["item_history"] = frame["item_history"].map(list)
    frame[:1000].to_csv("clicks.csv", index=False)
    frame[1000:].to_csv("tuesday.csv", index=False)
    frame[1000:].drop(columns="click").to_csv("new.csv", index=False)
    write_stories(Path("stories"))
    write_rows(Path("texts.jsonl"), findings(60))
    write_photos(Path("photos"), 30)
    environment = clean_environment()
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    blocks = [block for page in PAGES for block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)]
    assert {language for language, _ in blocks} == {"yaml", "console", "python", "sh", "text"}
    for language, code in blocks:
        if re.match(r"# \S+\.(yaml|py)\n", code):
            Path(code.partition("\n")[0].removeprefix("# ")).write_text(code)
        elif language == "python":
            exec(code, {})
        elif language == "console" and code not in PAGES[0].read_text():  # a new process for each would take minutes
            for line in code.replace("\\\n", "").splitlines():
                prompt, program, *arguments = shlex.split(line)
                result = CliRunner().invoke(app, arguments)
                assert (prompt, program, result.exit_code) == ("$", "scarabs", 0), (
                    line,
                    result.exception,
                    result.output,
                )
        elif language == "console":
            done = subprocess.run(
                ["sh", "-ec", code.replace("$ ", "")], env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, f"{code}\n{done.stderr}"
    assert len(Path("scores.csv").read_text().splitlines()) == 201


def test_the_page_of_keys_is_current_and_whole():
    page = generate_keys.page()  # fails on a key without a description
    assert generate_keys.PAGE.read_text(encoding="utf-8") == page, "Run `make docs`."
    assert set(keys_of(Job)) <= set(re.findall(r"(?m)^\| `([\w.]+)`", page))


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
                assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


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
