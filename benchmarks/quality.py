"""AUC with no settings on five public sets, and with DeepFM's published settings on Frappe."""

from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from common import HERE, arguments, data_section, report, train

from scarabs.job_file import read_job_file

IGNORED = {"frappe": [], "bank_marketing": [], "movielens_100k": ["rating"], "criteo_sample": [], "avazu_sample": []}


def row(name: str, settings: str, jobs: list[dict[str, object]]) -> list[object]:
    results = [train(job | {"cluster": {"workers": 0}}) for job in jobs]
    split = "test" if "test" in results[0].metrics else "valid"
    aucs, loss = [r.metrics[split]["roc_auc"] for r in results], mean(r.metrics[split]["log_loss"] for r in results)
    return [name, settings, split, ", ".join(f"{auc:.4f}" for auc in aucs), f"{loss:.4f}"]


def rows(data: Path, seeds: int, only: list[str]) -> Iterator[list[object]]:
    for name, ignored in IGNORED.items():
        if name not in only:
            continue
        section = data_section(data / name, ignore=ignored)
        yield row(name, "none", [{"data": section, "seed": 2025 + offset} for offset in range(seeds)])
    published = read_job_file(str(HERE / "jobs/frappe_deepfm.yaml")) | {"data": data_section(data / "frappe")}
    for precision in ("fp32", "bf16") if "published" in only else ():
        yield row(
            "frappe", f"published, {precision}", [published | {"train": published["train"] | {"precision": precision}}]
        )


if __name__ == "__main__":
    parser = arguments(__doc__, data=True)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=[*IGNORED, "published"], default=[*IGNORED, "published"])
    options = parser.parse_args()
    report(
        ["Data", "Settings", "Split", "AUC, by seed", "Mean log loss"], rows(options.data, options.seeds, options.only)
    )
