"""Every ranking model on Frappe: from its file in jobs/ where there is one, and else with no settings."""

from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common import HERE, arguments, data_section, report, train

from scarabs.core.job_file import read_job_file
from scarabs.core.zoo import ZOO

# Test AUC on Frappe_x1 in the BARS benchmark (Zhu et al. 2022), whose training split has other negatives.
PUBLISHED = {
    "lr": 0.9356,
    "fm": 0.9671,
    "dnn": 0.9833,
    "deepfm": 0.9842,
    "dcn": 0.9839,
    "dcnv2": 0.9845,
    "xdeepfm": 0.9845,
    "autoint": 0.9848,
    "afn": 0.9826,
    "masknet": 0.9837,
    "finalnet": 0.9857,
    "finalmlp": 0.9861,
}
CONTEXT = ["user", "daytime", "weekday", "isweekend", "homework", "weather", "country", "city"]


def job_of(name: str, data: Path, threads: int | None) -> dict[str, Any]:
    file = HERE / "jobs" / f"{name}.yaml"
    plain = {"model": {"name": name, "config": {"user_features": CONTEXT} if name == "dssm" else {}}}
    job = read_job_file(str(file)) if file.exists() else plain
    return job | {"data": data_section(data / "frappe"), "cluster": {"workers": 0, "cpus_per_worker": threads}}


def quality(job: dict[str, Any]) -> list[str]:
    test = train(job).metrics["test"]
    return [f"{test['roc_auc']:.4f}", f"{test['log_loss']:.4f}"]


def speed(job: dict[str, Any]) -> str:
    job = job | {"data": job["data"] | {"test": None}}
    return f"{train(job | {'train': job.get('train', {}) | {'max_steps': 40}}).examples_per_second:,.0f}"


def rows(options: Namespace) -> Iterator[list[object]]:
    jobs = {name: job_of(name, options.data, options.threads) for name in options.only}
    # Back to back, so that the rates compare.
    speeds = {name: "" if options.skip == "speed" else speed(job) for name, job in jobs.items()}
    for name, job in jobs.items():
        scores = ["", ""] if options.skip == "quality" else quality(job)
        yield [f"`{name}`", "file" if "train" in job else "none", *scores, speeds[name], PUBLISHED.get(name, "")]


if __name__ == "__main__":
    models = [name for name, entry in ZOO.items() if entry.group == "ranking"]
    parser = arguments(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=models, default=models)
    parser.add_argument("--skip", choices=["quality", "speed"])
    parser.add_argument("--threads", type=int)
    report(["Model", "Settings", "Test AUC", "Log loss", "Rows a second", "BARS AUC"], rows(parser.parse_args()))
