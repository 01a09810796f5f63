"""Every ranking model on Frappe: from its file in jobs/ where there is one, and else with no settings."""

from pathlib import Path

from common import HERE, arguments, data_section, report, train

from scarabs.job_file import read_job_file
from scarabs.zoo import ZOO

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


def row(name: str, data: Path) -> list[object]:
    file = HERE / "jobs" / f"{name}.yaml"
    plain = {"model": {"name": name, "config": {"user_features": CONTEXT} if name == "dssm" else {}}}
    job = read_job_file(str(file)) if file.exists() else plain
    result = train(job | {"data": data_section(data / "frappe"), "cluster": {"workers": 0}})
    test = result.metrics["test"]
    figures = f"{test['roc_auc']:.4f}", f"{test['log_loss']:.4f}", f"{result.examples_per_second:,.0f}"
    return [f"`{name}`", "file" if file.exists() else "none", *figures, PUBLISHED.get(name, "")]


if __name__ == "__main__":
    models = [name for name, entry in ZOO.items() if entry.group == "ranking"]
    parser = arguments(__doc__, data=True)
    parser.add_argument("--only", nargs="+", choices=models, default=models)
    options = parser.parse_args()
    header = ["Model", "Settings", "Test AUC", "Log loss", "Rows a second", "BARS AUC"]
    report(header, (row(name, options.data) for name in options.only))
